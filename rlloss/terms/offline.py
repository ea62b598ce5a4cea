"""Terms that keep values and policies to the actions in a log."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.batch.stored_actions import check_within_bounds
from rlloss.core.action_values import CriticKeys, by_member, is_discrete, legal_actions, member_values, q_values
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.functional.gradients import stop_gradient
from rlloss.networks.policies import bounds, check_stochastic, half_range_of
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.freezing import frozen
from rlloss.plumbing.keys import Key, Keys, under_next


class _WithinData(Loss):
    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys, CriticKeys):
        value: Key = "state_value"

    def __init__(self, critics: nn.Module, value: nn.Module, reduction: Reduction, keys: Keys | None) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_keyed("value", value)
        self.critics, self.value = check_keyed("critics", critics), value

    def reads(self) -> list[Key]:
        return [self.tensor_keys.action]

    def _advantage(self, ctx: Context) -> Tensor:
        """``min_i Q_i(s, a) - V(s)``, with a gradient to ``V`` alone."""
        value = ctx.value_of(self.value, ctx.run(self.value), self.tensor_keys.value)
        q = stop_gradient(q_values(ctx, self.critics, self.tensor_keys).amin(-1, keepdim=True))
        return ctx.as_column("the critics' value", q, value) - value


class ExpectileValueLoss(_WithinData):
    """``loss_value``: IQL's ``|expectile - [u < 0]| * u^2``, with ``u = min_i Q_i(s, a) - V(s)``. Trains ``value``.

    ``critics`` is usually a ``Target``. As ``expectile`` nears 1, ``V`` nears the best action that the data holds.
    """

    expectile: Tensor

    def __init__(
        self,
        value: nn.Module,
        critics: nn.Module,
        *,
        expectile: float = 0.7,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(critics, value, reduction, keys)
        self.register_coefficient("expectile", expectile, 0, 1)

    def terms(self, ctx: Context) -> Terms:
        error = self._advantage(ctx)
        expectile = self.expectile.to(error.dtype)
        return {"loss_value": torch.where(error < 0, 1 - expectile, expectile) * error.square()}

    def trains(self) -> Routes:
        return {"loss_value": [self.value]}


class AdvantageWeightedLoss(_WithinData):
    """``loss_actor``: ``-min(exp(beta * (min_i Q_i(s, a) - V(s))), max_weight) * log pi(a)``. Trains ``actor``."""

    beta: Tensor
    max_weight: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        value: nn.Module,
        *,
        beta: float = 3.0,
        max_weight: float = 100.0,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(critics, value, reduction, keys)
        check_stochastic(actor, "AdvantageWeightedLoss")
        self.actor = actor
        self.register_coefficient("beta", beta)
        self.register_coefficient("max_weight", max_weight)

    def terms(self, ctx: Context) -> Terms:
        log_prob = ctx.log_prob(self.actor, self.tensor_keys.action).unsqueeze(-1)
        weight = stop_gradient((self.beta * self._advantage(ctx).detach()).exp().clamp(max=self.max_weight))
        return {"loss_actor": -ctx.as_column("the advantage", weight, log_prob) * log_prob, "weight": weight}

    def trains(self) -> Routes:
        return {"loss_actor": [self.actor]}


class ConservativeLoss(Loss):
    """``loss_conservative``: CQL's ``logsumexp_a Q(s, a) - Q(s, a_data)``, summed over the members. Trains ``critics``.

    For discrete critics the sum runs over the legal actions. For continuous ones it runs over ``samples`` actions each
    from a uniform distribution, the actor at ``s`` and the actor at the next state, each less its log-density.

    Args:
        critics: The action values.
        actor: For continuous actions, a stochastic actor.
        samples: The actions drawn from each of the three.
        action_spec: The bounds of the uniform actions; by default those of a tanh-squashed actor.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys, CriticKeys):
        done: Key = "done"
        terminated: Key = "terminated"
        truncated: Key = "truncated"
        is_init: Key = "is_init"

    low: Tensor | None
    high: Tensor | None

    def __init__(
        self,
        critics: nn.Module,
        actor: nn.Module | None = None,
        *,
        samples: int = 10,
        action_spec: Any = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_keyed("critics", critics)
        self.critics, self.samples = critics, check_count("samples", samples)
        self.actor: Any = None if actor is None else check_stochastic(actor, "ConservativeLoss")
        for name, bound in zip(
            ("low", "high"), (None, None) if action_spec is None else bounds(action_spec), strict=True
        ):
            self.register_buffer(name, None if bound is None else bound.to(device_of(self)))

    def reads(self) -> list[Key]:
        following = [] if self.actor is None else [*self.actor.in_keys, self.tensor_keys.terminated]
        return [self.tensor_keys.action, *map(under_next, following)]

    def _proposals(self, ctx: Context) -> tuple[Tensor, Tensor]:
        """Actions, ``[3 * samples, *batch, *agents, size]``, and their log-densities."""
        if self.actor is None:
            raise ValueError("With continuous actions, ConservativeLoss needs the actor to propose some.")
        policy: Any = ctx.dist(self.actor)
        with torch.no_grad():
            after = ctx.over(ctx.successors(self.actor.in_keys, self.tensor_keys)).dist(self.actor)
        low, high = (
            (getattr(policy, "low", None), getattr(policy, "high", None)) if self.low is None else (self.low, self.high)
        )
        if low is None or high is None:
            raise ValueError(f"A {type(policy).__name__} has no bounds to draw uniform actions in. Pass action_spec.")
        with torch.no_grad():
            actions = [dist.sample((self.samples,)) for dist in (policy, after)]
            scores = [dist.log_prob(x) for dist, x in zip((policy, after), actions, strict=True)]
        width = torch.zeros_like(actions[0]) + (high - low)
        actions.append(low + width * torch.rand_like(width))
        return torch.cat(actions), torch.cat([*scores, -width.log().sum(-1)])

    def terms(self, ctx: Context) -> Terms:
        keys = self.tensor_keys
        if is_discrete(self.critics, keys, ctx):
            q = by_member(ctx, self.critics, keys.action_value)
            legal = legal_actions(ctx, q[..., 0, :], keys.action_mask).unsqueeze(-2)
            anywhere = q.masked_fill(~legal, -math.inf).logsumexp(-1)
        else:
            actions, log_density = map(stop_gradient, self._proposals(ctx))
            result = ctx.run(self.critics, {keys.action: actions})
            q = member_values(ctx, self.critics, result, keys.state_action_value)
            anywhere = (q - log_density.unsqueeze(-1)).logsumexp(0)
        return {"loss_conservative": (anywhere - q_values(ctx, self.critics, keys)).sum(-1)}

    def trains(self) -> Routes:
        return {"loss_conservative": [self.critics]}


class CloningQPolicyLoss(Loss):
    """``loss_actor``: TD3+BC's ``-alpha * Q_1(s, mu(s)) / mean|Q_1| + mean((mu(s) - a)^2)``. Trains ``actor``.

    The distance is in half-ranges of ``action_spec``; by default of the actor's own bounds, if it has any.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action: Key = "action"
        state_action_value: Key = "state_action_value"

    alpha: Tensor
    half_range: Tensor | None
    bounds: Tensor | None

    _constants = ("half_range", "bounds")

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        alpha: float = 2.5,
        action_spec: Any = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_keyed("actor", actor)
        check_keyed("critics", critics)
        self.actor, self.critics = actor, critics
        self.register_coefficient("alpha", alpha)
        half_range = half_range_of(actor, action_spec)
        self.register_buffer("half_range", None if half_range is None else half_range.to(device_of(self)), False)
        ends = None if action_spec is None else torch.stack(bounds(action_spec)).to(device_of(self))
        self.register_buffer("bounds", ends, False)

    def reads(self) -> list[Key]:
        return [self.tensor_keys.action]

    def terms(self, ctx: Context) -> Terms:
        keys = self.tensor_keys
        action, stored = ctx.sample(self.actor, keys.action, deterministic=True)[0], ctx[keys.action]
        if stored.shape != action.shape:
            raise ValueError(
                f"{keys.action!r} has shape {list(stored.shape)}, and the actor's actions {list(action.shape)}."
            )
        check_within_bounds(ctx, self.bounds, keys.action, stored)
        result = ctx.run(frozen(self.critics), {keys.action: action})
        q = member_values(ctx, self.critics, result, keys.state_action_value)[..., :1]
        scale = stop_gradient(ctx.mean(q.detach().abs()).clamp_min(1e-8))
        unit = 1.0 if self.half_range is None else self.half_range.to(action.dtype)
        error = ctx.as_column("the actions' error", ((action - stored) / unit).square().mean(-1, keepdim=True), q)
        return {"loss_actor": error - q * (self.alpha / scale).to(q.dtype), "cloning_error": error}

    def trains(self) -> Routes:
        return {"loss_actor": [self.actor]}
