"""Matrix multiplication for compiled graphs. PyTorch's takes twice as long for small ones, or on AMD's processors."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from rlloss.compiler.cpu_graphs import launch

#: The most multiply-adds of one matrix multiplication in bfloat16 that the kernel takes.
MOST_WIDENED = 1 << 21


def needs_own_products() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and torch.get_num_threads() == 1


def longest_side() -> float:
    """The largest dimension of a multiplication at which the kernel is the faster."""
    name = str(torch.cpu.get_capabilities().get("cpu_name")) if hasattr(torch.cpu, "get_capabilities") else ""
    return math.inf if "AMD" in name else 127


@cache
def _kernel() -> Future[Any]:
    """Built beside the caller's own work. The very first library also precompiles Inductor's header, slowly."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    source = files(__package__).joinpath("matmul.cpp").read_text()
    arguments = ["const void*"] * 3 + ["void*"] + ["int64_t"] * 16
    pool = ThreadPoolExecutor(1)
    future = pool.submit(CppPythonBindingsCodeCache.load_pybinding, arguments, source)
    pool.shutdown(wait=False)
    return future


class Products:
    """Stands in for the functions that Inductor's code calls, and leaves to PyTorch what the kernel cannot take."""

    def __init__(self, usual: Any, longest: float = math.inf) -> None:
        self._usual, self._longest, self._kernel = usual, longest, _kernel()
        self._plans: dict[Any, tuple[int, ...]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name.startswith("_") else self._usual, name, value)

    def _multiplies(self, bias: Tensor | None, a: Tensor, b: Tensor, out: Tensor) -> bool:
        layout = (a.shape, a.stride(), b.shape, b.stride(), out.stride(), out.dtype, out.is_cpu)
        key = layout if bias is None else (layout, bias.shape, bias.stride())
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = _plan(bias, a, b, out) if max(*a.shape[-2:], b.shape[-1]) <= self._longest else ()
        if plan:
            launch(self._kernel.result(), a, b, out if bias is None else bias, out, *plan)
        return bool(plan)

    def mm(self, a: Tensor, b: Tensor, *, out: Tensor) -> None:
        if not self._multiplies(None, a, b, out):
            (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out=out)

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1, beta: float = 1, out: Tensor) -> None:
        if alpha != 1 or beta != 1 or not self._multiplies(bias, a, b, out):
            (torch.addmm if a.ndim == 2 else torch.baddbmm)(bias, a, b, alpha=alpha, beta=beta, out=out)

    bmm, baddbmm = mm, addmm


def _is_worth_widening(a: Tensor, b: Tensor, start: Tensor) -> bool:
    """PyTorch's bfloat16 kernels are the faster ones, but take as long to start as a small multiplication does."""
    spans = [x.shape[-2] * x.stride(-2) + x.shape[-1] * x.stride(-1) for x in (a, b, start)]
    return max(a.shape[-2] * a.shape[-1] * b.shape[-1], *(8 * span for span in spans)) <= MOST_WIDENED


def _plan(bias: Tensor | None, a: Tensor, b: Tensor, out: Tensor) -> tuple[int, ...]:
    """The kernel's sizes and strides, or nothing if it cannot take these tensors."""
    start = out if bias is None else bias.expand_as(out)
    is_plain = all(x.is_cpu and x.dtype == out.dtype and x.numel() for x in (a, b, start, out))
    is_plain = is_plain and (
        out.dtype == torch.float32 or (out.dtype == torch.bfloat16 and _is_worth_widening(a, b, start))
    )
    if not is_plain or (out.shape[-1] > 1 and (out.stride(-1), start.stride(-1)) != (1, 1)):
        return ()
    a, b, start, out = (x if x.ndim == 3 else x[None] for x in (a, b, start, out))
    switches = out.dtype == torch.bfloat16, bias is not None
    return *switches, *out.shape, a.shape[-1], *a.stride(), *b.stride(), *start.stride()[:2], *out.stride()[:2]


@contextmanager
def own_products() -> Iterator[None]:
    """A block in which the code that Inductor loads binds these functions for good."""
    from torch._inductor import select_algorithm

    usual = select_algorithm.extern_kernels
    select_algorithm.extern_kernels = Products(usual, longest_side()) if needs_own_products() else usual  # type: ignore[assignment]
    try:
        yield
    finally:
        select_algorithm.extern_kernels = usual
    if needs_own_products():
        _kernel().result()  # A failure belongs to the build.
