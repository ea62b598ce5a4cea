"""A function of a batch, run as a graph for as long as all that its Python read stays as it was."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlloss.compiler.graph import Form, Graph, Groups, Options
from rlloss.compiler.guards import Guards
from rlloss.compiler.reach import Opaque, TooLarge
from rlloss.compiler.recorder import TraceError
from rlloss.compiler.rehearsal import Rehearsal
from rlloss.plumbing.devices import accelerator_of
from rlloss.plumbing.entries import dim_names, entries_of

Function: TypeAlias = Callable[[TensorDictBase], Groups]

# The graphs that are kept for one layout of the batch, and the layouts, by whether compiling was asked for.
MOST_GRAPHS, MOST_LAYOUTS = 4, {True: 32, False: 6}
# After so many graphs in a row that did not repay their making, each further one waits for the state to rest.
MOST_WASTED = 3
# The calls that repay a graph: one that is replayed, and one that is compiled.
WORTH = {False: 4, True: 256}
#: The group with which an eager call says that it cannot be recorded yet.
TOO_EARLY = "too early"


def _leaves(
    td: TensorDictBase, path: tuple[str, ...], layout: list[Any], tensors: list[Tensor], others: dict[Any, Any]
) -> None:
    for name, x in entries_of(td).items():
        if isinstance(x, Tensor):
            layout.append(((*path, name), x.shape, x.dtype, x.device))
            tensors.append(x)
        elif type(x) is TensorDict or not is_non_tensor(x):
            _leaves(x, (*path, name), layout, tensors, others)
        else:
            others[(*path, name)] = x


def _autocast() -> Any:
    return torch._C._is_any_autocast_enabled() and (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda"))


def _signature(entries: list[Any], shape: torch.Size, names: list[str | None], autocast: Any, context: Any) -> Any:
    return *entries, shape, *names, autocast, torch.get_default_dtype(), context


class _Layout:
    """The graphs for one layout of the batch, latest first, and how well making them has paid."""

    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.wasted = self.rested = 0
        self.resting: Guards | None = None
        self.rehearsal: Rehearsal | None = None

    def is_due(self, worth: int) -> bool:
        """Whether to trace anew, now that no graph fits."""
        if self.graphs and self.resting is None:
            self.wasted = self.wasted + 1 if self.graphs[0].calls < worth else 0
        if self.wasted <= MOST_WASTED:
            return True
        if self.resting is None or self.resting.change() is not None:
            self.resting, self.rested = Guards(self.graphs[0].guards.watches), 0
        self.rested += 1
        return self.rested > worth << (self.wasted - MOST_WASTED)

    def add(self, graph: Graph) -> None:
        self.graphs, self.resting = [graph, *self.graphs[: MOST_GRAPHS - 1]], None


class Traced(Opaque):
    """Calls ``eager`` whenever no graph fits, and then makes one from a recording of ``recorded``.

    Args:
        eager: The function itself.
        recorded: The same function in the form to record.
        roots: Gives the modules, functions and optimisers that a call uses.
        options: How to run a recording.
    """

    # Inside `undisturbed`, the graphs whose guards have held since the last eager call.
    _checked: set[Graph] | None = None

    def __init__(self, eager: Function, recorded: Function, roots: Callable[[], list[Any]], options: Options) -> None:
        self.eager, self.recorded, self.roots, self.options = eager, recorded, roots, options
        self.layouts: dict[Any, _Layout] = {}
        self._has_given_up = False
        self._said: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"layouts": {}}

    @property
    def graphs(self) -> list[Graph]:
        return [graph for layout in self.layouts.values() for graph in layout.graphs]

    def _say(self, cause: str, advice: str) -> None:
        if advice not in self._said:
            self._said.add(advice)
            warnings.warn(f"{cause}, so {self.options.name} runs eagerly. {advice}", stacklevel=5)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """A block in which nothing else runs between the calls, so that a graph's guards are checked once."""
        self._checked = set()
        try:
            yield
        finally:
            self._checked = None

    def _eagerly(self, batch: TensorDictBase) -> Groups:
        if self._checked:
            self._checked.clear()
        return self.eager(batch)

    def __call__(self, batch: TensorDictBase, context: Any = None) -> Groups:
        """``context`` is whatever else selects a graph."""
        if self._has_given_up:
            return self._eagerly(batch)
        entries: list[Any] = []
        tensors: list[Tensor] = []
        others: dict[Any, Any] = {}
        _leaves(batch, (), entries, tensors, others)
        if self.options.follows_graphs and any([x.requires_grad for x in tensors]):  # noqa: C419
            self._say("The batch carries a graph", "Detach it, or make the encoder a part of the loss's networks.")
            return self._eagerly(batch)
        if self.options.cudagraphs:
            if (device := accelerator_of(batch)) is None or device.type != "cuda":
                raise ValueError("cudagraphs=True needs a batch on a CUDA device.")
            # Collectors and buffers leave their marks on the CPU.
            tensors = [x.to(device, non_blocking=True) for x in tensors]
        autocast = _autocast()
        signature = _signature([*entries, *others], batch.shape, dim_names(batch), autocast, context)
        if (layout := self.layouts.get(signature)) is None:
            if len(self.layouts) >= MOST_LAYOUTS[self.options.insists]:
                self._say("The batch's shape or keys keep changing", "Pad the batches to a few shapes.")
                return self._eagerly(batch)
            layout = self.layouts[signature] = _Layout()
        change, checked = None, self._checked
        for graph in layout.graphs:
            found = None if checked and graph in checked else graph.guards.change()
            if (found := found or (graph.other_entry(others) if others else None)) is None:
                if checked is not None:
                    checked.add(graph)
                return self._run(layout, graph, tensors, autocast)
            change = change or found
        if layout.rehearsal is None and not layout.is_due(WORTH[self.options.compile]):
            self._say(f"{change} keeps changing", "It is traced again once it rests. A buffer may change freely.")
            return self._eagerly(batch)
        form = Form([entry[0] for entry in entries], batch.shape, dim_names(batch) or None, others)
        return self._trace(layout, batch, form, tensors)

    def graph_for_each(self, stack: TensorDictBase, context: Any) -> tuple[Graph, list[Tensor]] | None:
        """The graph that can take all batches of ``stack`` in one loop, if there is one, and their tensors."""
        entries: list[Any] = []
        tensors: list[Tensor] = []
        others: dict[Any, Any] = {}
        if type(stack) is not TensorDict:
            return None
        _leaves(stack, (), entries, tensors, others)
        entries, names = [(key, shape[1:], *kind) for key, shape, *kind in entries], dim_names(stack)[1:]
        layout = self.layouts.get(
            _signature(entries, stack.shape[1:], names if any(names) else [], _autocast(), context)
        )
        if others or layout is None or not layout.graphs or any(x.requires_grad for x in tensors):
            return None
        graph = layout.graphs[0]
        return (graph, tensors) if graph.can_run_each(len(stack)) and graph.guards.change() is None else None

    def _trace(self, layout: _Layout, batch: TensorDictBase, form: Form, tensors: list[Tensor]) -> Groups:
        """One eager call, and then a recording for the later ones."""
        if self.options.insists:
            result = self._eagerly(batch)
        else:
            rehearsal = layout.rehearsal = layout.rehearsal or Rehearsal(self.roots())
            result = rehearsal.watch(lambda: self._eagerly(batch))
            if rehearsal.problem is not None:
                self._give_up(rehearsal.problem)
            if not rehearsal.is_over:
                return result
            layout.rehearsal = None
        if TOO_EARLY in result:
            return result
        try:
            layout.add(Graph(self.recorded, self.roots(), self.options, form, tensors))
        except Exception as error:  # The eager call has passed, so whatever fails here is the recording's doing.
            if isinstance(error, TraceError):
                error.has_run = True
            if self.options.insists and not isinstance(error, TooLarge):
                raise
            self._give_up(error)
        return result

    def _give_up(self, error: Exception) -> None:
        self._has_given_up, self.layouts = True, {}
        if isinstance(error, TooLarge):
            self._say(f"{error} is too large to check before each call", "Hold it in a tensor.")
        else:
            cause = " ".join(str(error).split()).replace(", or leave compile and cudagraphs off", "")
            self._say("Tracing has failed", cause)

    def _run(self, layout: _Layout, graph: Graph, tensors: list[Tensor], autocast: Any) -> Groups:
        if graph is not layout.graphs[0]:
            layout.graphs.sort(key=lambda each: each is not graph)
        try:
            graph.audit_if_due(tensors)
        except TraceError:
            # What no guard saw once, none would see the next time.
            self._has_given_up, self.layouts = True, {}
            raise
        return graph.run(tensors, autocast)
