"""The private APIs of torch that rlloss reads. This file imports nothing of rlloss, so any layer may use it."""

import sys
import threading
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributions import Distribution
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

torch_optimizer: Any = sys.modules[torch.optim.Optimizer.__module__]
foreach_add_, foreach_copy_, foreach_lerp_ = torch._foreach_add_, torch._foreach_copy_, torch._foreach_lerp_
foreach_sub, foreach_sub_, foreach_mul = torch._foreach_sub, torch._foreach_sub_, torch._foreach_mul
foreach_div, foreach_div_ = torch._foreach_div, torch._foreach_div_
foreach_mul_ = torch._foreach_mul_
foreach_norm, foreach_sqrt = torch._foreach_norm, torch._foreach_sqrt
fused_adam_, fused_adamw_ = torch._fused_adam_, torch._fused_adamw_
is_profiled = torch._C._autograd._profiler_enabled
BatchNorm = nn.modules.batchnorm._BatchNorm
flatten_dense = torch._C._nn.flatten_dense_tensors


def active_ddp() -> DistributedDataParallel | None:
    """The wrapper whose call is in progress."""
    return DistributedDataParallel._active_ddp_module


def under_transform() -> bool:
    """Whether ``torch.func`` or forward-mode differentiation is on; a kernel would drop their tangents."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def under_vmap() -> bool:
    """Whether a tensor may stand for many, so that Python cannot read it."""
    return any(level.key().name == "Vmap" for level in torch._C._functorch.get_interpreter_stack() or ())


def under_dispatch_mode() -> bool:
    """Whether something watches each operator, and would miss what NumPy computes."""
    return torch._C._len_torch_dispatch_stack() > 0


def backward(objective: Tensor) -> None:
    """``objective.backward()`` for a scalar, without the checks of arguments that it does not have."""
    if type(objective) is not Tensor or tracing() or under_transform() or torch._C._is_torch_function_mode_enabled():
        return objective.backward()
    options = {"allow_unreachable": True, "accumulate_grad": True}
    torch.autograd.graph._engine_run_backward((objective,), (objective.new_ones(()),), False, False, (), **options)


def version_of(x: Tensor) -> int:
    """A count that rises with each in-place change of ``x``."""
    return x._version


def base_of(x: Tensor) -> Tensor:
    """The tensor that ``x`` is a view of, or ``x`` itself."""
    return x if x._base is None else x._base


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which ``module`` keeps its parameters, unset ones included."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def unobserved(module: nn.Module) -> bool:
    """Whether calling ``module`` does nothing but run its class's ``forward``."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
    )


def padding_of(convolution: Any) -> list[int]:
    """The padding of a convolution, ``"same"`` included, as ``torch.nn.functional.pad`` takes it."""
    return convolution._reversed_padding_repeated_twice


class UncheckedDistribution(Distribution):
    """Skips the checks of ``Distribution.__init__``, which take longer than building a Gaussian."""

    _validate_args = False

    def __init__(self, batch_shape: torch.Size, event_shape: torch.Size) -> None:
        self._batch_shape, self._event_shape = batch_shape, event_shape


def uncompiled(module: Any) -> Any:
    """The module that ``torch.compile`` wrapped, or ``module`` itself."""
    return module._modules.get("_orig_mod", module) if isinstance(module, nn.Module) else module


class _Thread(threading.local):
    recorder: Any = None


#: Holds the recorder that is tracing this thread, if there is one.
tracer = _Thread()


def tracing() -> bool:
    """Whether operators are being recorded, so that a number read from a tensor would stay in the graph for good."""
    return torch.compiler.is_compiling() or tracer.recorder is not None


def loop_step() -> Any:
    """A block around one turn of a loop over time. Turns with the same operators are compiled once."""
    return nullcontext() if torch.compiler.is_compiling() or tracer.recorder is None else tracer.recorder.step()


@lru_cache(64)
def _is_torchs(function: Any) -> bool:
    """Whether a function, and each that it wraps, was written in torch."""
    is_its = getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")
    return is_its and (not hasattr(function, "__wrapped__") or _is_torchs(function.__wrapped__))


def steps_plainly(optimizer: Any) -> bool:
    """Whether ``optimizer.step`` does nothing but run its class's own, apart from a scheduler's note that it ran."""
    own = optimizer.__dict__.get("step")
    return not (
        (type(optimizer).__module__.startswith("torch.") and not _is_torchs(type(optimizer).step))
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch_optimizer._global_optimizer_pre_hooks
        or torch_optimizer._global_optimizer_post_hooks
        or (own is not None and getattr(own, "__globals__", {}).get("__name__") != "torch.optim.lr_scheduler")
        or (own is not None and own.__wrapped__ is not type(optimizer).step)
    )


def storage_users(x: Tensor) -> int:
    """A count that rises with each further tensor on the memory of ``x``."""
    return torch._C._storage_Use_Count(x.untyped_storage()._cdata)


def silence_capturable_warning(optimizer: Any) -> None:
    optimizer._warned_capturable_if_run_uncaptured = True


def computed_once(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x.to(dtype)``, which Inductor must store instead of computing it again for each element that reads it."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order(x.to(dtype), x.stride())
