"""Modes that watch or steer the operations of one call."""

import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlloss._torch import under_transform
from rlloss.networks.scoring import map_tensors
from rlloss.plumbing.freezing import tensors_in


class Widened(TorchFunctionMode):
    """Keeps code that was written for float32 in float64: its casts, its constants and the tensors that it makes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__")):
            return func(*args, **(kwargs or {}))
        widen = lambda x: x.double() if x.dtype == torch.float32 else x  # noqa: E731
        args, kwargs = map_tensors(widen, (args, kwargs or {}))
        args = [torch.float64 if x is torch.float32 else x for x in args]
        kwargs = {name: torch.float64 if x is torch.float32 else x for name, x in kwargs.items()}
        out = (Tensor.double if func is Tensor.float else func)(*args, **kwargs)
        return widen(out) if isinstance(out, Tensor) else out


class HeldConstants(TorchFunctionMode):
    """Keeps whatever joins the autograd graph without a gradient at the value that it had in a first call.

    Args:
        first: The mode that watched that call, or ``None`` to watch it.
    """

    def __init__(self, first: "HeldConstants | None" = None) -> None:
        super().__init__()
        self.constants: list[Tensor] = []
        self.first = first

    def _hold(self, x: Tensor) -> Tensor:
        if x.requires_grad or not x.is_floating_point():
            return x
        self.constants.append(x.clone())
        held = self.constants if self.first is None else self.first.constants
        position = len(self.constants) - 1
        return held[position].clone() if position < len(held) and held[position].shape == x.shape else x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled() and not under_transform():
            inputs = tensors_in((args, kwargs))
            if len(inputs) > 1 and any(x.requires_grad for x in inputs):
                name = getattr(func, "__name__", "")
                kept = int(name == "__setitem__" or name.startswith("__i") or name.rstrip("_") + "_" == name)
                if kept and args and isinstance(args[0], Tensor) and not args[0].requires_grad:
                    args[0].data.copy_(self._hold(args[0]))
                rest, kwargs = map_tensors(self._hold, (args[kept:], kwargs or {}))
                args = (*args[:kept], *rest)
        return func(*args, **(kwargs or {}))


class HeldQuantiles(TorchFunctionMode):
    """Keeps each gamma or Dirichlet sample at the quantile it had in a first call, to first order.

    That is what their gradients assume. They come from a rejection sampler, for which the same seed does not do it.

    Args:
        first: The mode that watched that call, or ``None`` to watch it.
    """

    def __init__(self, first: "HeldQuantiles | None" = None) -> None:
        super().__init__()
        self.draws: list[tuple[Tensor, Tensor]] = []
        self.first = first

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func is not torch._standard_gamma and func is not torch._sample_dirichlet:
            return out
        self.draws.append((args[0].detach().clone(), out.detach().clone()))
        if self.first is None:
            return out
        shape, x = self.first.draws[len(self.draws) - 1]
        if func is torch._standard_gamma:
            return x + torch._standard_gamma_grad(shape, x) * (args[0] - shape)
        moved = torch._dirichlet_grad(x, shape, shape.sum(-1, keepdim=True).expand_as(shape)) * (args[0] - shape)
        return x + moved - x * moved.sum(-1, keepdim=True)


class Narrowings(TorchDispatchMode):
    """Notes the first place at which a float64 tensor with a graph is cast down, and to what."""

    found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        is_cast = func is torch.ops.aten._to_copy.default and args[0].requires_grad and out.is_floating_point()
        if is_cast and args[0].dtype == torch.float64 and out.dtype != torch.float64 and self.found is None:
            frames = (x for x, _ in traceback.walk_stack(sys._getframe(1)) if x.f_code.co_name != "__torch_function__")
            frame = next(x for x in frames if not x.f_globals.get("__name__", "").startswith("torch."))
            # Hugging Face's norms and adapters do so on purpose.
            if not frame.f_globals.get("__name__", "").startswith(("transformers.", "peft.")):
                self.found = f"{out.dtype}, at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        return out


class DeviceError(RuntimeError):
    """An operation that would wait for an accelerator, or fail on one."""


class OneDevice(TorchDispatchMode):
    """On the meta device, refuses what needs values, and what mixes in a tensor from another device."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = func.overloadpacket.__name__, tensors_in((args, kwargs))
        if any(x.is_meta for x in inputs):
            leaves_device = name == "_to_copy" and (kwargs or {}).get("device") not in (None, torch.device("meta"))
            if leaves_device or torch.Tag.data_dependent_output in func.tags:
                raise DeviceError(f"waits for the device to read a value ({name})")
            indexes_by_mask = name.startswith("index") and any(x.dtype == torch.bool for x in inputs[1:])
            if name in ("nonzero", "masked_select") or "unique" in name or (name == "index" and indexes_by_mask):
                raise DeviceError(f"waits for the device to learn a data-dependent shape ({name})")
            if name in ("_sample_dirichlet", "_dirichlet_grad", "_standard_gamma", "_standard_gamma_grad"):
                return torch.empty_like(inputs[0])  # Elementwise, but without a meta kernel.
            # Scalars and indices may come from the host, and a copy is how data gets there.
            strays = [x for x in inputs if not x.is_meta and x.ndim]
            if strays and name not in ("copy_", "index", "index_put", "index_put_"):
                raise DeviceError(f"mixes in a tensor of shape {list(strays[0].shape)} on another device ({name})")
        return func(*args, **(kwargs or {}))
