"""From per-row terms to the numbers that a loss returns."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

from rlloss.batch.context import Context
from rlloss.functional.ranks import joint_sum
from rlloss.functional.shapes import pad_right, widen
from rlloss.functional.statistics import both, masked_mean, select

Reduction: TypeAlias = Literal["mean", "sum", "none"]

TD_ERROR = "td_error"


class Masked(NamedTuple):
    """A term that leaves out further rows. Its mean is over those that ``mask``, ``[*batch, ...]``, keeps."""

    value: Tensor
    mask: Tensor | None


Terms: TypeAlias = Mapping[str, Tensor | Masked]


def is_objective(name: Any) -> bool:
    return isinstance(name, str) and (name == "loss" or name.startswith("loss_"))


def total(output: Mapping[str, Tensor]) -> Tensor:
    """The sum of the objectives in a loss's output: its entries named ``loss`` or ``loss_*``.

    >>> import torch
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
    x, mask = term if isinstance(term, Masked) else (term, None)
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
