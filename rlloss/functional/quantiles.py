"""Quantiles of masked data, without a wait for the device."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from rlloss.functional.ranks import active_group, active_piece, as_piece, rank_count, reduce_ranks
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import count, select


def masked_quantiles(x: Tensor, levels: Tensor, mask: Tensor | None = None) -> Tensor:
    """Linearly interpolated quantiles of the selected elements, detached; NaN if there are none.

    They are taken over all ranks, on each of which ``x`` must have the same size. The masks may differ.

    >>> masked_quantiles(torch.tensor([0.0, 10.0, 99.0]), torch.tensor([0.25]), torch.tensor([True, True, False]))
    tensor([2.5000])
    """
    total = count(x, mask)
    values = select(widen(x.detach()), mask, math.inf).reshape(-1)
    if (piece := active_piece()) is not None:
        values = piece.reduce(values, "cat")
    if (group := active_group()) is not None:
        shares = values.new_zeros((rank_count(), len(values)))
        shares[dist.get_rank(group)] = values
        with as_piece(None):
            values = reduce_ranks(shares).reshape(-1)
    ordered = values.sort().values
    position = levels * (total - 1).clamp(0, len(ordered) - 1)
    low, high = ordered[position.floor().long()], ordered[position.ceil().long()]
    return torch.where(total > 0, torch.lerp(low, high, position.frac().to(low.dtype)), math.nan)
