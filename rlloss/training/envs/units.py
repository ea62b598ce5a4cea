"""Between an environment's own form of observations and actions, and that of the networks."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor, nn

from rlloss.plumbing.devices import device_of
from rlloss.training.envs.spaces import Spaces


def _inside(low: tuple[float, ...], high: tuple[float, ...]) -> np.ndarray:
    """The bounds in float32, rounded inwards: the nearest to 0.3 lies above it."""
    exact = np.array([low, high])
    with np.errstate(over="ignore"):
        near = exact.astype(np.float32)
    outside = np.stack([near[0] < exact[0], near[1] > exact[1]])
    return np.where(outside, np.nextafter(near, near[::-1]), near)


class ActionUnits(nn.Module):
    """Converts the actions of ``spaces``. Calling it gives the action that the environment executes."""

    center: Tensor
    half_range: Tensor
    bounds: Tensor
    start: Tensor

    def __init__(self, spaces: Spaces, device: Any = "cpu") -> None:
        super().__init__()
        self.spaces = spaces
        center, half_range = spaces.scale
        for name, x in {"center": center, "half_range": half_range, "bounds": _inside(*spaces.bounds)}.items():
            self.register_buffer(name, torch.tensor(x, dtype=torch.float32, device=device), persistent=False)
        start = (spaces.start or (0,)) if spaces.factors else sum(spaces.start)
        self.register_buffer("start", torch.tensor(start, device=device), persistent=False)

    def to_networks(self, action: Tensor) -> Tensor:
        """A continuous action within the environment's bounds, as the networks see it."""
        if not self.spaces.units:
            return action
        center, half_range, low, high = (
            torch.tensor(x, dtype=torch.float64) for x in (*self.spaces.scale, self.spaces.low, self.spaces.high)
        )
        return ((action.cpu().double() - center) / half_range).clamp(low, high).to(action)

    def to_environment(self, action: Tensor) -> Tensor:
        """The inverse, which keeps the gradient: nothing is clipped or rounded."""
        return self.center + self.half_range * action if self.spaces.units else action

    def forward(self, action: Tensor, batch_dims: int) -> Tensor:
        if self.spaces.discrete:
            one_hot = not self.spaces.factors and action.ndim > batch_dims
            return (action.long().argmax(-1) if one_hot else action) + self.start
        action = self.to_environment(action).clamp(self.bounds[0], self.bounds[1])
        return action.round() if self.spaces.integer else action


class EnvironmentPolicy(TensorDictModuleBase):
    """A recipe's ``policy``, which writes the action that the environment executes.

    Where the environment observes a dictionary, it reads the entries by name, or else flattened as ``observation``.
    ``action_log_prob`` is the density, in the environment's units, of the action before it was clipped or rounded.
    """

    def __init__(self, policy: Any, spaces: Spaces) -> None:
        super().__init__()
        self.policy, self.spaces, self.units = policy, spaces, ActionUnits(spaces, device_of(policy))
        self._written = list(getattr(policy, "out_keys", ["action"]))
        self.in_keys = list(getattr(policy, "in_keys", spaces.observation_keys))
        self.out_keys = [*self._written, *(["action_index"] if spaces.start else [])]
        columns = dict(spaces.columns.get("actions", ()))
        self._columns = columns if "action" not in columns and columns.keys() <= set(self._written) else {}

    def _flattened(self, td: TensorDictBase) -> Tensor | None:
        found = [td.get(path, None) for path, *_ in self.spaces.entries]
        if not found or any(x is None for x in found):
            missing = [".".join(path) for (path, *_), x in zip(self.spaces.entries, found, strict=True) if x is None]
            if missing and td.get("observation", None) is None:
                raise KeyError(f"The observation lacks {missing}. Give each entry, or all flattened as 'observation'.")
            return None
        parts = []
        for x, (_, _, choices) in zip(found, self.spaces.entries, strict=True):
            x = x.reshape(*td.shape, -1)
            one_hot = [x[..., i, None] == torch.arange(*span, device=x.device) for i, span in enumerate(choices)]
            parts += one_hot or [x]
        return torch.cat([x.float() for x in parts], -1)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if (flat := self._flattened(tensordict)) is None:
            td = self.policy(tensordict)
        else:  # One of the entries may be named "observation" itself.
            written = self.policy(tensordict.copy().set("observation", flat))
            td = tensordict.update(written.select(*self._written, strict=False))
        if self.spaces.start:
            td.set("action_index", td["action"])
        td.set("action", action := self.units(td["action"], td.ndim))
        if self.spaces.units and "action_log_prob" in self.out_keys:
            td.set("action_log_prob", td["action_log_prob"] - self.units.half_range.log().sum())
        if self._columns:
            for name, x in zip(self._columns, action.split([*self._columns.values()], -1), strict=True):
                td.set(name, x.squeeze(-1))
        return td
