"""A GRU's or an LSTM's loop over time as Numba kernels. ``rlloss.compiler.cells`` has the shapes.

All steps of the batch form one line, which is cut into lanes where sequences start. The lanes advance together, so that
each weight that is loaded serves all of them, however the batch is shaped. The loops are kept apart and plain because
LLVM vectorises no others.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload, register_jitable
from torch import Tensor

from rlloss.functional.kernels.cpu import kernel

LANES = 4
# Below this many multiplications, starting a thread costs more than it saves.
PRODUCTS_PER_THREAD = 1 << 25

_f = np.float32
ONE, TWO = _f(1), _f(2)  # A Python number would make float32 arithmetic float64.
_INLINED = {"forceinline": True, "fastmath": {"contract"}, "error_model": "numpy"}


@register_jitable(**_INLINED)
def _exp_parts(x: Any) -> Any:
    """``scale`` and ``rest`` with ``exp(x) = scale * (1 + rest)`` in float32. A call of libm would not vectorise."""
    x = _f(-60) if x < _f(-60) else x
    x = _f(60) if x > _f(60) else x
    # Adding 1.5 * 2**23 rounds to a whole number, and leaves that in the lowest bits.
    shifted = _f(x * _f(1.44269504) + _f(12582912))
    whole = shifted - _f(12582912)
    r = x - whole * _f(0.693359375) + whole * _f(2.12194440e-4)  # log(2), as an exact number and a remainder.
    series = _f(1 / 24) + r * (_f(1 / 120) + r * (_f(1 / 720) + r * _f(1 / 5040)))
    scale = np.int32((shifted.view(np.int32) + 127) << 23).view(np.float32)
    return scale, r + r * r * (_f(1 / 2) + r * (_f(1 / 6) + r * series))


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + math.exp(-x))


def _tanh(x: Any) -> Any:
    return math.tanh(x)


@overload(_sigmoid, jit_options=_INLINED)
def _sigmoid_for(x: Any) -> Any:
    def single(x: Any) -> Any:
        scale, rest = _exp_parts(-x)
        return ONE / (ONE + scale + scale * rest)

    return single if x == numba.float32 else _sigmoid


@overload(_tanh, jit_options=_INLINED)
def _tanh_for(x: Any) -> Any:
    def single(x: Any) -> Any:
        scale, rest = _exp_parts(TWO * x)
        expm1 = scale - ONE + scale * rest
        return expm1 / (expm1 + TWO)

    return single if x == numba.float32 else _tanh


@kernel
def _add_product(x: Any, weight: Any, out: Any) -> None:
    """``out += x @ weight``, for four lanes."""
    depth, columns = weight.shape
    for block in range(depth // 4):
        k = 4 * block
        a0, a1, a2, a3 = x[0, k], x[0, k + 1], x[0, k + 2], x[0, k + 3]
        b0, b1, b2, b3 = x[1, k], x[1, k + 1], x[1, k + 2], x[1, k + 3]
        c0, c1, c2, c3 = x[2, k], x[2, k + 1], x[2, k + 2], x[2, k + 3]
        d0, d1, d2, d3 = x[3, k], x[3, k + 1], x[3, k + 2], x[3, k + 3]
        for j in range(columns):
            w0, w1, w2, w3 = weight[k, j], weight[k + 1, j], weight[k + 2, j], weight[k + 3, j]
            out[0, j] = out[0, j] + a0 * w0 + a1 * w1 + a2 * w2 + a3 * w3
            out[1, j] = out[1, j] + b0 * w0 + b1 * w1 + b2 * w2 + b3 * w3
            out[2, j] = out[2, j] + c0 * w0 + c1 * w1 + c2 * w2 + c3 * w3
            out[3, j] = out[3, j] + d0 * w0 + d1 * w1 + d2 * w2 + d3 * w3
    for k in range(depth - depth % 4, depth):
        for lane in range(LANES):
            for j in range(columns):
                out[lane, j] += x[lane, k] * weight[k, j]


@kernel
def _forward(
    cuts: Any,
    starts: Any,
    inputs: Any,
    weight: Any,
    bias: Any,
    stored: Any,
    after: Any,
    gates: Any,
    state: Any,
    sums: Any,
) -> None:
    _, count, width = inputs.shape
    output, hidden = state[0], sums.reshape(LANES, count, width)
    for step in range(max(cuts[1] - cuts[0], cuts[2] - cuts[1], cuts[3] - cuts[2], cuts[4] - cuts[3])):
        for lane in range(LANES):
            for j in range(count * width):
                sums[lane, j] = bias[j]
            t = cuts[lane] + step
            if t < cuts[lane + 1] and starts[t]:
                for part in range(count - 2):
                    for j in range(width):
                        state[part, lane, j] = stored[part, t, j]
        _add_product(output, weight, sums)
        for lane in range(LANES):
            t = cuts[lane] + step
            if t >= cuts[lane + 1]:
                continue
            for gate in range(count):
                if gate != 2:
                    for j in range(width):
                        gates[t, gate, j] = _sigmoid(inputs[t, gate, j] + hidden[lane, gate, j])
            if count == 3:
                for j in range(width):
                    gates[t, 2, j] = _tanh(inputs[t, 2, j] + gates[t, 0, j] * hidden[lane, 2, j])
                for j in range(width):
                    gates[t, 3, j] = hidden[lane, 2, j]
                    output[lane, j] = gates[t, 2, j] + gates[t, 1, j] * (output[lane, j] - gates[t, 2, j])
            else:
                for j in range(width):
                    gates[t, 2, j] = _tanh(inputs[t, 2, j] + hidden[lane, 2, j])
                for j in range(width):
                    state[1, lane, j] = gates[t, 1, j] * state[1, lane, j] + gates[t, 0, j] * gates[t, 2, j]
                for j in range(width):
                    squashed = gates[t, 4, j] = _tanh(state[1, lane, j])
                    output[lane, j] = gates[t, 3, j] * squashed
            for part in range(count - 2):
                for j in range(width):
                    after[part, t, j] = state[part, lane, j]


@kernel
def _backward(
    cuts: Any,
    starts: Any,
    grad: Any,
    weight: Any,
    before: Any,
    gates: Any,
    to_sums: Any,
    to_before: Any,
    carry: Any,
    sums: Any,
) -> None:
    parts, _, width = grad.shape
    count = parts + 2
    output, hidden = carry[0], sums.reshape(LANES, count, width)
    for step in range(max(cuts[1] - cuts[0], cuts[2] - cuts[1], cuts[3] - cuts[2], cuts[4] - cuts[3])):
        for lane in range(LANES):
            t = cuts[lane + 1] - 1 - step
            if t < cuts[lane]:
                continue
            for part in range(parts):
                for j in range(width):
                    carry[part, lane, j] += grad[part, t, j]
            if count == 3:
                for j in range(width):
                    new = gates[t, 2, j]
                    to_sums[t, 2, j] = output[lane, j] * (ONE - gates[t, 1, j]) * (ONE - new * new)
                for j in range(width):
                    reset = gates[t, 0, j]
                    hidden[lane, 2, j] = to_sums[t, 2, j] * reset
                    hidden[lane, 0, j] = to_sums[t, 2, j] * reset * (ONE - reset) * gates[t, 3, j]
                for j in range(width):
                    update = gates[t, 1, j]
                    kept = output[lane, j] = output[lane, j] * update
                    hidden[lane, 1, j] = kept * (ONE - update) * (before[0, t, j] - gates[t, 2, j])
                for gate in range(2):
                    for j in range(width):
                        to_sums[t, gate, j] = hidden[lane, gate, j]
            else:
                for j in range(width):
                    show, squashed = gates[t, 3, j], gates[t, 4, j]
                    shown = output[lane, j] * show
                    hidden[lane, 3, j] = shown * (ONE - show) * squashed
                    carry[1, lane, j] += shown * (ONE - squashed * squashed)
                for j in range(width):
                    write, new = gates[t, 0, j], gates[t, 2, j]
                    written = carry[1, lane, j] * write
                    hidden[lane, 0, j] = written * (ONE - write) * new
                    hidden[lane, 2, j] = written * (ONE - new * new)
                for j in range(width):
                    keep = gates[t, 1, j]
                    kept = carry[1, lane, j] = carry[1, lane, j] * keep
                    hidden[lane, 1, j] = kept * (ONE - keep) * before[1, t, j]
                for j in range(width):
                    output[lane, j] = 0
            for gate in range(count):
                for j in range(width):
                    to_sums[t, gate - count, j] = hidden[lane, gate, j]
        _add_product(sums, weight, output)
        for lane in range(LANES):
            t = cuts[lane + 1] - 1 - step
            for part in range(parts if t >= cuts[lane] else 0):
                for j in range(width):
                    to_before[part, t, j] = carry[part, lane, j]
                for j in range(width if starts[t] else 0):
                    carry[part, lane, j] = 0


def _launch(loop: Callable[..., None], starts: Tensor, weight: Tensor, *arrays: np.ndarray) -> None:
    """Give each thread four lanes of about equal length, and memory for their states and sums."""
    flags, (columns, width) = starts.numpy().reshape(-1), weight.shape
    firsts = np.append(np.flatnonzero(flags), len(flags))
    worth = len(flags) * columns * width // PRODUCTS_PER_THREAD
    threads = max(1, min(torch.get_num_threads(), len(firsts) // LANES, worth))
    cuts = firsts[firsts.searchsorted(np.arange(LANES * threads + 1) * len(flags) // (LANES * threads))]

    def run(first: int) -> None:
        state, sums = (np.zeros(x, arrays[0].dtype) for x in [(columns // width - 2, LANES, width), (LANES, columns)])
        loop(cuts[first : first + LANES + 1], flags, *arrays, state, sums)

    if threads == 1:
        run(0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run, range(0, LANES * threads, LANES)))


def _line(x: Tensor, dim: int) -> np.ndarray:
    """``x`` with its rows, at ``dim``, and their steps as one dimension."""
    return x.numpy(force=True).reshape(*x.shape[:dim], -1, *x.shape[dim + 2 :])


def forward(inputs: Tensor, weight: Tensor, bias: Tensor, stored: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    rows, steps, count, width = inputs.shape
    after, gates = torch.empty_like(stored), inputs.new_empty(rows, steps, count + 1, width)
    weights = np.ascontiguousarray(weight.numpy(force=True).T), bias.numpy(force=True)
    _launch(_forward, starts, weight, _line(inputs, 0), *weights, _line(stored, 1), _line(after, 1), _line(gates, 0))
    return after, gates


def backward(grad: Tensor, weight: Tensor, before: Tensor, gates: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    parts, rows, steps, width = grad.shape
    to_sums, to_before = grad.new_empty(rows, steps, 6 if parts == 1 else 4, width), torch.empty_like(grad)
    given = _line(grad, 1), weight.numpy(force=True), _line(before, 1), _line(gates, 0)
    _launch(_backward, starts, weight, *given, _line(to_sums, 0), _line(to_before, 1))
    return to_sums, to_before
