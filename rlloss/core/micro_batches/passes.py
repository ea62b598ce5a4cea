"""Measure each reduction over the whole batch, and only then differentiate the pieces.

A reduction that is not yet known gets the piece's own value, marked as provisional, and the mark spreads to all that
is computed from it. A pass over the pieces settles each reduction whose input is unmarked, so a chain of n takes n.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.batch.pieces import Piece, Split
from rlloss.compiler.gradients import nodes_of
from rlloss.core.rollback import Statistics
from rlloss.functional.ranks import as_piece, reduce_ranks
from rlloss.plumbing.dependence import Dependence, SameDraws
from rlloss.plumbing.devices import gpus_of
from rlloss.plumbing.faults import unchecked

T = TypeVar("T")


class _Measured(Piece):
    def __init__(self, split: Split, span: slice, totals: dict[int, Tensor]) -> None:
        super().__init__(split, span)
        self.totals, self.provisional = totals, Dependence()
        #: Each reduction's input, or ``None`` if that is provisional, and its kind.
        self.found: list[tuple[Tensor | None, str]] = []
        self._sums: set[Any] = set()

    def reduce(self, x: Tensor, op: str) -> Tensor:
        position, x = len(self.found), x.detach()
        self.found.append((None if position in self.totals or x in self.provisional else x.clone(), op))
        return self.totals[position] if position in self.totals else self.provisional.mark(x.clone())

    def summand(self, x: Tensor) -> Tensor:
        if not self.totals and self._sums and not self._sums.isdisjoint(nodes_of(x)):
            raise ValueError(
                f"{type(self.split.loss).__name__} cannot be split into micro-batches: a row's term has a gradient "
                "through a mean over all rows. Detach that mean, or leave micro_batches at 1."
            )
        scaled = super().summand(x)
        self._sums |= {scaled.grad_fn} - {None}
        return scaled

    def forget(self) -> None:
        self._sums, self.provisional = set(), Dependence()


def _combine(values: list[Any], op: str) -> Tensor:
    if op == "cat":
        return torch.cat(values)
    return reduce_ranks(getattr(torch.stack(values), op if op == "sum" else f"a{op}")(0), op)


def _settle(pieces: list[_Measured], totals: dict[int, Tensor]) -> bool:
    """Add the reductions that this pass has settled. Returns whether all are."""
    if len({tuple(op for _, op in piece.found) for piece in pieces}) > 1:
        raise ValueError("The micro-batches take different branches, so their means do not match. Use torch.where.")
    before = len(totals)
    for position, found in enumerate(zip(*(piece.found for piece in pieces), strict=True)):
        if all(x is not None for x, _ in found):
            totals[position] = _combine([x for x, _ in found], found[0][1])
    return len(totals) in (before, len(pieces[0].found))


def in_passes(
    split: Split,
    statistics: Statistics,
    call: Callable[[TensorDictBase], Any],
    finish: Callable[[Any], T],
    totals: dict[int, Tensor] | None = None,
) -> tuple[list[T], list[Piece]]:
    """``finish(call(piece))`` for each piece, in which every reduction is the whole batch's; and the pieces.

    ``totals`` gets the reductions' results. Those that it holds already are kept.
    """
    totals = {} if totals is None else totals
    draws = [SameDraws(gpus_of(split.loss)) for _ in split.spans]

    @contextmanager
    def running(piece: _Measured, same: SameDraws, *, measures: bool) -> Iterator[None]:
        statistics.reset()
        with as_piece(piece), same.block(piece.provisional), piece.provisional if measures else nullcontext():
            yield
        piece.forget()

    is_settled = bool(totals)
    while not is_settled:
        pieces = [_Measured(split, span, totals) for span in split.spans]
        for piece, same in zip(pieces, draws, strict=True):
            with unchecked(), running(piece, same, measures=True):
                call(piece.batch)
        is_settled = _settle(pieces, totals)
    pieces, results = [_Measured(split, span, totals) for span in split.spans], []
    for piece, same in zip(pieces, draws, strict=True):
        with running(piece, same, measures=False):
            output = call(piece.batch)
        results.append(finish(output))
    return results, list(pieces)
