"""What the terms over tokens share."""

from dataclasses import dataclass

from torch import Tensor

from rlloss.batch.context import Context
from rlloss.core.loss import Loss
from rlloss.core.reduction import Aggregate, Masked, Reduction, Terms, check_aggregate
from rlloss.functional.gradients import stop_gradient
from rlloss.language.policy import TokenPolicy, check_policy
from rlloss.language.tokens import stored
from rlloss.plumbing.keys import Key, Keys

STORED_LOG_PROB = "token_log_prob"


class TokenLoss(Loss):
    """A loss with a number for each token, and the ``aggregate`` that :class:`~rlloss.Masked` takes."""

    def __init__(self, aggregate: Aggregate, reduction: Reduction, keys: Keys | None) -> None:
        super().__init__(reduction=reduction, keys=keys)
        self.aggregate = check_aggregate(aggregate)

    def over_tokens(self, ctx: Context, mask: Tensor, name: str, objective: Tensor, **metrics: Tensor) -> Terms:
        if ctx.reduction != "mean" and self.aggregate == "token":
            raise ValueError(
                f"reduction={ctx.reduction!r} needs a number for each sequence, and aggregate='token' gives one for "
                "the batch. Pass aggregate='sequence' for each one's mean, or aggregate=1 for its sum."
            )
        each: Aggregate = "sequence" if ctx.reduction == "none" else "token"
        return {name: Masked(objective, mask, self.aggregate), **{k: Masked(x, mask, each) for k, x in metrics.items()}}


class RatioLoss(TokenLoss):
    """A loss on the ratio of ``policy`` to the one that sampled."""

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        token_log_prob: Key = STORED_LOG_PROB

    def __init__(self, policy: TokenPolicy, aggregate: Aggregate, reduction: Reduction, keys: Keys | None) -> None:
        super().__init__(aggregate, reduction, keys)
        self.policy = check_policy(policy)

    def reads(self) -> list[Key]:
        return [key for key in super().reads() if key != STORED_LOG_PROB]

    def old_log_probs(self, ctx: Context) -> Tensor:
        """Without stored ones the batch is on-policy. An entry that the user has named must be there."""
        key, new = self.tensor_keys.token_log_prob, self.policy.log_probs(ctx)
        if key == STORED_LOG_PROB and ctx.get(key) is None:
            return stop_gradient(new)
        return stored(ctx, key, new, self.policy.mask(ctx))
