"""How a batch of sequences is read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss._torch import tracing
from rlloss.batch.context import Context
from rlloss.batch.rows import shape_error
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import as_dtype, as_flag
from rlloss.functional.statistics import both, select
from rlloss.plumbing.faults import Flag
from rlloss.plumbing.keys import Key

#: A batch, or the context that a term gets.
Batch: TypeAlias = TensorDictBase | Context


@dataclass
class SequenceKeys:
    input_ids: Key = "input_ids"
    attention_mask: Key = "attention_mask"


@dataclass
class TokenKeys(SequenceKeys):
    completion_mask: Key = "completion_mask"


def on_batch(owner: object, batch: Batch, fn: Callable[..., Tensor], *args: Any) -> Tensor:
    """``fn(ctx, *args)``, once for all terms of a loss, or by itself on a ``TensorDict``."""
    if isinstance(batch, Context):
        return batch.once(fn, batch, *args)
    with Flag(type(owner).__name__) as flag:
        ctx = Context(batch)
        result = ctx.restore(fn(ctx, *args))
        ctx.forget()
    return flag.spoil({"result": result})["result"]


def is_at_hand(x: Tensor) -> bool:
    """Whether a shape may depend on ``x``, which then spares the work on padding."""
    return not tracing() and type(x) is Tensor and x.is_cpu


def _mask_at(ctx: Context, key: Key, ids_key: Key) -> Tensor:
    ids, mask = ctx[ids_key], ctx[key]
    if ids.ndim != len(ctx.shape) + 1 or not ids.shape[-1]:
        raise shape_error(ids_key, ids.shape, f"a row of tokens for each sequence of the batch, {[*ctx.shape, 'T']},")
    if ids.is_floating_point():
        raise TypeError(f"{ids_key!r} holds {ids.dtype}, and integers were expected. Do not cast the whole batch.")
    if mask.shape != ids.shape:
        raise shape_error(key, mask.shape, f"that of {ids_key!r}, {list(ids.shape)},")
    if mask.dtype != torch.bool:
        ctx.refuse((mask != 0) & (mask != 1), f"{key!r} must hold only 0 and 1. Give each sequence a row of its own.")
    return as_flag(mask)


def attention(ctx: Context, keys: Any) -> Tensor:
    """Which tokens are no padding, ``[*batch, T]``."""
    return ctx.once(_mask_at, ctx, keys.attention_mask, keys.input_ids)


def _completion(ctx: Context, key: Key, ids_key: Key, attention_key: Key) -> Tensor:
    real, mask = ctx.once(_mask_at, ctx, attention_key, ids_key), _mask_at(ctx, key, ids_key)
    first = real & (real.cumsum(-1) == 1)
    ctx.refuse(mask & ~real, f"{key!r} marks a token that {attention_key!r} calls padding. Correct one of the two.")
    ctx.refuse(
        mask & first,
        f"{key!r} marks a sequence's first token, which no logits predict. Put a prompt or a start token before it.",
    )
    return both(mask & real & ~first, ctx.mask)  # type: ignore[return-value]


def completion(ctx: Context, keys: Any) -> Tensor:
    """Which tokens count, ``[*batch, T]``. All terms get the same tensor, so micro-batches need only one pass."""
    return ctx.once(_completion, ctx, keys.completion_mask, keys.input_ids, keys.attention_mask)


def known_ids(ctx: Context, key: Key, where: Tensor, vocabulary: int) -> Tensor:
    """The token ids, in range everywhere. One out of range would bring a GPU down."""
    ids = ctx[key].long()
    known = ids.clamp(0, vocabulary - 1)
    ctx.refuse(
        (known != ids) & where,
        f"{key!r} must hold ids from 0 to {vocabulary - 1}, apart from padding. Use the model's own tokenizer.",
    )
    return known


def to_front(x: Tensor, mask: Tensor, fill: float = 0) -> Tensor:
    """The elements of each row that ``mask`` selects, in order, followed by ``fill``."""
    length = mask.shape[-1]
    place = torch.where(mask, mask.cumsum(-1) - 1, length)
    return x.new_full((*mask.shape[:-1], length + 1), fill).scatter(-1, place, x)[..., :length]


def from_front(x: Tensor, mask: Tensor) -> Tensor:
    """The inverse of :func:`to_front`, with zero where ``mask`` is false."""
    return select(x.gather(-1, (mask.cumsum(-1) - 1).clamp_min(0)), mask)


def stored(ctx: Context, key: Key, like: Tensor, mask: Tensor, *, or_per_sequence: bool = False) -> Tensor:
    """A stored number for each token as a constant, ``[*batch, T]``, with zero outside ``mask``."""
    x = ctx[key]
    if or_per_sequence and x.shape in (ctx.shape, (*ctx.shape, 1), (*ctx.shape, 1, 1)):
        x = x.reshape(*ctx.shape, 1).expand_as(mask)
    if x.shape not in (mask.shape, (*mask.shape, 1)):
        also = " or for each sequence" if or_per_sequence else ""
        raise shape_error(key, x.shape, f"a number for each token, the prompt's included, {list(mask.shape)}{also},")
    return stop_gradient(select(as_dtype(x.reshape(mask.shape), like.dtype), mask))
