"""Small shape and dtype helpers that every layer uses."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """Cast to float32 unless ``x`` is float32 or float64 already: half precision loses a long sum."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x.to(dtype)``, which takes as long as a small operator even if there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def as_flag(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else x != 0


def pad_right(x: Tensor, ndim: int) -> Tensor:
    """Append dimensions of size 1, so that ``x`` broadcasts from the left against a tensor with ``ndim`` of them."""
    return x if x.ndim >= ndim else x.reshape(*x.shape, *(1,) * (ndim - x.ndim))


def check_same_shape(**tensors: Tensor) -> None:
    """Refuse tensors that would only broadcast, as ``[B]`` does against ``[B, 1]``."""
    (first, reference), *others = tensors.items()
    for name, tensor in others:
        if tensor.shape != reference.shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but {first} has shape {list(reference.shape)}. "
                "They must be equal; expand a shared tensor yourself."
            )
