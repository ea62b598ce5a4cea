"""Adam's step and the targets' as Numba kernels, each one pass over the float32 tensors at a table of addresses."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from rlloss.functional.kernels.cpu import kernel

F = np.float32


@intrinsic
def _floats_at(context: Any, address: Any) -> Any:
    pointer = numba.types.CPointer(numba.float32)
    return pointer(address), lambda target, builder, _, args: builder.inttoptr(args[0], target.get_value_type(pointer))


@kernel
def adam(table: Any, numbers: Any, sign: float, decoupled: bool) -> None:
    """The rows of ``table`` are the sizes, and the addresses of the weights, gradients, two moments and counts."""
    lr, beta1, beta2, eps, decay = numbers
    first, second, floor, direction = F(1 - beta1), F(1 - beta2), F(eps), F(sign)
    shrink, pull = (F(1 - lr * decay), F(0)) if decoupled else (F(1), F(decay))
    for i in range(table.shape[1]):
        size, count = table[0, i], _floats_at(table[5, i])
        weight, gradient = numba.carray(_floats_at(table[1, i]), size), numba.carray(_floats_at(table[2, i]), size)
        mean, square = numba.carray(_floats_at(table[3, i]), size), numba.carray(_floats_at(table[4, i]), size)
        count[0] += 1
        rate, scale = F(lr / (1 - beta1 ** np.float64(count[0]))), F((1 - beta2 ** np.float64(count[0])) ** -0.5)
        for j in range(size):
            g = direction * gradient[j] + (pull * weight[j] if pull else F(0))
            m, v = mean[j] + first * (g - mean[j]), square[j] + second * (g * g - square[j])
            mean[j], square[j] = m, v
            weight[j] = shrink * weight[j] - rate * m / (np.sqrt(v) * scale + floor)


@kernel
def follow(table: Any, tau: Any) -> None:
    """The rows of ``table`` are the sizes, and the addresses of the targets and their sources."""
    share = F(tau[()])
    for i in range(table.shape[1]):
        size = table[0, i]
        target, source = numba.carray(_floats_at(table[1, i]), size), numba.carray(_floats_at(table[2, i]), size)
        for j in range(size):
            target[j] += share * (source[j] - target[j])
