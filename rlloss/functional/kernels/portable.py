"""The scan in plain PyTorch: logarithmic depth, linear work, on any device and under any ``torch.func`` transform."""

import torch
from torch import Tensor


def behind(discount: Tensor, y: Tensor) -> Tensor:
    """``y``, safe to multiply by ``discount``. Finite values stay, so the derivative at a zero discount is right."""
    return torch.where((discount == 0) & ~y.isfinite(), 0.0, y)


def scan(x: Tensor, discount: Tensor, forwards: bool) -> Tensor:
    if not forwards:
        return scan(x.flip(1), discount.flip(1), True).flip(1)
    steps = x.shape[1]
    if steps == 1:
        return x.clone()
    # Merge neighbours into one step, scan the half as long sequence, then fill in the steps between.
    pairs = steps // 2
    x_even, x_odd, d_even, d_odd = x[:, 0::2], x[:, 1::2], discount[:, 0::2], discount[:, 1::2]
    odd = scan(x_odd + d_odd * behind(d_odd, x_even[:, :pairs]), d_odd * behind(d_odd, d_even[:, :pairs]), True)
    later = x_even[:, 1:] + d_even[:, 1:] * behind(d_even[:, 1:], odd[:, : steps - pairs - 1])
    even = torch.cat([x_even[:, :1], later], 1)
    return torch.cat([torch.stack([even[:, :pairs], odd], 2).flatten(1, 2), even[:, pairs:]], 1)
