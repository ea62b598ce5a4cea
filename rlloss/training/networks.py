"""The small networks that the recipes share."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlloss.functional import symlog
from rlloss.modules import CategoricalActor, GaussianActor, MultiCategoricalActor
from rlloss.training.envs.gym_batch import Spaces


def mlp(
    inputs: int, hidden: Sequence[int], outputs: int, activation: Callable[[], nn.Module] = nn.ReLU
) -> nn.Sequential:
    layers = [
        layer for sizes in itertools.pairwise([inputs, *hidden, outputs]) for layer in (nn.Linear(*sizes), activation())
    ]
    return nn.Sequential(*layers[:-1])


def orthogonal(network: nn.Sequential, output_gain: float = math.sqrt(2)) -> nn.Sequential:
    """``network``, with orthogonal weights and zero biases in its linear and convolutional layers."""
    for layer in network:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.orthogonal_(layer.weight, output_gain if layer is network[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return network


def orthogonal_mlp(inputs: int, hidden: Sequence[int], outputs: int, *, output_gain: float) -> nn.Sequential:
    """The usual on-policy network: tanh units, orthogonal weights and zero biases."""
    return orthogonal(mlp(inputs, hidden, outputs, nn.Tanh), output_gain)


class ImageFeatures(nn.Module):
    """``size`` features of uint8 images, ``[*batch, channels, height, width]``.

    The convolutions are DQN's, or for images below 36 pixels two small ones. A vector of the length ``vector`` is
    compressed by symlog, and joins their output before the linear layer.
    """

    def __init__(self, shape: Sequence[int], size: int = 512, *, vector: int = 0) -> None:
        super().__init__()
        channels, *sides = shape
        stages = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)] if min(sides) >= 36 else [(16, 3, 2, 1), (32, 3, 2, 1)]
        self.size, self.layers = size, nn.Sequential()
        for outputs, kernel, stride, padding in stages:
            self.layers.extend([nn.Conv2d(channels, outputs, kernel, stride, padding), nn.ReLU()])
            channels, sides = outputs, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        self.layers.extend([nn.Flatten(), nn.Linear(channels * math.prod(sides), size), nn.ReLU()])
        orthogonal(self.layers)
        self.from_vector = nn.Linear(vector, size, bias=False) if vector else None
        if self.from_vector is not None:
            # By its own fan-in, or a few numbers would drown among thousands of features.
            nn.init.kaiming_normal_(self.from_vector.weight)

    def forward(self, pixels: Tensor, vector: Tensor | None = None) -> Tensor:
        x = pixels.reshape(-1, *pixels.shape[-3:]) / 255
        if self.from_vector is None or vector is None:
            return self.layers(x).reshape(*pixels.shape[:-3], -1)
        for layer in list(self.layers)[:-1]:
            x = layer(x)
        return torch.relu(x.reshape(*pixels.shape[:-3], -1) + self.from_vector(symlog(vector)))


class Chain(nn.Sequential):
    """Layers in a row, of which the first may take several inputs."""

    def forward(self, *inputs: Tensor) -> Tensor:
        first, *others = self
        x = first(*inputs)
        for layer in others:
            x = layer(x)
        return x


def on_images(spaces: Spaces, make_head: Callable[[int], nn.Module]) -> nn.Sequential:
    """A network of ``spaces.observation_keys``: :class:`ImageFeatures`, and then ``make_head(their size)``."""
    features = ImageFeatures(spaces.observation_shape, vector=spaces.vector_size)
    return (Chain if spaces.vector_size else nn.Sequential)(features, make_head(features.size))


def on_policy_actor(network: nn.Module, spaces: Spaces, *, log_std: float = 0.0) -> nn.Module:
    """A categorical or Gaussian actor around ``network``, which has ``spaces.action_size`` outputs."""
    keys: dict[str, Any] = {"in_keys": spaces.observation_keys, "mask_key": "action_mask" if spaces.masked else None}
    if spaces.factors:
        return MultiCategoricalActor(network, spaces.factors, **keys)
    if spaces.discrete:
        return CategoricalActor(network, **keys)
    return GaussianActor(network, spaces.action_size, log_std=log_std, in_keys=spaces.observation_keys)
