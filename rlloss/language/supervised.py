"""Learning from given completions, or from a teacher's distributions."""

from torch import nn

from rlloss.batch.context import Context
from rlloss.core.compose import Compose
from rlloss.core.loss import Routes
from rlloss.core.reduction import Aggregate, Reduction, Terms
from rlloss.language.divergences import ExactKLLoss
from rlloss.language.policy import TokenPolicy, check_policy
from rlloss.language.terms import TokenLoss
from rlloss.plumbing.keys import Keys


class LikelihoodLoss(TokenLoss):
    """``loss_likelihood``: ``-log pi`` of each completion token. Trains ``policy``."""

    def __init__(self, policy: TokenPolicy, aggregate: Aggregate) -> None:
        super().__init__(aggregate, "mean", None)
        self.policy = check_policy(policy)

    def terms(self, ctx: Context) -> Terms:
        return self.over_tokens(ctx, self.policy.mask(ctx), "loss_likelihood", -self.policy.log_probs(ctx))

    def trains(self) -> Routes:
        return {"loss_likelihood": [self.policy]}


class SFTLoss(Compose):
    """Supervised fine-tuning: ``loss_likelihood``, the cross-entropy of the completion tokens."""

    def __init__(
        self,
        policy: TokenPolicy,
        *,
        aggregate: Aggregate = "token",
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__({"likelihood": LikelihoodLoss(policy, aggregate)}, reduction=reduction, keys=keys)


class DistillationLoss(Compose):
    """``loss_kl``: the exact KL between a teacher and the policy at each completion token.

    Args:
        policy: The student.
        teacher: A policy with the same vocabulary, or a model, which gets the student's temperature.
        forward: KL(teacher || policy), which covers all that the teacher may say. Otherwise KL(policy || teacher),
            the usual choice on the student's own completions.
        aggregate: As for :class:`~rlloss.Masked`.
    """

    def __init__(
        self,
        policy: TokenPolicy,
        teacher: nn.Module,
        *,
        forward: bool = True,
        aggregate: Aggregate = "token",
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        parts = {"kl": ExactKLLoss(policy, teacher, forward=forward, aggregate=aggregate)}
        super().__init__(parts, reduction=reduction, keys=keys)
