"""A running mean and variance."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlloss.functional.ranks import reduce_ranks
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import select
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.faults import NotFinite, refuse_if

_SPOILT = NotFinite("RunningMoments got NaN or infinity, which would stay in its statistics. Mask those rows.")


class RunningMoments(Tunable):
    """The mean and population variance of everything passed to :meth:`update`, per element of ``shape``.

    Calling it returns ``(x - mean) / sqrt(var + 1e-8)``, clipped to ``[-clip, clip]``, and moves nothing. The moments
    are float64 buffers, so they are checkpointed and survive a cast of the module.

    >>> moments = RunningMoments()
    >>> moments.update(torch.tensor([1.0, 3.0]))
    >>> round(moments.mean.item(), 3), round(moments.var.item(), 3)
    (2.0, 1.0)
    """

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, shape: int | Sequence[int] = (), *, clip: float = math.inf) -> None:
        super().__init__()
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.clip = clip
        self.register_exact("count", torch.tensor(1e-4, dtype=torch.float64))
        self.register_exact("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_exact("var", torch.ones(shape, dtype=torch.float64))

    @property
    def std(self) -> Tensor:
        return (self.var + 1e-8).sqrt()

    def _check(self, x: Tensor) -> None:
        if x.shape[x.ndim - self.mean.ndim :] != self.mean.shape:
            raise ValueError(f"These moments are for shape {list(self.mean.shape)}, and got {list(x.shape)}.")

    def update(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Merge the rows of ``x``, ``[*batch, *shape]``, that ``mask`` selects. Does nothing in evaluation mode."""
        self._check(x)
        if not self.training:
            return
        rows = x.detach().to(self.mean.dtype).reshape(-1, *self.mean.shape)
        kept = select(rows.new_ones(x.shape[: x.ndim - self.mean.ndim]), mask).reshape(-1)
        mask = None if mask is None else kept > 0
        added = reduce_ranks(kept.sum())
        mean = reduce_ranks(select(rows, mask).sum(0)) / added.clamp_min(1)
        squares = reduce_ranks(select(rows - mean, mask).square().sum(0))
        spoilt = ~(mean + squares).isfinite().all()
        refuse_if(spoilt, _SPOILT)
        total, shift = self.count + added, mean - self.mean
        variance = (self.count * self.var + squares + shift.square() * self.count * added / total) / total
        for old, new in ((self.var, variance), (self.mean, self.mean + shift * added / total), (self.count, total)):
            old.copy_(torch.where(spoilt, old, new))

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        wide = widen(x)
        y = (wide - self.mean.to(wide.dtype)) / self.std.to(wide.dtype)
        y = y if self.clip == math.inf else y.clamp(-self.clip, self.clip)
        return y.to(x.dtype) if x.is_floating_point() else y
