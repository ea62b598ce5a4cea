"""The policy terms of GRPO, GSPO and CISPO."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlloss.batch.context import Context
from rlloss.core.loss import Routes
from rlloss.core.reduction import Aggregate, Reduction, Terms
from rlloss.functional.gradients import stop_gradient
from rlloss.language.policy import TokenPolicy
from rlloss.language.terms import RatioLoss
from rlloss.language.tokens import stored
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.keys import Key, Keys, Renamable, missing_key

Clip = float | tuple[float, float]


class SamplerWeight(Renamable, Tunable):
    """Corrects for completions from another engine, whose ``sampler_log_prob`` differ from the policy's own.

    A token's policy term is weighed by the constant ``exp(token_log_prob - sampler_log_prob)``.

    Args:
        low: The smallest weight.
        high: The largest.
        drop: Give a token outside that band no weight, instead of the nearest bound. It stays in the denominator.
    """

    @dataclass
    class _AcceptedKeys:
        sampler_log_prob: Key = "sampler_log_prob"

    low: Tensor
    high: Tensor

    def __init__(self, low: float = 0.0, high: float = 2.0, *, drop: bool = False, keys: Keys | None = None) -> None:
        super().__init__()
        self.register_coefficient("low", low, 0, 1)
        self.register_coefficient("high", high, 1)
        self.drop = drop
        self._start_keys(keys)

    @property
    def in_keys(self) -> list[Key]:
        return [self.tensor_keys.sampler_log_prob]

    def forward(self, ctx: Context, old_log_probs: Tensor, mask: Tensor) -> Tensor:
        weight = (old_log_probs - stored(ctx, self.tensor_keys.sampler_log_prob, old_log_probs, mask)).exp()
        bounded = weight.clamp(self.low, self.high)
        return bounded.masked_fill((weight < self.low) | (weight > self.high), 0) if self.drop else bounded


class _Surrogate(RatioLoss):
    @dataclass
    class _AcceptedKeys(RatioLoss._AcceptedKeys):
        advantage: Key = "advantage"

    sampler: SamplerWeight | None

    def surrogate(self, ctx: Context, log_ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether it is clipped."""
        raise NotImplementedError

    def terms(self, ctx: Context) -> Terms:
        key = self.tensor_keys.advantage
        if ctx.get(key) is None:
            advice = "Run GroupAdvantage, or TokenAdvantage for GAE, before shuffling, or name the entry with set_keys."
            raise missing_key(key, ctx.batch, advice)
        mask, new, old = self.policy.mask(ctx), self.policy.log_probs(ctx), self.old_log_probs(ctx)
        log_ratio = new - old
        loss, clipped = self.surrogate(ctx, log_ratio, stored(ctx, key, new, mask, or_per_sequence=True))
        if self.sampler is not None:
            loss = loss * self.sampler(ctx, old, mask)
        metrics = {"clip_fraction": clipped.to(loss.dtype), "kl_approx": log_ratio.expm1() - log_ratio, "log_prob": new}
        return self.over_tokens(ctx, mask, "loss_objective", loss, **metrics)

    def diagnose(self, ctx: Context) -> Terms:
        return self.over_tokens(ctx, self.policy.mask(ctx), "entropy", self.policy.entropy(ctx))

    def trains(self) -> Routes:
        return {"loss_objective": [self.policy]}


class ClippedTokenLoss(_Surrogate):
    """``loss_objective``: ``-min(r * A, clip(r, 1 - low, 1 + high) * A)`` for each token. Trains ``policy``.

    ``r`` is the ratio to the stored ``token_log_prob``; without them it is 1, with its gradient. The ``advantage`` is a
    number for each sequence, or for each token.

    Args:
        policy: A :class:`TokenPolicy`.
        clip: ``(low, high)``, or one number for both. They become ``clip_low`` and ``clip_high``.
        dual_clip: Where ``A < 0``, the loss is at most ``-dual_clip * A``.
        sampler: Weighs each token, if another engine sampled.
        aggregate: As for :class:`~rlloss.Masked`.
    """

    clip_low: Tensor
    clip_high: Tensor
    dual_clip: Tensor

    def __init__(
        self,
        policy: TokenPolicy,
        *,
        clip: Clip = (0.2, 0.2),
        dual_clip: float | None = None,
        sampler: SamplerWeight | None = None,
        aggregate: Aggregate = "token",
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(policy, aggregate, reduction, keys)
        self.sampler = sampler
        low, high = clip if isinstance(clip, tuple | list) else (clip, clip)
        self.register_coefficient("clip_low", low, 0, 1)
        self.register_coefficient("clip_high", high)
        if dual_clip is not None:
            self.register_coefficient("dual_clip", dual_clip, 1)

    def surrogate(self, ctx: Context, log_ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        ratio = log_ratio.exp()
        below = ratio.clamp(1 - self.clip_low, self.dual_clip if "dual_clip" in self.coefficient_names() else None)
        bounded = torch.where(advantage < 0, below, ratio.clamp(max=1 + self.clip_high))
        return -bounded * advantage, (bounded != ratio) & (advantage != 0)


class ClippedSequenceLoss(ClippedTokenLoss):
    """The same, with the geometric mean of a sequence's ratios in the place of each."""

    def surrogate(self, ctx: Context, log_ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        mean = log_ratio.sum(-1, keepdim=True) / self.policy.mask(ctx).sum(-1, keepdim=True).clamp_min(1)
        # With one advantage for the sequence this is the mean's own gradient, and it serves one for each token too.
        return super().surrogate(ctx, stop_gradient(mean) + (log_ratio - stop_gradient(log_ratio)), advantage)


class CappedWeightLoss(_Surrogate):
    """``loss_objective``: ``-min(r, cap) * A * log pi`` with a constant weight, so a capped token still learns."""

    cap: Tensor

    def __init__(self, policy: TokenPolicy, cap: float, sampler: SamplerWeight | None, aggregate: Aggregate) -> None:
        super().__init__(policy, aggregate, "mean", None)
        self.sampler = sampler
        self.register_coefficient("cap", cap, 1)

    def surrogate(self, ctx: Context, log_ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        ratio = stop_gradient(log_ratio.exp())
        return -ratio.clamp(max=self.cap) * advantage * self.policy.log_probs(ctx), ratio > self.cap
