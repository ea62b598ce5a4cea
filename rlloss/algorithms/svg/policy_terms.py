"""Terms that improve a policy by differentiating observed transitions through a model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlloss._torch import loop_step
from rlloss.algorithms.svg.reproduction import reproduce, reproduce_scored
from rlloss.batch.context import Context
from rlloss.batch.episodes import read_terminated
from rlloss.batch.order import read_cuts
from rlloss.batch.successors import successors
from rlloss.core.estimator import Estimator, check_estimator_type
from rlloss.core.loss import Routes
from rlloss.core.reduction import Masked, Reduction, Terms
from rlloss.dynamics.losses import TransitionLoss
from rlloss.dynamics.models import Dynamics, check_dynamics
from rlloss.dynamics.transitions import TransitionFunction, check_reward, evaluate
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.returns import one_step_return
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import select
from rlloss.networks.policies import check_stochastic, deterministic_action, distribution, is_stochastic
from rlloss.networks.scoring import check_reparameterized
from rlloss.networks.temperature import Temperature, as_temperature
from rlloss.plumbing.calls import call, check_keyed, memory_keys
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.entries import fetch, put, scratch
from rlloss.plumbing.freezing import frozen, while_frozen
from rlloss.plumbing.keys import Key, Keys, under_next
from rlloss.terms.importance import ImportanceRatio, check_ratio, weighted


class _ValueGradientLoss(TransitionLoss):
    @dataclass
    class _AcceptedKeys(TransitionLoss._AcceptedKeys):
        action: Key = "action"
        reward: Key = "reward"

    def __init__(
        self,
        actor: nn.Module,
        model: Dynamics,
        reward: TransitionFunction | None,
        *,
        reduction: Reduction,
        keys: Keys | None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_keyed("actor", actor)
        check_dynamics(model)
        check_reward(model, reward)
        self.actor, self.model, self.reward = actor, model, reward

    def reads(self) -> list[Key]:
        keys = self.tensor_keys
        stored_reward = [under_next(keys.reward)] if self.reward is None else []
        return [*self.transition_keys(self.model), keys.action, *stored_reward]

    def _stored_action(self, ctx: Context) -> Tensor:
        return self.model.vector(ctx.batch, self.tensor_keys.action, self.model.action_size)

    def _step(self, model: Dynamics, state: Tensor, action: Tensor, observed: Tensor) -> tuple[Tensor, Tensor | None]:
        """The reproduced next state and, if it is used, the reward head's mean. ``model`` is the frozen one."""
        next_state, reward, _ = model.predict(state, action)
        # All members reproduce the same value, so their mean has the mean of their gradients.
        next_state = model.elite_mean(reproduce(next_state, model.predicted(observed).unsqueeze(-2))).to(state.dtype)
        next_state = model.advance(state, action, next_state, model.exogenous(observed))
        return next_state, None if self.reward is not None or reward is None else model.elite_mean(reward.mean)

    def _reward(self, ctx: Context, state: Tensor, action: Tensor, next_state: Tensor, head: Any) -> Tensor:
        if self.reward is None:
            return reproduce(head, ctx.column(under_next(self.tensor_keys.reward), head))
        return widen(evaluate("reward", self.reward, state, action, next_state))

    def trains(self) -> Routes:
        return {"loss_actor": [self.actor]}


class OneStepSVGLoss(_ValueGradientLoss):
    """``loss_actor``: SVG(1), or with a ``temperature`` soft SVG. Trains ``actor``, through a frozen model and value::

        a^ = reproduce(pi(. | s), a),    s^ = reproduce(model(. | s, a^), s')
        loss = -rho * (R(s, a^, s^) - alpha * log pi(a^ | s) + gamma * (1 - terminated) * V(s^))

    In value the bracket is what was observed, whatever the model says; the model shapes only the gradient. A
    terminated row without a finite next state is left out.

    Args:
        actor: A deterministic actor, or one whose distribution :func:`~rlloss.modules.reproduce` accepts.
        model: The dynamics. An ensemble gives the mean of its elites' gradients.
        reward: A differentiable ``reward(state, action, next_state)``. With ``None`` the model's reward head gives
            the gradient, and the stored reward the value.
        estimator: Supplies ``V`` and ``gamma``, usually ``OneStepBootstrap(value)`` with the online value. Any
            recursion over time is cut after one step, since the following rows do not depend on ``a^``.
        ratio: Weighs each row by its importance ratio.
        temperature: Adds the entropy term.
    """

    def __init__(
        self,
        actor: nn.Module,
        model: Dynamics,
        reward: TransitionFunction | None,
        estimator: Estimator,
        *,
        ratio: ImportanceRatio | None = None,
        temperature: Temperature | float | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(actor, model, reward, reduction=reduction, keys=keys)
        check_estimator_type(estimator)
        check_ratio(ratio)
        names: Any = estimator.tensor_keys
        if under_next(names.value) in estimator.in_keys:
            raise ValueError("A stored value has no gradient: give OneStepSVGLoss an estimator with a value network.")
        if temperature is not None:
            check_stochastic(actor, "OneStepSVGLoss with a temperature")
        self.estimator, self.ratio = estimator, ratio
        self.temperature = as_temperature(temperature, device_of(self))

    @property
    def in_keys(self) -> list[Key]:
        keys: Any = self.estimator.tensor_keys
        return [key for key in super().in_keys if key != under_next(keys.reward) or key in self.reads()]

    def _act(self, ctx: Context) -> tuple[Tensor, Tensor | None]:
        if not is_stochastic(self.actor):
            return reproduce(ctx.sample(self.actor, self.tensor_keys.action)[0], self._stored_action(ctx)), None
        dist = ctx.dist(self.actor)
        check_reparameterized(dist, "OneStepSVGLoss")
        if self.temperature is None:
            return reproduce(dist, self._stored_action(ctx)), None
        return reproduce_scored(dist, self._stored_action(ctx))

    def terms(self, ctx: Context) -> Terms:
        model = self.model
        keys: Any = self.estimator.tensor_keys
        action, log_prob = self._act(ctx)
        state = model.state(ctx.batch)
        observed, known = self.successor(ctx, model)
        next_state, head = while_frozen(model, lambda model: self._step(model, state, action, observed))
        reward = self._reward(ctx, state, action, next_state, head)
        if self.temperature is not None and log_prob is not None:
            reward = reward - stop_gradient(self.temperature()) * log_prob.unsqueeze(-1)
        # A trajectory of its own for each row makes every estimator look one step ahead.
        alone = torch.arange(ctx.shape.numel(), device=state.device).reshape(ctx.shape)
        entries = {**model.entries(next_state, following=True), under_next(keys.reward): reward, keys.traj_ids: alone}
        value = while_frozen(self.estimator, lambda estimator: estimator._estimate_in(ctx.replacing(entries)))
        value = ctx.as_column("the estimator's target", value, reward)
        return {"loss_actor": Masked(weighted(ctx, self.ratio, -value), known), "value": Masked(value, known)}

    def diagnose(self, ctx: Context) -> Terms:
        metrics = {} if self.ratio is None else self.ratio.diagnose(ctx)
        return metrics | ({"entropy": ctx.entropy(self.actor)} if is_stochastic(self.actor) else {})


class TrajectorySVGLoss(_ValueGradientLoss):
    """``loss_actor``: SVG(inf), minus the mean return of on-policy episodes, differentiated through every step::

        a^[t] = reproduce(pi(. | s^[t]), a[t]),    s^[t + 1] = reproduce(model(. | s^[t], a^[t]), s'[t])
        loss = -mean over episodes of (sum_t gamma^t * R(s^[t], a^[t], s^[t + 1]) + gamma^T * V(s^[T]))

    Trains ``actor``. The batch is ``[*batch, time]``; it may be padded and masked, or hold several episodes in a row.
    The loss is a mean over episodes, so it supports only ``reduction="mean"``. Clip the gradient's norm.

    Args:
        actor: As for :class:`OneStepSVGLoss`.
        model: The dynamics.
        reward: As for :class:`OneStepSVGLoss`.
        gamma: The discount factor.
        value: Adds the last term above, frozen, to each episode or fragment that ends without terminating.
    """

    @dataclass
    class _AcceptedKeys(_ValueGradientLoss._AcceptedKeys):
        value: Key = "state_value"
        is_init: Key = "is_init"
        traj_ids: Key = ("collector", "traj_ids")
        index: Key = "index"

    gamma: Tensor

    def __init__(
        self,
        actor: nn.Module,
        model: Dynamics,
        reward: TransitionFunction | None,
        *,
        gamma: float = 1.0,
        value: nn.Module | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(actor, model, reward, reduction=reduction, keys=keys)
        if value is not None:
            check_keyed("value", value)
        self.value = value
        self.register_coefficient("gamma", gamma, 0, 1)

    def reads(self) -> list[Key]:
        following = [under_next(key) for key in getattr(self.value, "in_keys", ())]
        return [*super().reads(), under_next(self.tensor_keys.done), *following]

    def _act(self, td: Any, stored: Tensor) -> Tensor:
        if not is_stochastic(self.actor):
            return reproduce(deterministic_action(self.actor, call(self.actor, td), self.tensor_keys.action), stored)
        dist = distribution(self.actor, td)
        check_reparameterized(dist, "TrajectorySVGLoss")
        return reproduce(dist, stored)

    def _unroll(self, model: Dynamics, ctx: Context, observed: Tensor, starts: Tensor) -> list[Any]:
        """The reproduced states, actions, next states and predicted rewards, and the discounts since each start."""
        time = len(ctx.shape) - 1
        reads: list[Key] = getattr(self.actor, "in_keys", [])
        memory = memory_keys(self.actor)
        inputs = ctx.batch.select(*reads, strict=False).split(1, time)
        columns = [x.split(1, time) for x in (model.state(ctx.batch), self._stored_action(ctx), observed, starts)]
        steps: list[tuple[Any, ...]] = []
        next_state, discount, td = columns[0][0], torch.ones_like(columns[3][0], dtype=self.gamma.dtype), None
        for row, stored_state, stored_action, target, start in zip(inputs, *columns, strict=True):
            with loop_step():
                state = torch.where(start, stored_state, next_state)
                discount = torch.where(start, 1.0, discount * self.gamma)
                before, td = td, scratch(row, model.entries(state))
                carried_keys: list[Key] = [] if before is None else memory
                for key in carried_keys:
                    carried, stored = fetch(before, under_next(key)), fetch(row, key)
                    restart = start.reshape(*row.batch_size, *(1,) * (carried.ndim - row.ndim))
                    put(td, key, torch.where(restart, 0.0 if stored is None else stored, carried))
                action = self._act(td, stored_action)
                next_state, head = self._step(model, state, action, target)
            steps.append((state, action, next_state, head, discount))
        return [None if parts[0] is None else torch.cat(parts, time) for parts in zip(*steps, strict=True)]

    def terms(self, ctx: Context) -> Terms:
        keys, time = self.tensor_keys, len(ctx.shape) - 1
        observed, known = self.successor(ctx, self.model)
        like = observed[..., :1]
        terminated = read_terminated(ctx, keys, like)
        ends = read_cuts(ctx, keys, like)
        starts = ends.roll(1, time)
        unrolled = while_frozen(self.model, lambda model: self._unroll(model, ctx, observed, starts))
        state, action, next_state, head, discount = unrolled
        reward = select(self._reward(ctx, state, action, next_state, head), known)
        gain = reward
        if self.value is not None:
            following = scratch(successors(ctx, keys, terminated), self.model.entries(next_state))
            value = ctx.value_of(self.value, call(frozen(self.value), following), keys.value)
            gain = one_step_return(reward, value, terminated=terminated | ~ends, gamma=self.gamma)
        share = ctx.mean(starts.to(gain.dtype))
        length = torch.where(share > 0, share.reciprocal(), 0.0)
        loss = -ctx.mean(gain * discount.to(gain.dtype)) * length
        return {"loss_actor": loss, "return": ctx.mean(reward.detach()) * length, "length": length}
