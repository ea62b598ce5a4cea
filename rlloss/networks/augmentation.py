"""Random changes to images that leave their meaning alone."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlloss.plumbing.calls import read_inputs
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.entries import put
from rlloss.plumbing.keys import Key


class RandomShift(TensorDictModuleBase):
    """DrQ's augmentation: repeat each image's edges by ``pad`` pixels, and crop it back to its size at random.

    Images are ``[*batch, channels, height, width]`` of any dtype, and stay in it. Each gets a shift of its own, which
    its channels share. In evaluation mode it does nothing.

    >>> from tensordict import TensorDict
    >>> RandomShift(4)(TensorDict(pixels=torch.ones(5, 3, 8, 8, dtype=torch.uint8), batch_size=[5]))["pixels"].shape
    torch.Size([5, 3, 8, 8])
    """

    def __init__(self, pad: int = 4, *, in_keys: Sequence[Key] = ("pixels",)) -> None:
        super().__init__()
        self.pad = check_count("pad", pad)
        self.in_keys = [in_keys] if isinstance(in_keys, str) else list(in_keys)
        self.out_keys = list(self.in_keys)

    def _shift(self, images: Tensor, dim: int) -> Tensor:
        size = images.shape[dim]
        shift = torch.randint(-self.pad, self.pad + 1, (*images.shape[:-3], 1, 1, 1), device=images.device)
        position = torch.arange(size, device=images.device).view(size, *[1] * (-dim - 1))
        return images.gather(dim, (position + shift).clamp(0, size - 1).expand_as(images))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for key, images in zip(self.in_keys, read_inputs(self, tensordict, self.in_keys), strict=True):
            if images.ndim < tensordict.ndim + 3 or min(images.shape[-2:]) <= self.pad:
                raise ValueError(
                    f"RandomShift needs images [*batch, channels, height, width] of more than {self.pad} pixels each "
                    f"way, and {key!r} has shape {list(images.shape)}. Put the channels first, or lower pad."
                )
            if self.training:
                put(tensordict, key, self._shift(self._shift(images, -2), -1))
        return tensordict
