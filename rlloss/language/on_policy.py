"""The algorithms that learn from the policy's own completions."""

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.loss import Loss
from rlloss.core.reduction import Aggregate, Reduction
from rlloss.language.divergences import TokenKLLoss
from rlloss.language.policy import TokenPolicy, check_beta
from rlloss.language.surrogates import CappedWeightLoss, Clip, ClippedSequenceLoss, ClippedTokenLoss, SamplerWeight
from rlloss.language.terms import RatioLoss
from rlloss.language.value import TokenValue, TokenValueLoss
from rlloss.plumbing.keys import Keys


class _NearReference(Compose):
    def __init__(
        self, objective: RatioLoss, reference: nn.Module | None, beta: float, reduction: Reduction, keys: Keys | None
    ) -> None:
        check_beta(beta, reference)
        parts: dict[str, Loss] = {"objective": objective}
        if reference is not None:
            parts["kl"] = TokenKLLoss(objective.policy, reference, aggregate=objective.aggregate)
        super().__init__(parts, weights=None if reference is None else {"kl": beta}, reduction=reduction, keys=keys)


class GRPOLoss(_NearReference):
    """Group relative policy optimisation: ``loss_objective``, and ``loss_kl`` if there is a reference.

    Run :class:`GroupAdvantage` first. For more than one update on a batch, store its ``token_log_prob``.

    Args:
        policy: A :class:`TokenPolicy`.
        reference: ``policy.reference()``, or another model or policy.
        clip: The clip range: how far below and above 1 a token's ratio is clipped.
        beta: The weight of ``loss_kl``, which is ``loss.weights["kl"]``.
        aggregate: ``"token"``, ``"sequence"`` or a fixed length, as for :class:`~rlloss.Masked`.
        dual_clip: As for :class:`ClippedTokenLoss`.
        sampler: Weighs the objective, and not the KL, if another engine sampled.
    """

    def __init__(
        self,
        policy: TokenPolicy,
        reference: nn.Module | None = None,
        *,
        clip: Clip = (0.2, 0.2),
        beta: float = 0.0,
        aggregate: Aggregate = "token",
        dual_clip: float | None = None,
        sampler: SamplerWeight | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        objective = ClippedTokenLoss(policy, clip=clip, dual_clip=dual_clip, sampler=sampler, aggregate=aggregate)
        super().__init__(objective, reference, beta, reduction, keys)


class GSPOLoss(_NearReference):
    """Group sequence policy optimisation, which clips the geometric mean of a sequence's ratios.

    The arguments are those of :class:`GRPOLoss`.
    """

    def __init__(
        self,
        policy: TokenPolicy,
        reference: nn.Module | None = None,
        *,
        clip: Clip = (3e-4, 4e-4),
        beta: float = 0.0,
        aggregate: Aggregate = "sequence",
        sampler: SamplerWeight | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        objective = ClippedSequenceLoss(policy, clip=clip, sampler=sampler, aggregate=aggregate)
        super().__init__(objective, reference, beta, reduction, keys)


class CISPOLoss(_NearReference):
    """A policy gradient with the constant weight ``min(r, cap)``, so that a capped token keeps its gradient.

    The other arguments are those of :class:`GRPOLoss`.
    """

    def __init__(
        self,
        policy: TokenPolicy,
        reference: nn.Module | None = None,
        *,
        cap: float = 5.0,
        beta: float = 0.0,
        aggregate: Aggregate = "token",
        sampler: SamplerWeight | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(CappedWeightLoss(policy, cap, sampler, aggregate), reference, beta, reduction, keys)


class TokenPPOLoss(Compose):
    """PPO with a step for each token: ``loss_objective`` and ``loss_critic``.

    Run :class:`TokenAdvantage` first, which also puts the KL to a reference into the rewards.

    Args:
        policy: A :class:`TokenPolicy`.
        value: A :class:`TokenValue`.
        clip: The clip range: how far below and above 1 a token's ratio is clipped.
        critic_coeff: The weight of ``loss_critic``, a mean squared error.
        clip_value: Also clip the value's change from the stored ``token_value``.
        aggregate: As for :class:`~rlloss.Masked`.
        sampler: Weighs the objective, if another engine sampled.
    """

    def __init__(
        self,
        policy: TokenPolicy,
        value: TokenValue,
        *,
        clip: Clip = (0.2, 0.2),
        critic_coeff: float = 0.5,
        clip_value: float | None = None,
        aggregate: Aggregate = "token",
        sampler: SamplerWeight | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        parts = {
            "objective": ClippedTokenLoss(policy, clip=clip, sampler=sampler, aggregate=aggregate),
            "critic": TokenValueLoss(value, clip=clip_value, aggregate=aggregate),
        }
        super().__init__(parts, weights={"critic": critic_coeff}, reduction=reduction, keys=keys)
