"""Numbers of a softmax over the vocabulary, from logits that exist for only a few tokens at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from rlloss.functional.shapes import widen


@dataclass
class Logits:
    """``z = scale * linear(hidden, weight, bias)``, or ``cap * tanh(z / cap)``, for the rows ``[R, H]`` of ``hidden``.

    Without a ``weight``, ``hidden`` holds what the linear layer gives.
    """

    hidden: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[-1] if self.weight is None else len(self.weight)

    def at_temperature(self, temperature: float) -> "Logits":
        return Logits(
            self.hidden, self.weight, self.bias, self.scale / temperature, self.cap and self.cap / temperature
        )

    def of(self, rows: slice) -> Tensor:
        x = self.hidden[rows]
        x = widen(x if self.weight is None else linear(x, self.weight, self.bias))
        if self.cap is not None:
            return (x * (self.scale / self.cap)).tanh() * self.cap
        return x if self.scale == 1 else x * self.scale

    def reduce(self, statistic: "Statistic", chunk_size: int | None) -> Tensor:
        """The ``statistic`` of each row, ``[R]``."""
        if self.weight is None or chunk_size is None or len(self.hidden) <= chunk_size:
            return statistic.value(self.of(slice(None)).log_softmax(-1), slice(None))
        return _InChunks.apply(self.hidden, self.weight, self.bias, self.scale, self.cap, statistic, chunk_size)


class Statistic(Protocol):
    def value(self, log_p: Tensor, rows: slice) -> Tensor:
        """A number for each of the ``rows``, from their log-probabilities ``[rows, V]``."""

    def gradient(self, log_p: Tensor, rows: slice, value: Tensor) -> Tensor:
        """That number's gradient for the logits. It may overwrite ``log_p``."""


def _finite(log_p: Tensor) -> Tensor:
    """A forbidden token has a logit of minus infinity, and 0 * inf is NaN."""
    return log_p.clamp_min(-1e30)


@dataclass
class LogProb:
    tokens: Tensor

    def value(self, log_p: Tensor, rows: slice) -> Tensor:
        return log_p.gather(-1, self.tokens[rows, None]).squeeze(-1)

    def gradient(self, log_p: Tensor, rows: slice, value: Tensor) -> Tensor:
        return log_p.exp_().neg_().scatter_add_(-1, self.tokens[rows, None], torch.ones_like(value))


class Entropy:
    def value(self, log_p: Tensor, rows: slice) -> Tensor:
        return -(log_p.exp() * _finite(log_p)).sum(-1)

    def gradient(self, log_p: Tensor, rows: slice, value: Tensor) -> Tensor:
        return _finite(log_p).add_(value).mul_(log_p.exp_()).neg_()


@dataclass
class KL:
    """KL(p || q) for the constant logits ``other`` of q, or KL(q || p) if ``forward``."""

    other: Logits
    forward: bool

    def value(self, log_p: Tensor, rows: slice) -> Tensor:
        log_q = self.other.of(rows).log_softmax(-1).to(log_p.dtype)
        first, second = (log_q, log_p) if self.forward else (log_p, log_q)
        return (first.exp() * (_finite(first) - _finite(second))).sum(-1)

    def gradient(self, log_p: Tensor, rows: slice, value: Tensor) -> Tensor:
        log_q = self.other.of(rows).log_softmax(-1).to(log_p.dtype)
        if self.forward:
            return log_p.exp_().sub_(log_q.exp_())
        return _finite(log_p).sub_(_finite(log_q)).sub_(value).mul_(log_p.exp_())


def _chunks(logits: Logits, size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's rows, logits and log-probabilities, which the next chunk overwrites.

    On a CPU, new memory of this size comes from the system page by page, which takes longer than the arithmetic.
    """
    assert logits.weight is not None
    product = logits.hidden.new_empty(size, logits.vocabulary)
    wide = widen(product)
    normalized = torch.empty_like(wide)
    for start in range(0, len(logits.hidden), size):
        hidden = logits.hidden[rows := slice(start, start + size)]
        x, z, log_p = (buffer[: len(hidden)] for buffer in (product, wide, normalized))
        if logits.bias is None:
            torch.mm(hidden, logits.weight.T, out=x)
        else:
            torch.addmm(logits.bias, hidden, logits.weight.T, out=x)
        if wide is not product:
            z.copy_(x)
        if logits.cap is not None:
            z.mul_(logits.scale / logits.cap).tanh_().mul_(logits.cap)
        elif logits.scale != 1:
            z.mul_(logits.scale)
        yield rows, z, torch.log_softmax(z, -1, out=log_p)


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        cap: float | None,
        statistic: Statistic,
        size: int,
    ) -> Tensor:
        logits = Logits(hidden, weight, bias, scale, cap)
        value = torch.cat([statistic.value(log_p, rows) for rows, _, log_p in _chunks(logits, size)])
        ctx.save_for_backward(hidden, weight, bias, value)
        ctx.settings = scale, cap, statistic, size
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias, value), (scale, cap, statistic, size) = ctx.saved_tensors, ctx.settings
        logits = Logits(hidden, weight, bias, scale, cap)
        # Half precision would lose the sum over the chunks.
        for_hidden, for_weight, for_bias = (
            torch.zeros_like(x, dtype=value.dtype) if needed else None
            for x, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        for rows, z, log_p in _chunks(logits, size):
            gradient = statistic.gradient(log_p, rows, value[rows, None]).mul_(incoming[rows, None] * scale)
            if cap is not None:
                gradient.mul_(z.div_(cap).square_().neg_().add_(1))
            if for_bias is not None:
                for_bias += gradient.sum(0)
            gradient = gradient.to(weight.dtype)
            if for_hidden is not None:
                for_hidden[rows] = gradient @ weight
            if for_weight is not None and for_weight.dtype == weight.dtype:
                for_weight.addmm_(gradient.T, hidden[rows])
            elif for_weight is not None:
                for_weight += gradient.T @ hidden[rows]
            del gradient
        return for_hidden, for_weight, for_bias, None, None, None, None
