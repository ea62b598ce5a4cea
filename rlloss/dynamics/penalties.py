"""Lower the reward of model transitions where the model is unsure."""

from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import Transform

from rlloss.dynamics.models import Dynamics, check_dynamics, mean_of
from rlloss.dynamics.rollouts import FROM_MODEL
from rlloss.dynamics.transition_filter import TransitionFilter
from rlloss.dynamics.transitions import draw_elites, draw_states
from rlloss.functional.shapes import as_flag, pad_right, widen
from rlloss.plumbing.coefficients import check_range
from rlloss.plumbing.entries import fetch, scratch
from rlloss.plumbing.freezing import frozen
from rlloss.plumbing.keys import Key, missing_key, under_next

UncertaintyKind: TypeAlias = Literal["aleatoric", "disagreement", "ensemble-std", "filter", "filter-std"]

RAW_REWARD, PENALTY = ("next", "raw_reward"), ("next", "penalty")


class ModelUncertainty(nn.Module):
    """``u(s, a) >= 0`` for each row of a batch, ``[*batch]``, without gradient.

    Member ``m`` predicts the next state as ``mu_m`` with standard deviation ``sigma_m``, and norms are over the state.

    ================  =============================================================================
    ``kind``          ``u``
    ================  =============================================================================
    ``aleatoric``     ``max_m norm(sigma_m)``
    ``disagreement``  ``max_m norm(mu_m - mean_k mu_k)``
    ``ensemble-std``  the root mean square, over dimensions, of the standard deviation of ``mu_m``
    ``filter``        ``1 - D(s, a, s')`` for one ``s'`` drawn from the elites
    ``filter-std``    the standard deviation of ``D`` over ``draws`` such ``s'``
    ================  =============================================================================

    Standard deviations are those of a population. The last two kinds need a trained ``transition_filter``, whose
    output is ``D``. With ``with_reward``, the aleatoric norm also covers the standard deviation of the model's reward
    head, if it has one, as MOPO's does.
    """

    with_reward = False

    def __init__(
        self,
        model: Dynamics,
        kind: UncertaintyKind = "aleatoric",
        *,
        transition_filter: TransitionFilter | None = None,
        draws: int = 20,
        with_reward: bool = False,
    ) -> None:
        super().__init__()
        check_dynamics(model)
        if kind not in get_args(UncertaintyKind):
            raise ValueError(f"kind must be one of {list(get_args(UncertaintyKind))}, not {kind!r}.")
        if kind.startswith("filter") != (transition_filter is not None):
            raise ValueError(
                f"Pass a transition_filter for the kinds 'filter' and 'filter-std' only; kind is {kind!r}."
            )
        if draws < 2:
            raise ValueError(f"draws must be at least 2 to give a standard deviation, not {draws}.")
        self.model, self.kind, self.transition_filter, self.draws = model, kind, transition_filter, draws
        self.with_reward = with_reward

    @torch.no_grad()
    def forward(self, td: TensorDictBase) -> Tensor:
        state, action = self.model.state(td), self.model.action(td)
        dist, reward, _ = frozen(self.model).predict(state, action)
        if self.transition_filter is not None:
            draws = 1 if self.kind == "filter" else self.draws
            next_states = draw_states(dist, draw_elites(self.model, *state.shape[:-1], draws))
            state, action = (x.unsqueeze(-2).expand(*x.shape[:-1], draws, -1) for x in (state, action))
            score = self.transition_filter(state, action, next_states)
            return 1 - score.squeeze(-1) if self.kind == "filter" else score.std(-1, correction=0)
        if self.kind == "aleatoric":
            if isinstance(dist, Tensor):
                raise TypeError("The aleatoric uncertainty needs a model that predicts a distribution, not a tensor.")
            variance = dist.variance.sum(-1) + (
                reward.variance.sum(-1) if self.with_reward and reward is not None else 0
            )
            return variance.amax(-1).sqrt()
        mean = mean_of(dist)
        spread = (mean - mean.mean(-2, keepdim=True)).square()
        return (spread.sum(-1).amax(-1) if self.kind == "disagreement" else spread.mean((-2, -1))).sqrt()


class UncertaintyPenalty(Transform):
    """A replay buffer transform that gives sampled model rows the reward ``r - weight * u``.

    Rows whose ``from_model`` is false keep their reward. It writes ``("next", "raw_reward")`` and
    ``("next", "penalty")`` too, and starts from the raw reward where there is one, so it is never subtracted twice.
    The stored rows stay as they are: a new ``weight`` holds from the next sample on.

    Args:
        uncertainty: Gives ``u``, ``[*batch]``, for a batch: a :class:`ModelUncertainty`, or any such function.
        weight: The penalty's weight, beta.
        reward_key: The reward's name under ``"next"``.
    """

    def __init__(
        self, uncertainty: Callable[[TensorDictBase], Tensor], *, weight: float, reward_key: Key = "reward"
    ) -> None:
        if not callable(uncertainty):
            raise TypeError(
                f"uncertainty must be callable, such as ModelUncertainty(model, kind), not {uncertainty!r}."
            )
        super().__init__()
        self.weight, self.reward_key = check_range("weight", weight), reward_key
        # Not a submodule: a buffer puts its transforms in evaluation mode, and the model belongs to whoever trains it.
        self.__dict__["uncertainty"] = uncertainty

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        key = under_next(self.reward_key)
        from_model, reward = fetch(tensordict, FROM_MODEL), fetch(tensordict, RAW_REWARD)
        if from_model is None:
            advice = (
                "ModelRollout and MixedReplayBuffer write it; without it, model rows cannot be told from real ones."
            )
            raise missing_key(FROM_MODEL, tensordict, advice)
        if reward is None and (reward := fetch(tensordict, key)) is None:
            raise missing_key(key, tensordict, "Name it with reward_key.")
        with torch.no_grad():
            u = self.uncertainty(tensordict)
        if u.shape not in (tensordict.shape, (*tensordict.shape, 1)):
            raise ValueError(
                f"The uncertainty has shape {list(u.shape)}, not one number per row, {list(tensordict.shape)}."
            )
        u = torch.where(as_flag(from_model).reshape(tensordict.shape), u.detach().reshape(tensordict.shape), 0.0)
        penalty = pad_right(self.weight * u, reward.ndim).expand_as(reward).to(widen(reward).dtype)
        return scratch(tensordict, {key: reward - penalty, RAW_REWARD: reward, PENALTY: penalty})
