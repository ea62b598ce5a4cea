"""Set a stored log-probability or value to what the networks give now, by watching what it is compared with."""

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.plumbing.entries import scratch
from rlloss.plumbing.keys import Key
from rlloss.testing.entries import differs
from rlloss.testing.experiment import Experiment, Meeting, meetings
from rlloss.testing.laws.targets import DIFFERENCES, DISTANCES


class Match(NamedTuple):
    """Where an entry meets its fresh counterpart.

    Attributes:
        own: The entry as it would be if the two agreed.
        places: For each number at the meeting, its place in the flattened entry.
        counts: Which numbers at the meeting come from the entry, and not from a mask.
    """

    key: Key
    meeting: Meeting
    own: Tensor
    places: Tensor
    counts: Tensor


def match(e: Experiment, key: Key, batch: TensorDictBase | None = None) -> Match | None:
    batch = e.batch if batch is None else batch
    stored = batch[key]
    if not stored.is_floating_point():
        return None
    # Each number says where it was stored, whatever slices and reshapes it then passes through.
    size = stored.numel()
    codes = -torch.arange(1, size + 1, dtype=stored.dtype, device=stored.device).reshape(stored.shape) / (size + 0.37)
    first, second = (e.trace(scratch(batch, {key: x})) for x in (codes, codes - 0.5))
    for meeting in meetings(first, second, DIFFERENCES | DISTANCES | {"div"}):
        found, fresh = meeting.dependent(first).data, meeting.other(first).data
        if meeting.op(first).name == "div":
            found, fresh = found.log(), fresh.log()
        place = -found * (size + 0.37) - 1
        counts = ((place - place.round()).abs() < 1e-6) & (place > -0.5) & (place < size - 0.5)
        if counts.any() and found.shape == fresh.shape and (counts | (found == 0)).all():
            index = place.round().long().clamp(0, size - 1)
            own = stored.flatten().index_put((index[counts],), fresh[counts]).reshape(stored.shape)
            # Several agents may be compared with one number, which then cannot equal them all.
            if differs(own.flatten()[index[counts]], fresh[counts]).any():
                return None
            return Match(key, meeting, own, index, counts)
    return None
