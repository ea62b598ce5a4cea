"""One layer of a GRU or an LSTM over whole sequences, as one operator, so that a graph does not grow with their length.

A GRU has 3 gates and a state of 1 part. An LSTM has 4 gates and 2 parts: its output and its cell.
"""

from typing import Any

import torch
from torch import Tensor

from rlloss.compiler.recorder import TraceError
from rlloss.functional.kernels import cells_portable


def _kernels(x: Tensor) -> Any:
    if not x.is_cpu:
        return cells_portable
    from rlloss.functional.kernels import cells_cpu

    return cells_cpu


@torch.library.custom_op("rlloss::cells", mutates_args=())
def _cells(inputs: Tensor, weight: Tensor, bias: Tensor, stored: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The state after each step, and what the backward pass needs: the gates, and one more value for each unit."""
    return _kernels(inputs).forward(*(x.contiguous() for x in (inputs, weight, bias, stored, starts)))


@torch.library.custom_op("rlloss::cells_backward", mutates_args=())
def _cells_backward(
    grad: Tensor, weight: Tensor, before: Tensor, gates: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the gates' sums, and of the state before each step.

    Those of the input's share of the sums come first and those of the state's last. In an LSTM they are the same four.
    """
    return _kernels(grad).backward(*(x.contiguous() for x in (grad, weight, before, gates, starts)))


@_cells.register_fake
def _fake_cells(inputs: Tensor, weight: Tensor, bias: Tensor, stored: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    rows, steps, count, width = inputs.shape
    return stored.new_empty(stored.shape), inputs.new_empty(rows, steps, count + 1, width)


@_cells_backward.register_fake
def _fake_backward(
    grad: Tensor, weight: Tensor, before: Tensor, gates: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    parts, rows, steps, width = grad.shape
    return grad.new_empty(rows, steps, 6 if parts == 1 else 4, width), grad.new_empty(grad.shape)


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    _, weight, _, stored, starts = inputs
    ctx.save_for_backward(weight, stored, starts, *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise TraceError(
            "A second derivative through an LSTMModule or a GRUModule (create_graph=True) cannot be traced. Leave "
            "compile and cudagraphs off."
        )
    weight, stored, starts, after, gates = ctx.saved_tensors
    before, count = torch.where(starts[..., None], stored, after.roll(1, 2)), len(after) + 2
    to_sums, to_before = _cells_backward(grad, weight, before, gates, starts)
    to_hidden = to_sums[:, :, -count:].reshape(-1, len(weight))
    _, for_weight, for_bias, for_stored, _ = ctx.needs_input_grad
    return (
        to_sums[:, :, :count],
        to_hidden.T @ before[0].flatten(0, 1) if for_weight else None,
        to_hidden.sum(0) if for_bias else None,
        torch.where(starts[..., None], to_before, 0.0) if for_stored else None,
        None,
    )


_cells.register_autograd(_backward, setup_context=_setup_context)


def run_cells(inputs: Tensor, weight: Tensor, bias: Tensor | None, stored: Tensor, starts: Tensor) -> Tensor:
    """The state after each step, ``[parts, rows, time, width]``, in at least float32.

    Args:
        inputs: The input's share of the gates' sums, ``[rows, time, gates * width]``, in PyTorch's order of gates.
        weight: PyTorch's ``weight_hh``, ``[gates * width, width]``.
        bias: Its ``bias_hh``.
        stored: The states to start from, shaped as the result. Only those at ``starts`` are read.
        starts: Where a sequence starts, ``[rows, time]``. It must hold at each row's first step.
    """
    parts, rows, steps, width = stored.shape
    columns, dtype = (parts + 2) * width, torch.promote_types(weight.dtype, torch.float32)
    bias = weight.new_zeros(columns) if bias is None else bias
    shapes = [tuple(x.shape) for x in (inputs, weight, bias, starts)]
    # The kernels check no bounds.
    if parts not in (1, 2) or shapes != [(rows, steps, columns), (columns, width), (columns,), (rows, steps)]:
        raise ValueError(f"States of shape {list(stored.shape)} do not fit inputs, weights and starts of {shapes}.")
    inputs, weight, bias, stored = (x.to(dtype) for x in (inputs, weight, bias, stored))
    return _cells(inputs.unflatten(2, (parts + 2, width)), weight, bias, stored, starts)[0]
