"""Models of what follows a state and an action."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import softplus

from rlloss.dynamics.windows import Window
from rlloss.functional.ranks import reduce_ranks
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import select
from rlloss.networks.distributions import Gaussian
from rlloss.networks.ensembles import EnsembleMLP
from rlloss.plumbing.calls import missing_input
from rlloss.plumbing.entries import fetch, put, stored_mask
from rlloss.plumbing.keys import Key, under_next

BOUND_PENALTY = 0.01


class Prediction(NamedTuple):
    """What each member of a :class:`Dynamics` model expects, in the data's own units."""

    #: A distribution over ``[*batch, members, state_size]``, or a tensor of that shape for a deterministic model.
    #: With a :class:`Window` it covers only the newest observation.
    next_state: Distribution | Tensor
    #: A distribution over ``[*batch, members, 1]``, if the model has a reward head.
    reward: Distribution | None = None
    #: The log-odds that the episode terminates, ``[*batch, members]``, if the model has that head.
    termination_logit: Tensor | None = None


class Scale(nn.Module):
    """A mean and a standard deviation for each column, which :meth:`fit` sets and training leaves alone."""

    mean: Tensor
    std: Tensor

    _constants = ("mean", "std")

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def fit(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Measure the finite rows of ``x`` that ``mask`` selects. A constant column keeps a ``std`` of 1."""
        x = widen(x.detach())
        kept = select(x.isfinite().all(-1), mask, False).reshape(-1)
        x = x.reshape(len(kept), -1)
        count = reduce_ranks(kept.sum()).clamp_min(1)
        mean = reduce_ranks(select(x, kept).sum(0)) / count
        std = (reduce_ranks(select(x - mean, kept).square().sum(0)) / count).sqrt()
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > 8 * torch.finfo(x.dtype).eps * mean.abs(), std, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Dynamics(TensorDictModuleBase):
    """A model of one step. Subclass it and write :meth:`predict` to use a simulator or a network of your own.

    Calling it on a batch writes the elites' mean prediction under ``"next"``.

    Args:
        state_size: The size of ``"observation"``; or the sizes of several entries by key, which are joined in that
            order into one state vector; or a :class:`Window`.
        action_size: The size of an action.
        members: How many predictions it makes for each row.
        elites: How many of the members rollouts and value gradients use; by default all.
        action_key: Where the batch holds the action.

    >>> class Integrator(Dynamics):
    ...     def predict(self, state, action):
    ...         return Prediction((state + action).unsqueeze(-2))
    >>> Integrator(1, 1).predict(torch.ones(1), torch.ones(1)).next_state
    tensor([[2.]])
    """

    #: Whether :meth:`predict` fills in these fields of its :class:`Prediction`.
    predicts_reward = False
    predicts_termination = False
    #: The indices of the members in use, ``[elites]``.
    elites: Tensor
    _constants = ("elites",)
    window: Window | None = None

    def __init__(
        self,
        state_size: int | Mapping[Key, int] | Window,
        action_size: int,
        *,
        members: int = 1,
        elites: int | None = None,
        action_key: Key = "action",
    ) -> None:
        super().__init__()
        elites = members if elites is None else elites
        if not 1 <= elites <= members:
            raise ValueError(f"elites must be between 1 and members, which is {members}, not {elites}.")
        if isinstance(state_size, Window):
            self.window, state_size = state_size, state_size.size
        sizes = dict(state_size) if isinstance(state_size, Mapping) else {"observation": state_size}
        self.state_keys, self.state_sizes = list(sizes), list(sizes.values())
        self.state_size, self.action_size, self.members = sum(self.state_sizes), action_size, members
        self.in_keys = [*self.state_keys, action_key]
        self.out_keys = [under_next(key) for key in self.state_keys]
        self.input_scale = Scale(self.state_size + action_size)
        self.change_scale = Scale(self.predicted_size)
        self.register_buffer("elites", torch.arange(elites))

    def predict(self, state: Tensor, action: Tensor) -> Prediction:
        """Every member's prediction for ``state``, ``[*batch, state_size]``, and ``action``."""
        raise NotImplementedError(f"{type(self).__name__} must implement predict(state, action).")

    @property
    def predicted_size(self) -> int:
        return self.state_size if self.window is None else self.window.observations

    def predicted(self, state: Tensor) -> Tensor:
        """The elements of a state that the model predicts: all, unless it is a :class:`Window`."""
        return state if self.window is None else state[..., self.window.predicted]

    def advance(self, state: Tensor, action: Tensor, predicted: Tensor, exogenous: Tensor | None = None) -> Tensor:
        """The whole next state, given its ``predicted`` elements and its exogenous values, which by default stay."""
        if self.window is None:
            return predicted
        exogenous = self.exogenous(state) if exogenous is None else exogenous
        return self.window.push(state, action, torch.cat([predicted, exogenous.to(predicted)], -1))

    def exogenous(self, state: Tensor) -> Tensor:
        return state[..., :0] if self.window is None else self.window.newest(state)[..., self.predicted_size :]

    def regularizer(self) -> Tensor | None:
        """What the likelihood loss adds for each member, ``[members]``, and leaves out of the reported metrics."""
        return None

    def vector(self, td: TensorDictBase, key: Key, size: int) -> Tensor:
        """The entry at ``key``, which must have ``size`` numbers in each row."""
        x = fetch(td, key)
        if x is None:
            raise missing_input(key, td, self)
        x = x.unsqueeze(-1) if size == 1 and x.ndim == td.ndim else x
        if x.ndim == td.ndim or x.shape[-1] != size:
            raise ValueError(f"{key!r} has shape {list(x.shape)}, and the model expects {size} numbers in each row.")
        return x

    def state(self, td: TensorDictBase, *, following: bool = False) -> Tensor:
        """The state vector of ``td``, or with ``following`` the one under ``"next"``."""
        keys = self.out_keys if following else self.state_keys
        parts = [self.vector(td, key, size) for key, size in zip(keys, self.state_sizes, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def action(self, td: TensorDictBase) -> Tensor:
        """The action of ``td``."""
        return self.vector(td, self.in_keys[-1], self.action_size)

    def entries(self, state: Tensor, *, following: bool = False) -> dict[Key, Tensor]:
        """The inverse of :meth:`state`."""
        keys = self.out_keys if following else self.state_keys
        return dict(zip(keys, (state,) if len(keys) == 1 else state.split(self.state_sizes, -1), strict=True))

    def standardize(self, td: TensorDictBase, *, mask_key: Key | None = "auto") -> None:
        """Take the inputs' and targets' means and standard deviations from the training set ``td``, before training.

        ``mask_key`` says which rows count, as a loss's ``loss_mask_key`` does.
        """
        state, mask = self.state(td), stored_mask(td, mask_key)
        self.input_scale.fit(torch.cat([state, self.action(td)], -1), mask)
        self.change_scale.fit(self.predicted(self.state(td, following=True) - state), mask)

    def choose_elites(self, held_out_loss: Tensor) -> None:
        """Use the members with the lowest ``held_out_loss``, ``[members]``, from now on. NaN ranks last."""
        if held_out_loss.shape != (self.members,):
            raise ValueError(
                f"choose_elites needs a loss for each of {self.members} members, not shape "
                f"{list(held_out_loss.shape)}. ModelLikelihoodLoss.member_nll(batch) gives them."
            )
        self.elites.copy_(held_out_loss.argsort(stable=True)[: len(self.elites)])

    def elite_mean(self, x: Tensor) -> Tensor:
        """The mean of ``x``, ``[*batch, members, size]``, over the elites."""
        if x.ndim < 2 or x.shape[-2] != self.members:
            raise ValueError(f"A prediction must be [*batch, {self.members} members, size], not {list(x.shape)}.")
        return x.squeeze(-2) if self.members == 1 else x.index_select(-2, self.elites).mean(-2)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        state, action = self.state(td), self.action(td)
        mean = self.elite_mean(mean_of(self.predict(state, action).next_state))
        for key, x in self.entries(self.advance(state, action, mean), following=True).items():
            put(td, key, x)
        return td


class GaussianDynamics(Dynamics):
    """An ensemble of diagonal Gaussians over the next state, with one batched matrix multiplication per layer.

    The network reads standardised inputs and predicts the standardised change of state; call :meth:`standardize`
    before training. Its log-variance ``v`` is bounded softly, in those standardised units::

        v <- high - softplus(high - v),    v <- low + softplus(v - low),    sigma = exp(v / 2)

    Args:
        state_size: As for :class:`Dynamics`.
        action_size: The size of an action.
        members: How many independently initialised networks there are.
        elites: How many of them are used; by default five in seven.
        hidden: The widths of each member's layers.
        activation: Builds the activation between them.
        backbone: The kind of network: anything that is built and called as :class:`EnsembleMLP` is.
        reward: Add a Gaussian reward head.
        termination: Add a Bernoulli termination head.
        residual: Predict the change of state; otherwise the next state itself.
        learn_bounds: Train ``low`` and ``high``, which start at -10 and 0.5, under a penalty on their distance.
        action_key: Where the batch holds the action.

    >>> model = GaussianDynamics(3, 1, members=7, hidden=(16,))
    >>> model.predict(torch.zeros(5, 3), torch.zeros(5, 1)).next_state.mean.shape, len(model.elites)
    (torch.Size([5, 7, 3]), 5)
    """

    low: Tensor
    high: Tensor

    def __init__(
        self,
        state_size: int | Mapping[Key, int] | Window,
        action_size: int,
        *,
        members: int = 7,
        elites: int | None = None,
        hidden: Sequence[int] = (200, 200, 200, 200),
        activation: Callable[[], nn.Module] = nn.SiLU,
        backbone: Callable[..., nn.Module] = EnsembleMLP,
        reward: bool = False,
        termination: bool = False,
        residual: bool = True,
        learn_bounds: bool = True,
        action_key: Key = "action",
    ) -> None:
        elites = max(1, round(members * 5 / 7)) if elites is None else elites
        super().__init__(state_size, action_size, members=members, elites=elites, action_key=action_key)
        self.predicts_reward, self.predicts_termination = reward, termination
        self.residual, self.learn_bounds = residual, learn_bounds
        size = self.predicted_size + reward
        self.network = backbone(
            self.state_size + action_size, 2 * size + termination, members=members, hidden=hidden, activation=activation
        )
        self.reward_scale = Scale(1)
        for name, start in (("low", -10.0), ("high", 0.5)):
            bound = torch.full((members, size), start)
            if learn_bounds:
                self.register_parameter(name, nn.Parameter(bound))
            else:
                self.register_buffer(name, bound)

    def standardize(self, td: TensorDictBase, *, reward_key: Key = "reward", mask_key: Key | None = "auto") -> None:
        """As for :class:`Dynamics`, and for the reward too if the model predicts it."""
        super().standardize(td, mask_key=mask_key)
        if self.predicts_reward:
            self.reward_scale.fit(self.vector(td, under_next(reward_key), 1), stored_mask(td, mask_key))

    def regularizer(self) -> Tensor | None:
        return BOUND_PENALTY * (self.high - self.low).sum(-1) if self.learn_bounds else None

    def predict(self, state: Tensor, action: Tensor) -> Prediction:
        inputs = self.input_scale(torch.cat([state, action], -1))
        # Widened first: in half precision a small change would vanish beside the state.
        outputs = widen(self.network(inputs.to(self.high.dtype)))
        n, size = self.predicted_size, self.high.shape[-1]
        mean, log_var = outputs[..., :size], outputs[..., size : 2 * size]
        log_var = self.high - softplus(self.high - log_var)
        std = ((self.low + softplus(log_var - self.low)) / 2).exp()
        reward = None
        if self.predicts_reward:
            scale = self.reward_scale
            reward = Gaussian(mean[..., n:] * scale.std + scale.mean, std[..., n:] * scale.std)
            mean, std = mean[..., :n], std[..., :n]
        if self.residual:
            origin, unit = self.predicted(state).unsqueeze(-2) + self.change_scale.mean, self.change_scale.std
        else:
            origin, unit = (self.predicted(x[: self.state_size]) for x in (self.input_scale.mean, self.input_scale.std))
        logit = outputs[..., -1] if self.predicts_termination else None
        return Prediction(Gaussian(mean * unit + origin, std * unit), reward, logit)


def check_dynamics(model: Any) -> None:
    if not isinstance(model, Dynamics):
        raise TypeError(
            f"model must be a rlloss.modules.Dynamics, such as GaussianDynamics, not a {type(model).__name__}. "
            "To use a model of your own, subclass Dynamics and write predict(state, action)."
        )


def mean_of(prediction: Distribution | Tensor) -> Tensor:
    return prediction if isinstance(prediction, Tensor) else prediction.mean
