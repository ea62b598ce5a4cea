"""Reductions over the processes of a data-parallel run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

_groups: list["dist.ProcessGroup"] = []


@contextmanager
def across_ranks(group: "dist.ProcessGroup | None" = None) -> Iterator[None]:
    """Take every mean, normaliser update and curvature estimate in this block over all ranks of ``group``.

    A loss called through ``DistributedDataParallel`` does so by itself. Use this block for what runs outside that
    call. Every rank must make the same calls in it. Without a process group it does nothing.

    It is opt-in because a process group alone proves nothing: TorchRL's distributed collectors are ranks too, and
    a learner that waited for them would hang.
    """
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    _groups.append(group or dist.group.WORLD)  # type: ignore[arg-type]
    try:
        yield
    finally:
        _groups.pop()


def active_group() -> "dist.ProcessGroup | None":
    if _groups:
        return _groups[-1]
    wrapper = DistributedDataParallel._active_ddp_module
    return None if wrapper is None else wrapper.process_group


def rank_count() -> int:
    group = active_group()
    return 1 if group is None else dist.get_world_size(group)


def reduce_ranks(x: Tensor, op: str = "sum") -> Tensor:
    """The ``"sum"``, ``"min"`` or ``"max"`` of ``x`` over the ranks, detached; ``x`` itself in a single process."""
    group = active_group()
    if group is None:
        return x
    x = x.detach().contiguous().clone()
    dist.all_reduce(x, getattr(dist.ReduceOp, op.upper()), group)
    return x


def joint_sum(x: Tensor) -> Tensor:
    """The sum of ``x`` over the ranks, with the gradient that is right once the ranks' gradients are averaged."""
    if active_group() is None:
        return x
    return reduce_ranks(x) + (x - x.detach()) * rank_count()
