"""Checks of values run only on a module's first ordinary call on the CPU, so that nothing waits for a device."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rlloss.plumbing.stand_ins import original
from rlloss.plumbing.torch_internals import under_dispatch_mode, under_transform

_done: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def is_first_look(owner: nn.Module, check: str, x: Tensor | None = None) -> bool:
    """Whether ``owner`` should run ``check`` now. ``x`` is the data whose values it would read."""
    if torch.compiler.is_compiling():
        return False
    done = _done.setdefault(original(owner), set())
    if check in done or (x is not None and (not x.is_cpu or under_dispatch_mode() or under_transform())):
        return False
    done.add(check)
    return True
