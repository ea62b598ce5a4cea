"""Refuse stored actions and log-probabilities that cannot be the policy's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, OneHotCategorical

from rlloss.batch.rows import Rows
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import select
from rlloss.networks.policies import build_distribution, head_of
from rlloss.networks.scoring import action_shape, log_prob
from rlloss.networks.targets import HALF
from rlloss.plumbing.devices import on_device
from rlloss.plumbing.entries import scratch
from rlloss.plumbing.faults import can_read
from rlloss.plumbing.keys import Key

# As a share of the range: more than half precision or a printed table rounds by.
ROUNDING = 0.005


def check_within_bounds(rows: Rows, bounds: Any, key: Key, action: Tensor) -> None:
    """Refuse the rows whose ``action`` lies outside ``bounds``: the lowest and the highest one, or ``None``."""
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


def check_not_replaced(rows: Rows, actor: Any, dist: Any, key: Key, action: Callable[[], Tensor], old: Tensor) -> None:
    """An exploration module behind a discrete policy replaces some actions, and leaves their log-probabilities.

    Logits that a later pass has overwritten differ in all rows, and are passed over.
    """
    if not isinstance(dist, Categorical | OneHotCategorical) or not hasattr(head := head_of(actor), "dist_keys"):
        return
    if all(rows.get(name) is not None for name in head.in_keys) and old.numel():
        with torch.no_grad():
            then: Any = build_distribution(head, scratch(rows.batch))
            if action_shape(then) != action_shape(dist):
                return
            gap = (log_prob(then, action()) - old).abs()
        agrees, others = (select(x, rows.mask_for(gap), False) for x in (gap < 1e-6, gap >= 1e-6))
        rows.refuse(
            (gap > 0.05) & (agrees.sum() > others.sum()),
            f"{key!r} does not fit its log-probability and {list(head.in_keys)}. "
            "Collect without an exploration module such as EGreedyModule, or store its own log-probabilities.",
        )
