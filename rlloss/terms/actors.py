"""Terms that improve a policy: through its critics, or through stored advantages."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from rlloss.batch.context import Context
from rlloss.batch.pieces import from_whole, is_as_stored
from rlloss.core.action_values import aggregated, by_member, has_members, member_values
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import as_dtype
from rlloss.functional.statistics import standardize, standardize_each
from rlloss.networks.ensembles import first_member
from rlloss.networks.policies import (
    check_stochastic,
    stored_action_keys,
    with_action,
)
from rlloss.networks.scoring import check_reparameterized
from rlloss.networks.temperature import Temperature, as_temperature
from rlloss.plumbing.calls import call, check_keyed
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.freezing import frozen
from rlloss.plumbing.keys import Key, Keys, missing_key, unique

#: Whether to standardise a batch's advantages; ``"agent"`` does so for each agent apart.
Normalization: TypeAlias = bool | Literal["agent"]


class QPolicyLoss(Loss):
    """``loss_actor``: ``alpha * log pi(a) - Q(s, a)`` for a fresh action. Trains ``actor``, through frozen critics.

    Args:
        actor: A deterministic actor, or one with a reparameterised distribution.
        critics: The action values to maximise.
        temperature: Adds the entropy term.
        aggregate: Which value to use: the members' ``"min"``, their ``"mean"``, their ``"max"``, or the ``"first"``.
            Critics that write quantiles need ``"mean"``.
        deterministic: Take a stochastic actor's action without exploration, instead of a sample.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action: Key = "action"
        state_action_value: Key = "state_action_value"

    deterministic = False

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        temperature: Temperature | float | None = None,
        aggregate: Literal["min", "first", "mean", "max"] = "min",
        deterministic: bool = False,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_keyed("actor", actor)
        check_keyed("critics", critics)
        if aggregate not in ("min", "first", "mean", "max"):
            raise ValueError(f"aggregate must be 'min', 'first', 'mean' or 'max', not {aggregate!r}.")
        if temperature is not None:
            check_stochastic(actor, "QPolicyLoss with a temperature")
        self.actor, self.critics, self.aggregate, self.deterministic = actor, critics, aggregate, deterministic
        self.temperature = as_temperature(temperature, device_of(self))

    @property
    def in_keys(self) -> list[Key]:
        chosen = [self.tensor_keys.action, *getattr(self.actor, "out_keys", ())]
        return unique([*getattr(self.actor, "in_keys", ()), *(key for key in super().in_keys if key not in chosen)])

    def terms(self, ctx: Context) -> Terms:
        keys = self.tensor_keys
        action, log_prob = ctx.sample(self.actor, keys.action, deterministic=self.deterministic)
        if log_prob is not None:
            check_reparameterized(ctx.dist(self.actor), "QPolicyLoss")
        critics = first_member(self.critics) if self.aggregate == "first" else self.critics
        result = call(frozen(critics), with_action(ctx.batch, action, keys.action, critics))
        if self.aggregate == "mean":
            q = by_member(ctx, critics, keys.state_action_value, result).flatten(-2)
        else:
            q = member_values(ctx, critics, result, keys.state_action_value)
            if critics is not self.critics and q.shape[-1] > 1 and not has_members(critics):
                raise ValueError("The first critic writes several numbers, such as quantiles. Pass aggregate='mean'.")
        if q.shape[-1] > 1:
            q = q[..., :1] if self.aggregate == "first" else aggregated(q, self.aggregate)
        if log_prob is None:
            if self.temperature is not None:
                raise TypeError("QPolicyLoss with a temperature needs a stochastic actor, not a point mass.")
            return {"loss_actor": -q}
        entropy = -log_prob.detach()
        if self.temperature is None:
            return {"loss_actor": -q, "entropy": entropy}
        cost = stop_gradient(self.temperature()) * ctx.as_column("the actor's log-probability", log_prob, q)
        return {"loss_actor": cost - q, "entropy": entropy}

    def trains(self) -> Routes:
        return {"loss_actor": [self.actor]}


class AdvantageLoss(Loss):
    """What the terms that weigh a likelihood ratio by a stored advantage share."""

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action: Key = "action"
        sample_log_prob: Key = "action_log_prob"
        advantage: Key = "advantage"

    def __init__(
        self, actor: nn.Module, *, normalize_advantage: Normalization, reduction: Reduction, keys: Keys | None
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_stochastic(actor, type(self).__name__)
        if isinstance(normalize_advantage, str) and normalize_advantage != "agent":
            raise ValueError(f"normalize_advantage must be True, False or 'agent', not {normalize_advantage!r}.")
        self.actor, self.normalize_advantage = actor, normalize_advantage

    def reads(self) -> list[Key]:
        keys = self.tensor_keys
        return [*stored_action_keys(self.actor, keys.action, keys.sample_log_prob), keys.advantage]

    def log_ratio(self, ctx: Context) -> Tensor:
        """``log pi - log pi_old`` of the stored actions, ``[*batch, *agents, 1]``."""
        return ctx.log_ratio(self.actor, self.tensor_keys.action, self.tensor_keys.sample_log_prob).unsqueeze(-1)

    def advantage(self, ctx: Context, like: Tensor) -> Tensor:
        """The constant advantage, shaped as ``like``, and standardised if that is on."""
        key = self.tensor_keys.advantage
        if ctx.get(key) is None:
            advice = "Run GAE on the rollout before shuffling it, or name the entry with set_keys(advantage=...)."
            raise missing_key(key, ctx.batch, advice)
        advantage = as_dtype(ctx.column(key), like.dtype)
        if advantage.numel() < like.numel():
            self._check_agents(ctx)
        if self.normalize_advantage and is_as_stored(ctx, key):  # Saves a micro-batch several passes.
            advantage = from_whole(ctx, self._standardized, like.dtype)
        elif self.normalize_advantage:
            advantage = self._standardized(ctx, like.dtype)
        return stop_gradient(ctx.as_column(key, advantage, like))

    def _standardized(self, ctx: Context, dtype: torch.dtype) -> Tensor:
        advantage = as_dtype(ctx.column(self.tensor_keys.advantage), dtype)
        if self.normalize_advantage == "agent":
            return standardize_each(advantage, ctx.mask_for(advantage), len(ctx.shape))
        return standardize(advantage, ctx.mask_for(advantage))

    def _check_agents(self, ctx: Context) -> None:
        """Several choices beside one advantage are a team only if the actor has an observation for each."""
        dist = ctx.dist(self.actor)
        inputs = [x for key in getattr(self.actor, "in_keys", ()) if isinstance(x := ctx.get(key), Tensor)]
        shapes = [x.shape[:-1] if x.is_floating_point() else x.shape for x in inputs if x.dtype != torch.bool]
        if isinstance(dist, Categorical) and not any(s[: len(dist.batch_shape)] == dist.batch_shape for s in shapes):
            raise ValueError(
                f"The actor's Categorical has the batch shape {list(dist.batch_shape)}, so each choice would get a "
                "ratio of its own. If they form one action, wrap it in torch.distributions.Independent. If they are "
                "agents, give each an advantage."
            )

    def diagnose(self, ctx: Context) -> Terms:
        entropy = ctx.mean(ctx.entropy(self.actor))
        return {
            "entropy": entropy,
            "perplexity": entropy.exp(),
            **ctx.summary(self.log_ratio(ctx).exp(), "ratio"),
            **ctx.summary(ctx.column(self.tensor_keys.advantage), "advantage"),
        }

    def trains(self) -> Routes:
        return {"loss_objective": [self.actor]}


class ClippedSurrogateLoss(AdvantageLoss):
    """``loss_objective``: PPO's ``-min(ratio * A, clip(ratio, 1 - eps, 1 + eps) * A)``. Trains ``actor``.

    Reads ``action``, ``action_log_prob`` and ``advantage``. Its metrics are ``kl``, the estimate
    ``ratio - 1 - log(ratio)`` of the KL divergence from the collecting policy, and ``clip_fraction``.
    """

    clip_epsilon: Tensor

    def __init__(
        self,
        actor: nn.Module,
        *,
        clip_epsilon: float = 0.2,
        normalize_advantage: Normalization = True,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(actor, normalize_advantage=normalize_advantage, reduction=reduction, keys=keys)
        self.register_coefficient("clip_epsilon", clip_epsilon, 0, 1)

    def terms(self, ctx: Context) -> Terms:
        log_ratio = self.log_ratio(ctx)
        advantage = self.advantage(ctx, log_ratio)
        epsilon, current = self.coefficient("clip_epsilon"), log_ratio.detach()
        ratio, gains = current.exp(), advantage >= 0
        bound = torch.where(gains, ratio.clamp(max=1 + epsilon), ratio.clamp(min=1 - epsilon))
        # Select before the exponential: a clipped ratio that overflowed would turn its zero gradient into NaN.
        surrogate = torch.where(bound == ratio, log_ratio, bound.log()).exp()
        change = current.expm1()
        return {
            "loss_objective": surrogate * -advantage,
            "kl": change - current,
            "clip_fraction": (change.abs() > epsilon).to(change.dtype),
        }
