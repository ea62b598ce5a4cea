"""Modes that watch or steer the operations of one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NORMAL, UNIFORM = 0.3, 0.1


def _tensors(*trees: Any) -> list[Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor)]


def _normal(out: Tensor, mean: Any = 0.0, std: Any = 1.0, *_: Any) -> Any:
    return out.fill_(NORMAL).mul_(std).add_(mean)


def _uniform(out: Tensor, low: float = 0.0, high: float = 1.0) -> Any:
    return out.fill_(low + UNIFORM * (high - low))


def _bernoulli(out: Tensor, x: Tensor, p: Any = None) -> Any:
    return out.copy_(torch.as_tensor(x if p is None else p) > UNIFORM)


# What replaces the result of each random operation, given that result and the operation's arguments.
_CONSTANT_DRAWS: dict[str, Callable[..., Any]] = {
    "randn": lambda out, *_: _normal(out),
    "randn_like": lambda out, *_: _normal(out),
    "normal": _normal,
    "normal_": lambda out, _, *moments: _normal(out, *moments),
    "rand": lambda out, *_: out.fill_(UNIFORM),
    "rand_like": lambda out, *_: out.fill_(UNIFORM),
    "uniform_": lambda out, _, *limits: _uniform(out, *limits),
    "exponential_": lambda out, *_: out.fill_(1.0),
    "bernoulli": _bernoulli,
    "bernoulli_": lambda out, x, *p: _bernoulli(out, x, *(p or [0.5])),
    "native_dropout": lambda out, x, p, *_: (x / (1 - p), out[1].fill_(True)),
    "multinomial": lambda out, weights, *_: out.copy_(weights.argmax(-1, keepdim=True)),
    "randint": lambda out, *limits: out.fill_(limits[0] if len(limits) == 3 else 0),
    "_standard_gamma": lambda out, shape, *_: out.copy_(shape),
    "_sample_dirichlet": lambda out, shape, *_: out.copy_(shape / shape.sum(-1, keepdim=True)),
    "randperm": lambda out, *_: out.sort().values,
}


class ConstantDraws(TorchDispatchMode):
    """Every element of a random draw is the same number, so that batches of two shapes get the same draws.

    Attributes:
        complete: Whether the call drew nothing that has no such stand-in, as a Poisson count has not.
    """

    complete = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        before = _random_state()
        out = func(*args, **(kwargs or {}))
        if stand_in := _CONSTANT_DRAWS.get(func.overloadpacket.__name__):
            return stand_in(out, *args)
        # Attention and recurrent kernels are tagged as random even without dropout.
        self.complete &= torch.equal(before, _random_state())
        return out


def _random_state() -> Tensor:
    return torch.cat([torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())])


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
    """Notes the first dtype that a float64 tensor with a graph is cast down to."""

    dtype: torch.dtype | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and args[0].requires_grad and out.is_floating_point():
            narrowed = args[0].dtype == torch.float64 and out.dtype != torch.float64
            self.dtype = self.dtype or (out.dtype if narrowed else None)
        return out


class DeviceError(RuntimeError):
    """An operation that would wait for an accelerator, or fail on one."""


class OneDevice(TorchDispatchMode):
    """On the meta device, refuses what needs values, and what mixes in a tensor from another device."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = func.overloadpacket.__name__, _tensors(args, kwargs)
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
