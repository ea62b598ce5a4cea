"""What a policy needs to know of its environment."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, Categorical, MultiCategorical


@dataclass(frozen=True)
class Spaces:
    """All that a policy needs to know of its environment, in plain numbers that are saved with it."""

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

    @property
    def pixels(self) -> bool:
        return len(self.observation_shape) == 3

    @property
    def observation_key(self) -> str:
        return "pixels" if self.pixels else "observation"

    @property
    def observation_size(self) -> int:
        return math.prod(self.observation_shape)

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
    """Observe a picture: ``frames`` stacked images of ``size`` by ``size``, the newest last."""

    size: int = 64
    frames: int = 1
    gray: bool = False

    def shrink(self, image: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(np.ascontiguousarray(np.atleast_3d(image)[..., :3])).permute(2, 0, 1)[None]
        x = torch.nn.functional.interpolate(x, (self.size, self.size), mode="bilinear", antialias=True)[0]
        return (x.float().mean(0, keepdim=True).round().byte() if self.gray else x.expand(3, -1, -1)).numpy()
