"""Estimators that bootstrap from the values of discrete actions."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import DistributionalQValueModule

from rlloss.batch.context import Context
from rlloss.core.action_values import CriticKeys, action_probabilities, by_member, by_outcome, legal_actions
from rlloss.core.estimator import Estimator
from rlloss.functional.distributional import project
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.returns import lambda_return, one_step_return
from rlloss.networks.categorical_critic import check_support
from rlloss.networks.policies import check_stochastic
from rlloss.networks.temperature import Temperature, as_temperature
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.freezing import frozen
from rlloss.plumbing.keys import Key, Keys, under_next, unique


class _OverActions(Estimator):
    @dataclass
    class _AcceptedKeys(Estimator._AcceptedKeys, CriticKeys):
        pass

    lmbda: Tensor

    def __init__(self, networks: dict[str, nn.Module | None], gamma: float, lmbda: float, keys: Keys | None) -> None:
        super().__init__(None, gamma=gamma, keys=keys)
        for name, network in networks.items():
            setattr(self, name, None if network is None else check_keyed(name, network))
        self.register_coefficient("gamma", gamma, 0, 1)  # Again, now that the networks tell the device.
        self.register_coefficient("lmbda", lmbda, 0, 1)

    def next_keys(self) -> list[Key]:
        return unique(key for network in self.children() for key in getattr(network, "in_keys", ()))

    def evaluate(self, following: Context) -> tuple[Tensor, Tensor | None]:
        """The value of each state in ``following``, and what it earns besides, such as entropy."""
        raise NotImplementedError

    def _next(self, ctx: Context, following: TensorDictBase | None) -> tuple[Tensor, Tensor | None]:
        if ctx.supplied.values:
            return ctx.column(under_next(self.tensor_keys.value)), None
        return self.evaluate(ctx.over(self.successors(ctx) if following is None else following))

    def next_value(self, rows: Context, following: TensorDictBase | None = None) -> Tensor:
        value, bonus = self._next(rows, following)
        return value if bonus is None else value + bonus

    def estimate(self, rows: Context) -> Tensor:
        return self.bootstrap(rows, *self._next(rows, None))

    def bootstrap(self, rows: Context, value: Tensor, bonus: Tensor | None) -> Tensor:
        """The target, from the results of :meth:`evaluate`."""
        reward, terminated, gamma = self.transition(rows, value)
        if bonus is not None:
            reward = one_step_return(reward, bonus, terminated=terminated, gamma=gamma)
        if not self.is_nonzero("lmbda"):
            return one_step_return(reward, value, terminated=terminated, gamma=gamma)
        done, time = self.cuts(rows, value), len(rows.shape) - 1
        return lambda_return(
            reward, value, terminated=terminated, done=done, gamma=gamma, lmbda=self.lmbda, time_dim=time
        )


class DoubleQ(_OverActions):
    """Bootstrap from what ``target`` makes of the best legal action according to ``q``::

        V(next) = target(next)[argmax q(next)]

    Both write ``action_value``, as TorchRL's ``QValueActor`` does. Of an ensemble, the smallest member counts. An
    ``action_mask`` under ``"next"`` is followed if there is one.

    Args:
        q: Picks the next action. With ``None``, ``target`` picks, as in plain DQN.
        target: Values it, usually a :class:`~rlloss.Target` of ``q``.
        gamma: The discount factor.
        lmbda: Above 0, blend in the following rows' rewards, which is Peng's Q(lambda).
    """

    q: Any
    target: Any

    def __init__(
        self,
        q: nn.Module | None,
        target: nn.Module,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.0,
        keys: Keys | None = None,
    ) -> None:
        super().__init__({"q": q, "target": target}, gamma, lmbda, keys)

    def outcomes(self, ctx: Context, network: Any) -> Tensor:
        """What ``network`` expects of each action, ``[*batch, *agents, actions, K]``."""
        return by_member(ctx, network, self.tensor_keys.action_value).amin(-2).unsqueeze(-1)

    def means(self, outcomes: Tensor) -> Tensor:
        """The value of each action, from its outcomes."""
        return outcomes.mean(-1)

    def evaluate(self, following: Context) -> tuple[Tensor, Tensor | None]:
        outcomes = self.outcomes(following, self.target)
        with torch.no_grad():
            # A context of its own, so that this pass keeps no graph and moves no statistic.
            picking = outcomes if self.q is None else self.outcomes(following.over(following.batch), frozen(self.q))
            values = self.means(picking)
            legal = legal_actions(following, values, self.tensor_keys.action_mask)
            best = stop_gradient(values.masked_fill(~legal, -torch.inf).argmax(-1))
        return outcomes.take_along_dim(best[..., None, None], -2).squeeze(-2), None


class QuantileDoubleQ(DoubleQ):
    """:class:`DoubleQ` for QR-DQN: ``action_value`` holds ``[*batch, actions, K]`` quantiles, and the target ``K``."""

    def __init__(
        self, q: nn.Module | None, target: nn.Module, *, gamma: float = 0.99, keys: Keys | None = None
    ) -> None:
        super().__init__(q, target, gamma=gamma, keys=keys)
        self.register_coefficient("lmbda", 0, 0, 0)  # A blend of quantiles is not the quantile of a blend.

    def outcomes(self, ctx: Context, network: Any) -> Tensor:
        return by_outcome(ctx, network, self.tensor_keys.action_value)


class CategoricalDoubleQ(QuantileDoubleQ):
    """:class:`DoubleQ` for C51: ``action_value`` holds ``[*batch, actions, K]`` logits over the increasing ``support``.

    TorchRL's ``DistributionalQValueActor``, which writes ``[*batch, K, actions]``, is read as such. The target is the
    distribution of ``reward + gamma * return``, projected onto that support.
    """

    support: Tensor

    def __init__(
        self, q: nn.Module | None, target: nn.Module, support: Tensor, *, gamma: float = 0.99, keys: Keys | None = None
    ) -> None:
        super().__init__(q, target, gamma=gamma, keys=keys)
        check_support(support)
        for theirs in (m.support for m in target.modules() if isinstance(m, DistributionalQValueModule)):
            if theirs.shape != support.shape or not torch.allclose(theirs.cpu().float(), support.cpu().float()):
                raise ValueError("The DistributionalQValueActor acts on another support than this. Give both the same.")
        self.register_buffer("support", support.to(self.gamma.device, copy=True))

    def outcomes(self, ctx: Context, network: Any) -> Tensor:
        logits = super().outcomes(ctx, network)
        if logits.shape[-1] != len(self.support):
            raise ValueError(
                f"The network writes {list(logits.shape)}, and its last size must be the support's {len(self.support)}."
            )
        return logits.softmax(-1)

    def means(self, outcomes: Tensor) -> Tensor:
        return (outcomes * self.support).sum(-1)

    def estimate(self, rows: Context) -> Tensor:
        probs = self.next_value(rows)
        reward, terminated, gamma = self.transition(rows, probs)
        atoms = one_step_return(
            reward, self.support.to(probs.dtype).expand_as(probs), terminated=terminated, gamma=gamma
        )
        return project(atoms, probs, self.support)


class ExpectedQ(_OverActions):
    """Bootstrap from the expectation over a discrete actor's legal actions, in closed form::

        V(next) = sum_a pi(a | next) * (min_i Q_i(next, a) - alpha * log pi(a | next))

    Args:
        actor: An actor with a categorical distribution.
        critics: They write ``action_value``; usually a ``Target`` of an ``Ensemble``.
        gamma: The discount factor.
        lmbda: As for :class:`~rlloss.ClippedDoubleQ`.
        temperature: Adds the entropy term.
    """

    actor: Any
    critics: Any

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.0,
        temperature: Temperature | float | None = None,
        keys: Keys | None = None,
    ) -> None:
        check_stochastic(actor, "ExpectedQ")
        super().__init__({"actor": actor, "critics": critics}, gamma, lmbda, keys)
        self.temperature = as_temperature(temperature, device_of(self))

    def evaluate(self, following: Context) -> tuple[Tensor, Tensor | None]:
        probs, log_probs, legal = action_probabilities(following, self.actor, self.tensor_keys.action_mask)
        q = by_member(following, self.critics, self.tensor_keys.action_value).amin(-2)
        value = (probs * q.where(legal, 0.0)).sum(-1, keepdim=True)
        if self.temperature is None:
            return value, None
        return value, -stop_gradient(self.temperature()) * (probs * log_probs).sum(-1, keepdim=True)
