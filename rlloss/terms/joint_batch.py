"""CrossQ's critic term, which needs no target network."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import nn

from rlloss.batch.context import Context
from rlloss.core.action_values import member_values
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.functional.gradients import stop_gradient
from rlloss.networks.temperature import Temperature
from rlloss.plumbing.keys import Key, Keys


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
        with torch.no_grad():
            after = ctx.over(estimator.successors(ctx))
            action, log_prob = estimator.next_action(after.batch)
        if ctx.memory:
            raise TypeError("JointQValueLoss joins two batches into one, which a recurrent network cannot take.")
        entries = {
            key: (ctx[key], stop_gradient(action) if key == keys.action else after[key])
            for key in estimator.critics.in_keys
        }
        both = ctx.over(
            TensorDict({key: torch.cat(pair) for key, pair in entries.items()}, (2 * ctx.shape[0], *ctx.shape[1:]))
        )
        q, following = member_values(both, self.critics, both.run(self.critics), keys.state_action_value).chunk(2)
        with torch.no_grad():
            target = stop_gradient(estimator.bootstrap(ctx, *estimator.soften(ctx, following, log_prob)))
        return {"loss_qvalue": (q - target).square().sum(-1), "td_error": q - target, "target": target}

    def trains(self) -> Routes:
        return {"loss_qvalue": [self.critics]}
