"""Ready actors around a plain network, with quick distributions. Any ``ProbabilisticActor`` works in their place."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, dispatch
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent

from rlloss.functional.shapes import as_flag, check_same_shape, widen
from rlloss.networks.distributions import Gaussian, TanhGaussian
from rlloss.networks.policies import bounds, check_room, log_prob_key
from rlloss.plumbing.calls import read_inputs, run_network
from rlloss.plumbing.devices import device_of, on_device
from rlloss.plumbing.entries import put
from rlloss.plumbing.keys import Key


class _Actor(TensorDictModuleBase):
    _constants = ("low", "high")

    def __init__(self, network: nn.Module, in_keys: Sequence[Key], out_keys: Sequence[Key]) -> None:
        super().__init__()
        self.network = network
        self.in_keys = [in_keys] if isinstance(in_keys, str) else list(in_keys)
        self.out_keys = list(out_keys)

    def _register_bounds(self, action_spec: Any) -> None:
        for name, bound in zip(("low", "high"), bounds(action_spec), strict=True):
            self.register_buffer(name, bound.to(device_of(self.network)))

    def _evaluate(self, td: TensorDictBase) -> Tensor:
        return run_network(self.network, read_inputs(self, td, self.in_keys), self.in_keys)


class _StochasticActor(_Actor):
    """Writes an action and its log-probability. It samples, unless the exploration type says otherwise."""

    def __init__(self, network: nn.Module, in_keys: Sequence[Key], action_key: Key) -> None:
        super().__init__(network, in_keys, [action_key, log_prob_key(action_key)])
        # TorchRL's own losses find an actor's keys under these names.
        self.dist_sample_keys, self.log_prob_keys = self.out_keys[:1], self.out_keys[1:]

    def get_dist(self, td: TensorDictBase) -> Distribution:
        raise NotImplementedError

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        dist: Any = self.get_dist(tensordict)
        if interaction_type() in (None, InteractionType.RANDOM):
            action = dist.rsample() if dist.has_rsample else dist.sample()
        else:
            action = dist.deterministic_sample if dist.has_rsample else dist.mode
        put(tensordict, self.out_keys_source[0], action)
        put(tensordict, self.out_keys_source[1], dist.log_prob(action))
        return tensordict


class TanhGaussianActor(_StochasticActor):
    """SAC's actor. ``network`` returns the means, then the log standard deviations, clamped to [-20, 2].

    >>> from tensordict import TensorDict
    >>> from torchrl.data import Bounded
    >>> actor = TanhGaussianActor(nn.Linear(3, 2), Bounded(-2.0, 2.0, (1,)))
    >>> sorted(actor(TensorDict(observation=torch.zeros(3))).keys())
    ['action', 'action_log_prob', 'observation']
    """

    def __init__(
        self,
        network: nn.Module,
        action_spec: Any,
        *,
        in_keys: Sequence[Key] = ("observation",),
        action_key: Key = "action",
    ) -> None:
        super().__init__(network, in_keys, action_key)
        self._register_bounds(action_spec)
        check_room(self.low, self.high)

    def get_dist(self, td: TensorDictBase) -> TanhGaussian:
        features = self._evaluate(td)
        size = self.low.shape[-1]
        if features.shape[-1] != 2 * size:
            raise ValueError(
                f"The network must return {size} means and {size} log standard deviations, not {features.shape[-1]}."
            )
        loc, log_scale = features.chunk(2, -1)
        return TanhGaussian(loc, log_scale.clamp(-20, 2).exp(), self.low, self.high)


class GaussianActor(_StochasticActor):
    """The usual on-policy actor: ``network`` returns the means, and ``log_std`` is a free parameter.

    Its actions are unbounded, so let the environment clip them.
    """

    def __init__(
        self,
        network: nn.Module,
        action_size: int,
        *,
        log_std: float = 0.0,
        in_keys: Sequence[Key] = ("observation",),
        action_key: Key = "action",
    ) -> None:
        super().__init__(network, in_keys, action_key)
        self.log_std = nn.Parameter(torch.full((action_size,), float(log_std), device=device_of(network)))

    def get_dist(self, td: TensorDictBase) -> Gaussian:
        return Gaussian(self._evaluate(td), self.log_std.exp())


class CategoricalActor(_StochasticActor):
    """A discrete actor: ``network`` returns logits, and the action is an index.

    With a ``mask_key``, usually ``"action_mask"``, it chooses only among the actions that this entry allows.
    """

    mask_key: Key | None = None

    def __init__(
        self,
        network: nn.Module,
        *,
        in_keys: Sequence[Key] = ("observation",),
        action_key: Key = "action",
        mask_key: Key | None = None,
    ) -> None:
        super().__init__(network, in_keys, action_key)
        if mask_key is not None:
            self.in_keys, self.mask_key = [*self.in_keys, mask_key], mask_key

    def get_dist(self, td: TensorDictBase) -> Categorical:
        if self.mask_key is None:
            return Categorical(logits=widen(self._evaluate(td)), validate_args=False)
        *inputs, allowed = read_inputs(self, td, self.in_keys)
        logits = widen(run_network(self.network, inputs, self.in_keys))
        check_same_shape(**{"The network's result": logits, repr(self.mask_key): allowed})
        return Categorical(logits=logits.masked_fill(~as_flag(allowed), -torch.inf), validate_args=False)


class MultiCategoricalActor(CategoricalActor):
    """A multi-discrete actor: ``network`` returns ``factors[i]`` logits for each element, one after another.

    The action is a vector of indices, with one log-probability. A mask is laid out as the logits are.
    """

    def __init__(
        self,
        network: nn.Module,
        factors: Sequence[int],
        *,
        in_keys: Sequence[Key] = ("observation",),
        action_key: Key = "action",
        mask_key: Key | None = None,
    ) -> None:
        super().__init__(network, in_keys=in_keys, action_key=action_key, mask_key=mask_key)
        self.factors = tuple(factors)

    def get_dist(self, td: TensorDictBase) -> Independent:  # type: ignore[override]
        rows = [
            nn.functional.pad(x, (0, max(self.factors) - x.shape[-1]), value=-torch.inf)
            for x in super().get_dist(td).logits.split(self.factors, -1)
        ]
        return Independent(Categorical(logits=torch.stack(rows, -2), validate_args=False), 1, validate_args=False)


class DeterministicActor(_Actor):
    """TD3's actor: the output of ``network``, squashed into the action bounds by a tanh."""

    def __init__(
        self,
        network: nn.Module,
        action_spec: Any,
        *,
        in_keys: Sequence[Key] = ("observation",),
        action_key: Key = "action",
    ) -> None:
        super().__init__(network, in_keys, [action_key])
        self._register_bounds(action_spec)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        unit = self._evaluate(tensordict).tanh()
        low, high = on_device(self.low, unit.device), on_device(self.high, unit.device)
        put(tensordict, self.out_keys_source[0], torch.addcmul(high + low, unit, high - low) / 2)
        return tensordict
