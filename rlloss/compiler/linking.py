"""From a recording to one function of tensors, in which equal turns of a loop share their graph."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx

from rlloss.compiler.cpu_graphs import bind_and_launch
from rlloss.compiler.nests import find, replace
from rlloss.compiler.recorder import Operation, Recording, Value
from rlloss.plumbing.fused_steps import BINDERS as FUSED_STEPS

#: Turns a graph, and the layouts of its inputs, into a function of those inputs.
Backend: TypeAlias = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


def _draws(operation: Operation) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.func.tags


def _as_it_is(graph: fx.GraphModule, layouts: list[Any]) -> Callable[..., Any]:
    return lambda *tensors: graph(*tensors)


def _needed(recording: Recording) -> list[Operation]:
    """The operations that a result, a change in place or a later random draw depends on."""
    live, kept = set(recording.outputs.values()), []
    for operation in reversed(recording.operations):
        results = find(Value, operation.results)
        func = operation.func
        has_effect = func._schema.is_mutable or "batch_norm" in func._opname or not results
        if has_effect or _draws(operation) or not live.isdisjoint(results):
            kept.append(operation)
            live.update(operation.reads)
    return kept[::-1]


def _emit(graph: fx.Graph, operation: Operation, read: Callable[[Value], fx.Node], nodes: dict[Value, Any]) -> None:
    args, kwargs = replace(Value, read, (operation.args, operation.kwargs))
    node = graph.call_function(operation.compiled_as or operation.func, tuple(args), kwargs)
    if isinstance(operation.results, Value):
        nodes[operation.results] = node
    elif isinstance(operation.results, list | tuple):
        for position, value in enumerate(operation.results):
            if isinstance(value, Value):
                nodes[value] = graph.call_function(operator.getitem, (node, position))


class _Piece:
    """A run of operations. It takes and gives whole tensors, and makes its own views of them."""

    def __init__(self, operations: list[Operation], *, is_compiled: bool) -> None:
        self.graph, self.in_loop, self.is_compiled = fx.Graph(), operations[0].step != 0, is_compiled
        self.inputs: list[Value] = []
        self.nodes: dict[Value, Any] = {}
        self.made = find(Value, [each.results for each in operations])
        for operation in operations:
            _emit(self.graph, operation, self._read, self.nodes)

    def _read(self, value: Value) -> fx.Node:
        if value not in self.nodes:
            maker = value.maker
            # A slice for one turn is taken outside, or no two turns would be equal.
            if maker is not None and maker.func.is_view and not (self.in_loop and _is_slice_for_a_turn(maker)):
                _emit(self.graph, maker, self._read, self.nodes)
            else:
                with self.graph.inserting_before(None):
                    self.nodes[value] = self.graph.placeholder(f"x{len(self.inputs)}")
                self.inputs.insert(0, value)
        return self.nodes[value]


def _is_slice_for_a_turn(operation: Operation) -> bool:
    return operation.step == 0 and operation.func._opname in ("unbind", "select", "split", "split_with_sizes", "slice")


def _allow_copies(operations: list[Operation]) -> None:
    """The compiler may lay a result out otherwise than eager did, so a view that nothing writes to may be a copy."""
    aten = torch.ops.aten
    changed = [(each.args[0], each.kwargs.get("out")) for each in operations if each.func._schema.is_mutable]
    written = {x.base for x in find(Value, changed)}
    for each in operations:
        if each.func in (aten.view.default, aten._unsafe_view.default) and each.results.base not in written:
            each.compiled_as = aten.reshape.default


def _called_directly(func: Any) -> Callable[..., None]:
    """A fused step, without the dispatcher."""

    def fused_step(*args: Any) -> None:
        bind_and_launch(FUSED_STEPS[func], *replace(Tensor, Tensor.contiguous, args))
        torch.autograd.graph.increment_version(args[0])  # Autograd may hold the weights, and never their moments.

    return fused_step


def link(recording: Recording, backend: Backend | None, draws_apart: bool = False) -> fx.GraphModule:
    """The function of the recording's arguments and state that gives its outputs. ``None`` compiles nothing.

    With ``draws_apart``, random draws stay outside the compiled pieces, and so in their order.
    """
    graph = fx.Graph()
    nodes = {value: graph.placeholder(f"x{i}") for i, value in enumerate(recording.arguments + recording.state)}

    def read(value: Value) -> fx.Node:
        if value not in nodes:
            _emit(graph, value.maker, read, nodes)  # type: ignore[arg-type]
        return nodes[value]

    operations = _needed(recording)
    for operation in (each for each in operations if each.func in FUSED_STEPS):
        operation.compiled_as = _called_directly(operation.func)
    if backend is None:
        for operation in operations:
            _emit(graph, operation, read, nodes)
    else:
        _allow_copies(operations)
        computing = [operation for operation in operations if not operation.func.is_view]
        runs = itertools.groupby(computing, lambda x: (x.step, x.func in FUSED_STEPS or (draws_apart and _draws(x))))
        pieces = [_Piece(list(run), is_compiled=not apart) for (_, apart), run in runs]
        shared = {
            value.base for values in (*(p.inputs for p in pieces), recording.outputs.values()) for value in values
        }
        for piece in pieces:
            outputs = [value for value in piece.made if value in shared]
            piece.graph.output([piece.nodes[value] for value in outputs])
            compile = backend if piece.is_compiled else _as_it_is
            function = compile(fx.GraphModule({}, piece.graph), [value.layout for value in piece.inputs])
            node = graph.call_function(function, tuple(map(read, piece.inputs)))
            nodes |= {value: graph.call_function(operator.getitem, (node, i)) for i, value in enumerate(outputs)}
    graph.output([read(value) for value in recording.outputs.values()])
    return fx.GraphModule({}, graph)


def first_difference(a: list[str], b: list[str]) -> str | None:
    """How the descriptions of two recordings differ."""
    return next((f"{one} became {other}"[:300] for one, other in itertools.zip_longest(a, b) if one != other), None)
