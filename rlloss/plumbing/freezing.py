"""Call a module with gradient to its inputs and none to its parameters."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.functional.gradients import stop_gradient
from rlloss.plumbing.substitution import StandIns, Substitution, Swap, can_twin, twin

T = TypeVar("T")


class _Thread(threading.local):
    #: Each open block's module, and what closing the block must undo.
    blocks: tuple[tuple[nn.Module, list[Any]], ...] = ()


_thread = _Thread()


def walk(module: nn.Module, *, leaves: bool = True) -> list[nn.Module]:
    """``modules()`` without the cost of building names; without ``leaves``, only those that hold others."""
    if module is None:
        return []
    found, seen = [module], {id(module)}
    position = 0
    while position < len(found):
        for child in found[position]._modules.values():
            if child is not None and (leaves or child._modules) and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
        position += 1
    return found


def running_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The buffers of ``module`` itself that a call may change. A class lists its others in ``_constants``."""
    constants = (*module.__dict__.get("_ranges", ()), *getattr(type(module), "_constants", ()))
    buffers = module._buffers.items() if module.training else ()
    return [(name, x) for name, x in buffers if x is not None and name not in constants]


def frozen_now() -> tuple[nn.Module, ...]:
    """The modules whose ``with frozen(...)`` blocks this thread has open."""
    return tuple([module for module, _ in _thread.blocks])


class Frozen:
    """What :func:`frozen` returns. Without ``parameters`` it only keeps the running statistics as they are."""

    parameters_too = True

    def __init__(self, module: nn.Module, *, parameters: bool = True) -> None:
        self.module, self.parameters_too = module, parameters

    def _stand_ins(self, modules: list[nn.Module]) -> StandIns:
        stand_ins: StandIns = {}
        for owner in modules:
            for x in owner._parameters.values() if self.parameters_too else ():
                if x is not None and x.requires_grad and x not in stand_ins:
                    stand_ins[x] = stop_gradient(x)
            for _, buffer in running_buffers(owner) if owner._buffers else ():
                stand_ins[buffer] = stop_gradient(buffer) if buffer.requires_grad else buffer.clone()
        return stand_ins

    def __enter__(self) -> Any:
        modules = walk(self.module)
        stand_ins = self._stand_ins(modules)
        ways: list[Any] = []
        if torch.compiler.is_compiling():
            ways.append(Swap(modules, stand_ins))
        elif stand_ins:
            scripted = [module for module in modules if isinstance(module, torch.jit.ScriptModule)]
            ways += [Swap(scripted, stand_ins), Substitution(modules, stand_ins)]
        for way in ways:
            way.__enter__()
        _thread.blocks = (*_thread.blocks, (self.module, ways))
        return self.module

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        ways, _thread.blocks = _thread.blocks[-1][1], _thread.blocks[:-1]
        for way in reversed(ways):
            way.__exit__(kind, error, traceback)

    def _apply_to(self, fn: Callable[[Any], T]) -> T:
        """``fn(module)``, frozen. It must reach the module through its argument, which may be a twin."""
        if torch.compiler.is_compiling():
            with self:
                return fn(self.module)
        if can_twin(modules := walk(self.module)):
            return fn(twin(modules, self._stand_ins(modules)))
        with self:
            result = fn(self.module)
            for way in _thread.blocks[-1][1][1:]:
                way.results += tensors_in(result)  # Compiled code makes its results unseen.
            return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._apply_to(lambda module: module(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("_"):
            raise AttributeError(name)
        if isinstance(attribute := getattr(self.module, name), nn.Module):
            return Frozen(attribute)
        if isinstance(attribute, Tensor):
            return stop_gradient(attribute)
        if not callable(attribute):
            return attribute
        return lambda *args, **kwargs: self._apply_to(lambda module: getattr(module, name)(*args, **kwargs))


def tensors_in(x: Any) -> list[Tensor]:
    """Inside containers and distributions too. PyTorch's pytrees are too slow to search every operation's arguments."""
    if isinstance(x, Tensor):
        return [x]
    if isinstance(x, (list, tuple)):
        return [leaf for item in x for leaf in tensors_in(item)]
    if isinstance(x, (dict, TensorDictBase)):
        return [leaf for item in x.values() for leaf in tensors_in(item)]
    return tensors_in(vars(x)) if isinstance(x, torch.distributions.Distribution) else []


def keeping_statistics(module: nn.Module) -> Frozen:
    """A block in which the running statistics of ``module`` move only in copies."""
    return Frozen(module, parameters=False)


def frozen(module: nn.Module) -> Frozen:
    """A view of ``module`` whose inputs get gradient and whose parameters get none.

    Call the view or any of its methods, or open it as a block to freeze the module for many calls. Running
    statistics, such as BatchNorm's, are left as they were. Other threads see no change in the module.

    >>> import torch
    >>> layer, x = nn.Linear(1, 1), torch.ones(1, requires_grad=True)
    >>> frozen(layer)(x).backward()
    >>> layer.weight.grad is None, x.grad is None
    (True, False)
    """
    if isinstance(module, Frozen):
        return module
    if not isinstance(module, nn.Module):
        raise TypeError(f"frozen takes an nn.Module, not a {type(module).__name__}.")
    return Frozen(module)


def while_frozen(module: nn.Module | Frozen, fn: Callable[[Any], T]) -> T:
    """``fn(module)`` with the module frozen; quicker than a block, but ``fn`` must use the module that it is given."""
    return frozen(module)._apply_to(fn)  # type: ignore[arg-type]
