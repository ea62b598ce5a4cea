"""Refuse a user's term that broadcasts rows against rows, as ``[B, 1] * [B]`` does.

A size may equal the number of rows by chance, so a suspicion is settled by a call on another number of rows.
"""

import itertools
import os
import traceback
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlloss._torch import base_of, tracing
from rlloss.batch.context import Context
from rlloss.core.reduction import Masked, Terms, check_terms, is_objective
from rlloss.core.rollback import trial
from rlloss.functional.ranks import alone
from rlloss.plumbing.devices import capturing
from rlloss.plumbing.entries import map_leaves
from rlloss.plumbing.faults import unchecked
from rlloss.plumbing.freezing import keeping_statistics

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "minimum", "maximum", "min", "max", "where"}
_ARITHMETIC |= {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
# For each term, the shapes of batch and of results that have passed.
_passed: WeakKeyDictionary[nn.Module, set[Any]] = WeakKeyDictionary()


class _Watcher(TorchFunctionMode):
    """Notes each line that combines a column with the same numbers' flat shape."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape, self.lines = shape, list[str]()

    def _broadcasts(self, column: Tensor, flat: Tensor) -> bool:
        is_rows = flat.shape in (self.shape, (self.shape.numel(),)) and flat.numel() > 1
        # Two views of the same numbers, as in x[:, None] - x, mean all pairs.
        return is_rows and column.shape == (*flat.shape, 1) and base_of(column) is not base_of(flat)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and getattr(func, "__name__", "").strip("_") in _ARITHMETIC:
            tensors = [x for x in args if isinstance(x, Tensor)]
            if any(self._broadcasts(*pair) for pair in itertools.permutations(tensors, 2)):
                frames = reversed(traceback.extract_stack()[:-1])
                frame = next(frame for frame in frames if not frame.filename.startswith(torch.__path__[0] + os.sep))
                self.lines.append(f"{frame.filename}:{frame.lineno}")
        return func(*args, **(kwargs or {}))


def _shapes(ctx: Context, terms: Terms, first_mean: int) -> dict[str, torch.Size]:
    found = {f"The argument of its call {i + 1} of ctx.mean": x for i, x in enumerate(ctx.averaged[first_mean:])}
    for name, term in terms.items():
        x = term.value if isinstance(term, Masked) else term
        if is_objective(name) and isinstance(x, Tensor):
            found[f"Its term {name!r}"] = x.shape
    return found


def _other_rows(ctx: Context) -> Context:
    """The same batch with one step less, or more if it is short."""
    time, length = len(ctx.shape) - 1, ctx.shape[-1]

    def resize(x: Tensor) -> Tensor:
        return x.narrow(time, 0, length - 1) if length > 2 else torch.cat([x, x.narrow(time, 0, 1)], time)

    shape = torch.Size([*ctx.shape[:-1], length - 1 if length > 2 else length + 1])
    mask = ctx.mask if ctx.agent_mask is None else ctx.agent_mask
    return ctx.over(map_leaves(lambda _, x: resize(x), ctx.batch, shape=shape), None if mask is None else resize(mask))


def _settle(loss: Any, ctx: Context, shapes: dict[str, torch.Size], lines: list[str]) -> None:
    compiling = torch.compiler.is_compiling()
    other = _other_rows(ctx)
    watcher, found = _Watcher(other.shape), {}
    unchanged = keeping_statistics(loss) if compiling else trial(loss)
    try:
        with unchanged, alone(), unchecked(), nullcontext() if compiling else watcher:
            found = _shapes(other, loss.terms(other), 0)
    except Exception:  # A term may need its very number of rows. The lines that it got to still count.
        pass
    advice = (
        "Values, targets and ctx.column end in a dimension of 1, and log-probabilities do not: squeeze the one first. "
        "If all pairs of rows are meant, write x[:, None] and y[None], and reduce them to a number for each row."
    )
    name, rank = type(loss).__name__, len(ctx.shape)
    for what, shape in shapes.items():
        if what in found and found[what][rank:] != shape[rank:] and other.shape[-1] in found[what][rank:]:
            raise ValueError(
                f"{name} broadcasts rows against rows. {what} has shape {list(shape)} for a batch of "
                f"{list(ctx.shape)}. {advice}"
            )
    for line in (line for line in lines if line in watcher.lines):
        raise ValueError(f"{name} broadcasts rows against rows at {line}, as [B, 1] * [B] does. {advice}")


def checked_terms(loss: Any, ctx: Context) -> Terms:
    """``loss.terms(ctx)``, as a dictionary whose rows are the batch's."""
    if type(loss).terms.__module__.startswith("rlloss.") or not ctx.shape:
        return loss.terms(ctx)
    passed = set() if torch.compiler.is_compiling() else _passed.setdefault(loss, set())
    watcher = None if ctx.shape in passed or tracing() or capturing() else _Watcher(ctx.shape)
    first_mean = len(ctx.averaged)
    with nullcontext() if watcher is None else watcher:
        terms = check_terms(loss, loss.terms(ctx))
    lines, length = [] if watcher is None else watcher.lines, ctx.shape[-1]
    shapes = _shapes(ctx, terms, first_mean)
    shapes = {what: shape for what, shape in shapes.items() if length > 1 and length in shape[len(ctx.shape) :]}
    if lines or (shapes and (ctx.shape, *shapes.values()) not in passed):
        _settle(loss, ctx, shapes, lines)
    passed.update([ctx.shape, (ctx.shape, *shapes.values())])
    return terms
