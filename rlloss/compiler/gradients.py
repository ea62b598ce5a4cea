"""Give ``.grad`` after a traced update what it holds after an eager one, at little cost."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlloss._torch import storage_users

# Up to this many numbers, one copy of all gradients costs less than a tensor for each.
MOST_JOINED = 1 << 20


class Joined:
    """The parameters whose gradients leave a graph as one vector, and the views of it that their ``.grad`` holds."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(parameters)
        self._vector: Tensor | None = None
        self._views: list[Tensor] = []
        self._users: list[int] = []

    def _count_users(self, vector: Tensor) -> list[int]:
        return [storage_users(vector), *map(sys.getrefcount, self._views)]

    def assign(self, vector: Tensor) -> None:
        for p, view in zip(self.parameters, self._views, strict=False):
            if p.grad is not view:
                p.grad = view
        # Whoever has kept an earlier gradient must not see it change.
        if self._vector is not None and self._count_users(self._vector) == self._users:
            self._vector.copy_(vector)
            return
        self._vector = vector.clone()
        pieces = self._vector.split([p.numel() for p in self.parameters])
        self._views = [piece.view(p.shape).detach() for p, piece in zip(self.parameters, pieces, strict=True)]
        del pieces
        for p, view in zip(self.parameters, self._views, strict=True):
            p.grad = view
        self._users = self._count_users(self._vector)


def join(gradients: Mapping[Tensor, Tensor]) -> tuple[dict[Joined, Tensor], dict[Tensor, Tensor]]:
    """The gradients that are best passed as one vector, and the others."""
    first = next(iter(gradients))
    alike = [p for p in gradients if (p.dtype, p.device) == (first.dtype, first.device) and p.is_contiguous()]
    if not 0 < sum(p.numel() for p in alike) <= MOST_JOINED:
        return {}, dict(gradients)
    joined = {Joined(alike): torch.cat([gradients[p].reshape(-1) for p in alike])}
    return joined, {p: x for p, x in gradients.items() if p not in set(alike)}


def nodes_of(x: Tensor) -> list[Any]:
    """The steps of a backward pass from ``x``."""
    nodes = [] if x.grad_fn is None else [x.grad_fn]
    seen = set(nodes)
    for node in nodes:
        following = [each for each, _ in node.next_functions if each is not None and each not in seen]
        seen.update(following)
        nodes += dict.fromkeys(following)
    return nodes


def leaves_of(objective: Tensor) -> list[Tensor]:
    """The tensors whose ``.grad`` a backward pass from ``objective`` would add to."""
    return [node.variable for node in nodes_of(objective) if hasattr(node, "variable")]
