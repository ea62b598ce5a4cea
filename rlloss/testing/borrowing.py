"""A module for a plain function, which owns the networks and tensors that the function was seen to use.

A deep copy of it runs the same function on the copied networks, so the checks leave the user's own alone.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlloss.networks.scoring import map_tensors
from rlloss.plumbing.entries import map_leaves
from rlloss.plumbing.freezing import tensors_in, walk


class _Sightings(TorchFunctionMode):
    """Notes the modules and tensors that a call uses without having made them, and how it found them."""

    def __init__(self, batch: TensorDictBase) -> None:
        super().__init__()
        self.made = {id(x): x for x in batch.values(True, True)}
        self.tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self.modules: dict[nn.Module, tuple[dict[str, Any], dict[str, Any]]] = {}

    def note(self, module: nn.Module, *_: Any) -> None:
        self.modules.setdefault(module, (dict(module.__dict__), dict(module._buffers)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tensors_in((args, kwargs)):
            if id(x) not in self.made and id(x) not in self.tensors and not nn.parameter.is_lazy(x):
                self.tensors[id(x)] = x, x.detach().clone()
        out = func(*args, **(kwargs or {}))
        self.made |= {id(x): x for x in tensors_in(out) if id(x) not in self.tensors}
        return out

    def undo(self) -> None:
        for x, before in self.tensors.values():
            if not torch._C._functorch.is_functorch_wrapped_tensor(x) and not x.is_meta and not x.equal(before):
                x.data.copy_(before)
        for module, (attributes, buffers) in self.modules.items():
            module.__dict__.update(attributes)
            module._buffers.update(buffers)


def _watch(function: Callable[[TensorDictBase], Any], batch: TensorDictBase, named: Sequence[Any]) -> _Sightings:
    batch = map_leaves(lambda _, x: x.detach().clone(), batch)
    seen = _Sightings(batch)
    for module in (below for each in named if isinstance(each, nn.Module) for below in walk(each)):
        seen.note(module)
    with ExitStack() as stack:
        stack.callback(seen.undo)
        stack.callback(nn.modules.module.register_module_forward_pre_hook(seen.note).remove)
        with seen:
            function(batch)
    return seen


def variables(function: Any) -> dict[str, Any]:
    """The objects that the function names, or that its object holds."""
    owner = getattr(function, "__self__", function)
    found = {**getattr(owner, "__dict__", {}), **getattr(owner, "_modules", {})}
    with suppress(TypeError, ValueError):
        names = inspect.getclosurevars(function)
        found |= {**names.globals, **names.nonlocals}
    return found


class _Originals:
    """The user's own objects, in the order of their stand-ins. Every copy refers to the same ones."""

    def __init__(self, modules: list[nn.Module], tensors: list[Tensor]) -> None:
        self.modules, self.tensors = modules, tensors

    def __deepcopy__(self, _: Any) -> "_Originals":
        return self


class _Swap(TorchFunctionMode):
    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self.stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda x: self.stand_ins.get(id(x), x), (args, kwargs or {}))
        return func(*args, **kwargs)


def _tensors(owner: nn.Module) -> list[Tensor]:
    return [x for m in walk(owner) for x in (*m._parameters.values(), *m._buffers.values()) if x is not None]


class Borrowed(nn.Module):
    """Holds what ``function(batch)`` uses, and the modules and tensors in ``named``."""

    def __init__(self, function: Callable[..., Any], batch: TensorDictBase, named: Sequence[Any], label: Any) -> None:
        super().__init__()
        # What a call makes anew, such as an nn.MSELoss(), is not in both.
        first, second = _watch(function, batch, named), _watch(function, batch, named)
        names = {id(x): name for name, x in variables(label).items()}
        modules = [module for module in first.modules if module in second.modules]
        below = {child for module in modules for child in walk(module)[1:]}
        for module in (module for module in modules if module not in below):
            self._modules[self._free(names.get(id(module), type(module).__name__))] = module
        owned = set(map(id, _tensors(self)))
        used = [x for key, (x, _) in first.tensors.items() if key in second.tensors]
        sources = {}
        for x in {id(x): x for x in (*used, *named) if isinstance(x, Tensor) and id(x) not in owned}.values():
            is_trained = x.requires_grad and x.is_leaf
            stand_in = nn.Parameter(x.detach().clone()) if is_trained else x.detach().clone()
            slots: Any = self._parameters if is_trained else self._buffers
            slots[self._free(names.get(id(x), "tensor"))], sources[id(stand_in)] = stand_in, x
        self._originals = _Originals(walk(self)[1:], [sources.get(id(x), x) for x in _tensors(self)])

    def _free(self, name: str) -> str:
        return name if not hasattr(self, name) else self._free(f"{name}_")

    def stand_in(self, original: Any) -> Any:
        """The tensor that takes the place of ``original``. A module stands for itself."""
        pairs = zip(self._originals.tensors, _tensors(self), strict=True)
        return next((own for theirs, own in pairs if theirs is original), original)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """A block in which the user's modules and tensors act as those that this object holds."""
        pairs = list(zip(self._originals.modules, walk(self)[1:], strict=True))
        attributes = [theirs.__dict__ for theirs, _ in pairs]
        try:
            for theirs, own in pairs:
                object.__setattr__(theirs, "__dict__", own.__dict__)
            with _Swap(dict(zip(map(id, self._originals.tensors), _tensors(self), strict=True))):
                yield
        finally:
            for (theirs, _), own_attributes in zip(pairs, attributes, strict=True):
                object.__setattr__(theirs, "__dict__", own_attributes)
