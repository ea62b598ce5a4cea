"""Errors and projections for distributions of returns."""

import math

import torch
from torch import Tensor

from rlloss.functional.shapes import widen
from rlloss.functional.two_hot import neighbours


def huber(error: Tensor) -> Tensor:
    """``error^2 / 2`` within 1 of zero, and ``|error| - 1/2`` beyond.

    >>> huber(torch.tensor([0.5, -3.0]))
    tensor([0.1250, 2.5000])
    """
    near = error.clamp(-1, 1)
    return near * (error - near / 2)


def quantile_error(quantiles: Tensor, targets: Tensor) -> Tensor:
    """The mean of ``|fraction - [target < quantile]| * huber(target - quantile)`` over all pairs, ``[...]``.

    ``quantiles`` is ``[..., K]``, at the fractions ``(k + 1/2) / K``, and ``targets`` is ``[..., M]``.
    """
    count = quantiles.shape[-1]
    fractions = (torch.arange(count, dtype=quantiles.dtype, device=quantiles.device) + 0.5) / count
    error = targets.unsqueeze(-2) - quantiles.unsqueeze(-1)
    return (torch.where(error < 0, 1 - fractions[:, None], fractions[:, None]) * huber(error)).mean((-2, -1))


def project(atoms: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Share each mass in ``probs`` between the two points of the increasing ``support`` around its atom.

    >>> project(torch.tensor([0.25, 1.0]), torch.tensor([0.5, 0.5]), torch.tensor([0.0, 1.0]))
    tensor([0.3750, 0.6250])
    """
    index, share = neighbours(atoms, support.to(atoms.dtype))
    result = probs.new_zeros((*probs.shape[:-1], len(support)))
    result = result.scatter_add(-1, index.flatten(-2), (probs.unsqueeze(-1) * share).flatten(-2))
    return result.masked_fill(atoms.isnan().any(-1, keepdim=True), torch.nan)


def hl_gauss(y: Tensor, support: Tensor, sigma: float | Tensor = 0.75) -> Tensor:
    """The mass, ``[..., len(support)]``, that a Gaussian around ``y`` puts into the bin of each atom.

    Bins meet halfway between the increasing atoms, and ``sigma`` is in bin widths. ``y`` is clamped to the support, and
    the Gaussian is truncated at the outer bins' edges.

    >>> hl_gauss(torch.tensor(0.0), torch.tensor([-1.0, 0.0, 1.0]))
    tensor([0.2407, 0.5186, 0.2407])
    """
    y = widen(y)
    index, share = neighbours(y, support.to(y.dtype))
    edges = torch.arange(len(support) + 1, dtype=y.dtype, device=y.device) - 0.5
    below = ((edges - (index * share).sum(-1, keepdim=True)) / (sigma * math.sqrt(2))).erf()
    return below.diff() / (below[..., -1:] - below[..., :1])
