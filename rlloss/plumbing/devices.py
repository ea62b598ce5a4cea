"""Which device a network or a batch is on, and what a CUDA graph needs of the state that it reads."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from rlloss._torch import version_of

_copies: Any = WeakIdKeyDictionary()


def device_of(module: nn.Module) -> torch.device | None:
    """Where the parameters of ``module`` are, if it has any."""
    return next((p.device for p in module.parameters()), None)


def accelerator_of(td: TensorDictBase) -> torch.device | None:
    """The device of the first entry that is not on the CPU."""
    if td.device is not None:
        return None if td.device.type == "cpu" else td.device
    for entry in td.values():
        if isinstance(entry, Tensor):
            if not entry.is_cpu:
                return entry.device
        elif isinstance(entry, TensorDictBase) and (device := accelerator_of(entry)) is not None:
            return device
    return None


def capturing() -> bool:
    """Whether this thread's CUDA stream is recording a graph."""
    return not torch.compiler.is_compiling() and torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def moved(key: Any, x: Tensor, device: torch.device) -> Tensor:
    """The batch's entry ``x`` on ``device``."""
    if capturing():
        raise RuntimeError(f"{key!r} is on the CPU, where a CUDA graph cannot read it. Pass batch.to(device) instead.")
    return x.to(device)


def on_device(constant: Tensor, device: torch.device) -> Tensor:
    """``constant``, such as a bound, on ``device``. The copy is kept, since a CUDA graph cannot make one."""
    if constant.device == device:
        return constant
    if torch.compiler.is_compiling() or constant.requires_grad or constant.is_inference():
        return constant.to(device)
    copies = _copies.setdefault(constant, {})
    version, copy = copies.get(device, (None, None))
    if version != version_of(constant):
        with torch.inference_mode(False):
            copy = constant.to(device) if copy is None else copy.copy_(constant)
        copies[device] = version_of(constant), copy
    return copy


def gpus_of(module: nn.Module) -> list[torch.device]:
    return list({p.device for p in module.parameters() if p.is_cuda})
