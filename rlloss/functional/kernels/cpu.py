"""The scan, and the returns fused around it, as Numba kernels."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

# Below this many elements, starting a thread costs more than it saves.
ELEMENTS_PER_THREAD = 1 << 18


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    # Only fused multiply-add: the rest of fastmath would assume that there is no NaN.
    options = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package nor the user's cache folder is writable.
        return numba.njit(**options)(function)


@kernel
def _scan(x: Any, discount: Any, out: Any, forwards: bool) -> None:
    rows, steps, columns = x.shape
    if columns == 1:
        for row in range(rows):
            carry = 0.0
            for step in range(steps):
                t = np.uint64(step if forwards else steps - 1 - step)
                d = discount[row, t, 0]
                carry = x[row, t, 0] if d == 0 or step == 0 else x[row, t, 0] + d * carry
                out[row, t, 0] = carry
        return
    carries = np.zeros(columns)
    for row in range(rows):
        for step in range(steps):
            u = step if forwards else steps - 1 - step
            for c in range(columns):
                d = discount[row, u, c]
                carries[c] = x[row, u, c] if d == 0 or step == 0 else x[row, u, c] + d * carries[c]
                out[row, u, c] = carries[c]


@kernel
def _gae(
    reward: Any,
    value: Any,
    next_value: Any,
    terminated: Any,
    done: Any,
    advantage: Any,
    target: Any,
    gamma: float,
    lmbda: float,
) -> None:
    rows, steps = reward.shape
    decay = gamma * lmbda
    for row in range(rows):
        carry = 0.0
        for step in range(steps):
            t = np.uint64(steps - 1 - step)  # Unsigned, so that Numba emits no wrap-around test.
            v = np.float64(value[row, t])
            if terminated[row, t]:
                carry = reward[row, t] - v
            elif done[row, t] or decay == 0:
                carry = reward[row, t] - v + gamma * next_value[row, t]
            else:
                carry = (reward[row, t] - v + gamma * next_value[row, t]) + decay * carry
            advantage[row, t] = carry
            target[row, t] = carry + v


def _launch(loop: Callable[..., None], arrays: list[np.ndarray], *scalars: float) -> None:
    """Split the rows over plain threads: Numba's own pool ignores torch's setting, and some kinds break on fork."""
    threads = min(torch.get_num_threads(), len(arrays[0]), arrays[0].size // ELEMENTS_PER_THREAD)
    if threads < 2:
        loop(*arrays, *scalars)
        return
    first, *others = zip(*(np.array_split(array, threads) for array in arrays), strict=True)
    with ThreadPoolExecutor(threads - 1) as pool:
        jobs = [pool.submit(loop, *share, *scalars) for share in others]
        loop(*first, *scalars)
        for job in jobs:
            job.result()


def scan(x: Tensor, discount: Tensor, forwards: bool) -> Tensor:
    out = torch.empty_like(x)
    _launch(_scan, [x.numpy(force=True), discount.numpy(force=True), out.numpy()], forwards)
    return out


def gae(inputs: list[Tensor], steps: int, gamma: float, lmbda: float) -> tuple[Tensor, Tensor]:
    """GAE in one pass over reward, value, next value, terminated and done, whose innermost dimension is time."""
    arrays = [x.contiguous().numpy(force=True) for x in inputs]
    # NumPy asks for huge pages, and on a large batch page faults would otherwise take longer than the arithmetic.
    advantage, target = np.empty((2, *arrays[0].shape), arrays[0].dtype)
    _launch(_gae, [x.reshape(-1, steps) for x in (*arrays, advantage, target)], gamma, lmbda)
    return torch.from_numpy(advantage), torch.from_numpy(target)
