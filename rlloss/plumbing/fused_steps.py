"""Adam's step and the targets' as one operator each, for a traced update on the CPU.

Spelled out for each tensor, they would be half of what a compiler has to work through. Both do nothing if ``halted``.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rlloss._torch import tracer

Step: TypeAlias = Callable[[], None]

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
) -> Step:
    table, sign = _table(weights, gradients, means, squares, counts), -1.0 if maximize else 1.0
    return partial(_unless, halted.numpy(), _kernels().adam, (table, numbers.numpy(), sign, decoupled))


def _follow(targets: list[Tensor], sources: list[Tensor], tau: Tensor, halted: Tensor) -> Step:
    return partial(_unless, halted.numpy(), _kernels().follow, (_table(targets, sources), tau.numpy()))


def _unless(halted: np.ndarray, kernel: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    if not halted:
        kernel(*arguments)


def _operator(name: str, bind: Callable[..., Step], arguments: str, changed: tuple[str, ...]) -> Any:
    def run(*args: Any) -> None:
        bind(*args)()

    return torch.library.custom_op(f"rlloss::{name}", run, mutates_args=changed, schema=f"({arguments}) -> ()")


adam_ = _operator(
    "adam",
    _adam,
    "Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] means, Tensor(c!)[] squares, Tensor(d!)[] counts, "
    "Tensor numbers, Tensor halted, bool maximize, bool decoupled",
    ("weights", "means", "squares", "counts"),
)
follow_ = _operator(
    "follow", _follow, "Tensor(a!)[] targets, Tensor[] sources, Tensor tau, Tensor halted", ("targets",)
)
#: For each operator, the function that binds its arguments. The step holds their addresses, and not the tensors.
BINDERS: dict[Any, Callable[..., Step]] = {
    torch.ops.rlloss.adam.default: _adam,
    torch.ops.rlloss.follow.default: _follow,
}
