"""Put a sequence of calls' intermediate results into one block of memory."""

import torch
from torch import Tensor

ALIGNMENT = 64


def address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def pack(uses: list[list[Tensor]], movable: set[int]) -> Tensor:
    """Move the tensors at the ``movable`` addresses into a new block, sharing it where their lives do not overlap.

    ``uses`` lists the tensors of each call in turn. Their values are lost: the block is filled with NaN.
    """
    lives: dict[int, tuple[int, int, int]] = {}
    tensors = {}
    for time, used in enumerate(uses):
        for x in used:
            if (place := address(x)) in movable:
                size = -(-x.untyped_storage().nbytes() // ALIGNMENT) * ALIGNMENT
                lives[place], tensors[id(x)] = (size, lives.get(place, (0, time))[1], time), (x, place)
    spans: dict[int, tuple[int, int]] = {}
    for place, (size, first, last) in sorted(lives.items(), key=lambda item: -item[1][0]):
        start = 0
        for low, high in sorted(
            span for other, span in spans.items() if lives[other][1] <= last and first <= lives[other][2]
        ):
            if low >= start + size:
                break
            start = max(start, high)
        spans[place] = start, start + size
    block = torch.full([max((end for _, end in spans.values()), default=0)], 255, dtype=torch.uint8, device="cpu")
    for x, place in tensors.values():
        x.set_(block.untyped_storage(), spans[place][0] // x.itemsize + x.storage_offset(), x.shape, x.stride())
    return block
