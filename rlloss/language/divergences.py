"""Terms that keep a policy near another, or spread out."""

from torch import nn

from rlloss.batch.context import Context
from rlloss.core.loss import Routes
from rlloss.core.reduction import Aggregate, Reduction, Terms
from rlloss.language.policy import TokenPolicy, as_constant, as_reference, check_policy
from rlloss.language.terms import RatioLoss, TokenLoss
from rlloss.plumbing.keys import Keys


class TokenKLLoss(RatioLoss):
    """``loss_kl``: ``r * (exp(-d) + d - 1)``, with ``d = log pi - log pi_ref`` of the sampled token. Trains ``policy``.

    At each position its expected value and gradient are those of KL(policy || reference).

    Args:
        policy: A :class:`TokenPolicy`.
        reference: ``policy.reference()``, or another model or policy.
        ratio: Multiply by the ratio ``r`` to the stored ``token_log_prob``, which has a gradient even where it is 1.
            Without it, the expected gradient is that of KL(reference || policy).
        aggregate: As for :class:`~rlloss.Masked`.
    """

    def __init__(
        self,
        policy: TokenPolicy,
        reference: nn.Module,
        *,
        ratio: bool = True,
        aggregate: Aggregate = "token",
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(policy, aggregate, reduction, keys)
        self.reference, self.ratio = as_reference(policy, reference), ratio

    def terms(self, ctx: Context) -> Terms:
        log_probs = self.policy.log_probs(ctx)
        d = log_probs - self.reference.log_probs(ctx).to(log_probs.dtype)
        kl = (-d).expm1() + d
        kl = kl * (log_probs - self.old_log_probs(ctx)).exp() if self.ratio else kl
        return self.over_tokens(ctx, self.policy.mask(ctx), "loss_kl", kl, kl=kl)

    def trains(self) -> Routes:
        return {"loss_kl": [self.policy]}


class ExactKLLoss(TokenLoss):
    """``loss_kl``: KL(policy || other) over the whole vocabulary, at each completion token. Trains ``policy``.

    Args:
        policy: A :class:`TokenPolicy`.
        other: A policy with the same vocabulary, or a model, which gets the temperature of ``policy``.
        forward: KL(other || policy) instead.
        aggregate: As for :class:`~rlloss.Masked`.
    """

    def __init__(
        self,
        policy: TokenPolicy,
        other: nn.Module,
        *,
        forward: bool = False,
        aggregate: Aggregate = "token",
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(aggregate, reduction, keys)
        self.policy, self.other, self.is_forward = policy, as_constant(policy, other, "other model"), forward

    def terms(self, ctx: Context) -> Terms:
        kl = self.policy.kl(ctx, self.other, forward=self.is_forward)
        return self.over_tokens(ctx, self.policy.mask(ctx), "loss_kl", kl, kl=kl)

    def trains(self) -> Routes:
        return {"loss_kl": [self.policy]}


class TokenEntropyLoss(TokenLoss):
    """``loss_entropy``: minus the exact entropy at each completion token. Trains ``policy``."""

    def __init__(
        self,
        policy: TokenPolicy,
        *,
        aggregate: Aggregate = "token",
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(aggregate, reduction, keys)
        self.policy = check_policy(policy)

    def terms(self, ctx: Context) -> Terms:
        entropy = self.policy.entropy(ctx)
        return self.over_tokens(ctx, self.policy.mask(ctx), "loss_entropy", -entropy, entropy=entropy)

    def trains(self) -> Routes:
        return {"loss_entropy": [self.policy]}
