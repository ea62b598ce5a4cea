"""Reductions over a batch that is spread over the processes of a data-parallel run, or over micro-batches."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlloss._torch import active_ddp, foreach_copy_, tracer
from rlloss.functional.shapes import widen


class _Thread(threading.local):
    group: "dist.ProcessGroup | None" = None
    is_alone = False
    piece: Any = None


_thread = _Thread()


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
    outer, _thread.group = _thread.group, group or dist.group.WORLD
    try:
        yield
    finally:
        _thread.group = outer


@contextmanager
def alone() -> Iterator[None]:
    """A block in which this rank exchanges nothing."""
    outer, _thread.is_alone = _thread.is_alone, True
    try:
        with as_piece(None):
            yield
    finally:
        _thread.is_alone = outer


@contextmanager
def as_piece(piece: Any) -> Iterator[None]:
    """A block for the call on one micro-batch, in which ``piece`` answers for the reductions over the whole batch."""
    outer, _thread.piece = _thread.piece, piece
    try:
        yield
    finally:
        _thread.piece = outer


def active_piece() -> Any:
    return _thread.piece


def is_alone() -> bool:
    return _thread.is_alone


def is_distributed_tensor(x: Any) -> bool:
    """Whether ``x`` is a ``DTensor``, as FSDP2's parameters and gradients are. Importing that class is slow."""
    return type(x) is not Tensor and hasattr(type(x), "full_tensor")


def is_joint() -> bool:
    """Whether the rows at hand are only a share of the batch."""
    return _thread.piece is not None or active_group() is not None


def active_group() -> "dist.ProcessGroup | None":
    if _thread.is_alone:
        return None
    if _thread.group is not None:
        return _thread.group
    wrapper = active_ddp()
    return None if wrapper is None else wrapper.process_group


def rank_count() -> int:
    group = active_group()
    return 1 if group is None else dist.get_world_size(group)


def _reduce(x: Tensor, op: str) -> Tensor:
    x = x.detach().contiguous().clone()
    dist.all_reduce(x, getattr(dist.ReduceOp, op.upper()), active_group())
    return x


@torch.library.custom_op("rlloss::reduce_ranks", mutates_args=())
def _traced_reduce(x: Tensor, op: str, after: Tensor | None) -> Tensor:
    """Reading the previous exchange's result keeps their order in a compiled graph. A recording exchanges nothing."""
    return x.contiguous().clone() if tracer.recorder is not None or _thread.is_alone else _reduce(x, op)


_traced_reduce.register_fake(lambda x, op, after: x.new_empty(x.shape))


def reduce_ranks(x: Tensor, op: str = "sum") -> Tensor:
    """The ``"sum"``, ``"min"`` or ``"max"`` of ``x`` over the ranks, detached; ``x`` itself in a single process."""
    if _thread.piece is not None:
        return _thread.piece.reduce(x, op)
    if active_group() is None:
        return x
    if torch.compiler.is_compiling() or (recorder := tracer.recorder) is None:
        return _reduce(x, op)
    recorder.last_exchange = _traced_reduce(x.detach(), op, recorder.last_exchange)
    return recorder.last_exchange


def joint_sum(x: Tensor) -> Tensor:
    """The sum of ``x`` over the ranks, with the gradient that is right once the ranks' gradients are averaged."""
    if not is_joint():
        return x
    own = x if _thread.piece is None else _thread.piece.summand(x)
    return reduce_ranks(x) + (own - own.detach()) * rank_count()


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([widen(x).reshape(-1) for x in tensors])


def unflatten(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [piece.view(x.shape) for piece, x in zip(vector.split([x.numel() for x in like]), like, strict=True)]


def joint_gradient(gradients: Sequence[Tensor | None], parameters: Sequence[Tensor]) -> Tensor:
    """One vector, averaged over the ranks, with zeros for unused parameters."""
    vector = flatten(torch.zeros_like(p) if g is None else g for g, p in zip(gradients, parameters, strict=True))
    return vector if rank_count() == 1 else reduce_ranks(vector) / rank_count()


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace each gradient by its mean over the ranks, in one exchange. FSDP has averaged its own."""
    gradients = [p.grad for p in parameters if p.grad is not None] if rank_count() > 1 else []
    if gradients := [x for x in gradients if not is_distributed_tensor(x)]:
        foreach_copy_(gradients, unflatten(joint_gradient(gradients, gradients), gradients))
