"""Critic terms that pass the rows and their successors through the critics as one batch."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.action_values import member_logits, member_values, support_of
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.estimators.projected import ProjectedQ
from rlloss.functional.gradients import stop_gradient
from rlloss.networks.temperature import Temperature
from rlloss.plumbing.keys import Key, Keys
from rlloss.terms.distributional import CategoricalValueLoss


def _joined(ctx: Context, estimator: ClippedDoubleQ, action_key: Key, user: str) -> tuple[Context, Tensor | None]:
    """The rows, then their successors with the next actions, along the first dimension; and those log-probabilities."""
    with torch.no_grad():
        after = ctx.over(estimator.successors(ctx))
        action, log_prob = estimator.next_action(after.batch)
    if ctx.memory:
        raise TypeError(f"{user} joins two batches into one, which a recurrent network cannot take.")
    entries = {
        key: torch.cat([ctx[key], stop_gradient(action) if key == action_key else after[key]])
        for key in estimator.critics.in_keys
    }
    return ctx.over(TensorDict(entries, (2 * ctx.shape[0], *ctx.shape[1:]))), log_prob


class JointQValueLoss(Loss):
    """``loss_qvalue``: :class:`~rlloss.QValueLoss` with ``(s, a)`` and ``(s', a')`` in one pass through the critics.

    Their normalisation layers then see both distributions. The second half is a constant, and gives SAC's target.
    Trains ``critics``, and gives ``td_error``.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action: Key = "action"
        state_action_value: Key = "state_action_value"

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        gamma: float = 0.99,
        temperature: Temperature | float | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        self.critics = critics
        # It reads the transitions, and never runs the critics itself.
        self.estimator = ClippedDoubleQ(actor, critics, gamma=gamma, temperature=temperature)

    def terms(self, ctx: Context) -> Terms:
        keys, estimator = self.tensor_keys, self.estimator
        if not isinstance(estimator, ClippedDoubleQ) or estimator.critics is not self.critics:
            raise TypeError(
                "JointQValueLoss runs its own critics on the next states, so its estimator must be a ClippedDoubleQ "
                "on those. For any other, use QValueLoss."
            )
        both, log_prob = _joined(ctx, estimator, keys.action, "JointQValueLoss")
        q, following = member_values(both, self.critics, both.run(self.critics), keys.state_action_value).chunk(2)
        with torch.no_grad():
            target = stop_gradient(estimator.bootstrap(ctx, *estimator.soften(ctx, following, log_prob)))
        return {"loss_qvalue": (q - target).square().sum(-1), "td_error": q - target, "target": target}

    def trains(self) -> Routes:
        return {"loss_qvalue": [self.critics]}


class JointCategoricalLoss(CategoricalValueLoss):
    """:class:`~rlloss.CategoricalValueLoss` on a :class:`~rlloss.ProjectedQ`, with one batch as in CrossQ.

    ``(s, a)`` and ``(s', a')`` pass together through ``critics``, and through the estimator's: either the same, or a
    target of them in :class:`~rlloss.modules.InSourceMode`. The metric ``clipped`` is the target's mass on the two
    outer atoms, which shows a support that is too narrow.
    """

    def terms(self, ctx: Context) -> Terms:
        if not isinstance(estimator := self.estimator, ProjectedQ):
            raise TypeError(f"JointCategoricalLoss needs a ProjectedQ, not a {type(estimator).__name__}.")
        both, log_prob = _joined(ctx, estimator, self.tensor_keys.action, "JointCategoricalLoss")
        logits = member_logits(both, self.critics).chunk(2)[0]
        with torch.no_grad():
            following = member_logits(both, estimator.critics).chunk(2)[1]
            target = stop_gradient(estimator.distribution(ctx, following, log_prob))
        error = -(target.unsqueeze(-2) * logits.log_softmax(-1)).sum(-1)
        mean = (target * support_of(self.critics, "JointCategoricalLoss").to(target.dtype)).sum(-1)
        clipped = target[..., 0] + target[..., -1]
        return {"loss_qvalue": error.sum(-1), "td_error": error, "target": mean, "clipped": clipped}
