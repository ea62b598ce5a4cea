"""The plain policy gradient."""

from dataclasses import dataclass

from torch import nn

from rlloss.batch.context import Context
from rlloss.core.estimator import Estimator, check_estimator_type
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.functional.gradients import stop_gradient
from rlloss.networks.policies import check_stochastic, stored_action_keys
from rlloss.plumbing.keys import Key, Keys


class PolicyGradientLoss(Loss):
    """``loss_objective``: ``-log pi(a) * A`` for the stored actions. Trains ``actor``.

    Args:
        actor: A stochastic actor.
        estimator: Computes the advantage in each call, as :class:`~rlloss.VTrace` and :class:`~rlloss.GAE` can.
            ``None`` reads the stored ``advantage``.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action: Key = "action"
        advantage: Key = "advantage"

    def __init__(
        self,
        actor: nn.Module,
        estimator: Estimator | None = None,
        *,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_stochastic(actor, "PolicyGradientLoss")
        if estimator is not None:
            check_estimator_type(estimator)
            if estimator.tensor_keys.advantage not in estimator.out_keys:
                raise TypeError(f"{type(estimator).__name__} gives no advantage. Use GAE or VTrace.")
        self.actor, self.estimator = actor, estimator

    def reads(self) -> list[Key]:
        stored = [self.tensor_keys.advantage] if self.estimator is None else []
        return [*stored_action_keys(self.actor, self.tensor_keys.action), *stored]

    def terms(self, ctx: Context) -> Terms:
        log_prob = ctx.log_prob(self.actor, self.tensor_keys.action).unsqueeze(-1)
        if self.estimator is None:
            if ctx.get(self.tensor_keys.advantage) is None:
                raise KeyError(
                    f"The batch has no key {self.tensor_keys.advantage!r}. Its keys are "
                    f"{list(ctx.batch.keys(True, True))}. Run GAE on the rollout before shuffling it, pass an "
                    "estimator, or name the entry with set_keys(advantage=...)."
                )
            advantage = stop_gradient(ctx.column(self.tensor_keys.advantage, log_prob))
        else:
            advantage = ctx.as_column(
                "the advantage", ctx.outputs(self.estimator)[self.estimator.tensor_keys.advantage], log_prob
            )
        return {"loss_objective": -log_prob * advantage}

    def trains(self) -> Routes:
        return {"loss_objective": [self.actor]}
