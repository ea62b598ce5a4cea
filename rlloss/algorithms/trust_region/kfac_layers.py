"""Linear and convolutional layers as K-FAC sees them: a matrix that is applied to rows of inputs."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rlloss._torch import own_parameters, padding_of
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import select

# The most elements of input patches, or of per-sample gradients, that exist at once.
CHUNK = 2**24


def supported_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The linear and ungrouped convolutional layers that alone own a trainable weight, by name."""
    owners: Counter[Tensor] = Counter(p for layer in module.modules() for p in layer.parameters(recurse=False))
    found: dict[str, nn.Module] = {}
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer.groups == 1):
            weight = own_parameters(layer).get("weight")
            if weight is not None and weight.requires_grad and all(owners[p] == 1 for p in block_parameters(layer)):
                found[name] = layer
    return found


def block_parameters(layer: Any) -> list[Tensor]:
    """The weight, and the bias if it trains: the matrix's last column."""
    bias = own_parameters(layer).get("bias")
    return [layer.weight] if bias is None or not bias.requires_grad else [layer.weight, bias]


@contextmanager
def recording(layers: dict[str, nn.Module]) -> Iterator[dict[str, list[tuple[Tensor, Tensor]]]]:
    """Collect the input and output of every differentiable call of ``layers`` in this block."""
    calls: dict[str, list[tuple[Tensor, Tensor]]] = {}
    names, thread = {layer: name for name, layer in layers.items()}, threading.get_ident()

    def record(layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor | None:
        if not output.requires_grad or threading.get_ident() != thread:
            return None
        calls.setdefault(names[layer], []).append((next(iter((*args, *kwargs.values()))).detach(), output))
        return output.clone()  # An in-place activation would turn the recorded output into its own.

    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(record, prepend=True, with_kwargs=True))
        yield calls


def _patches(layer: Any, x: Tensor) -> Tensor:
    """The inputs of each output position of a convolution, ``[images, *positions, channels * kernel]``."""
    dims = len(layer.kernel_size)
    x = pad(x, padding_of(layer), layer.padding_mode.replace("zeros", "constant"))
    for dim, (size, stride, dilation) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        x = x.unfold(2 + dim, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(1, 1 + dims).flatten(1 + dims)


class LayerSamples:
    """One layer's inputs ``x`` and errors ``e`` on one batch, and the sums over them that K-FAC needs.

    Args:
        name: For error messages.
        layer: One of :func:`supported_layers`.
        inputs: The input of each call.
        errors: For each call, the gradient of each draw's log-likelihood at the output, zero on masked rows.
        shape: The batch's shape.
        mask: Which of the batch's rows count.
    """

    def __init__(
        self,
        name: str,
        layer: nn.Module,
        inputs: Sequence[Tensor],
        errors: Sequence[Sequence[Tensor]],
        shape: torch.Size,
        mask: Tensor | None,
    ) -> None:
        self.layer: Any = layer
        self.dims = len(getattr(layer, "kernel_size", ()))
        self.has_bias = len(block_parameters(layer)) == 2
        # Networks flatten batch dimensions as they please, but keep the rows in order.
        self.samples = shape.numel()
        counts = [x.shape[: -self.dims - 1].numel() for x in inputs]
        if any(count % self.samples for count in counts):
            if mask is not None:
                raise ValueError(
                    f"KFAC cannot tell which inputs of the layer {name!r} are masked: it got {counts[0]} rows from a "
                    f"batch of shape {list(shape)}. Call the layer on the whole batch, or drop the masked rows."
                )
            self.samples = counts[0] if len(set(counts)) == 1 else 1
        self.mask = None if mask is None else mask.reshape(-1)
        self.inputs = [self._by_sample(x) for x in inputs]
        # For each draw, [samples, positions, outputs]. Several calls are further positions.
        self.errors = [
            _join([self._by_sample(e).movedim(2, -1).flatten(1, -2) for e in draw])
            for draw in zip(*errors, strict=True)
        ]

    def _by_sample(self, x: Tensor) -> Tensor:
        return widen(x).reshape(self.samples, -1, *x.shape[-self.dims - 1 :])

    def _rows(self, part: slice) -> Tensor:
        """``[samples, positions, inputs]``, with a 1 for the bias, and zero on masked rows."""
        rows = [x[part] for x in self.inputs]
        if self.dims:
            rows = [_patches(self.layer, x.flatten(0, 1)).unflatten(0, x.shape[:2]).flatten(1, -2) for x in rows]
        x = pad(_join(rows), (0, 1), value=1.0) if self.has_bias else _join(rows)
        return select(x, None if self.mask is None else self.mask[part])

    def _parts(self, *, with_gradients: bool = False) -> list[slice]:
        _, positions, outputs = self.errors[0].shape
        width = max(positions, outputs) if with_gradients and positions > 1 else positions
        size = max(1, CHUNK // (width * self.layer.weight[0].numel()))
        return [slice(start, start + size) for start in range(0, self.samples, size)]

    def rows(self) -> Tensor:
        """How many inputs count."""
        count = self.errors[0].new_full((), self.samples) if self.mask is None else self.mask.sum()
        return count * self.errors[0].shape[1]

    def input_products(self) -> Tensor:
        """The sum of ``x x^T``."""
        return _sum(_gram(self._rows(part)) for part in self._parts())

    def error_products(self) -> Tensor:
        """The sum of ``e e^T``, averaged over the draws after the outer product."""
        return _sum(_gram(e) for e in self.errors) / len(self.errors)

    def squared_gradients(self, input_basis: Tensor, error_basis: Tensor) -> Tensor:
        """The sum of the squares of each sample's own gradient in these bases, averaged over the draws."""

        def squares(part: slice) -> Tensor:
            x, errors = self._rows(part) @ input_basis, (e[part] @ error_basis for e in self.errors)
            if x.shape[1] == 1:
                return _sum(e[:, 0].square() for e in errors).T @ x[:, 0].square()
            return _sum((e.mT @ x).square().sum(0) for e in errors)

        return _sum(squares(part) for part in self._parts(with_gradients=True)) / len(self.errors)


def _join(calls: list[Tensor]) -> Tensor:
    return calls[0] if len(calls) == 1 else torch.cat(calls, 1)


def _gram(x: Tensor) -> Tensor:
    rows = x.flatten(0, 1)
    return rows.T @ rows


def _sum(terms: Iterator[Tensor]) -> Tensor:
    return sum(terms, next(terms))
