"""The modules of some kind below a loss, without a walk through all of them in each call."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn

from rlloss.plumbing.freezing import walk


def _versions(modules: list[Any]) -> list[int]:
    return list(map(torch._C._dynamo.guards.dict_version, modules))


class Selection:
    """Calling it gives the modules for which ``test`` holds. That is asked anew once a child is set.

    With ``buffers``, also once a buffer is.
    """

    def __init__(self, test: Callable[[nn.Module], bool], *, buffers: bool = False) -> None:
        self._test, self._buffers = test, buffers
        self._known: WeakKeyDictionary[nn.Module, tuple[list[Any], list[int], list[Any]]] = WeakKeyDictionary()

    def __call__(self, root: nn.Module) -> list[Any]:
        if torch.compiler.is_compiling():
            return [x for x in walk(root) if self._test(x)]
        if (known := self._known.get(root)) is not None and _versions(known[0]) == known[1]:
            return [x() for x in known[2]]
        modules = walk(root)
        chosen = [x for x in modules if self._test(x)]
        slots = [x._modules for x in modules] + [x._buffers for x in modules if self._buffers]
        # A scripted module keeps no dictionaries, and a child that holds its parent would keep the entry alive.
        if all(isinstance(each, dict) for each in slots) and not any(_holds(x, root) for x in modules[1:]):
            self._known[root] = slots, _versions(slots), list(map(ref, chosen))
        return chosen


def _holds(module: nn.Module, root: nn.Module) -> bool:
    values = [*vars(module).values(), *module._modules.values()]
    return any(x is root or getattr(x, "__self__", None) is root for x in values if x is root or callable(x))
