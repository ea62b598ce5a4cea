"""The estimator that bootstraps from the smallest of several action values."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.action_values import aggregated, member_values
from rlloss.core.estimator import Estimator
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.returns import lambda_return, one_step_return
from rlloss.networks.policies import (
    act,
    bounds,
    check_stochastic,
    with_action,
)
from rlloss.networks.temperature import Temperature, as_temperature
from rlloss.plumbing.calls import call, check_keyed
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Key, Keys, unique


class ClippedDoubleQ(Estimator):
    """Bootstrap from the smallest of the critics' values for the actor's next action::

        V(next) = min_i Q_i(next, a) - alpha * log pi(a | next),    a ~ pi(next)

    Args:
        actor: Chooses the next action: the current actor in SAC, a ``Target`` of it in TD3.
        critics: One or more action values, usually a ``Target``.
        gamma: The discount factor.
        lmbda: Above 0, blend in the following rows' rewards as a lambda-return does, with no off-policy correction.
            Each step's entropy counts in both branches of the recursion.
        temperature: Adds the entropy term above. Without it the target is hard.
        aggregate: The members' ``"min"``, their ``"mean"``, or their ``"max"``, which is the cautious one for a cost.
        subset: Aggregate over this many members, drawn anew for each call.
        action_spec: Bounds to clip the next action to.
        target_noise: The standard deviation of the noise added to the next action, in half-ranges of ``action_spec``.
        noise_clip: The largest such noise, in the same unit.
        deterministic: Take a stochastic actor's action without exploration, instead of a sample.
        keys: Other names for the entries, as for :meth:`set_keys`.
    """

    @dataclass
    class _AcceptedKeys(Estimator._AcceptedKeys):
        action: Key = "action"
        state_action_value: Key = "state_action_value"

    lmbda: Tensor
    target_noise: Tensor
    noise_clip: Tensor
    low: Any
    high: Any
    deterministic = False
    aggregate = "min"

    _constants = ("low", "high")

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.0,
        temperature: Temperature | float | None = None,
        aggregate: Literal["min", "mean", "max"] = "min",
        subset: int | None = None,
        action_spec: Any = None,
        target_noise: float = 0.0,
        noise_clip: float = 0.5,
        deterministic: bool = False,
        keys: Keys | None = None,
    ) -> None:
        check_keyed("actor", actor)
        if subset is not None and subset < 1:
            raise ValueError(f"subset must be at least 1, not {subset}.")
        super().__init__(None, gamma=gamma, keys=keys)
        self.actor, self.critics, self.subset = actor, check_keyed("critics", critics), subset
        self.deterministic, self.aggregate = deterministic, aggregate
        self.temperature = as_temperature(temperature, device_of(self))
        self.register_coefficient("lmbda", lmbda, 0, 1)
        self.register_coefficient("target_noise", target_noise)
        self.register_coefficient("noise_clip", noise_clip)
        self.register_coefficient("gamma", gamma, 0, 1)  # Again, now that the networks tell the device.
        for name, bound in zip(
            ("low", "high"), (None, None) if action_spec is None else bounds(action_spec), strict=True
        ):
            self.register_buffer(name, None if bound is None else bound.to(self.lmbda.device))
        self._check_options()
        if temperature is not None:
            check_stochastic(actor, "ClippedDoubleQ with a temperature")

    def _check_options(self) -> None:
        if self.aggregate not in ("min", "mean", "max"):
            raise ValueError(f"aggregate must be 'min', 'mean' or 'max', not {self.aggregate!r}.")
        if self.is_nonzero("target_noise") and self.low is None:
            raise ValueError("target_noise is measured in half-ranges of the action, so it needs an action_spec.")
        if self.temperature is not None and self.is_nonzero("target_noise"):
            raise ValueError("Pass temperature or target_noise, not both: the noise would change the action's entropy.")

    def next_keys(self) -> list[Key]:
        written = getattr(self.actor, "out_keys", ())
        read = [key for key in self.critics.in_keys if key != self.tensor_keys.action and key not in written]
        return unique([*getattr(self.actor, "in_keys", ()), *read])

    def _smooth(self, action: Tensor) -> Tensor:
        if self.is_nonzero("target_noise"):
            noise = (torch.randn_like(action) * self.target_noise).clamp(-self.noise_clip, self.noise_clip)
            action = action + (noise * (self.high - self.low) / 2).to(action.dtype)
        return action if self.low is None else action.clamp(self.low.to(action.dtype), self.high.to(action.dtype))

    def next_action(self, following: TensorDictBase) -> tuple[Any, Tensor | None]:
        """The action that the critics value in ``following``, and its log-probability."""
        self._check_options()
        action, log_prob = act(self.actor, following, self.tensor_keys.action, deterministic=self.deterministic)
        return self._smooth(action), log_prob

    def soften(self, rows: Context, q: Tensor, log_prob: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """From each member's next value to their aggregate and, for a soft target, the entropy bonus."""
        if self.subset is not None:
            if self.subset > q.shape[-1]:
                raise ValueError(f"subset is {self.subset}, but the critics have only {q.shape[-1]} members.")
            q = q.index_select(-1, torch.rand(q.shape[-1], device=q.device).topk(self.subset).indices)
        q = aggregated(q, self.aggregate)
        if self.temperature is None:
            return q, None
        if log_prob is None:
            raise TypeError("ClippedDoubleQ with a temperature needs a stochastic actor, and this one is a point mass.")
        return q, -stop_gradient(self.temperature()) * rows.as_column("the actor's log-probability", log_prob, q)

    def _evaluate(self, rows: Context, following: TensorDictBase) -> tuple[Tensor, Tensor | None]:
        keys = self.tensor_keys
        if rows.supplied.target_params is not None:
            raise TypeError("ClippedDoubleQ holds its own target critics, and cannot use a TorchRL loss's parameters.")
        action, log_prob = self.next_action(following)
        result = call(self.critics, with_action(following, action, keys.action, self.critics))
        return self.soften(rows, member_values(rows, self.critics, result, keys.state_action_value), log_prob)

    def next_value(self, rows: Context, following: TensorDictBase | None = None) -> Tensor:
        q, bonus = self._evaluate(rows, self.successors(rows) if following is None else following)
        return q if bonus is None else q + bonus

    def bootstrap(self, rows: Context, q: Tensor, bonus: Tensor | None) -> Tensor:
        """The target, from the results of :meth:`soften`."""
        reward, terminated, gamma = self.transition(rows, q)
        if not self.is_nonzero("lmbda"):
            return one_step_return(reward, q if bonus is None else q + bonus, terminated=terminated, gamma=gamma)
        if bonus is not None:
            reward = one_step_return(reward, bonus, terminated=terminated, gamma=gamma)
        done, time = self.cuts(rows, q), len(rows.shape) - 1
        return lambda_return(reward, q, terminated=terminated, done=done, gamma=gamma, lmbda=self.lmbda, time_dim=time)

    def estimate(self, rows: Context) -> Tensor:
        if rows.supplied.values:
            return self.bootstrap(rows, super().next_value(rows), None)
        return self.bootstrap(rows, *self._evaluate(rows, self.successors(rows)))
