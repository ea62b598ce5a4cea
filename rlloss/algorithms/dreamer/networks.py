"""DreamerV3's layers, scalar heads and actor."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, dispatch
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torchrl.modules import OneHotCategorical

from rlloss.algorithms.dreamer.action_codes import ActionCode
from rlloss.functional.categorical import mixed_softmax
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.rms_norm import rms_norm
from rlloss.functional.shapes import widen
from rlloss.functional.two_hot import (
    symexp,
    symlog,
    symmetric_bins,
    symmetric_mean,
    two_hot_cross_entropy,
    weighted_sum,
)
from rlloss.networks.distributions import Gaussian
from rlloss.plumbing.calls import read_inputs, run_network
from rlloss.plumbing.coefficients import Tunable, check_range
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.entries import put
from rlloss.plumbing.keys import Key

Version: TypeAlias = Literal["2023", "2025"]

LATENT = "latent"


def check_version(version: Any) -> None:
    if version not in ("2023", "2025"):
        raise ValueError(f"version must be '2023', the first release, or '2025', the current one, not {version!r}.")


def initialize(weight: Tensor, inputs: int, scale: float = 1.0) -> None:
    """A normal truncated at two standard deviations, with variance ``scale**2 / inputs``."""
    with torch.no_grad():
        nn.init.trunc_normal_(weight).mul_(scale * 1.1368 / inputs**0.5)


def linear(inputs: int, outputs: int, *, bias: bool = True, scale: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    initialize(layer.weight, inputs, scale)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class _RMSNorm(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, 1e-4)


def norm(size: int, version: Version) -> nn.Module:
    return nn.LayerNorm(size, eps=1e-3) if version == "2023" else _RMSNorm(size)


def hidden_layer(inputs: int, outputs: int, version: Version) -> list[nn.Module]:
    # LayerNorm has a bias of its own.
    return [linear(inputs, outputs, bias=version != "2023"), norm(outputs, version), nn.SiLU()]


class DreamerMLP(nn.Module):
    """``depth`` hidden layers (linear, normalisation, SiLU), then a linear output unless ``outputs`` is ``None``.

    TorchRL's ``DreamerV3MLP`` has no LayerNorm, and rounds to float32 inside a float64 network.

    Args:
        inputs: The size of the inputs, which are joined along their last dimension.
        outputs: The size of the output.
        width: The size of each hidden layer.
        depth: The number of hidden layers.
        output_scale: Multiplies the output layer's initial weights. Use 0 for the reward head and the critic.
        version: ``"2023"`` normalises with LayerNorm, and ``"2025"`` with RMSNorm.

    >>> DreamerMLP(3, 2, width=8, output_scale=0.0)(torch.ones(3)).abs().tolist()
    [0.0, 0.0]
    """

    def __init__(
        self,
        inputs: int,
        outputs: int | None,
        *,
        width: int = 512,
        depth: int = 2,
        output_scale: float = 1.0,
        version: Version = "2023",
    ) -> None:
        super().__init__()
        check_version(version)
        layers = []
        for _ in range(depth):
            layers += hidden_layer(inputs, width, version)
            inputs = width
        if outputs is not None:
            layers.append(linear(inputs, outputs, scale=output_scale))
        self.layers = nn.Sequential(*layers)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layers(inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1))


class _Head(Tunable, TensorDictModuleBase):
    def __init__(self, network: nn.Module, size: int, in_keys: Sequence[Key], out_key: Key) -> None:
        super().__init__()
        self.network, self.size = network, size
        self.in_keys = [in_keys] if isinstance(in_keys, str) else list(in_keys)
        self.out_keys = [out_key]

    def outputs(self, td: TensorDictBase) -> Tensor:
        """What the network returns, in at least float32."""
        outputs = run_network(self.network, read_inputs(self, td, self.in_keys), self.in_keys)
        if outputs.shape[-1] != self.size:
            raise ValueError(
                f"The network of this {type(self).__name__} must return {self.size} numbers, not {outputs.shape[-1]}."
            )
        return widen(outputs)


class ScalarHead(_Head):
    """Predicts one number and knows its own regression loss. Calling it writes the prediction, ``[*batch, 1]``."""

    def predict(self, outputs: Tensor) -> Tensor:
        """The number, ``[..., 1]``, that the network's ``outputs`` stand for."""
        raise NotImplementedError

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss against each of K constant ``targets``; both are ``[..., K]``."""
        raise NotImplementedError

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        put(td, self.out_keys[0], self.predict(self.outputs(td)))
        return td


def check_scalar_head(name: str, head: Any) -> None:
    if not isinstance(head, ScalarHead):
        raise TypeError(
            f"{name} must be a TwoHotHead or a SymlogHead of rlloss.modules, not a {type(head).__name__}. "
            "Wrap the bare network in one."
        )


class SymlogHead(ScalarHead):
    """A reward head or critic whose ``network`` returns ``symlog(y)``, and learns by the squared error there."""

    def __init__(self, network: nn.Module, *, in_keys: Sequence[Key] = (LATENT,), out_key: Key = "state_value") -> None:
        super().__init__(network, 1, in_keys, out_key)

    def predict(self, outputs: Tensor) -> Tensor:
        return symexp(outputs)

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - symlog(stop_gradient(targets).to(outputs.dtype))).square()


class TwoHotHead(ScalarHead):
    """A reward head or critic whose ``network`` returns logits over bins, and learns by cross-entropy.

    With ``b`` the ``bins`` evenly spaced points on ``[-limit, limit]`` and ``p`` the softmax:

    - ``"2023"`` encodes ``symlog(y)`` on ``b``, and predicts ``symexp(sum(p * b))``.
    - ``"2025"`` encodes ``y`` on ``symexp(b)``, and predicts ``sum(p * symexp(b))``.

    >>> from tensordict import TensorDict
    >>> critic = TwoHotHead(DreamerMLP(4, 255, width=8, output_scale=0.0), version="2025")
    >>> critic(TensorDict(latent=torch.ones(4)))["state_value"].item()
    0.0
    """

    bins: Tensor
    _constants = ("bins",)

    def __init__(
        self,
        network: nn.Module,
        *,
        bins: int = 255,
        limit: float = 20.0,
        version: Version = "2023",
        in_keys: Sequence[Key] = (LATENT,),
        out_key: Key = "state_value",
    ) -> None:
        check_version(version)
        check_range("bins", bins, 2)
        super().__init__(network, bins, in_keys, out_key)
        self.version = version
        points = symmetric_bins(bins, check_range("limit", limit, 1e-6, 80))
        points = points if version == "2023" else symexp(points)
        self.register_exact("bins", points.to(device_of(network)))

    def predict(self, outputs: Tensor) -> Tensor:
        probs = outputs.softmax(-1)
        mean = symexp(weighted_sum(probs, self.bins)) if self.version == "2023" else symmetric_mean(probs, self.bins)
        return mean.unsqueeze(-1)

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets.to(outputs.dtype)
        return two_hot_cross_entropy(outputs, symlog(targets) if self.version == "2023" else targets, self.bins)


class DreamerActor(_Head):
    """DreamerV3's actor. It samples, unless the exploration type says otherwise.

    For a discrete ``action_spec``, ``network`` returns logits, and ``unimix`` of the probability is spread evenly.
    For a continuous one it returns ``m`` and then ``v``, and the action is ``Normal(tanh(m), 0.1 + 0.9 *
    sigmoid(v + 2))`` in half-ranges around the middle of the bounds. Samples are not squashed.

    >>> from tensordict import TensorDict
    >>> from torchrl.data import Bounded
    >>> actor = DreamerActor(DreamerMLP(4, 2, width=8, output_scale=0.0), Bounded(-2.0, 2.0, (1,)))
    >>> round(actor.get_dist(TensorDict(latent=torch.ones(4))).scale.item(), 3)
    1.785
    """

    def __init__(
        self,
        network: nn.Module,
        action_spec: Any,
        *,
        unimix: float = 0.01,
        in_keys: Sequence[Key] = (LATENT,),
        action_key: Key = "action",
    ) -> None:
        code = ActionCode(action_spec)
        super().__init__(network, code.size if code.discrete else 2 * code.size, in_keys, action_key)
        self.code, self.unimix = code.to(device_of(network)), check_range("unimix", unimix, 0, 1)

    def get_dist(self, td: TensorDictBase) -> Distribution:
        outputs, code = self.outputs(td), self.code
        if code.discrete:
            kind = OneHotCategorical if code.one_hot else Categorical
            return kind(probs=mixed_softmax(outputs, self.unimix), validate_args=False)
        mean, spread = outputs.chunk(2, -1)
        scale = (spread + 2).sigmoid() * 0.9 + 0.1
        return Gaussian(torch.addcmul(code.center, mean.tanh(), code.half_range), scale * code.half_range)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        dist: Any = self.get_dist(tensordict)
        if interaction_type() in (None, InteractionType.RANDOM):
            action = dist.rsample() if not self.code.discrete else dist.sample()
        elif self.code.one_hot:  # TorchRL's mode marks every class of a tie.
            action = nn.functional.one_hot(dist.probs.argmax(-1), self.code.size)
        else:
            action = dist.mode
        put(tensordict, self.out_keys[0], action)
        return tensordict
