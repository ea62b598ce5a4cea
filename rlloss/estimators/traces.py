"""Multi-step estimators that correct for another policy having acted."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.action_values import CriticKeys, action_probabilities, by_member, is_discrete, member_values, q_values
from rlloss.core.estimator import Estimator
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.returns import one_step_return
from rlloss.functional.scan import discounted_scan
from rlloss.networks.policies import check_stochastic, stored_action_keys
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.keys import Key, Keys, unique


def _log_ratio(ctx: Context, actor: Any, keys: Any, like: Tensor) -> Tensor:
    log_ratio = ctx.log_ratio(actor, keys.action, keys.sample_log_prob).detach().unsqueeze(-1)
    return stop_gradient(ctx.as_column("the likelihood ratio", log_ratio, like))


class VTrace(Estimator):
    """IMPALA's V-trace. With ``rho = min(rho_max, ratio)`` and ``c = lmbda * min(c_max, ratio)``::

        v[t] - V[t] = rho[t] * (r[t] + gamma * V(next) - V[t]) + gamma * c[t] * (v[t + 1] - V[t + 1])
        advantage[t] = rho[t] * (r[t] + gamma * v[t + 1] - V[t])

    At a cut, ``v[t + 1]`` is the row's own next value. Calling it writes ``advantage``, ``value_target`` and
    ``state_value``. It reads ``action`` and the ``action_log_prob`` of the policy that acted.
    """

    @dataclass
    class _AcceptedKeys(Estimator._AcceptedKeys):
        action: Key = "action"

    lmbda: Tensor
    rho_max: Tensor
    c_max: Tensor

    def __init__(
        self,
        value: nn.Module,
        actor: nn.Module,
        *,
        gamma: float = 0.99,
        lmbda: float = 1.0,
        rho_max: float = 1.0,
        c_max: float = 1.0,
        keys: Keys | None = None,
    ) -> None:
        check_keyed("value", value)
        super().__init__(value, gamma=gamma, keys=keys)
        self.actor = check_stochastic(actor, "VTrace")
        self.register_coefficient("lmbda", lmbda, 0, 1)
        self.register_coefficient("rho_max", rho_max)
        self.register_coefficient("c_max", c_max)

    @property
    def in_keys(self) -> list[Key]:
        stored = stored_action_keys(self.actor, self.tensor_keys.action, self.tensor_keys.sample_log_prob)
        return unique([*self.value.in_keys, *self.actor.in_keys, *stored, *super().in_keys])

    @property
    def out_keys(self) -> list[Key]:
        return [self.tensor_keys.advantage, self.tensor_keys.value_target, self.tensor_keys.value]

    def _trace(self, ctx: Context) -> dict[Key, Tensor]:
        keys, time = self.tensor_keys, len(ctx.shape) - 1
        value, following = ctx.value_of(self.value, ctx.run(self.value), keys.value), self.next_value(ctx)
        reward, terminated, gamma = self.transition(ctx, value)
        cuts, ratio = self.cuts(ctx, value), _log_ratio(ctx, self.actor, keys, value).exp()
        rho, c = ratio.clamp(max=self.rho_max), self.lmbda * ratio.clamp(max=self.c_max)
        error = one_step_return(reward, following, terminated=terminated, gamma=gamma) - value
        target = value + discounted_scan(rho * error, (gamma * c).where(~cuts, 0.0), time_dim=time)
        ahead = torch.where(cuts, following, target.roll(-1, time))
        advantage = rho * (one_step_return(reward, ahead, terminated=terminated, gamma=gamma) - value)
        return {keys.advantage: advantage, keys.value_target: target, keys.value: value}

    def outputs(self, rows: Context) -> dict[Key, Tensor]:
        return rows.once(self._trace, rows)

    def estimate(self, rows: Context) -> Tensor:
        return self.outputs(rows)[self.tensor_keys.value_target]


class Retrace(Estimator):
    """Retrace, a target for action values. With ``c = lmbda * min(1, ratio)``::

        G[t] = r[t] + gamma * (E_pi Q(next, .) + c[t + 1] * (G[t + 1] - Q(s[t + 1], a[t + 1])))

    ``Q`` is the smallest of the ``critics``, usually a ``Target``. The expectation is exact for discrete actions, and
    from one sample for continuous ones. It reads ``action`` and the ``action_log_prob`` of the policy that acted.
    """

    @dataclass
    class _AcceptedKeys(Estimator._AcceptedKeys, CriticKeys):
        pass

    lmbda: Tensor

    def __init__(
        self, actor: nn.Module, critics: nn.Module, *, gamma: float = 0.99, lmbda: float = 1.0, keys: Keys | None = None
    ) -> None:
        super().__init__(None, gamma=gamma, keys=keys)
        self.actor, self.critics = check_stochastic(actor, "Retrace"), check_keyed("critics", critics)
        self.register_coefficient("gamma", gamma, 0, 1)  # Again, now that the networks tell the device.
        self.register_coefficient("lmbda", lmbda, 0, 1)

    def next_keys(self) -> list[Key]:
        return unique(key for key in (*self.actor.in_keys, *self.critics.in_keys) if key != self.tensor_keys.action)

    @property
    def in_keys(self) -> list[Key]:
        return unique([*self.next_keys(), self.tensor_keys.action, self.tensor_keys.sample_log_prob, *super().in_keys])

    def next_value(self, rows: Context, following: TensorDictBase | None = None) -> Tensor:
        keys, after = self.tensor_keys, rows.over(self.successors(rows) if following is None else following)
        if not is_discrete(self.critics, keys, rows):
            result = after.run(self.critics, {keys.action: after.sample(self.actor)[0]})
            return member_values(after, self.critics, result, keys.state_action_value).amin(-1, True)
        probs, _, legal = action_probabilities(after, self.actor, keys.action_mask)
        return (probs * by_member(after, self.critics, keys.action_value).amin(-2).where(legal, 0.0)).sum(-1, True)

    def estimate(self, rows: Context) -> Tensor:
        expected, time = self.next_value(rows), len(rows.shape) - 1
        reward, terminated, gamma = self.transition(rows, expected)
        c = self.lmbda * _log_ratio(rows, self.actor, self.tensor_keys, expected).clamp(max=0).exp()
        taken, cuts = q_values(rows, self.critics, self.tensor_keys).amin(-1, True), self.cuts(rows, expected)
        c, taken = (x.roll(-1, time).where(~cuts, 0.0) for x in (c, taken))
        own = one_step_return(reward, expected - c * taken, terminated=terminated, gamma=gamma)
        return discounted_scan(own, gamma * c, time_dim=time)
