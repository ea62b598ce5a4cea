"""Masked statistics. A mask covers the leading dimensions of what it selects, and nothing waits for the device."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from rlloss.functional.ranks import is_joint, joint_sum, reduce_ranks
from rlloss.functional.shapes import pad_right, widen


def select(x: Tensor, mask: Tensor | None, fill: float = 0.0) -> Tensor:
    """``x`` where the mask holds. Multiplying would not do: 0 * NaN is NaN."""
    return x if mask is None else torch.where(pad_right(mask, x.ndim), x, fill)


def both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The elements that two masks both select."""
    if a is None or b is None:
        return b if a is None else a
    return pad_right(a, b.ndim) & pad_right(b, a.ndim)


def count(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """How many elements of ``x`` the mask selects, over all ranks."""
    if mask is None:
        return reduce_ranks(torch.full((), x.numel(), device=x.device))
    return reduce_ranks(pad_right(mask, x.ndim).expand_as(x).sum())


def masked_mean(x: Tensor, mask: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
    """``sum(weight * x) / sum(weight)`` over the selected elements, and 0 if there are none."""
    x = widen(x)
    if weight is not None:
        weight = select(pad_right(weight.to(x.dtype), x.ndim).expand_as(x), mask)
        total = reduce_ranks(weight.sum())
        return joint_sum((select(x, mask) * weight).sum()) / torch.where(total == 0, 1.0, total)
    if mask is None and not is_joint():
        return x.mean()
    return joint_sum(select(x, mask).sum()) / count(x, mask).clamp_min(1)


def masked_max(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The largest selected element, detached, and NaN if there is none."""
    x = widen(x.detach())
    largest = reduce_ranks(select(x, mask, -math.inf).amax() if x.numel() else x.new_full((), -math.inf), "max")
    return largest if mask is None and x.numel() else torch.where(count(x, mask) > 0, largest, math.nan)


def masked_min(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The smallest selected element, detached, and NaN if there is none."""
    return -masked_max(-widen(x), mask)


def _centered(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """``x - mean``, the sample variance and the count."""
    # Shifting by one of the elements first makes equal elements centre to exactly zero.
    x = select(widen(x) - masked_max(x, mask), mask)
    x = select(x - masked_mean(x, mask), mask)
    n = count(x, mask)
    return x, joint_sum(x.square().sum()) / (n - 1).clamp_min(1), n


def standardize(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """``(x - mean) / (std + 1e-8)``, with the sample standard deviation of the selected elements.

    Fewer than two elements are returned as they are.

    >>> standardize(torch.tensor([1.0, 2.0, 3.0]))
    tensor([-1.,  0.,  1.])
    """
    if mask is None and x.numel() > 1 and not is_joint():
        std, mean = torch.std_mean(widen(x))
        return (x - mean) / (std + 1e-8)
    centered, variance, n = _centered(x, mask)
    return torch.where(n > 1, centered / (variance.sqrt() + 1e-8), x)


def summary(x: Tensor, prefix: str = "", mask: Tensor | None = None) -> dict[str, Tensor]:
    """The ``mean``, ``std``, ``min`` and ``max`` of the selected elements, detached; NaN if there are none.

    >>> summary(torch.tensor([2.0]), "q")
    {'q_mean': tensor(2.), 'q_std': tensor(0.), 'q_min': tensor(2.), 'q_max': tensor(2.)}
    """
    x = x.detach()
    _, variance, n = _centered(x, mask)
    values = {
        "mean": torch.where(n > 0, masked_mean(x, mask), math.nan),
        "std": torch.where(n > 0, variance.sqrt(), math.nan),
        "min": masked_min(x, mask),
        "max": masked_max(x, mask),
    }
    return {f"{prefix}_{name}" if prefix else name: value for name, value in values.items()}


def explained_variance(prediction: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """``max(-1, 1 - Var(target - prediction) / Var(target))``, detached, and NaN for a constant target.

    >>> explained_variance(torch.tensor([1.0, 2.0]), torch.tensor([2.0, 3.0]))
    tensor(1.)
    """
    unexplained = _centered((target - prediction).detach(), mask)[1]
    variance = _centered(target.detach(), mask)[1]
    return torch.where(variance > 0, (1 - unexplained / variance).clamp_min(-1), math.nan)


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The Euclidean norm of all the parameters' gradients together, which it leaves as they are.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> gradient_norm([weight])
    tensor(5.)
    """
    return torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])


def standardize_each(x: Tensor, mask: Tensor | None, batch_dims: int) -> Tensor:
    """:func:`standardize` for each position behind the first ``batch_dims`` dimensions, such as each agent."""
    columns = x.flatten(batch_dims).unbind(-1)
    masks = (
        [None] * len(columns) if mask is None else pad_right(mask, x.ndim).expand_as(x).flatten(batch_dims).unbind(-1)
    )
    return torch.stack([standardize(*pair) for pair in zip(columns, masks, strict=True)], -1).view_as(x)
