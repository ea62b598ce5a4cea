"""A function of a batch, run as a graph for each layout of the batch."""

import random
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlloss.functional.ranks import active_group
from rlloss.plumbing.devices import accelerator_of
from rlloss.plumbing.entries import dim_names
from rlloss.plumbing.keys import Key
from rlloss.plumbing.torch_internals import foreach_copy_
from rlloss.plumbing.tracing.capture import capture
from rlloss.plumbing.tracing.graphs import first_difference, link
from rlloss.plumbing.tracing.guards import Snapshot
from rlloss.plumbing.tracing.inductor import can_compile, compile_graph, showing_progress
from rlloss.plumbing.tracing.recorder import Recording, TraceError, record

Function: TypeAlias = Callable[[TensorDictBase], dict[Any, Tensor]]

# How often in a row a graph may go stale within a few calls, before tracing is given up.
MOST_RETRACES, SHORT_LIFE = 3, 4


def _leaves(td: TensorDictBase, path: tuple[str, ...], keys: list[Any], tensors: list[Tensor]) -> None:
    for name, x in td._tensordict.items() if type(td) is TensorDict else td.items():
        if isinstance(x, Tensor):
            keys.append(((*path, name), x.shape, x.dtype, x.device))
            tensors.append(x)
        elif isinstance(x, TensorDictBase) and not is_non_tensor(x):
            _leaves(x, (*path, name), keys, tensors)


def _foreign_random_state() -> Any:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), bytes(words), position  # type: ignore[arg-type]


class _Graph:
    """One recording, ready to run."""

    def __init__(self, owner: "Traced", batch: TensorDictBase, keys: list[Key], tensors: list[Tensor]) -> None:
        self.owner, self.keys, self.calls, self.next_audit = owner, keys, 0, 8
        self.shape, self.names = batch.shape, dim_names(batch) or None
        before, draws = Snapshot(owner.watched()), _foreign_random_state()
        self.recording = self._record(tensors)
        if (change := before.change()) is not None:
            raise TraceError(
                f"Each call assigns {change} anew, which a graph would not repeat. Keep such state in a buffer, and "
                "change it in place."
            )
        if draws != _foreign_random_state():
            raise TraceError(
                "The call draws from Python's or NumPy's generator, which a graph would not repeat. Use torch's."
            )
        self.audit(tensors)
        sources: list[Any] = [value.source for value in self.recording.state]
        self.state, self.snapshot = [x.detach() for x in sources], Snapshot(owner.watched(), sources)
        compiles = owner.compile and can_compile(tensors[0].device.type)
        with showing_progress(owner.name), _without_autocast():
            self.function = link(self.recording, compile_graph if compiles else None).forward
        # An output that is an input too must not change with the next call.
        self.aliases = [value.base.maker is None for value in self.recording.outputs.values()]
        self.captured: Any = None
        if owner.cudagraphs:
            self._capture(tensors)
        elif compiles:
            self._capture_on_cpu(tensors)

    def _record(self, tensors: list[Tensor]) -> Recording:
        copies = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
        batch = TensorDict(dict(zip(self.keys, copies, strict=True)), self.shape, names=self.names)
        return record(lambda: self.owner.recorded(batch), copies)

    def audit(self, tensors: list[Tensor]) -> None:
        """Record again, to find a Python value that has changed where no guard looks."""
        if difference := first_difference(self.recording, self._record(tensors)):
            raise TraceError(
                f"A Python value that changes from call to call reaches an operator: {difference}. A graph would keep "
                "one value for good, so hold it in a buffer or declare it with register_coefficient."
            )

    def _capture(self, tensors: list[Tensor]) -> None:
        for value in self.recording.state:
            if value.layout[3].type != "cuda":
                raise TraceError(
                    f"A tensor of shape {list(value.layout[0])} is on the CPU, where a CUDA graph cannot read it. "
                    "Call .to(device) on the loss, and build no tensor from Python numbers inside it."
                )
        self.inputs, self.captured = [x.detach().contiguous().clone() for x in tensors], torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad(), _without_autocast():
            # Kernels are chosen and loaded in a first run, which must leave no trace.
            with torch.random.fork_rng([tensors[0].device]), torch.cuda.stream(stream):
                self.function(*self.inputs, *(x.clone() for x in self.state))
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self.captured):
                self.outputs = self.function(*self.inputs, *self.state)

    def _capture_on_cpu(self, tensors: list[Tensor]) -> None:
        # Capturing runs the function, which must not wait for other ranks.
        if active_group() is None and all(x.is_cpu for x in (*tensors, *self.state)):
            with torch.inference_mode(False), torch.no_grad(), _without_autocast():
                inputs = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
                if (captured := capture(self.function, [*inputs, *self.state])) is not None:
                    self.captured, self.inputs, self.outputs = captured, inputs, captured.outputs

    def run(self, tensors: list[Tensor], autocast: Any) -> dict[Any, Tensor]:
        self.calls += 1
        if self.calls == self.next_audit:
            self.next_audit *= 8
            self.audit(tensors)
        with torch.no_grad(), _without_autocast() if autocast else nullcontext():
            if self.captured is None:
                outputs = self.function(*[x.contiguous() for x in tensors], *self.state)
                outputs = [x.clone() if alias else x for x, alias in zip(outputs, self.aliases, strict=True)]
            else:
                foreach_copy_(self.inputs, tensors)
                self.captured.replay()
                outputs = [x.clone() for x in self.outputs]
        return dict(zip(self.recording.outputs, outputs, strict=True))


def _without_autocast() -> Any:
    return torch._C._DisableAutocast()


def _autocast() -> Any:
    return torch._C._is_any_autocast_enabled() and (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda"))


class Traced:
    """Calls ``eager`` on the first batch of each layout, and a recording of ``recorded`` on all later ones.

    Args:
        name: What is being compiled, for messages.
        eager: The function itself.
        recorded: The same function in the form to record.
        watched: Gives the containers whose contents the recording rests on. After a change, it is made again.
        compile: Compile the recording. Otherwise its operators are replayed.
        cudagraphs: Capture the result as a CUDA graph.
    """

    def __init__(
        self,
        name: str,
        eager: Function,
        recorded: Function,
        watched: Callable[[], list[tuple[str, Any]]],
        *,
        compile: bool,
        cudagraphs: bool,
    ) -> None:
        self.name, self.eager, self.recorded, self.watched = name, eager, recorded, watched
        self.compile, self.cudagraphs = compile, cudagraphs
        self.graphs: dict[Any, _Graph] = {}
        self._retraces = 0

    def __call__(self, batch: TensorDictBase, context: Any = None) -> dict[Any, Tensor]:
        """``context`` is whatever else selects a graph."""
        if self._retraces > MOST_RETRACES:
            return self.eager(batch)
        layout: list[Any] = []
        tensors: list[Tensor] = []
        _leaves(batch, (), layout, tensors)
        if self.cudagraphs:
            if (device := accelerator_of(batch)) is None or device.type != "cuda":
                raise ValueError("cudagraphs=True needs a batch on a CUDA device.")
            tensors = [x.to(device) for x in tensors]  # Collectors and buffers leave their marks on the CPU.
        autocast = _autocast()
        signature = (*layout, batch.shape, *dim_names(batch), autocast, context)
        if (graph := self.graphs.get(signature)) is not None:
            if (change := graph.snapshot.change()) is None:
                return graph.run(tensors, autocast)
            self._retraces = self._retraces + 1 if graph.calls < SHORT_LIFE else 0
            del self.graphs[signature]
            if self._retraces > MOST_RETRACES:
                warnings.warn(
                    f"{change} keeps changing, so {self.name} runs eagerly from now on. Hold a number that changes in "
                    "a buffer, or declare it with register_coefficient.",
                    stacklevel=3,
                )
                return self.eager(batch)
        result = self.eager(batch)
        self.graphs[signature] = _Graph(self, batch, [entry[0] for entry in layout], tensors)
        return result
