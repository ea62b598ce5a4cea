"""TorchRL's ``LSTMModule`` and ``GRUModule`` with fixed shapes, for a recording. Their own code pads by the data."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear
from torch.nn.utils.parametrize import type_before_parametrizations
from torchrl.modules import GRU, LSTM, GRUModule, LSTMModule

from rlloss._torch import tracer, under_transform, unobserved
from rlloss.compiler.cells import run_cells
from rlloss.compiler.recorder import TraceError

#: Each module's attribute for its layers, after which its private methods are named too.
_LAYERS = {LSTMModule: "lstm", GRUModule: "gru"}


class _Sequences:
    """The sequences of a ``[rows, time]`` batch. Each step's own runs from the time ``first`` to ``last``."""

    def __init__(self, is_init: Tensor) -> None:
        steps = is_init.shape[1]
        self.time = torch.arange(steps, device=is_init.device)
        self.starts = is_init.bool() | (self.time == 0)
        self.ends = self.starts.roll(-1, 1)
        self.first = torch.where(self.starts, self.time, 0).cummax(1).values
        self.last = torch.where(self.ends, self.time, steps).flip(1).cummin(1).values.flip(1)

    def reverse(self, x: Tensor) -> Tensor:
        """``x``, ``[rows, time, features]``, with each sequence backwards in its place."""
        return x.gather(1, (self.first + self.last - self.time)[..., None].expand_as(x))

    def dropout(self, x: Tensor, probability: float) -> Tensor:
        """Draws as PyTorch does for a ``PackedSequence``: step by step, and in each step the longest sequence first."""
        keys = (self.time - self.first) * len(self.time) - (self.last - self.first)
        places = keys.flatten().argsort(stable=True).argsort()
        return x * dropout(x.new_ones(len(places), x.shape[-1]), probability)[places].view_as(x)


def _weights(layers: Any) -> dict[str, Tensor]:
    if isinstance(layers, LSTM | GRU):
        return {name: getattr(layers, name) for name in layers._flat_weights_names}
    layers._update_flat_weights()  # As its own call does, so that a parametrisation runs as often.
    return dict(zip(layers._flat_weights_names, layers._flat_weights, strict=True))


def _layer(weights: dict[str, Tensor], suffix: str, x: Tensor, stored: list[Tensor], starts: Tensor) -> list[Tensor]:
    """The parts of one layer's state after each step. The first is its output."""
    inputs = linear(x, weights[f"weight_ih{suffix}"], weights.get(f"bias_ih{suffix}"))
    weight, bias = weights[f"weight_hh{suffix}"], weights.get(f"bias_hh{suffix}")
    if (projection := weights.get(f"weight_hr{suffix}")) is None:
        return list(run_cells(inputs, weight, bias, torch.stack(stored), starts).to(weight.dtype))
    # The loop carries the output before its projection. A stored one is projected already, so it enters as an input.
    inputs = inputs + linear(torch.where(starts[..., None], stored[0], 0.0), weight)
    cells = torch.stack([torch.zeros_like(stored[1]), stored[1]])
    output, cell = run_cells(inputs, weight @ projection, bias, cells, starts).to(weight.dtype)
    return [linear(output, projection), cell]


def _run(layers: Any, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """Stands in for the module's ``scan`` back end: the output, and the states, which are zero except at the ends."""
    *stored, _, is_init = others
    sequences, weights, states = _Sequences(is_init.reshape(x.shape[:2])), _weights(layers), list[list[Tensor]]()
    for depth in range(layers.num_layers):
        if depth and layers.dropout and layers.training:
            x = sequences.dropout(x, layers.dropout)
        states.append(_layer(weights, f"_l{depth}", x, [s[:, :, len(states)] for s in stored], sequences.starts))
        if layers.bidirectional:
            own = [s[:, :, len(states)] for s in stored]
            states.append(_layer(weights, f"_l{depth}_reverse", sequences.reverse(x), own, sequences.starts))
            x = torch.cat([states[-2][0], sequences.reverse(states[-1][0])], -1)
        else:
            x = states[-1][0]
    ends = sequences.ends[..., None, None]
    # A later module may change the output in place.
    return x.clone(), *(torch.where(ends, torch.stack(part, 2), 0.0) for part in zip(*states, strict=True))


def _obstacle(module: Any, kind: type, name: str) -> str | None:
    """What the module does that :func:`_run` would not."""
    layers = getattr(module, name)
    if type_before_parametrizations(layers) not in (nn.LSTM, nn.GRU, LSTM, GRU):
        return f"with layers of the class {type(layers).__name__}"
    if not unobserved(layers):
        return f"with a hook on its .{name}, or with that compiled or patched"
    for method in (method for method in vars(kind) if method.startswith(f"_{name}")):
        if getattr(getattr(module, method), "__func__", None) is not getattr(kind, method):
            return f"with a {method} of its own"
    if module.recurrent_backend == "triton":
        return "with recurrent_backend='triton'"
    if isinstance(layers, LSTM | GRU) and layers.dropout and layers.training and layers.num_layers > 1:
        return "with dropout and python_based=True, which draws as many numbers as the padding needs,"
    return "under torch.vmap or another transform, as in TorchRL's own ensembles," if under_transform() else None


def _with_fixed_shapes(kind: type, forward: Any) -> Any:
    @wraps(forward)
    def fixed(module: Any, *args: Any, **kwargs: Any) -> Any:
        if tracer.recorder is None or not module.recurrent_mode:
            return forward(module, *args, **kwargs)
        if (obstacle := _obstacle(module, kind, name := _LAYERS[kind])) is not None:
            raise TraceError(
                f"{kind.__name__} {obstacle} cannot be traced. Do without that, or leave compile and cudagraphs off."
            )
        # TorchRL's code still reads and writes the entries, on a shallow copy whose back end is ours.
        twin = object.__new__(type(module))
        vars(twin).update(vars(module), recurrent_backend="scan")
        vars(twin)[f"_{name}_scan_with_resets"] = partial(_run, getattr(module, name))
        return forward(twin, *args, **kwargs)

    return fixed


_patching = threading.Lock()
# For each open block, the classes' own methods.
_originals: list[dict[Any, Any]] = []


@contextmanager
def fixed_shapes() -> Iterator[None]:
    """A block in which a thread that records gets fixed shapes, wherever its modules are held and however called."""
    with _patching:
        _originals.append(_originals[0] if _originals else {kind: kind.forward for kind in _LAYERS})
        for kind, forward in _originals[0].items():
            kind.forward = _with_fixed_shapes(kind, forward)
    try:
        yield
    finally:
        with _patching:
            originals = _originals.pop()
            for kind, forward in () if _originals else originals.items():
                kind.forward = forward
