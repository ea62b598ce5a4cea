"""Compile a graph with Inductor, which keeps the result on disk."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import fx

from rlloss.compiler.libraries import joint_libraries
from rlloss.compiler.matmul import own_products

OPTIONS = {
    "fallback_random": True,  # Eager's generator, so that a compiled update draws what an eager one would.
    # Tuning on made-up inputs can trip a bounds check on the device, which ends the CUDA context.
    "triton.autotune_at_compile_time": False,
    **dict.fromkeys(["size_asserts", "alignment_asserts", "scalar_asserts"], False),  # Traced checks the layouts.
}

_compiled: dict[Any, Callable[..., Any]] = {}
_said: set[str] = set()


def can_compile(device_type: str) -> bool:
    """Whether Inductor finds a compiler for such a device."""
    from torch._inductor import cpp_builder
    from torch.utils._triton import has_triton

    if device_type != "cpu":
        return device_type in ("cuda", "xpu") and has_triton()
    try:
        return bool(cpp_builder.get_cpp_compiler())
    except (RuntimeError, OSError):
        return False


def attempt(what: str, device: torch.device, build: Callable[[], None]) -> bool:
    """Call ``build``, which compiles. If that cannot be done here, say so in one line and return false."""
    if can_compile(device.type):
        try:
            with _showing_progress(what):
                build()
        except Exception as error:  # Each toolchain fails in its own way, and a replay is as right.
            cause = f"Compiling failed ({type(error).__name__}: {' '.join(str(error).split())[:160]})"
        else:
            return True
    else:
        needs = {"cpu": "C++ compiler, such as g++ or MSVC", "cuda": "Triton"}
        cause = f"There is no {needs.get(device.type, f'compiler for {device.type}')}"
    if cause not in _said:
        _said.add(cause)
        warnings.warn(f"{cause}, so the traced graph is replayed without compiling.", stacklevel=2)
    return False


@cache
def orders_draws() -> bool:
    """Whether Inductor keeps random draws in their order. That of torch 2.11 does not."""
    from torch._inductor.fx_passes import post_grad

    return hasattr(post_grad, "_chain_random_ops_for_ordering")


def compile_graph(graph: fx.GraphModule, layouts: list[Any]) -> Callable[..., Any]:
    key = (graph.code, *layouts, torch.get_num_threads())
    if key not in _compiled:
        from torch._inductor import standalone_compile

        inputs: list[Any] = [
            torch.empty_strided(shape, stride, dtype=dtype, device=device) for shape, stride, dtype, device in layouts
        ]
        with torch.no_grad(), own_products(), joint_libraries(), warnings.catch_warnings(action="ignore"):
            artifact = standalone_compile(
                graph, inputs, dynamic_shapes="from_example_inputs", options={"config_patches": OPTIONS}
            )

        def compiled(*tensors: Any) -> Any:
            return artifact(*tensors)

        _compiled[key] = compiled
        # Once glibc has freed a block this large, it stops returning a step's memory to the system, which would have to
        # map it again page by page.
        torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
    return _compiled[key]


@contextmanager
def _showing_progress(what: str, patience: float = 3.0) -> Iterator[None]:
    """Say what is going on, if it takes long."""
    timer = threading.Timer(
        patience, print, [f"rlloss: compiling {what}; later runs reuse the result."], {"file": sys.stderr}
    )
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
