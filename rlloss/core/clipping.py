"""The norm of gradients, and clipping by it."""

import math
from typing import Any

import torch
from torch import Tensor

from rlloss._torch import flatten_dense, foreach_mul_, foreach_norm, tracing
from rlloss.functional.ranks import is_distributed_tensor
from rlloss.functional.shapes import widen

# Up to this many numbers, joining the gradients costs less than a norm for each.
_FEW = 1 << 18


def _own_share(x: Any) -> Tensor:
    return x.to_local() if is_distributed_tensor(x) else x


def _joined(gradients: list[Tensor]) -> Tensor | None:
    """All as one vector, if they are few and plain."""
    count = 0
    for x in gradients:
        if type(x) is not Tensor or x.dtype is not torch.float32 or not x.is_cpu or x.is_sparse:
            return None
        count += x.numel()
    return flatten_dense(gradients) if count < _FEW and not tracing() else None


def size_of(gradients: list[Tensor]) -> Tensor:
    """A number that is finite if their norm is."""
    return norm_of(gradients) if (joined := _joined(gradients)) is None else joined.dot(joined)


def norm_of(gradients: list[Tensor]) -> Tensor:
    """The joint Euclidean norm, in at least float32. That of sharded gradients is over all their shards."""
    if (joined := _joined(gradients)) is not None:
        return torch.linalg.vector_norm(joined)
    if shards := [x for x in gradients if is_distributed_tensor(x)]:
        norm: Any = torch.nn.utils.get_total_norm(map(widen, shards))
        gradients = [norm.full_tensor(), *(x for x in gradients if not is_distributed_tensor(x))]
    gradients = [widen(x.coalesce().values() if x.is_sparse else x.abs() if x.is_complex() else x) for x in gradients]
    if tracing():  # These fuse with their neighbours, and foreach_norm would not.
        squares = [gradient.square().sum() for gradient in gradients]
        return sum(squares[1:], squares[0]).sqrt()
    return torch.linalg.vector_norm(torch.stack([x.to(gradients[0].device) for x in foreach_norm(gradients)]))


def clip_(gradients: list[Tensor], limit: Tensor | float) -> Tensor:
    """Scale the gradients so that their joint norm is at most ``limit``, and return the norm that they had."""
    norm = norm_of(gradients)
    if isinstance(limit, Tensor) or limit < math.inf:
        foreach_mul_(list(map(_own_share, gradients)), (limit / (norm + 1e-6)).clamp(max=1).to(norm.dtype))
    return norm
