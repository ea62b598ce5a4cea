"""Gaussians that are quick to build, since they check no values."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import constraints, register_kl
from torch.nn.functional import softplus

from rlloss._torch import UncheckedDistribution
from rlloss.functional.shapes import as_dtype, widen
from rlloss.plumbing.devices import on_device
from rlloss.plumbing.faults import BatchError, refuse_if

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
MARGIN = 1e-6


class _Diagonal(UncheckedDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {"loc": constraints.real, "scale": constraints.positive}
    has_rsample = True
    #: All that an instance holds, which Dynamo 2.11 cannot list.
    attributes: ClassVar[tuple[str, ...]] = ("dtype", "loc", "scale", "_batch_shape", "_event_shape")

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        # Comparing shapes of unequal length would tie an exported policy's batch size to the action's.
        if loc.ndim != scale.ndim or loc.shape != scale.shape:
            loc, scale = torch.broadcast_tensors(loc, scale)
        # Log-probabilities are computed in float32 at least; samples go back to the networks in their own dtype.
        self.dtype = loc.dtype
        self.loc, self.scale = widen(loc), widen(scale)
        super().__init__(loc.shape[:-1], loc.shape[-1:])

    def _noise(self, sample_shape: Any = ()) -> Tensor:
        return torch.randn((*sample_shape, *self.loc.shape), dtype=self.loc.dtype, device=self.loc.device)


class Gaussian(_Diagonal):
    """A diagonal Gaussian over the last dimension.

    >>> Gaussian(torch.zeros(5, 2), torch.ones(2)).log_prob(torch.zeros(5, 2)).shape
    torch.Size([5])
    """

    support = constraints.real_vector

    @property
    def mean(self) -> Tensor:
        return self.loc.to(self.dtype)

    mode = deterministic_sample = mean

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return torch.addcmul(self.loc, self.scale, self._noise(sample_shape)).to(self.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        noise = (as_dtype(value, self.loc.dtype) - self.loc) / self.scale
        return -self._constant(0.0) - torch.addcmul(self.scale.log(), noise, noise, value=0.5).sum(-1)

    def entropy(self) -> Tensor:
        return self.scale.log().sum(-1) + self._constant(0.5)

    def _constant(self, extra: float) -> float:
        return self.loc.shape[-1] * (HALF_LOG_TWO_PI + extra)


class TanhGaussian(_Diagonal):
    """A diagonal Gaussian over the last dimension, squashed into ``[low, high]`` by a tanh.

    :meth:`log_prob` takes a stored action to lie at least 1e-6 half-ranges inside the bounds. A collector records
    that same log-probability, so an unchanged policy has a ratio of 1 even when it saturates. :meth:`draw` computes
    that of its own sample before the tanh, which is exact however saturated; losses use it for fresh actions.

    >>> policy = TanhGaussian(torch.full((1,), 10.0), torch.ones(1), low=-2.0, high=2.0)
    >>> policy.log_prob(torch.tensor([2.0])).isfinite()
    tensor(True)
    """

    attributes = (*_Diagonal.attributes, "low", "high", "_half_range", "_center", "_is_unit")

    def __init__(self, loc: Tensor, scale: Tensor, low: Tensor | float = -1.0, high: Tensor | float = 1.0) -> None:
        super().__init__(loc, scale)
        self.low, self.high = (
            on_device(x, loc.device).to(self.loc.dtype) if isinstance(x, Tensor) else x for x in (low, high)
        )
        self._half_range = (self.high - self.low) / 2
        self._center = self.low + self._half_range
        self._is_unit = not isinstance(self._center, Tensor) and (low, high) == (-1, 1)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.interval(self.low, self.high), 1)

    @property
    def deterministic_sample(self) -> Tensor:
        return self.squash(self.loc)

    def squash(self, x: Tensor) -> Tensor:
        """The action that the Gaussian sample ``x`` stands for."""
        return (x.tanh() if self._is_unit else x.tanh() * self._half_range + self._center).to(self.dtype)

    def unsquash(self, action: Tensor) -> Tensor:
        """The inverse of :meth:`squash`, finite on the bounds too."""
        action = action.to(self.loc.dtype)
        unit = action if self._is_unit else (action - self._center) / self._half_range
        return unit.clamp(MARGIN - 1, 1 - MARGIN).atanh()

    def _score(self, x: Tensor, noise: Tensor) -> Tensor:
        half = self._half_range
        # -log(1 - tanh(x)^2) = 2 * softplus(2x) - 2x - 2 * log(2), which neither overflows nor cancels.
        surprise = torch.addcmul(self.scale.log(), noise, noise, value=0.5).add(x, alpha=2)
        surprise, constant = surprise.sub(softplus(x, beta=2, threshold=40), alpha=4), 2 * math.log(2) + HALF_LOG_TWO_PI
        if isinstance(half, Tensor):
            surprise, half = surprise + half.log(), 1.0
        return -surprise.shape[-1] * (constant + math.log(half)) - surprise.sum(-1)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.squash(torch.addcmul(self.loc, self.scale, self._noise(sample_shape)))

    def draw(self) -> tuple[Tensor, Tensor]:
        """A reparameterised action and its exact log-probability."""
        noise = self._noise()
        x = torch.addcmul(self.loc, self.scale, noise)
        return self.squash(x), self._score(x, noise)

    def log_prob(self, value: Tensor) -> Tensor:
        x = self.unsquash(value)
        return self._score(x, (x - self.loc) / self.scale)


@register_kl(Gaussian, Gaussian)
def gaussian_kl(p: _Diagonal, q: _Diagonal) -> Tensor:
    ratio = p.scale / q.scale
    return (0.5 * (ratio.square() + ((p.loc - q.loc) / q.scale).square() - 1) - ratio.log()).sum(-1)


@register_kl(TanhGaussian, TanhGaussian)
def tanh_gaussian_kl(p: TanhGaussian, q: TanhGaussian) -> Tensor:
    # A bijection that both share leaves the divergence unchanged.
    message = "The KL divergence of two tanh-Gaussian policies needs the same action bounds in both."
    same = (p.low == q.low) & (p.high == q.high)
    if isinstance(same, Tensor):
        refuse_if(~same.all(), message)
    elif not same:
        raise BatchError(message)
    return gaussian_kl(p, q)
