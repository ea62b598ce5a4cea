"""Numbers of any scale as regression targets: the symlog transform, and distributions over bins."""

import torch
from torch import Tensor

from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import widen


def _side(x: Tensor) -> Tensor:
    # Not sign(x) and abs(x): their product has gradient 0 at 0, where a two-hot head starts and the true one is 1.
    return torch.ones_like(x).copysign(x.detach())


def symlog(x: Tensor) -> Tensor:
    """``sign(x) * log(1 + |x|)``, with derivative 1 at 0.

    >>> symlog(torch.tensor([-1.0, 0.0, 1000.0]))
    tensor([-0.6931,  0.0000,  6.9088])
    """
    side = _side(x)
    return side * (side * x).log1p()


def symexp(x: Tensor) -> Tensor:
    """``sign(x) * (exp(|x|) - 1)``, the inverse of :func:`symlog`."""
    side = _side(x)
    return side * (side * x).expm1()


def neighbours(y: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the two bins around ``y`` and their weights, both ``[..., 2]``."""
    below = (torch.searchsorted(bins, y.contiguous(), right=True) - 1).clamp(0, len(bins) - 2)
    index = torch.stack([below, below + 1], -1)
    low, high = bins[index].unbind(-1)
    share = ((y - low) / (high - low)).clamp(0, 1)
    return index, torch.stack([1 - share, share], -1)


def two_hot(y: Tensor, bins: Tensor) -> Tensor:
    """The distribution ``[..., len(bins)]`` on the two increasing ``bins`` around ``y`` whose mean is ``y``.

    Beyond the range, all mass goes to the end bin.

    >>> two_hot(torch.tensor([0.25, 7.0]), torch.tensor([-1.0, 0.0, 1.0]))
    tensor([[0.0000, 0.7500, 0.2500],
            [0.0000, 0.0000, 1.0000]])
    """
    y = widen(y)
    index, weight = neighbours(y, bins.to(y.dtype))
    return y.new_zeros((*y.shape, len(bins))).scatter(-1, index, weight)


def two_hot_cross_entropy(logits: Tensor, targets: Tensor, bins: Tensor) -> Tensor:
    """``-sum(two_hot(target) * log_softmax(logits))`` for each of the constant ``targets``.

    ``logits`` is ``[..., len(bins)]``; ``targets`` and the result are ``[..., K]``. The K targets share one softmax,
    and no dense encoding is built.

    >>> two_hot_cross_entropy(torch.zeros(4), torch.tensor([0.3]), torch.arange(4.0)).exp()
    tensor([4.])
    """
    if logits.shape != (*targets.shape[:-1], len(bins)):
        raise ValueError(
            f"logits must be [..., {len(bins)}] and targets [..., K] with the same leading dimensions, "
            f"not {list(logits.shape)} and {list(targets.shape)}."
        )
    logits = widen(logits)
    index, weight = neighbours(stop_gradient(targets).to(logits.dtype), bins.to(logits.dtype))
    scores = logits.log_softmax(-1).gather(-1, index.flatten(-2))
    return -(scores.view_as(weight) * weight).sum(-1)


def symmetric_bins(count: int, limit: float) -> Tensor:
    """``count`` evenly spaced float64 points on ``[-limit, limit]``, each the exact negative of its mirror image."""
    return torch.arange(1 - count, count, 2, dtype=torch.float64) * (limit / (count - 1))


def symmetric_mean(probs: Tensor, bins: Tensor) -> Tensor:
    """``sum(probs * bins)`` for symmetric ``bins``. Mirrored pairs cancel first, so huge bins leave no rounding."""
    half = len(bins) // 2
    lower, _, upper = probs.split([half, len(bins) % 2, half], -1)
    return weighted_sum(upper - lower.flip(-1), bins[-half:])


def weighted_sum(x: Tensor, weights: Tensor) -> Tensor:
    """``sum(x * weights)`` over the last dimension, in the dtype of ``x`` under autocast too."""
    weights, device = weights.to(x.dtype), x.device.type
    if device != "cpu" or torch.is_autocast_enabled(device):
        return (x * weights).sum(-1)
    return x @ weights
