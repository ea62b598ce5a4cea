"""Projections of a network's weights, for ``Update(after_step=...)``."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from rlloss._torch import own_parameters
from rlloss.functional.shapes import widen
from rlloss.networks.ensembles import EnsembleLinear
from rlloss.networks.targets import Target


def _incoming(module: nn.Module) -> list[tuple[Tensor, tuple[int, ...]]]:
    """Each layer's weight, with the dimensions that lead into one unit."""
    if isinstance(module, Target):
        return []
    found = [each for child in module.children() for each in _incoming(child)]
    if isinstance(module, EnsembleLinear | nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        if (weight := own_parameters(module).get("weight")) is None:
            raise ValueError(f"unit_rows cannot project a {type(module).__name__} whose weight is parametrised.")
        found.append((weight, (-2,) if isinstance(module, EnsembleLinear) else tuple(range(1, weight.ndim))))
    return found


@torch.no_grad()
def _project(module: nn.Module) -> None:
    for weight, dims in _incoming(module):
        weight.div_(widen(weight).square().sum(dims, keepdim=True).sqrt().clamp_min(1e-12))


def unit_rows(module: nn.Module) -> Callable[[], None]:
    """A function that scales each unit's incoming weights to length 1, in every linear layer and convolution.

    Biases, normalisation layers and targets stay as they are. Pass it to :class:`~rlloss.Update` in ``after_step``.

    >>> layer = nn.Linear(2, 1)
    >>> layer.weight.data = torch.tensor([[3.0, 4.0]])
    >>> unit_rows(layer)()
    >>> layer.weight.data
    tensor([[0.6000, 0.8000]])
    """
    if not isinstance(module, nn.Module) or not _incoming(module):
        raise ValueError(
            f"unit_rows needs a module with a linear layer or a convolution, not a {type(module).__name__}."
        )
    return partial(_project, module)
