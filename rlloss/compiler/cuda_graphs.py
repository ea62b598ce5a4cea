"""Capture a recording as a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlloss.compiler.nests import find, replace
from rlloss.compiler.reads import without_collection
from rlloss.compiler.recorder import Recording, TraceError, Value
from rlloss.functional.ranks import alone


def move_to(recording: Recording, device: torch.device) -> None:
    """Have ``device`` compute what the call computed on the CPU, such as a scalar, which a graph cannot read there."""
    for operation in recording.operations:
        on_host = any(value.layout[3].type == "cpu" for value in find(Value, operation.results))
        changes_state = operation.func._schema.is_mutable and any(
            x.base.source is not None and x.base.source.is_cpu for x in find(Value, operation.args[0])
        )
        if changes_state or (on_host and torch.Tag.nondeterministic_seeded in operation.func.tags):
            raise TraceError(
                f"{operation.func} changes or draws a tensor on the CPU, which a CUDA graph would not repeat. Call "
                ".to(device) on the loss, and draw on its device."
            )
        operation.kwargs = replace(torch.device, lambda x: device if x.type == "cpu" else x, operation.kwargs)
    for value in recording.state:
        if value.source is not None and value.source.is_cpu and value.source.requires_grad:
            raise TraceError(
                "A tensor that learns is on the CPU, which a CUDA graph cannot reach. Call loss.to(device)."
            )
    for value in (*recording.state, *find(Value, [each.results for each in recording.operations])):
        if value.layout[3].type == "cpu":
            value.layout = (*value.layout[:3], device)


class CudaGraph:
    """:meth:`replay` reads ``inputs`` and the state, and leaves its results in ``outputs``."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        self.device = device = arguments[0].device
        self.inputs = [x.detach().contiguous().clone() for x in arguments]
        # Each tensor on the CPU, with its values as they were last sent, and its copy on the device.
        self._mirrors = [(x, x.clone(), x.to(device)) for x in state if x.is_cpu]
        mirrors = iter(self._mirrors)
        state = [next(mirrors)[2] if x.is_cpu else x for x in state]
        with torch.cuda.device(device):
            self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            # A first run chooses and loads the kernels. It must leave no trace, and other ranks may not be making one.
            with torch.random.fork_rng([device]), torch.cuda.stream(stream), alone():
                function(*self.inputs, *(x.clone() for x in state))
            torch.cuda.current_stream(device).wait_stream(stream)
            # Freeing device memory or another graph would end the capture with an error.
            with without_collection(), torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.outputs = function(*self.inputs, *state)

    def replay(self) -> None:
        for x, sent, mirror in self._mirrors:
            if not x.equal(sent):
                mirror.copy_(sent.copy_(x), non_blocking=True)
        with torch.cuda.device(self.device):
            self.graph.replay()
