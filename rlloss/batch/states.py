"""The entries that describe a state, which a batch holds both at the root and under ``"next"``."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.plumbing.entries import fetch
from rlloss.plumbing.keys import Key

NO_STATE = ("reward", "value", "done", "terminated", "truncated", "is_init")


def state_pairs(td: TensorDictBase) -> dict[Key, tuple[Tensor, Tensor]]:
    """Each such entry, now and next."""
    found, following = {}, fetch(td, "next")
    for key, after in following.items(True, True) if isinstance(following, TensorDictBase) else ():
        now = fetch(td, key)
        is_pair = isinstance(now, Tensor) and isinstance(after, Tensor) and now.shape == after.shape
        if is_pair and now.device == after.device and not any(word in str(key) for word in NO_STATE):
            found[key] = now.detach(), after.detach()
    return found


def signature(x: Tensor) -> Tensor:
    """An integer for each row of ``x``, ``[rows, features]``, which two rows share only if they are equal."""
    bits = x.float().contiguous().view(torch.int32) if x.is_floating_point() else x
    position = torch.arange(1, x.shape[-1] + 1, device=x.device)
    return (bits.long() * ((position * position * 40_503 + position * 611_953) % 1_048_573 + 1)).sum(-1)


def occurs_in(wanted: Tensor, among: Tensor) -> Tensor:
    """``torch.isin`` for vectors, which would wait for the device."""
    among = among.sort().values
    return among.gather(0, torch.searchsorted(among, wanted).clamp_max(len(among) - 1)) == wanted
