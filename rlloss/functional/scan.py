"""The one recursion over time, as a ``torch.library`` operator."""

import importlib.util
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from rlloss._torch import under_transform
from rlloss.functional.kernels import portable
from rlloss.functional.shapes import widen


def _prepare(x: Tensor, discount: Tensor) -> tuple[Tensor, Tensor]:
    # The kernels check no bounds.
    if x.ndim != 3 or x.shape != discount.shape or x.dtype != discount.dtype:
        raise ValueError("rlloss::scan takes two [rows, time, columns] tensors of one shape and dtype.")
    return x.contiguous(), discount.contiguous()


@torch.library.custom_op("rlloss::scan", mutates_args=())
def scan(x: Tensor, discount: Tensor, forwards: bool) -> Tensor:
    """``y[t] = x[t] + discount[t] * y[t + 1]`` on ``[rows, time, columns]``, or ``y[t - 1]`` if ``forwards``."""
    return portable.scan(*_prepare(x, discount), forwards).contiguous()


@scan.register_kernel("cpu")
def _cpu_scan(x: Tensor, discount: Tensor, forwards: bool) -> Tensor:
    from rlloss.functional.kernels import cpu

    return cpu.scan(*_prepare(x, discount), forwards)


_triton_works = True


def _cuda_scan(x: Tensor, discount: Tensor, forwards: bool) -> Tensor:
    global _triton_works
    x, discount = _prepare(x, discount)
    if _triton_works:
        try:
            from rlloss.functional.kernels import cuda

            return cuda.scan(x, discount, forwards)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton builds its launcher with a C compiler, which may not be there.
            _triton_works, cause = False, " ".join(str(error).split())[:160]
            warnings.warn(f"Triton cannot run ({cause}), so returns are summed in plain PyTorch.", stacklevel=2)
    return portable.scan(x, discount, forwards).contiguous()


if importlib.util.find_spec("triton") is not None:
    scan.register_kernel("cuda", _cuda_scan)


@scan.register_fake
def _fake_scan(x: Tensor, discount: Tensor, forwards: bool) -> Tensor:
    return x.new_empty(x.shape)


def _previous(x: Tensor, forwards: bool) -> Tensor:
    """At each step, the element that a scan in this direction visits just before it; zero at its start."""
    edge = torch.zeros_like(x[:, :1])
    return torch.cat([edge, x[:, :-1]] if forwards else [x[:, 1:], edge], 1)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    _, discount, ctx.forwards = inputs
    ctx.save_for_backward(discount, output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    discount, y = ctx.saved_tensors
    grad_x = scan(grad, _previous(discount, not ctx.forwards), not ctx.forwards)
    if not ctx.needs_input_grad[1]:
        return grad_x, None, None
    return grad_x, grad_x * portable.behind(discount, _previous(y, ctx.forwards)), None


scan.register_autograd(_backward, setup_context=_setup_context)


def time_axis(x: Tensor, time_dim: int) -> int:
    if not -x.ndim <= time_dim < x.ndim:
        raise IndexError(f"time_dim={time_dim} is out of range for a tensor of shape {list(x.shape)}.")
    return time_dim % x.ndim


def check_broadcasts(name: str, factor: Tensor | float, like: Tensor) -> None:
    if not isinstance(factor, Tensor) or factor.ndim == 0:
        return
    sizes = zip(reversed(factor.shape), reversed(like.shape), strict=False)
    if factor.ndim > like.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"{name} has shape {list(factor.shape)}, which does not broadcast to {list(like.shape)}.")


def discounted_scan(x: Tensor, discount: Tensor | float, *, time_dim: int) -> Tensor:
    """Accumulate ``x`` from the end of time to its start, in linear time and memory::

        y[t] = x[t] + discount[t] * y[t + 1]

    ``discount`` is a number or a tensor that broadcasts to ``x``. Nothing crosses a zero discount, not even NaN.
    The result is at least float32, and differentiates twice with respect to both arguments.

    >>> discounted_scan(torch.ones(4), torch.tensor([0.5, 0.0, 0.5, 0.5]), time_dim=0)
    tensor([1.5000, 1.0000, 1.5000, 1.0000])
    """
    axis = time_axis(x, time_dim)
    check_broadcasts("discount", discount, x)
    x = widen(x)
    if x.numel() == 0:
        return x.clone()
    if not isinstance(discount, Tensor):
        discount = x.new_full((), discount)
    layout = (math.prod(x.shape[:axis]), x.shape[axis], -1)
    discount = discount.to(x.device, x.dtype).expand_as(x).reshape(layout)
    backend = portable.scan if under_transform() else scan
    return backend(x.reshape(layout), discount, False).reshape(x.shape)
