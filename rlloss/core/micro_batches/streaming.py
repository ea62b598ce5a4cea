"""One pass over the pieces, for a loss whose objectives are all means over the same rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from rlloss._torch import unobserved
from rlloss.batch.context import Context
from rlloss.batch.pieces import Piece, Split
from rlloss.core.backward import Backward
from rlloss.core.broadcasts import checked_terms
from rlloss.core.loss import Loss
from rlloss.core.reduction import TD_ERROR, Masked, identity_of, is_objective, objectives, total
from rlloss.core.rollback import Statistics
from rlloss.functional.ranks import alone, as_piece, rank_count, reduce_ranks
from rlloss.functional.shapes import pad_right, widen
from rlloss.functional.statistics import both, select
from rlloss.plumbing.faults import Flag
from rlloss.plumbing.modes import training_modes


class _NeedsPasses(BaseException):
    """A term asks for a number of the whole batch. It is no ``Exception``, which the term might catch."""


class _Streamed(Piece):
    def reduce(self, x: Tensor, op: str) -> Tensor:
        raise _NeedsPasses


def _unpacked(term: Any) -> tuple[Any, Tensor | None]:
    return (term.value, term.mask) if isinstance(term, Masked) else (term, None)


def _share_a_denominator(ctx: Context, terms: dict[str, Any]) -> bool:
    parts = [_unpacked(terms[name]) for name in objectives(terms)]
    if not all(isinstance(x, Tensor) and x.ndim for x, _ in parts):
        return False
    return len({(id(ctx.mask_for(x)), identity_of(mask)) for x, mask in parts}) == 1


def _denominator(ctx: Context, term: Any, weight: Tensor | None) -> Tensor:
    """What the piece's mean of ``term`` was divided by, up to a factor that is the same in all pieces."""
    x, mask = _unpacked(term)
    ones = torch.ones(ctx.shape, dtype=widen(x).dtype if x.is_floating_point() else None, device=x.device)
    rows = ones if weight is None else weight.to(ones.dtype)
    if not x.ndim or (mask := both(ctx.mask_for(x), mask)) is None:
        return rows.sum()
    shape = torch.broadcast_shapes(pad_right(rows, mask.ndim).shape, pad_right(mask, rows.ndim).shape)
    return select(pad_right(rows, len(shape)).expand(shape), mask).sum()


def _call(loss: Loss, piece: Piece) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The piece's own means, and their denominators."""
    with training_modes(loss.deterministic_sampling_mode), as_piece(piece):
        ctx = loss.context(piece.batch)
        terms = dict(checked_terms(loss, ctx))
    if not _share_a_denominator(ctx, terms):
        raise _NeedsPasses
    with alone():
        output, weight = dict(loss._output(piece.batch, ctx, terms, Flag("")).items()), loss.priority_weight(ctx)
    terms.pop(TD_ERROR, None)
    return output, {name: _denominator(ctx, x, weight if is_objective(name) else None) for name, x in terms.items()}


def streamed(
    split: Split, statistics: Statistics, forward: Callable[[], AbstractContextManager], backward: Backward
) -> tuple[dict[str, Tensor], list[Piece]] | None:
    """The whole batch's output and the pieces, or ``None`` if the loss is not of this kind."""
    loss = split.loss
    if type(loss).forward is not Loss.forward or not unobserved(loss) or loss.reduction != "mean":
        return None
    pieces: list[Piece] = [_Streamed(split, span) for span in split.spans]
    sums: dict[str, Any] = {}
    for piece in pieces:
        statistics.reset()
        try:
            with forward():
                output, denominators = _call(loss, piece)
        except _NeedsPasses:
            return None
        first = objectives(output)[0]
        if not sums:  # A guess at the total, so that the gradients have their usual size on the way.
            guess = split.count * torch.where(denominators[first] > 0, denominators[first], piece.batch.numel())
            guess = reduce_ranks(guess) / rank_count()  # FSDP averages before the factor comes.
        backward.add(total(output) * (denominators[first] / guess))
        for name, x in output.items():
            sums[name] = sums.get(name, 0) + denominators[name] * torch.stack([x.detach(), torch.ones_like(x)])
        del output
    joint = reduce_ranks(torch.stack(list(sums.values())))
    totals = dict(zip(sums, torch.where(joint[:, 1] == 0, 1.0, joint[:, 1]), strict=True))
    backward.factor = guess * rank_count() / totals[first]
    return {name: x / totals[name] for name, x in zip(sums, joint[:, 0], strict=True)}, pieces
