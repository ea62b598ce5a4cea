"""Make an observed sample a differentiable function of its distribution's parameters."""

from typing import Any

import torch
from torch import Tensor
from torch import distributions as D
from torchrl.modules import Delta

from rlloss.functional.gradients import stop_gradient
from rlloss.networks.distributions import MARGIN, Gaussian, TanhGaussian


def _noise(dist: Any, value: Tensor) -> Tensor:
    return stop_gradient((value - dist.loc) / dist.scale)


def _invert(transform: Any, value: Tensor) -> Tensor:
    if isinstance(transform, D.ComposeTransform):
        for part in reversed(transform.parts):
            value = _invert(part, value)
        return value
    if isinstance(transform, D.TanhTransform):
        return value.clamp(MARGIN - 1, 1 - MARGIN).atanh()
    return transform.inv(value)


def reproduce(dist: D.Distribution | Tensor, value: Tensor) -> Tensor:
    """``value`` again, as the sample that ``dist`` gives for the noise that explains it::

        reproduce(Gaussian(mu, sigma), x) = mu + sigma * stop_gradient((x - mu) / sigma)

    The result equals ``value``, and has the gradient of a reparameterised sample. A transformed distribution, such as
    a tanh-Gaussian, is reproduced through its base. A tensor ``mu`` stands for a deterministic prediction, and gives
    ``mu + stop_gradient(x - mu)``.

    >>> mu, sigma = torch.zeros(1, requires_grad=True), torch.full((1,), 2.0, requires_grad=True)
    >>> x = reproduce(Gaussian(mu, sigma), torch.tensor([3.0]))
    >>> x.item(), torch.autograd.grad(x, [mu, sigma])
    (3.0, (tensor([1.]), tensor([1.5000])))
    """
    if isinstance(dist, Tensor):
        return dist + stop_gradient(value - dist)
    if isinstance(dist, TanhGaussian):
        return dist.squash(torch.addcmul(dist.loc, dist.scale, _noise(dist, dist.unsquash(value))))
    if isinstance(dist, Gaussian | D.Normal | D.Laplace | D.Cauchy):
        return torch.addcmul(dist.loc, dist.scale, _noise(dist, value))
    if isinstance(dist, D.Independent):
        return reproduce(dist.base_dist, value)
    if isinstance(dist, Delta):
        return reproduce(dist.param, value)
    if isinstance(dist, D.MultivariateNormal):
        noise = torch.linalg.solve_triangular(dist.scale_tril, (value - dist.loc).unsqueeze(-1), upper=False)
        return dist.loc + (dist.scale_tril @ stop_gradient(noise)).squeeze(-1)
    if isinstance(dist, D.TransformedDistribution):
        for transform in reversed(dist.transforms):
            value = _invert(transform, value)
        value = reproduce(dist.base_dist, value)
        for transform in dist.transforms:
            value = transform(value)
        return value
    raise TypeError(
        f"The noise behind a sample of {type(dist).__name__} cannot be inferred. That takes a continuous "
        "location-scale distribution, such as a Gaussian, or a transform of one; never a discrete one."
    )


def reproduce_scored(dist: Any, value: Tensor) -> tuple[Tensor, Tensor]:
    """The reproduced sample and its log-probability, with gradient through the sample and the parameters."""
    if isinstance(dist, TanhGaussian):  # Before the tanh, whose inverse has no gradient where it saturates.
        noise = _noise(dist, dist.unsquash(value))
        x = torch.addcmul(dist.loc, dist.scale, noise)
        return dist.squash(x), dist._score(x, noise)
    value = reproduce(dist, value)
    return value, dist.log_prob(value)
