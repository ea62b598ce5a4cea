"""What the rows of a micro-batch may ask of the whole batch."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from rlloss.batch.rows import Rows
from rlloss.functional.ranks import active_piece, as_piece
from rlloss.plumbing.entries import dim_names, fetch, map_leaves
from rlloss.plumbing.keys import Key


class Split:
    """A batch in ``count`` pieces along its first dimension, whose sizes differ by at most one."""

    def __init__(self, loss: Any, batch: TensorDictBase, count: int) -> None:
        self.loss, self.batch, self.count = loss, batch, count
        size, more = divmod(len(batch), count)
        starts = [i * size + min(i, more) for i in range(count + 1)]
        self.spans = list(map(slice, starts, starts[1:]))
        self.cuts_time = batch.ndim == 1 or dim_names(batch)[:1] == ["time"]

    def rows(self, span: slice) -> TensorDictBase:
        return map_leaves(None, self.batch[span])

    @cached_property
    def whole(self) -> Rows:
        return self.loss.context(self.batch)


class Piece:
    """One call on the rows ``span`` of a split. A subclass answers for the reductions over the whole batch."""

    def __init__(self, split: Split, span: slice) -> None:
        self.split, self.span, self.batch = split, span, split.rows(span)
        #: The entries of the loss's context before any term ran.
        self.as_read = self.batch
        self._given = dict(self.batch.items(True, True))

    def written(self) -> list[Key]:
        """The entries that the call has put into the piece, such as ``td_error``."""
        return [key for key, x in self.batch.items(True, True) if x is not self._given.get(key)]

    def reduce(self, x: Tensor, op: str) -> Tensor:
        """The ``"sum"``, ``"min"``, ``"max"`` or ``"cat"`` of each piece's ``x``, detached."""
        raise NotImplementedError

    def summand(self, x: Tensor) -> Tensor:
        """``x``, with the gradient that is right once the pieces' gradients are averaged."""
        return x * self.split.count


def piece_of(rows: Rows) -> Piece | None:
    """The micro-batch that ``rows`` are the loss's own view of."""
    piece = active_piece()
    return piece if piece is not None and rows.source is piece.batch else None


def is_as_stored(rows: Rows, key: Key) -> bool:
    """Whether ``rows`` are a micro-batch in which no term has replaced the entry ``key``, or left a row out."""
    piece = piece_of(rows)
    return piece is not None and rows.unknown is None and fetch(piece.as_read, key) is rows.get(key)


def from_whole(rows: Rows, fn: Callable[..., Tensor], *args: Any) -> Tensor:
    """``fn(rows, *args)``, a tensor ``[*batch, ...]``. For a micro-batch it is that share of the whole's result.

    ``fn`` may read only stored entries, and no network.
    """
    if (piece := piece_of(rows)) is None:
        return fn(rows, *args)
    with as_piece(None):
        whole = piece.split.whole
        return rows.arrange(whole.restore(whole.once(fn, whole, *args))[piece.span])


def check_time_is_whole(rows: Rows, reader: str) -> None:
    """Refuse to follow time through a micro-batch that was cut along it."""
    piece = active_piece()
    if piece is not None and piece.split.cuts_time and sorted(rows.shape) == sorted(piece.batch.shape):
        raise ValueError(
            f"micro_batches splits the first dimension, which is time in this batch, and {reader} follows time. "
            "Reshape the batch to [sequences, time]."
        )
