"""Image similarity."""

from contextlib import nullcontext

import torch
from torch import Tensor

from rlloss.functional.shapes import check_same_shape, widen

WINDOW, SIGMA = 11, 1.5


def _window_matrix(size: int, like: Tensor) -> Tensor:
    """``[size, size - 10]``, with the Gaussian window in each position where it fits."""
    index = torch.arange(size, dtype=like.dtype, device=like.device)
    offset = index[:, None] - index[WINDOW // 2 : size - WINDOW // 2]
    weight = torch.where(offset.abs() <= WINDOW // 2, (-0.5 * (offset / SIGMA).square()).exp(), 0.0)
    return weight / weight.sum(0)


def ssim(x: Tensor, y: Tensor, *, data_range: float = 1.0) -> Tensor:
    """The structural similarity of two batches of images, ``[*batch, channels, height, width]``, as ``[*batch]``::

        (2 mx my + C1) (2 cxy + C2) / ((mx^2 + my^2 + C1) (vx + vy + C2))

    The local moments come from an 11 x 11 Gaussian window of standard deviation 1.5, with
    ``C1 = (0.01 * data_range)^2`` and ``C2 = (0.03 * data_range)^2``. The mean is over the channels and the positions
    where the window fits, with no padding. The result is at least float32, under autocast too.

    >>> image = torch.rand(1, 16, 16)
    >>> round(ssim(image, image).item(), 4)
    1.0
    """
    check_same_shape(x=x, y=y)
    if x.ndim < 3 or min(x.shape[-2:]) < WINDOW:
        raise ValueError(
            f"SSIM needs images [*batch, channels, height, width] of at least {WINDOW} x {WINDOW} pixels, and got "
            f"shape {list(x.shape)}."
        )
    dtype = torch.promote_types(widen(x).dtype, y.dtype)
    x, y = x.to(dtype), y.to(dtype)
    down, across = _window_matrix(x.shape[-2], x).T, _window_matrix(x.shape[-1], x)
    # The variances are small differences of large means, which half precision cannot hold.
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        mean_x, mean_y, squares, product = (down @ (z @ across) for z in (x, y, x * x + y * y, x * y))
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    joint, apart = mean_x * mean_y, mean_x.square() + mean_y.square()
    return ((2 * joint + c1) * (2 * (product - joint) + c2) / ((apart + c1) * (squares - apart + c2))).mean(
        (-3, -2, -1)
    )
