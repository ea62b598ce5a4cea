"""Rows affect each other only on purpose."""

import math
from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDictBase

from rlloss.plumbing.freezing import walk
from rlloss.testing.entries import changed, differs, filled, steps_of, taken, time_dim
from rlloss.testing.experiment import Experiment, either, watching
from rlloss.testing.probe import failure
from rlloss.testing.report import need
from rlloss.testing.trace import Op, Trace, same_numbers

ELEMENTWISE = {"add", "sub", "rsub", "mul", "div", "rdiv", "minimum", "maximum", "min", "max", "where", "addcmul"}
ELEMENTWISE |= {"lerp", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "broadcast_tensors", "masked_fill"}
NORMALIZING = {"softmax", "log_softmax", "logsumexp", "normalize"}
CHOOSING = {"max", "amax", "min", "amin"}
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell")


def _tiled(e: Experiment, batch: TensorDictBase, times: int, dim: int = 0) -> TensorDictBase:
    size = batch.shape[dim]
    batch = taken(batch, torch.arange(size * times) % size, dim)
    copy = (torch.arange(size * times) // size).reshape(-1, *[1] * (batch.ndim - dim - 1)).expand(batch.shape)
    for key in e.roles.now("group", "traj_ids"):  # A copy is another group, or another trajectory.
        if not batch[key].is_floating_point():
            batch = changed(batch, [key], lambda x: x + (x.max() + 1) * filled(batch, [key], copy)[key])  # noqa: B023
    return batch


def _pairs_rows(op: Op, is_rows: Callable[[int], bool]) -> str | None:
    shapes = [x.data.shape for x in op.inputs]
    if op.name == "getitem":
        result = op.out.data.shape
    elif op.name in ELEMENTWISE and len(set(map(len, shapes))) > 1 and not same_numbers(*op.inputs[-2:]):
        result = torch.broadcast_shapes(*shapes)
    else:
        return None
    rows = [dim for dim, size in enumerate(result) if is_rows(size)]
    if len(rows) <= max(1, *(sum(map(is_rows, shape)) for shape in shapes)) or math.prod(result[rows[-1] + 1 :]) > 1:
        return None  # Pairs of feature vectors are meant.
    return f"broadcasts rows against rows: {' and '.join(str(list(x)) for x in shapes)} give {list(result)}"


def _reduces_rows(op: Op, trace: Trace, is_rows: Callable[[int], bool], rank: int) -> str | None:
    if op.name not in NORMALIZING | CHOOSING | {"mean"} or len(op.inputs) != 1:
        return None
    shape, dims = op.inputs[0].data.shape, op.dims(2 if op.name == "normalize" else 1)
    if sum(map(is_rows, shape)) != 1:
        return None
    if op.name in ("softmax", "log_softmax") and dims and shape[dims[0]] == 1 and len(shape) == rank + 1:
        return f"takes a softmax over one number, in {list(shape)}, and broadcasts a constant"
    if len(shape) <= rank or shape[-1] == 1 or is_rows(shape[-1]):
        return None
    if op.name == "mean":
        centres = any(
            op.out in x.inputs and op.inputs[0] in list(x.inputs[0].ancestors({"add"})) for x in trace.named("sub")
        )
        is_wrong = dims is None and op.out.edge is not None and centres
    else:
        is_wrong = op.name in CHOOSING if dims is None else any(is_rows(shape[dim]) for dim in dims)
    return f"takes {op.name} over the rows of {list(shape)}, and broadcasts it to all of them" if is_wrong else None


@watching
def check_broadcast(e: Experiment) -> None:
    # With a number of rows that is a multiple of a prime that occurs nowhere else, a size tells what a dimension is.
    sizes = {size for op in e.base.ops.values() for x in op.outputs for size in x.data.shape if size}
    prime = next(p for p in (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43) if all(size % p for size in sizes))

    def is_rows(size: int) -> bool:
        return size > 0 and size % prime == 0

    def along(dim: int, e: Experiment) -> None:
        batch = _tiled(e, e.batch, prime, dim)
        trace = e.trace(batch)
        for op in trace.ops.values():
            problem = _pairs_rows(op, is_rows) or _reduces_rows(op, trace, is_rows, batch.ndim)
            if problem and op.out.data.is_floating_point() and (terms := e.terms_moved_by(op, trace, batch)):
                raise failure(
                    f"On a batch of {list(batch.shape)}, {terms[0]} {problem}, at {op.line}.",
                    "[B, 1] against [B], or a dim that is wrong or missing. If all pairs of rows are meant, write "
                    "x[:, None] and y[None].",
                )

    # A loss may insist on the length of one dimension, such as a model's horizon.
    either(*(partial(along, dim) for dim in {0, e.batch.ndim - 1}))(e)


def _apart(e: Experiment, rows: torch.Tensor | bool) -> TensorDictBase:
    """The batch with a time limit at ``rows`` too, if its first dimension is time."""
    if time_dim(e.batch):
        return e.batch
    need(all(getattr(part, "episodic", True) for part in walk(e.probe.module)), "its returns run on across episodes")
    need(not e.base.named(*RECURRENT), "a recurrent network runs along the batch's only dimension")
    batch = e.batch
    for key in e.roles.after("done", "truncated"):
        batch = changed(batch, [key], lambda x: (x.bool() | filled(batch, [key], rows)[key].bool()).to(x.dtype))  # noqa: B023
    starts = rows if isinstance(rows, bool) else rows.roll(1, 0)
    return filled(batch, e.roles.now("is_init"), starts)


@watching
def check_repeat(e: Experiment) -> None:
    batch = _apart(e, steps_of(e.batch) == e.batch.shape[time_dim(e.batch)] - 1)
    times = -(-32 // batch.shape.numel())  # So that n - 1 in a variance makes little difference.
    once, twice, thrice = (
        {name: e.gradient(x) for name, x in e.run(_tiled(e, batch, count * times), steady=True).items()}
        for count in (1, 2, 3)
    )
    names = [name for name, x in once.items() if x.norm() > 1e-9]
    need(names, "no objective has a gradient on this batch")
    for name in names:
        gap = min((twice[name] / factor - once[name]).norm() for factor in (1, 2)) / once[name].norm()
        is_linear = (thrice[name] - 2 * twice[name] + once[name]).norm() < 1e-9 * once[name].norm()
        if not gap <= (1e-6 if is_linear else 0.1):
            raise failure(
                f"With every row twice, the gradient of {name} is neither the same, as a mean's is, nor twice as "
                f"large, as a sum's is: its norm goes from {once[name].norm():.4g} to {twice[name].norm():.4g}.",
                "a sum without dim, a sum beside a mean, or a softmax over the rows that is averaged as well.",
            )


@watching
def check_order(e: Experiment) -> None:
    need(len(e.batch) > 2, "the batch's first dimension is shorter than three")
    need(not e.roles.now("group", "reward", "input_ids"), "rows may form groups by their places")
    need(not e.base.named("randint", "roll", "flip"), "it may pair rows at random, or by their places")
    batch = _apart(e, True)
    swapped = taken(batch, torch.tensor([2, 1, 0, *range(3, len(batch))]))
    before, after = e.run(batch, steady=True), e.run(swapped, steady=True)
    for name in (name for name in before if differs(before[name], after[name], 1e-6)):
        raise failure(
            f"With independent rows in another order, {name} is {after[name]:.6g} instead of {before[name]:.6g}.",
            "repeat in place of repeat_interleave, a reshape in place of a transpose, or an index that reads one row "
            "for all.",
        )
