"""A record of one call's tensor operations, in which a law looks for a target, a weight or a sample."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import tensordict
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from rlloss._torch import base_of, under_transform, version_of
from rlloss.language import TokenPolicy
from rlloss.plumbing.freezing import tensors_in

#: Names an operation in every call: its file, line and name, and how often that came before.
Place: TypeAlias = tuple[str, int, str, int]
#: Takes an operation's result, or its first argument, and gives what to use instead.
Edits: TypeAlias = Mapping[Place, Callable[[Tensor], Tensor]]

#: They pass numbers on, in another shape or dtype.
VIEWS = {"view", "view_as", "reshape", "reshape_as", "squeeze", "unsqueeze", "flatten", "unflatten", "getitem", "get"}
VIEWS |= {"expand", "expand_as", "contiguous", "clone", "detach", "to", "double", "float", "type_as", "t"}
VIEWS |= {"transpose", "permute", "movedim", "broadcast_tensors", "as_tensor", "split", "chunk", "unbind"}
_LIBRARIES = tuple(str(Path(x).parent) + os.sep for x in (torch.__file__, tensordict.__file__, __file__))
_QUERIES = {"dim", "size", "numel", "set", "is_floating_point", "hash", "len"}
_METHODS = ("log_prob", "log_probs", "entropy", "rsample", "sample", "kl_divergence")
_ALIASES = {"truediv": "div", "true_divide": "div", "rtruediv": "rdiv", "subtract": "sub", "multiply": "mul"}
_ALIASES |= {"iadd": "add", "isub": "sub", "imul": "mul", "radd": "add", "rmul": "mul", "clip": "clamp"}
_ALIASES |= {"concat": "cat", "concatenate": "cat", "take_along_dim": "gather", "negative": "neg"}


class Method(NamedTuple):
    """A call of a method of a distribution, or of a language model's policy."""

    name: str
    distribution: Any
    frame: Any


@dataclass(eq=False)
class Value:
    """A tensor as it was at one moment, with the operation that made it, if that was seen."""

    data: Tensor
    edge: GradientEdge | None
    op: "Op | None"
    tensor: Tensor

    def origin(self, through: Container[str] = VIEWS) -> "Value":
        """The value that this one is made from by operations of these names alone."""
        value = self
        while value.op is not None and value.op.name in through and value.op.inputs:
            inputs = value.op.inputs
            position = value.op.outputs.index(value) if value.op.name == "broadcast_tensors" else 0
            value = inputs[position] if len(inputs) == 1 or value.op.name in VIEWS else max(inputs, key=_weight)
        return value

    def made_by(self, names: Container[str], through: Container[str] = VIEWS) -> "Op | None":
        op = self.origin(through).op
        return op if op is not None and op.name in names else None

    def ancestors(self, through: Container[str] | None = None) -> Iterator["Value"]:
        """This value and all that went into it, by operations of these names or by any."""
        found, pending = {self}, [self]
        while pending:
            yield (value := pending.pop())
            if value.op is not None and (through is None or value.op.name in through):
                pending += (new := [x for x in value.op.inputs if x not in found])
                found.update(new)


def _weight(value: Value) -> tuple[bool, int, bool]:
    """Which input of a product or a selection is the thing itself, and not its mask or its scale."""
    return value.data.is_floating_point(), value.data.numel(), value.edge is not None


@dataclass(eq=False)
class Op:
    place: Place
    inputs: list[Value]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    method: Method | None
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.place[2]

    @property
    def out(self) -> Value:
        return self.outputs[0]

    @property
    def line(self) -> str:
        return f"{Path(self.place[0]).name}:{self.place[1]}"

    def dims(self, position: int = 1) -> list[int] | None:
        """The dimensions that it runs along, counted from the front, or ``None`` if it names none."""
        given = self.kwargs.get("dim", self.kwargs.get("axis", self.args[position : position + 1] or None))
        given = given[0] if isinstance(given, tuple) and given and not isinstance(given[0], int) else given
        dims = [given] if isinstance(given, int) else given if isinstance(given, tuple | list) else None
        return [dim % max(self.inputs[0].data.ndim, 1) for dim in dims] if dims else None


def _name(func: Any) -> str | None:
    """``None`` for what gives no new numbers."""
    name = getattr(func, "__name__", "").strip("_")
    is_property = name == "get" and func.__self__.__name__ not in ("T", "mT", "data")
    return None if is_property or name in _QUERIES else _ALIASES.get(name, name)


@cache
def _kind(code: CodeType) -> tuple[bool, bool]:
    return code.co_filename.startswith(_LIBRARIES), code.co_name in _METHODS


class Trace(TorchFunctionMode):
    """Records a call, and may change some operations' ``results`` or first ``arguments`` on the way.

    With ``only``, it records little but the operations at those places, which takes half the time.
    """

    def __init__(
        self, results: Edits | None = None, arguments: Edits | None = None, only: Collection[Place] | None = None
    ) -> None:
        super().__init__()
        self.results, self.arguments = results or {}, arguments or {}
        self._names = None if only is None else {place[2] for place in (*only, *self.results, *self.arguments)}
        self.ops: dict[Place, Op] = {}
        self.objectives: dict[str, Tensor] = {}
        self._values: dict[int, tuple[int, Value]] = {}
        self._counts: Counter[tuple[str, int, str]] = Counter()

    def __enter__(self) -> Any:
        self._top = sys._getframe(1)
        return super().__enter__()

    def _note(self, x: Tensor, op: Op | None) -> Value:
        edge = None
        if x.grad_fn is not None:
            edge = GradientEdge(x.grad_fn, x.output_nr)
        elif x.requires_grad and op is None and base_of(x) is x:
            with torch.enable_grad():
                edge = get_gradient_edge(x)
        value = Value(x.detach() if op is None and edge is not None else x.detach().clone(), edge, op, x)
        self._values[id(x)] = version_of(x), value
        return value

    def _value(self, x: Tensor) -> Value:
        version, value = self._values.get(id(x), (None, None))
        if value is not None and version == version_of(x) and (value.edge is not None or x.grad_fn is None):
            return value
        # A custom autograd function has given it a graph since, or a view of it was written to.
        fresh = self._note(x, None if value is None else value.op)
        if fresh.op is not None:
            fresh.op.outputs[fresh.op.outputs.index(value)] = fresh  # type: ignore[arg-type]
        return fresh

    def _caller(self) -> tuple[str, int, Method | None]:
        frame: Any = sys._getframe(2)
        line, method = None, None
        while frame is not None and frame is not self._top:
            is_library, is_method = _kind(frame.f_code)
            if line is None and not is_library:
                line = frame.f_code.co_filename, frame.f_lineno
            owner = frame.f_locals.get(next(iter(frame.f_code.co_varnames), "")) if is_method else None
            if isinstance(owner, Distribution | TokenPolicy):
                method = Method(frame.f_code.co_name.replace("log_probs", "log_prob"), owner, frame)
            frame = frame.f_back
        file, number = line or ("", 0)
        return file, number, method

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # As in the body of a scan, which is compiled even in eager code.
            return func(*args, **(kwargs or {}))
        kwargs, name = kwargs or {}, _name(func)
        if name is None or (self._names is not None and name not in self._names) or under_transform():
            return func(*args, **kwargs)
        file, line, method = self._caller()
        where = file, line, name
        place = (*where, self._counts[where])
        self._counts[where] += 1
        if place in self.arguments:
            args = (self.arguments[place](args[0]), *args[1:])
        op = Op(place, [self._value(x) for x in tensors_in((args, kwargs))], args, kwargs, method)
        out = func(*args, **kwargs)
        if place in self.results:
            edit = self.results[place]
            out = edit(out) if isinstance(out, Tensor) else type(out)((edit(out[0]), *out[1:]))
        op.outputs = [self._note(x, op) for x in tensors_in(args[0] if name == "setitem" else out)]
        if op.outputs:
            self.ops[place] = op
        return out

    def named(self, *names: str) -> list[Op]:
        return [op for op in self.ops.values() if op.name in names]

    def returned_by(self, *methods: str) -> list[Op]:
        """The last operation in each call of these methods of a distribution."""
        last = {op.method.frame: op for op in self.ops.values() if op.method and op.method.name in methods}
        return list(last.values())

    def gradient(self, value: Value, objective: Tensor | None = None) -> Tensor:
        """Of one objective, or of their total, for ``value``."""
        objective = self.total if objective is None else objective
        if value.edge is None or not objective.requires_grad:
            return torch.zeros_like(value.data)
        (found,) = torch.autograd.grad(objective, [value.edge], retain_graph=True, allow_unused=True)
        return torch.zeros_like(value.data) if found is None else found

    @property
    def total(self) -> Tensor:
        first, *others = self.objectives.values()
        return sum(others, first)

    def reaches(self, value: Value, objective: str) -> bool:
        """Whether ``value`` was seen to go into an objective, with or without a gradient."""
        made = self._values.get(id(self.objectives[objective]))
        return made is not None and any(x is value for x in made[1].ancestors())

    def term_of(self, value: Value) -> str:
        """The objective that ``value`` goes into, for a message."""
        for name in (name for name in self.objectives if self.reaches(value, name)):
            return name
        return next((name for name, x in self.objectives.items() if self.gradient(value, x).any()), "The loss")


def same_numbers(a: Value, b: Value) -> bool:
    """Whether both are views of one tensor."""
    return base_of(a.tensor) is base_of(b.tensor)
