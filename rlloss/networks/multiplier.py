"""The Lagrange multiplier of a constraint."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from rlloss.functional.shapes import widen
from rlloss.plumbing.coefficients import check_count, check_positive


class Multiplier(nn.Module):
    """A learned positive number, or ``size`` of them, as the softplus of a parameter. Calling it returns the value.

    Under Adam a large one moves by at most about the learning rate in a step, and a small one by that share of itself.

    >>> Multiplier(0.5)().detach()
    tensor(0.5000)
    """

    def __init__(self, initial: float = 1.0, size: int | None = None) -> None:
        super().__init__()
        initial = check_positive("A multiplier's initial value", initial)
        shape = () if size is None else (check_count("size", size),)
        self.raw = nn.Parameter(torch.full(shape, initial + math.log(-math.expm1(-initial))))

    def forward(self) -> Tensor:
        return softplus(widen(self.raw))
