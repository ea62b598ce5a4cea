"""Transitions that contradict themselves: rows that take turns, states in two scales, and inverted flags."""

from typing import Any

import torch
from torch import Tensor

from rlloss.batch.episodes import features
from rlloss.batch.rows import Rows
from rlloss.batch.states import signature, state_pairs
from rlloss.functional.shapes import as_flag, widen
from rlloss.functional.statistics import select
from rlloss.plumbing.faults import can_read, refuse_if
from rlloss.plumbing.keys import Key, under_next

# Fewer pairs of rows could fit by chance. So many features tell as much as a whole image.
FEWEST_PAIRS, MOST_FEATURES = 8, 64


def check_not_in_turn(rows: Rows, keys: Any) -> None:
    """Refuse trajectories that are each in order and take turns, as in a flattened ``[time, environments]``."""
    if (ids := rows.get(keys.traj_ids)) is None or rows.shape[-1] <= FEWEST_PAIRS:
        return
    ids = features(rows, ids)[..., 0]
    is_changing = 2 * (ids.diff() != 0).sum() > ids.numel()
    if can_read(is_changing) and not is_changing:
        return
    ids, order = ids.sort(stable=True)
    parted = (ids.diff() == 0) & (order.diff() > 1)
    is_enough = is_changing & (parted.sum() >= max(FEWEST_PAIRS, ids.numel() // 2))
    for key, pair in state_pairs(rows.batch).items():
        if pair[0].device != ids.device or (can_read(is_enough) and not is_enough):
            continue
        now, after = (signature(features(rows, x)[..., :MOST_FEATURES]).gather(-1, order) for x in pair)
        leads_on = parted & (after[..., :-1] == now[..., 1:]) & (after != now)[..., :-1]
        refuse_if(
            is_enough & (10 * leads_on.sum() > 9 * parted.sum()),
            f"The trajectories take turns: a row's {under_next(key)!r} comes up some rows later, so each return would "
            "stop after one step. Reshape the batch to [environments, time], with time last, before flattening it.",
        )


def check_same_scale(key: Key, now: Tensor, after: Tensor, joined: Tensor) -> None:
    """Refuse next states that are the following ones in another scale. Both are ``[*batch, features]``."""
    if not (now.is_floating_point() and after.is_floating_point()) or joined.numel() < FEWEST_PAIRS:
        return
    counts, count = joined.reshape(-1, 1), joined.sum()
    own, following, stored = (
        torch.where(counts, widen(x[..., :MOST_FEATURES]).flatten(0, -2), 0.0)
        for x in (now[..., :-1, :], now[..., 1:, :], after[..., :-1, :])
    )

    def centered(x: Tensor) -> Tensor:
        return torch.where(counts, x - x.sum(0) / count, 0.0)

    spread = (basis := centered(following)).square().sum(0)

    def unexplained(x: Tensor) -> Tensor:
        """The share of the variance of ``x`` that no line through the following states gives, over the features."""
        x = centered(x)
        rest = x - basis * (x * basis).sum(0) / spread.clamp_min(1e-30)
        return (rest.square().sum(0) / x.square().sum(0).clamp_min(1e-30)).sum()

    # Noise leaves a rest. A ramp has none, but then the row's own state fits as well.
    is_rescaled = unexplained(stored) + 1e-9 < 1e-3 * unexplained(own)
    is_far = ((16 * (stored - following).square().sum(0) > spread) & (spread > 0)).any()
    refuse_if(
        is_rescaled & is_far & (count >= FEWEST_PAIRS),
        f"{under_next(key)!r} is the following row's {key!r} in another scale, so only one of them is normalised. "
        "Give a replay buffer's transform both as its in_keys.",
    )


def check_not_inverted(rows: Rows, keys: Any, terminated: Tensor) -> None:
    """Refuse a ``terminated`` that holds in most rows although ``done`` does not. In a few, it wins."""
    if can_read(terminated) and 2 * terminated.count_nonzero().item() <= terminated.numel():
        return
    done, stored = rows.get(under_next(keys.done)), rows.get(under_next(keys.terminated))
    if done is None or stored is None or done.numel() != stored.numel() or rows.get(keys.steps_to_next_obs) is not None:
        return
    alone = features(rows, as_flag(stored)) & ~features(rows, as_flag(done))
    counts = select(torch.ones_like(alone), rows.mask, False)
    refuse_if(
        (4 * (alone & counts).sum() > 3 * counts.sum()) & (counts.sum() >= 2 * FEWEST_PAIRS),
        f"Most rows have {under_next(keys.terminated)!r} without {under_next(keys.done)!r}, as if it were a mask "
        "of the rows that go on. Invert it; or, if they do terminate, set both.",
    )
