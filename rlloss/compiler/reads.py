"""Note which Python functions run during a recording, and so which names they could have read."""

import dis
import gc
import sys
import sysconfig
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any

_LIBRARIES = {"torch", "tensordict", "torchrl", "rlloss", "numpy", "numba", "pyvers", "hoptorch", "typing_extensions"}
# Where people replace a method.
_PATCHED = ("torch.nn", "torch.distributions", "torchrl", "tensordict.nn")
# With one of these, code may read an attribute that it does not spell out.
_DYNAMIC = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "globals", "eval", "__getattribute__"}
# What runs below these has no part in a result.
_ASIDE = {"importlib._bootstrap", "_frozen_importlib", "warnings", "logging"}
# Their results differ from call to call, and no guard can see why.
_UNREPEATABLE = {"time", "datetime", "random", "_random", "secrets", "uuid", "pathlib", "genericpath", "queue"}
_UNREPEATABLE_CALLS = {"open", "input", "urandom", "stat", "listdir", "now", "utcnow", "today"}


@contextmanager
def without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_library(module: str | None) -> bool:
    """Whether a module's code is known to read only what it is given and the attributes of ``nn.Module`` objects."""
    top = (module or "").partition(".")[0]
    if top not in sys.stdlib_module_names:
        return top in _LIBRARIES or top.startswith("namedtuple_")  # Where Python makes their constructors.
    # A user's file may share a name with one of Python's.
    return (getattr(sys.modules.get(top), "__file__", None) or _STDLIB).startswith(_STDLIB)


_STDLIB = sysconfig.get_path("stdlib")


@cache
def names_in(code: CodeType) -> frozenset[str]:
    """The attributes and globals that ``code`` names, and its strings, which may become such."""
    constants = [x for each in code.co_consts for x in (each if type(each) in (tuple, frozenset) else (each,))]
    return frozenset([*code.co_names, *(x for x in constants if type(x) is str)])


@cache
def _subscripts(code: CodeType) -> list[tuple[str, str | None]]:
    """Each name that ``code`` loads, with the string that it is then indexed by, or ``None`` for any other use."""
    steps, found = list(dis.get_instructions(code)), []
    for position, step in enumerate(steps):
        if step.opname.startswith("LOAD_") and step.opname not in ("LOAD_CONST", "LOAD_CLOSURE"):
            key, then = [*steps[position + 1 : position + 3], step, step][:2]
            is_item = key.opname == "LOAD_CONST" and type(key.argval) is str and then.opname == "BINARY_SUBSCR"
            *others, last = step.argval if type(step.argval) is tuple else (step.argval,)
            found += [*((name, None) for name in others), (last, key.argval if is_item else None)]
    return found


class Reads:
    """What one recording's Python could have read.

    Attributes:
        scopes: The code of each function of the user's that ran, with its globals.
        classes: The classes of PyTorch's and TorchRL's networks and distributions of which a method ran.
        unrepeatable: A line of such a function that asked for the time, a file or a random number.
    """

    def __init__(self) -> None:
        self.scopes: dict[CodeType, dict[str, Any]] = {}
        self.classes: set[type] = set()
        self.unrepeatable: str | None = None
        self._aside: FrameType | None = None
        self._library: set[CodeType] = set()
        self._free: dict[CodeType, set[tuple[int, ...]]] = defaultdict(set)
        self._arguments: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if self._aside is not None:
            self._aside = None if event == "return" and frame is self._aside else self._aside
            return
        if event == "c_call" and code in self.scopes:
            owner = argument.__module__ or type(argument.__self__).__module__
            if owner in _UNREPEATABLE or (argument.__name__ in _UNREPEATABLE_CALLS and is_library(owner)):
                self._refuse(frame)
        if event != "call":
            return
        module = frame.f_globals.get("__name__")
        if module in _ASIDE:
            self._aside = frame
            return
        if module in _UNREPEATABLE and frame.f_back is not None and frame.f_back.f_code in self.scopes:
            self._refuse(frame.f_back)
        if code in self._library:
            return
        if is_library(module):
            self._library.add(code)
            owner = frame.f_globals.get(code.co_qualname.partition(".")[0])
            if isinstance(owner, type) and str(module).startswith(_PATCHED):
                self.classes.add(owner)
            return
        self.scopes[code], values = frame.f_globals, frame.f_locals
        self._free[code].add(tuple(id(values.get(name)) for name in code.co_freevars))
        for x in (x for x in values.values() if not is_library(type(x).__module__)):
            with suppress(TypeError):
                self._arguments[id(x)] = x

    def _refuse(self, frame: FrameType) -> None:
        self.unrepeatable = self.unrepeatable or f"{frame.f_code.co_filename}:{frame.f_lineno}"

    @contextmanager
    def noting(self) -> Iterator[None]:
        outer: Any = sys.getprofile()
        try:
            with without_collection():  # It would run other objects' finalisers.
                sys.setprofile(self._note)
                yield
        finally:
            sys.setprofile(None)
            outer.enable() if hasattr(outer, "enable") else sys.setprofile(outer)

    def users_names(self) -> set[str]:
        return {name for code in self.scopes for name in names_in(code)}

    def all_names(self) -> set[str]:
        return self.users_names().union(*map(names_in, self._library))

    def is_dynamic(self) -> bool:
        """Whether a name may have been computed. ``getattr`` with a constant one does not count."""
        return any(_computes_names(code) for code in self.scopes)

    def keys_read(self) -> dict[str, set[str]]:
        """For each name that is only ever used as ``name["key"]``, those keys."""
        found: dict[str, set[Any]] = defaultdict(set)
        for code in self.scopes:
            for name, key in _subscripts(code):
                found[name].add(key)
        return {name: keys for name, keys in found.items() if None not in keys}

    def survivors(self) -> list[Any]:
        """The arguments that outlive the call, and the closures that ran, wherever they are kept."""

        def has_run(function: FunctionType) -> bool:
            cells = map(contents, function.__closure__ or ())
            return tuple(map(id, cells)) in self._free.get(function.__code__, ())

        codes = [code for code in self.scopes if code.co_freevars]
        functions = [x for x in gc.get_referrers(*codes) if type(x) is FunctionType] if codes else []
        return [*self._arguments.values(), *filter(has_run, functions)]


def contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@cache
def _computes_names(code: CodeType) -> bool:
    named = _DYNAMIC.intersection(code.co_names)
    if named != {"getattr"}:
        return bool(named)
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "LOAD_ATTR")]
    calls = [position for position, step in enumerate(steps) if step.argval == "getattr"]
    # The object, the name, and then the call or a plain default.
    return not all(
        steps[at + 2].opname == "LOAD_CONST" and any("CALL" in step.opname for step in steps[at + 3 : at + 5])
        for at in calls
    )
