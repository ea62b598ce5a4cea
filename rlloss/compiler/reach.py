"""From a recording's modules and functions to all the Python state that they could reach."""

import array
import gc
import io
import logging
import os
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import _GeneratorContextManager
from contextvars import ContextVar
from functools import cache, partial
from types import FunctionType, GetSetDescriptorType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.optim import Optimizer

from rlloss.compiler.guards import PLAIN, Entries, Watches
from rlloss.compiler.reads import Reads, contents, is_library, names_in
from rlloss.compiler.recorder import TraceError

# Beyond these, checking before each call would cost more than a graph saves.
MOST_ITEMS, MOST_BYTES = 10_000, 1 << 20
# Attributes that PyTorch rewrites without changing what a call does.
_NOISE = {"_opt_called", "_flat_weight_refs", "_flat_weights", "_is_full_backward_hook", "_cache"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Their classes only hold attributes.
_INERT = ("builtins", "abc", "typing", "types", "argparse")
_CONTAINERS = (dict, list, tuple)
_SLOTS = ("_parameters", "_buffers", "_modules")
_CACHED = type(cache(int))
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class TooLarge(Exception):
    """The call reads more Python state than guards can watch."""


class Opaque:
    """The base of objects that guards do not look into."""


def _hooks_of(x: Tensor) -> tuple[Any, ...]:
    return tuple(hook for name in _TENSOR_HOOKS for hook in (getattr(x, name) or {}).values())


def _class_attributes(kind: type, names: list[str]) -> tuple[Any, ...]:
    return tuple(map(vars(kind).get, names))


def _classes(modules: list[nn.Module]) -> tuple[type, ...]:
    return tuple(map(type, modules))


def _array_state(x: Any) -> tuple[Any, ...]:
    return np.shape(x), x.tobytes()


def _logging_levels() -> tuple[Any, ...]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    levels = [(name, level) for name, x in loggers.items() if (level := getattr(x, "level", 0))]
    return logging.root.manager.disable, *levels


def _cached_results(function: Any) -> tuple[Any, ...]:
    """What a function with ``functools.cache`` holds, in an order that a hit does not change."""
    held = [x for x in gc.get_referents(function) if x is not vars(function) and not isinstance(x, type)]
    if function.cache_info().maxsize is None:
        held = [result for x in held if type(x) is dict for result in x.values()]
    else:  # Its results are referents themselves, beside the table of links that finds them.
        held = [x for x in held if type(x) is not dict or "_lru_list_elem" not in str(set(map(type, x.values())))]
    return tuple(sorted(held, key=id))


class _Walk:
    def __init__(self, reads: Reads) -> None:
        self.reads, self.watches = reads, Watches()
        self.users, self.every, self.is_dynamic = reads.users_names(), reads.all_names(), reads.is_dynamic()
        self.keys = {} if self.is_dynamic else reads.keys_read()
        self.modules: list[nn.Module] = []
        self._seen: dict[Any, Any] = {}
        self._pending: deque[tuple[str, Any, Any]] = deque()

    def add(self, label: str, x: Any, name: Any = None) -> None:
        """``name`` is that of the variable or attribute which holds ``x``."""
        if type(x) in weakref.ProxyTypes:
            x = x.__repr__.__self__
        keys = self.keys.get(name) if type(x) is dict and isinstance(name, str) else None
        mark = id(x), keys and name
        if not isinstance(x, (*PLAIN, Opaque)) and mark not in self._seen:
            self._seen[mark] = x
            self._pending.append((label, x, keys))

    def finish(self) -> Watches:
        while self._pending:
            self._visit(*self._pending.popleft())
            if len(self._seen) > 10 * MOST_ITEMS:
                raise TooLarge("The objects that it reads")
        return self.watches

    def entries(self, label: str, live: dict[Any, Any], names: Collection[Any] | None = None) -> None:
        if names is None and len(live) > MOST_ITEMS:
            raise TooLarge(label.replace("{}", "..."))
        self.watches.dictionaries.append(watch := Entries(label, live, names, _NOISE))
        for name, x in watch.read().items():
            variable = None if label.endswith("]") else name
            self.add(label.replace("{}", name if isinstance(name, str) else "..."), x, variable)

    def value(self, label: str, read: Any, name: str | None = None) -> None:
        self.watches.values.append((label, read))
        self.add(label, read(), name)

    def _readable(self, attributes: dict[str, Any]) -> set[str]:
        """The names that the user's code spells out, and if it also computes some, those of all plain settings."""
        settings = {name for name, x in attributes.items() if isinstance(x, PLAIN) and not name.startswith("_")}
        return {*self.users, *(settings if self.is_dynamic else ())}

    def _visit(self, label: str, x: Any, keys: Any) -> None:
        if isinstance(x, nn.Module):
            self._module(x)
        elif isinstance(x, Tensor):
            self.tensor(label, x)
        elif isinstance(x, FunctionType):
            self._function(x)
        elif isinstance(x, _CACHED):
            if not is_library(x.__module__):
                self.value(f"The cache of {label}", partial(_cached_results, x))
        elif isinstance(x, MethodType | partial):
            parts = (x.__self__, x.__func__) if isinstance(x, MethodType) else (x.func, x.args, x.keywords)
            self.add(label, parts)
        elif isinstance(x, type):
            self._class(x)
        elif isinstance(x, ModuleType):
            if not is_library(x.__name__):
                self.entries(f"{x.__name__}.{{}}", vars(x), self._readable(vars(x)))
        elif isinstance(x, np.ndarray | array.array | memoryview):
            if np.asarray(x).nbytes > MOST_BYTES:
                raise TooLarge(label)
            self.watches.values.append((label, partial(_array_state, x)))
        elif isinstance(x, weakref.ref):
            self.add(label, x())
        elif isinstance(x, logging.Logger):
            self.value(f"The level of {label}", partial(getattr, x, "level"))
        elif isinstance(x, ContextVar):
            self.value(label, partial(x.get, None))
        elif isinstance(x, _GeneratorContextManager) and hasattr(x, "func"):  # A decorator: each call starts anew.
            self.add(label, (x.func, x.args, x.kwds))
        elif isinstance(x, Iterator | np.random.Generator | np.random.RandomState | random.Random):
            if not isinstance(x, io.IOBase):
                raise TraceError(
                    f"{label} is a {type(x).__name__}, whose state a graph would not advance. Draw with torch, keep a "
                    "count in a buffer, or pass its values in the batch."
                )
        else:
            self._container(label, x, keys)
            self._attributes(label, x)

    def _container(self, label: str, x: Any, keys: Any) -> None:
        if isinstance(x, dict):
            self.entries(label + "[{}]", x, keys)
            if isinstance(x, OrderedDict):  # It keeps its order outside the dictionary.
                self.watches.values.append((f"The order of {label}", partial(tuple, x)))
        elif isinstance(x, list | set | deque | tuple | frozenset | bytearray):
            if len(x) > MOST_ITEMS:
                raise TooLarge(label)
            if not isinstance(x, tuple | frozenset):
                self.watches.sequences.append((label, x))
            for item in x:
                self.add(label, item)

    def _attributes(self, label: str, x: Any) -> None:
        kind = type(x)
        if kind in (dict, list, set, tuple) or kind.__module__.partition(".")[0] in ("logging", "_thread", "weakref"):
            if isinstance(x, threading.local):
                self.entries(label + ".{}", vars(x), self.users)
            return
        # The methods of a library's class read more than the user's code names.
        bases = [base.__module__ for base in kind.__mro__ if base.__module__ not in _INERT]
        names = self.every if any(map(is_library, bases)) else self.users
        is_whole = self.is_dynamic or (isinstance(x, Mapping) and not isinstance(x, TensorDictBase))
        for base in kind.__mro__:
            for name, descriptor in vars(base).items():
                # A number in shared memory is a ctypes object with a `value`.
                kinds = (MemberDescriptorType, GetSetDescriptorType) if name == "value" else MemberDescriptorType
                if isinstance(descriptor, kinds) and name[:2] != "__" and (name in names or is_whole):
                    self.value(f"{label}.{name}", partial(getattr, x, name, None), name)
        if kind.__dictoffset__:
            self.entries(label + ".{}", object.__getattribute__(x, "__dict__"), None if is_whole else names)
        self.add(label, kind)

    def _class(self, kind: type) -> None:
        for base in (base for base in kind.__mro__ if not is_library(base.__module__)):
            # A name that the class lacks now may be given to it later, and then hides a base's.
            named = {name for each in kind.__mro__ for name in vars(each) if name[:2] != "__" or name == "__call__"}
            names = sorted(name for name in named if self.is_dynamic or name in self.every or name == "__call__")
            self.watches.values.append((f"An attribute of {base.__name__}", partial(_class_attributes, base, names)))
            for name in (name for name in names if name in vars(base) and name != "_abc_impl"):
                x = vars(base)[name]
                self.add(f"{base.__name__}.{name}", getattr(x, "fget", None) or getattr(x, "__func__", x), name)

    def _function(self, function: FunctionType) -> None:
        code, label = function.__code__, function.__qualname__
        has_run = code in self.reads.scopes
        if has_run or is_library(function.__globals__.get("__name__")):
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if has_run:
                    self.value(name, partial(contents, cell), name)
                elif callable(contents(cell)):  # A library's wrapper around a function of the user's.
                    self.add(name, contents(cell))
        if has_run:
            self.watches.values.append((f"The code of {label}", partial(getattr, function, "__code__")))
        if isinstance(registry := vars(function).get("registry"), MappingProxyType):  # Of functools.singledispatch.
            self.value(f"The implementations of {label}", lambda: tuple(registry.values()))
        if has_run and (function.__defaults__ or function.__kwdefaults__):
            self.value(f"A default of {label}", partial(getattr, function, "__defaults__"))
            self.add(f"A default of {label}", function.__kwdefaults__)
        if vars(function) and not is_library(function.__module__):
            self.entries(label + ".{}", vars(function), self.users)

    def tensor(self, label: str, x: Tensor) -> None:
        if self.users:
            self.entries(label + ".{}", vars(x), self._readable(vars(x)))
        if x.requires_grad and x.is_leaf:
            hooks = _hooks_of(x)
            (self.watches.values if hooks else self.watches.hooks).append((f"A hook on {label}", partial(_hooks_of, x)))
            self.add(f"A hook on {label}", hooks)

    def hooks(self, label: str, hooks: dict[Any, Any]) -> None:
        if hooks:
            self.entries(label, hooks)
        else:
            self.watches.hooks.append((label, hooks.__len__))

    def _module(self, module: nn.Module) -> None:
        state, owner, is_users = vars(module), type(module).__name__, not is_library(type(module).__module__)
        # What no code that ran has named, such as a count that the loop keeps there, cannot matter.
        unread = {name for name, x in state.items() if name not in self.every and type(x) in (int, float)}
        unread = set() if self.is_dynamic else {name for name in unread if not name.startswith("_")}
        self.watches.dictionaries.append(Entries(owner + ".{}", state, None, _NOISE | unread))
        for name, x in state.items():
            if name in _HOOKS:
                self.hooks(f"A hook on {owner}", x)
            elif name in _SLOTS:
                if (x or is_users) and isinstance(x, dict):
                    self.entries(owner + ".{}", x)
            elif name.endswith("tensor_keys") and x is not None:
                self.entries(f"{owner}'s key {{}}", vars(x))
            elif name in _NOISE or name.endswith(("_hooks", "_hooks_with_kwargs", "_always_called", "_buffers_set")):
                continue
            elif name in self.users or (self.is_dynamic and is_users):
                self.add(f"{owner}.{name}", x, name)
            elif name in self.every and (callable(x) or (type(x) in _CONTAINERS and (x or name[0] != "_"))):
                # Of what else a module holds, libraries read only what does not change, such as a spec.
                self.add(f"{owner}.{name}", x)
        self.add(owner, type(module))
        self.modules.append(module)

    def optimizer(self, optimizer: Optimizer) -> None:
        owner = type(optimizer).__name__
        self.watches.dictionaries.append(Entries(owner + ".{}", vars(optimizer), ("state", "param_groups")))
        for state in (optimizer.state, *optimizer.state.values()):
            self.watches.dictionaries.append(Entries(f"{owner}'s state", state))
        self.watches.sequences += [(f"{owner}'s parameters", group["params"]) for group in optimizer.param_groups]


def watches_for(roots: Iterable[Any], reads: Reads, tensors: Iterable[Tensor]) -> Watches:
    """All that the functions in ``reads`` could reach from ``roots``, their globals and their closures."""
    walk = _Walk(reads)
    walk.watches.values.append(("A module's class", partial(_classes, walk.modules)))
    for root in roots:
        walk.optimizer(root) if isinstance(root, Optimizer) else walk.add(type(root).__name__, root)
    for name in _HOOKS:
        walk.hooks("A global hook", getattr(torch_module, "_global" + name))
    by_scope: dict[int, tuple[dict[str, Any], set[str]]] = {}
    for code, scope in reads.scopes.items():
        by_scope.setdefault(id(scope), (scope, set()))[1].update(code.co_names)
        for name in names_in(code) & sys.modules.keys():  # An import inside the function.
            walk.add(name, sys.modules[name])
    for scope, names in by_scope.values():
        walk.entries("{}", scope, names)
    if {"isEnabledFor", "getEffectiveLevel"} & walk.users:
        walk.watches.values.append(("A logger's level", _logging_levels))
    for module in (torch, nn.functional):  # Either may be patched.
        called = [name for name in walk.every if callable(vars(module).get(name))]
        walk.watches.dictionaries.append(Entries(f"{module.__name__}.{{}}", vars(module), called))
    if {"environ", "getenv"} & walk.users:
        walk.add("os.environ", os.environ)
    walk.finish()
    for x in (*reads.survivors(), *tensors):
        walk.add("a tensor" if isinstance(x, torch.Tensor) else type(x).__name__, x)
    walk.finish()
    for kind in reads.classes | {kind for kind in map(type, walk.modules) if is_library(kind.__module__)}:
        (live,) = gc.get_referents(vars(kind))  # The dictionary behind the read-only view.
        methods = ["forward", *(name for name, x in live.items() if isinstance(x, FunctionType))]
        walk.watches.dictionaries.append(Entries(f"{kind.__name__}.{{}}", live, methods))
    return walk.watches
