"""From per-row terms to the numbers that a loss returns."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from rlloss.batch.context import Context
from rlloss.functional.ranks import joint_sum
from rlloss.functional.shapes import pad_right, widen
from rlloss.functional.statistics import both, masked_mean, select

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Aggregate: TypeAlias = Literal["token", "sequence"] | int

TD_ERROR = "td_error"
# On a mask of sequences: the mask of tokens that it comes from.
_TOKENS = "rlloss_tokens"


def check_aggregate(aggregate: Any) -> Aggregate:
    if aggregate not in ("token", "sequence") and not (type(aggregate) is int and aggregate > 0):
        raise ValueError(f"aggregate must be 'token', 'sequence' or a length of at least 1, not {aggregate!r}.")
    return aggregate


class Masked:
    """A term that leaves out further rows. Its mean is over those that ``mask``, ``[*batch, ...]``, keeps.

    It unpacks as ``value, mask``. For a number per token, ``[*batch, T]``, ``aggregate`` chooses the mean:

    - ``"token"``: over all tokens that count, in all micro-batches and on all ranks.
    - ``"sequence"``: over the sequences, of each one's own mean.
    - A length: over the sequences, of each one's sum divided by that length.

    With the last two it holds a number for each sequence, and a sequence without a token counts nowhere.

    >>> value, mask = Masked(torch.tensor([[1.0, 3.0, 9.0]]), torch.tensor([[True, True, False]]), "sequence")
    >>> value, mask
    (tensor([2.]), tensor([True]))
    """

    def __init__(self, value: Tensor, mask: Tensor | None, aggregate: Aggregate = "token") -> None:
        if check_aggregate(aggregate) != "token":
            if mask is None or mask.shape != value.shape:
                raise ValueError(f"aggregate={aggregate!r} needs a mask of the term's own shape, {list(value.shape)}.")
            tokens, count = mask, mask.sum(-1)
            length = count.clamp_min(1) if isinstance(aggregate, str) else aggregate
            value, mask = select(widen(value), tokens).sum(-1) / length, count > 0
            if not torch.compiler.is_compiling():
                vars(mask)[_TOKENS] = tokens
        self.value, self.mask = value, mask

    def __iter__(self) -> Iterator[Any]:
        return iter((self.value, self.mask))

    def __repr__(self) -> str:
        return f"Masked({self.value!r}, {self.mask!r})"


def identity_of(mask: Tensor | None) -> tuple[int, int]:
    """What is equal for two masks that are known to be, without reading them."""
    return id(getattr(mask, _TOKENS, mask)), getattr(mask, "ndim", 0)


Terms: TypeAlias = Mapping[str, Tensor | Masked]


def is_objective(name: Any) -> bool:
    return isinstance(name, str) and name[:5] in ("loss", "loss_")


def total(output: Mapping[str, Tensor]) -> Tensor:
    """The sum of the objectives in a loss's output: its entries named ``loss`` or ``loss_*``.

    >>> total({"loss_a": torch.tensor(1.0), "loss_b": torch.tensor(2.0), "a/entropy": torch.tensor(9.0)})
    tensor(3.)
    """
    objectives = [value for name, value in output.items() if is_objective(name)]
    if not objectives:
        raise ValueError(f"There is no objective, no key named 'loss' or 'loss_*', among {list(output.keys())}.")
    return sum(objectives[1:], objectives[0])


def per_row(ctx: Context, x: Tensor) -> Tensor:
    """``x`` as ``[*batch, rest]``."""
    return x.reshape(*ctx.shape, -1)


def reduce_term(ctx: Context, name: str, term: Tensor | Masked, weight: Tensor | None) -> Tensor:
    """Mask and reduce one term. ``weight`` holds the rows' priority weights, which only objectives get."""
    x, mask = (term.value, term.mask) if isinstance(term, Masked) else (term, None)
    if not isinstance(x, Tensor):
        raise TypeError(f"The term {name!r} must be a tensor, not a {type(x).__name__}.")
    objective, reduction, mask = is_objective(name), ctx.reduction, both(ctx.mask_for(x), mask)
    if not objective:
        x = x.detach() if x.requires_grad else x
        weight, reduction = None, "none" if reduction == "none" else "mean"
    if x.ndim == 0 and ctx.shape:
        if objective and reduction != "mean":
            raise ValueError(f"{name!r} is already a mean over the batch, so it supports only reduction='mean'.")
        return widen(x) if reduction == "mean" else ctx.restore(widen(x).expand(ctx.shape))
    if x.shape[: len(ctx.shape)] != ctx.shape:
        raise ValueError(
            f"The term {name!r} has shape {list(x.shape)}. It must start with the batch's shape, {list(ctx.shape)}, "
            "or be a scalar from ctx.mean."
        )
    if reduction == "mean":
        return masked_mean(x, mask, weight)
    x = per_row(ctx, select(widen(x), mask)).mean(-1)
    if weight is not None:
        x = x * pad_right(weight.to(x.dtype), x.ndim)
    return joint_sum(x.sum()) if reduction == "sum" else ctx.restore(x)


def priority(ctx: Context, error: Tensor) -> Tensor:
    """The largest absolute error of each row."""
    error = select(widen(error.detach()).abs(), ctx.mask_for(error))
    return error.reshape(ctx.shape) if error.numel() == ctx.shape.numel() else per_row(ctx, error).amax(-1)


def objectives(terms: Iterable[Any]) -> list[str]:
    return [name for name in terms if is_objective(name)]


def check_reduction(reduction: Any) -> Any:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    return reduction


def check_terms(loss: object, terms: Terms) -> Terms:
    if terms is None or isinstance(terms, Tensor):
        raise TypeError(f"{type(loss).__name__}.terms must return a dictionary, as in {{'loss_x': per_row}}.")
    return terms
