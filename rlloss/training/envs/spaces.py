"""What a policy needs to know of its environment."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, Categorical, MultiCategorical


def _is_range(low: float, high: float) -> bool:
    """Whether these are true bounds. The largest float, and MuJoCo's 1e10, stand for none."""
    return low < high and max(-low, high) < 1e30 and (low, high) != (-1e10, 1e10)


@dataclass(frozen=True)
class Spaces:
    """All that a policy needs to know of its environment, in plain numbers that are saved with it.

    ``low`` and ``high`` bound a continuous action as the networks see it, and ``bounds`` as the environment does.
    """

    observation_shape: tuple[int, ...]
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    choices: int = 0
    """How many discrete actions there are, and 0 for continuous ones."""
    factors: tuple[int, ...] = ()
    """For a multi-discrete action, the choices of each of its elements. They add up to ``choices``."""
    masked: bool = False
    """Whether the environment writes an ``action_mask``, with one flag per choice."""
    columns: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """For a policy from a log: the names and widths of its ``observations``, ``exogenous`` values and ``actions``."""
    units: tuple[tuple[float, ...], ...] = ()
    """The environment's own ``(low, high)``, if the networks see others."""
    integer: bool = field(default=False, compare=False, repr=False)
    """Whether the environment rounds a continuous action."""
    start: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """The value of the first choice of each element of a discrete action, unless all are 0."""
    vector_size: int = 0
    """The length of an ``observation`` that comes beside ``pixels``."""
    entries: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    """For a dictionary, what ``observation`` is made of, in order: each entry's path, its shape and, if it is one-hot
    there, the range of each element's choices."""

    @property
    def bounds(self) -> tuple[tuple[float, ...], ...]:
        return self.units or (self.low, self.high)

    @property
    def scale(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """``(center, half_range)``: the environment's action is ``center + half_range * action``."""
        pairs = [x if self.units and _is_range(*x) else (-1.0, 1.0) for x in zip(*self.bounds, strict=True)]
        return tuple((high + low) / 2 for low, high in pairs), tuple((high - low) / 2 for low, high in pairs)

    def scaled(self) -> "Spaces":
        """The same, where the networks see each bounded element of the action between -1 and 1."""
        pairs = [(-1.0, 1.0) if _is_range(*x) else x for x in zip(*self.bounds, strict=True)]
        low, high = tuple(x for x, _ in pairs), tuple(x for _, x in pairs)
        return self if (low, high) == self.bounds else replace(self, low=low, high=high, units=self.bounds)

    def unscaled(self) -> "Spaces":
        """The same in the environment's units."""
        return replace(self, low=self.bounds[0], high=self.bounds[1], units=())

    @property
    def pixels(self) -> bool:
        return len(self.observation_shape) == 3

    @property
    def observation_key(self) -> str:
        return "pixels" if self.pixels else "observation"

    @property
    def observation_keys(self) -> list[str]:
        return [self.observation_key, *(["observation"] if self.vector_size else [])]

    @property
    def observation_size(self) -> int:
        return math.prod(self.observation_shape)

    @property
    def observation_bytes(self) -> int:
        return self.observation_size * (1 if self.pixels else 4) + 4 * self.vector_size

    @property
    def discrete(self) -> bool:
        return self.choices > 0

    @property
    def action_size(self) -> int:
        """The length of a continuous action, or the number of discrete ones."""
        return self.choices or len(self.low)

    @property
    def action_spec(self) -> Any:
        if self.factors:
            return MultiCategorical(self.factors)
        if self.discrete:
            return Categorical(self.choices)
        return Bounded(torch.tensor(self.low), torch.tensor(self.high), (len(self.low),))


@dataclass(frozen=True)
class Pixels:
    """Observe images: ``frames`` stacked ones of ``size`` by ``size``, the newest last."""

    size: int = 64
    frames: int = 1
    gray: bool = False

    def shrink(self, image: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(np.ascontiguousarray(np.atleast_3d(image)[..., :3])).permute(2, 0, 1)[None]
        x = torch.nn.functional.interpolate(x, (self.size, self.size), mode="bilinear", antialias=True)[0]
        return (x.float().mean(0, keepdim=True).round().byte() if self.gray else x.expand(3, -1, -1)).numpy()
