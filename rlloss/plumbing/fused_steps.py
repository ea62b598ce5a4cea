"""Adam's step and the targets' as one operator each, for a traced update on the CPU.

Spelled out for each tensor, they would be half of what a compiler has to work through. Both do nothing if ``halted``.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlloss._torch import tracer

# The kernels use one thread, so more numbers than this are left to the compiler if it has several.
MOST_ON_ONE_THREAD = 1 << 22


def suits(tensors: Sequence[Tensor]) -> bool:
    """Whether an update is being recorded, has come to its steps, and the kernels can take these tensors."""
    if torch.compiler.is_compiling() or tracer.recorder is None or tracer.recorder.halted is None:
        return False
    is_plain = all(
        type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.layout == torch.strided and x.is_contiguous()
        for x in tensors
    )
    is_small = torch.get_num_threads() == 1 or sum(x.numel() for x in tensors) <= MOST_ON_ONE_THREAD
    return is_plain and is_small and {x.dtype for x in tensors} == {torch.float32}


@cache
def _kernels() -> Any:
    from rlloss.functional.kernels import steps  # Numba takes a while to load.

    return steps


def _table(*rows: list[Tensor]) -> np.ndarray:
    numbers = [*map(Tensor.numel, rows[0]), *map(Tensor.data_ptr, chain(*rows))]
    return np.array(numbers, np.int64).reshape(len(rows) + 1, -1)


def _adam(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    counts: list[Tensor],
    numbers: Tensor,
    halted: Tensor,
    maximize: bool,
    decoupled: bool,
) -> None:
    if not halted.item():
        table = _table(weights, gradients, means, squares, counts)
        _kernels().adam(table, numbers.numpy(), -1.0 if maximize else 1.0, decoupled)


def _follow(targets: list[Tensor], sources: list[Tensor], tau: Tensor, halted: Tensor) -> None:
    if not halted.item():
        _kernels().follow(_table(targets, sources), tau.item())


adam_ = torch.library.custom_op("rlloss::adam", _adam, mutates_args=("weights", "means", "squares", "counts"))
follow_ = torch.library.custom_op("rlloss::follow", _follow, mutates_args=("targets",))
#: The function behind each operator.
FUNCTIONS: dict[Any, Callable[..., None]] = {
    torch.ops.rlloss.adam.default: _adam,
    torch.ops.rlloss.follow.default: _follow,
}
