"""Refuse stored actions and log-probabilities that cannot be the policy's."""

from typing import Any

import torch
from torch import Tensor

from rlloss.batch.rows import Rows
from rlloss.functional.shapes import widen
from rlloss.networks.policies import head_of
from rlloss.networks.targets import HALF
from rlloss.plumbing.devices import on_device
from rlloss.plumbing.faults import can_read
from rlloss.plumbing.keys import Key

# As a share of the range: more than half precision or a printed table rounds by.
ROUNDING = 0.005


def check_within_bounds(rows: Rows, bounds: tuple[Any, Any] | None, key: Key, action: Tensor) -> None:
    if bounds is None:
        return
    low, high = (on_device(x, action.device) if isinstance(x, Tensor) else x for x in bounds)
    # Half precision may round a bound that is far from zero by more than that share.
    slack = ROUNDING * (high - low) + (torch.finfo(action.dtype).eps * action.abs() if action.dtype in HALF else 0)
    rows.refuse(
        (widen(action) < low - slack) | (widen(action) > high + slack),
        f"{key!r} lies outside the bounds of the policy, which could never choose it. Give the policy the "
        "environment's low and high; or, if the environment clipped such actions, clip them too.",
    )


def check_was_chosen(rows: Rows, actor: Any, key: Key, old: Tensor, new: Tensor) -> None:
    """A collector's random frames leave zeros in place of the log-probability and of the distribution's parameters."""
    if can_read(old) and old.all():
        return
    names = head.in_keys if hasattr(head := head_of(actor), "dist_keys") else ()
    stored = [x for name in names if isinstance(x := rows.get(name), Tensor) and x.is_floating_point()]
    if stored and all(x.shape[: old.ndim] == old.shape for x in stored):
        # Only a single legal action has a probability of 1, and it still has.
        blank = (old == 0) & (new != 0) & torch.stack([(x == 0).reshape(*old.shape, -1).all(-1) for x in stored]).all(0)
        rows.refuse(
            blank,
            f"{key!r} and {list(names)} are all zero, so the policy did not choose these actions. Collect without "
            "init_random_frames, or mask those rows.",
        )
