"""Which entries of a batch play which role, and batches in which they are changed."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.functional.shapes import pad_right
from rlloss.plumbing.entries import fetch, map_leaves, scratch
from rlloss.plumbing.keys import Key, under_next
from rlloss.testing.keys import keys_by_name

FLAGS = ("done", "terminated", "truncated")
# TorchRL's and our own names, where they are not the role's.
_USUAL: dict[str, list[Key]] = {
    "sample_log_prob": ["action_log_prob", "sample_log_prob", "token_log_prob"],
    "value": ["state_value", "token_value"],
    "traj_ids": [("collector", "traj_ids")],
}


def time_dim(batch: TensorDictBase) -> int:
    return batch.names.index("time") if "time" in batch.names else batch.ndim - 1


def pattern(like: Tensor) -> Tensor:
    """Numbers in [-1, 1] that differ from element to element, and are the same in every call."""
    steps = torch.arange(like.numel(), device=like.device, dtype=torch.float64)
    dtype = like.dtype if like.is_floating_point() else torch.float64
    return torch.cos(2.4 * steps + 0.4).reshape(like.shape).to(dtype)


def differs(a: Tensor, b: Tensor, tolerance: float = 1e-9) -> Tensor:
    """Where two float64 tensors differ by more than rounding."""
    a, b = a.detach().double(), b.detach().double()
    if a.shape != b.shape:
        return torch.ones_like(a, dtype=torch.bool)
    return ~torch.isclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)


def changed(batch: TensorDictBase, keys: Iterable[Key], change: Callable[[Tensor], Tensor]) -> TensorDictBase:
    return scratch(batch, {key: change(batch[key]) for key in keys})


def filled(batch: TensorDictBase, keys: Iterable[Key], rows: Tensor | float) -> TensorDictBase:
    """``batch`` with one number for each row, or for all, in these entries."""

    def fill(x: Tensor) -> Tensor:
        return pad_right(torch.as_tensor(rows, device=x.device), x.ndim).expand_as(x).to(x.dtype).clone()

    return changed(batch, keys, fill)


def disturbed(batch: TensorDictBase, keys: Iterable[Key], rows: Tensor | None = None) -> TensorDictBase:
    """``batch`` with other numbers in these entries, in ``rows`` or everywhere."""

    def disturb(x: Tensor) -> Tensor:
        return x + (0.3 * pattern(x) + 0.5) * (1 if rows is None else pad_right(rows.to(x.device), x.ndim))

    return changed(batch, keys, disturb)


def alternating(batch: TensorDictBase) -> Tensor:
    """True in every other row, ``[*batch]``."""
    return (torch.arange(math.prod(batch.shape)) % 2 == 0).reshape(batch.shape)


def steps_of(batch: TensorDictBase) -> Tensor:
    """Each row's place in time, ``[*batch]``."""
    dim = time_dim(batch)
    return pad_right(torch.arange(batch.shape[dim]), batch.ndim - dim).expand(batch.shape)


def taken(batch: TensorDictBase, index: Tensor, dim: int = 0) -> TensorDictBase:
    shape = torch.Size([*batch.shape[:dim], len(index), *batch.shape[dim + 1 :]])
    return map_leaves(lambda _, x: x.index_select(dim, index.to(x.device)), batch, shape=shape)


class Roles:
    """The entries of ``batch`` for each role: under the names that the module gives them, or else the usual ones."""

    def __init__(self, module: nn.Module, batch: TensorDictBase) -> None:
        self.batch, self._named = batch, keys_by_name(module)
        self._named |= {name: {key} for name, key in getattr(module, "given_keys", {}).items()}

    def names(self, role: str) -> list[Key]:
        return sorted(self._named[role], key=str) or _USUAL.get(role, [role])

    def now(self, *roles: str) -> list[Any]:
        return [key for role in roles for key in self.names(role) if isinstance(fetch(self.batch, key), Tensor)]

    def after(self, *roles: str) -> list[Any]:
        keys = dict.fromkeys(under_next(key) for role in roles for key in self.names(role))
        return [key for key in keys if isinstance(fetch(self.batch, key), Tensor)]

    def _floats(self, keys: list[Key]) -> list[Key]:
        return [key for key in keys if self.batch[key].is_floating_point()]

    @property
    def rewards(self) -> list[Key]:
        return self._floats(self.after("reward") or self.now("reward"))

    @property
    def advantages(self) -> list[Key]:
        return self._floats(self.now("advantage"))

    @property
    def next_states(self) -> list[Key]:
        """The floating-point entries that describe the state after a step."""
        arriving = self.after("reward", "continuation", "cost", *FLAGS)
        keys = [key for key in self.batch.keys(True, True) if key[0] == "next" and key not in arriving]
        states = [*self.names("observation"), *self.names("value")]
        own = [key for key in keys if fetch(self.batch, key[1:]) is not None or key[-1] in states]
        return self._floats([key for key in own if isinstance(fetch(self.batch, key), Tensor)])

    @property
    def has_time_limits(self) -> bool:
        """Whether the batch tells a time limit from a termination."""
        return bool(self.after("terminated")) and set(self.after("done")).isdisjoint(self.after("terminated"))

    def ending(self, batch: TensorDictBase, rows: Tensor | bool, how: str = "terminated") -> TensorDictBase:
        """``batch`` with episodes that end in this way at ``rows``, and nowhere else."""
        batch = filled(batch, self.after(*FLAGS), False)
        return filled(batch, self.after("done", how), rows)
