"""The scan as a Triton kernel: a parallel scan inside each block of time, and a carry between blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024


@triton.jit
def _follow(x_before, d_before, x, d):  # type: ignore[no-untyped-def]
    cut = d == 0
    return tl.where(cut, x, x + d * x_before), tl.where(cut | (d_before == 0), 0.0, d * d_before)


@triton.jit
def scan_kernel(  # type: ignore[no-untyped-def]
    x_ptr,
    discount_ptr,
    out_ptr,
    lanes,
    steps,
    columns,
    FORWARDS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # A lane is one column of one row. Offsets are 64-bit, so that any size fits.
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    origin = (lane // columns) * steps * columns + lane % columns
    within = tl.arange(0, BLOCK)
    carry = tl.zeros([LANES], dtype=out_ptr.dtype.element_ty)
    start = 0
    while start < steps:
        step = start + within.to(tl.int64)
        t = step if FORWARDS else steps - 1 - step
        offset = origin[:, None] + t[None, :] * columns
        inside = (lane < lanes)[:, None] & (step < steps)[None, :]
        x = tl.load(x_ptr + offset, mask=inside, other=0.0)
        d = tl.load(discount_ptr + offset, mask=inside & (step > 0)[None, :], other=0.0)
        x, d = tl.associative_scan((x, d), 1, _follow)
        y = tl.where(d == 0, x, x + d * carry[:, None])
        tl.store(out_ptr + offset, y, mask=inside)
        carry = tl.sum(tl.where((within == BLOCK - 1)[None, :], y, 0.0), 1)
        start += BLOCK


def scan(x: Tensor, discount: Tensor, forwards: bool, tile: int = TILE) -> Tensor:
    rows, steps, columns = x.shape
    out = torch.empty_like(x)
    block = min(tile, max(16, triton.next_power_of_2(steps)))
    lanes = tile // block
    grid = (triton.cdiv(rows * columns, lanes),)
    with torch.cuda.device_of(x):
        scan_kernel[grid](x, discount, out, rows * columns, steps, columns, FORWARDS=forwards, LANES=lanes, BLOCK=block)
    return out
