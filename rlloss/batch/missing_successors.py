"""Next observations that the batch does not hold: found where they can be, and otherwise their rows left out."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlloss.batch.chaining import is_marked, unchained
from rlloss.batch.episodes import EpisodeKeys, features, per_entry, read_done, read_terminated
from rlloss.batch.order import read_gaps
from rlloss.batch.pieces import check_time_is_whole, from_whole
from rlloss.batch.rows import Rows
from rlloss.functional.shapes import pad_right
from rlloss.functional.statistics import select
from rlloss.plumbing.entries import MASK, dim_names, put
from rlloss.plumbing.faults import BatchError, can_read, refuse_if
from rlloss.plumbing.keys import Key, as_path, missing_key, under_next

_COUNT = "step_count"
_NAMES = tuple(vars(EpisodeKeys()))


def _episode_keys(keys: Any) -> EpisodeKeys:
    """A term may rename only some of them."""
    return EpisodeKeys(**{name: getattr(keys, name) for name in _NAMES if hasattr(keys, name)})


def _ends(rows: Rows, keys: Any) -> Tensor:
    """Where the following row is not known to continue this one, ``[*batch, 1]``."""
    flags = [rows.get(under_next(flag)) is not None for flag in (keys.done, keys.truncated)]
    done = features(rows, read_done(rows, keys) if any(flags) else read_terminated(rows, keys)).all(-1, keepdim=True)
    return read_gaps(rows, keys, done) | done


def _leave_out(rows: Rows, unknown: Tensor, names: Sequence[Key]) -> None:
    unknown = select(unknown, rows.mask, False)
    valid = unknown.numel() if rows.mask is None else rows.mask.sum()
    refuse_if(
        2 * unknown.sum() > valid,
        f"Most rows have no {' or '.join(repr(under_next(key)) for key in names)}: it is missing or NaN, and the "
        "following row does not continue them. Store the next observations, or sample long slices.",
    )
    rows.leave_out(unknown)


def _from_following_rows(rows: Rows, keys: Any, names: Sequence[Key]) -> None:
    """For a batch without next observations, as ``Collector(compact_obs=True)`` gives."""
    check_time_is_whole(rows, "the search for the missing next observations")
    if not is_marked(rows, keys):
        raise BatchError(
            f"The batch has no {under_next(names[0])!r}, and nothing shows that its rows are in time order, so the "
            "following row cannot stand in. Store the next observations, name the time dimension 'time', or add "
            f"{keys.traj_ids!r}."
        )
    # An earlier call may have masked the rows that lack a successor. They still are the successors of others.
    plain = rows
    if rows.get("shifted_valid") is not None:
        plain = Rows(rows.source, mask_key=None if rows.get(MASK) is None else MASK)
    ends, time = _ends(plain, keys), len(rows.shape) - 1
    if (breaks := unchained(plain, keys, ends, strict=False)) is not None:
        ends = ends | breaks.unsqueeze(-1)
    if (count := plain.get(_COUNT)) is not None and rows.shape[-1] > 1:
        steps = features(rows, count)[..., :1].diff(dim=-2)
        ends = ends | pad((steps != steps.median()) | (steps <= 0), (0, 0, 0, 1))
    for key in names:
        now = rows[key]
        put(rows.batch, under_next(key), torch.where(pad_right(ends[..., 0], now.ndim), now, plain[key].roll(-1, time)))
    _leave_out(rows, ends[..., 0] & ~features(rows, read_terminated(rows, keys)).all(-1), names)


def _from_own_row(rows: Rows, keys: Any, key: Key, *, is_mask: bool) -> None:
    """For an input at the root alone, such as a goal, beside stored next observations."""
    ends = _ends(rows, keys)
    if (breaks := unchained(rows, keys, ends, strict=False)) is not None:
        ends = ends | breaks.unsqueeze(-1)
    x, joined = features(rows, rows[key]), ~ends[..., 0]
    if is_mask:  # Unlike a goal it is expected to change, so unrelated rows are no proof that it does not.
        joined = joined | ~joined.any()
    changes = (x != x.roll(-1, -2)).any(-1) & joined
    if (ids := rows.get(keys.traj_ids)) is not None:  # Replayed rows show it without being neighbours.
        ids, order = features(rows, ids)[..., 0].flatten().sort()
        values = x.flatten(0, -2).index_select(0, order)
        counted = torch.ones_like(joined) if rows.mask is None else rows.mask
        counted = counted.flatten().index_select(0, order)
        differs = (ids == ids.roll(-1)) & (values != values.roll(-1, 0)).any(-1) & counted & counted.roll(-1)
        changes = changes | torch.zeros_like(differs).scatter(0, order, differs).view_as(changes)
    rows.refuse(
        changes,
        f"{key!r} changes along a trajectory, and the batch has no {under_next(key)!r}, so its next value is unknown. "
        "Store that entry; for a goal that is relabelled in each row, copy it from the root.",
    )
    put(rows.batch, under_next(key), rows[key])


def leave_out_lost(rows: Rows, keys: Any, reads: Sequence[Key]) -> None:
    """Leave out the rows whose next observation is NaN after a time limit, or at the end of a marked slice."""
    stored = {key: x for key in reads if isinstance(x := rows.get(under_next(key)), Tensor)}
    floats = [x.detach() if x.requires_grad else x for x in stored.values() if x.is_floating_point() and x.numel()]
    if not floats or not rows.shape or all(can_read(x) and math.isfinite(x.sum()) for x in floats):
        return
    keys = _episode_keys(keys)
    has_limits = (
        sum(rows.get(under_next(flag)) is not None for flag in (keys.done, keys.terminated, keys.truncated)) > 1
    )
    if not has_limits:
        return
    terminated = read_terminated(rows, keys)
    done = read_done(rows, keys)
    limited = done & ~pad_right(terminated, done.ndim)
    lost = torch.stack([features(rows, ~x.isfinite() & per_entry(rows, limited, x)).any(-1) for x in floats]).any(0)
    if "time" in dim_names(rows.batch) or rows.get(keys.traj_ids) is not None:
        blank = torch.stack([features(rows, x).isnan().all(-1) for x in floats]).any(0)
        lost = lost | (blank & from_whole(rows, _ends, keys)[..., 0] & ~features(rows, terminated).all(-1))
    if can_read(lost) and not lost.any():
        return
    for key, x in stored.items():
        now = rows.get(key)
        stand_in = now.to(x.dtype) if isinstance(now, Tensor) and now.shape == x.shape else x.new_zeros(())
        put(rows.batch, under_next(key), torch.where(pad_right(lost, x.ndim), stand_in, x))
    _leave_out(rows, lost, list(stored))


def _check_mask_is_named(rows: Rows, keys: Any, reads: Sequence[Key]) -> None:
    """A mask is optional, so one that was left out when its group's keys were renamed would just go unread."""
    beside = (*as_path(keys.action)[:-1], "action_mask")
    is_unread = beside not in map(as_path, (keys.action_mask, *reads))
    if is_unread and rows.get(keys.action_mask) is None and rows.get(beside) is not None:
        raise BatchError(
            f"The batch has {beside!r} beside its actions, and the mask is looked for at {keys.action_mask!r}. Call "
            f"set_keys(action_mask={beside!r}), or drop that entry."
        )


def complete_next(rows: Rows, keys: Any, reads: Sequence[Key]) -> None:
    """Give ``rows`` each of ``reads`` under ``"next"``. A row whose successor is unknown holds its own state there."""
    mask_key = getattr(keys, "action_mask", None)
    if mask_key and hasattr(keys, "action"):
        _check_mask_is_named(rows, keys, reads)
    reads = [key for key in reads if key != keys.is_init and key not in rows.memory]
    has_next = any(rows.get(under_next(key)) is not None for key in reads if key != _COUNT)
    wanted = dict.fromkeys([*reads, mask_key] if mask_key else reads)
    missing = [key for key in wanted if rows.get(under_next(key)) is None and rows.get(key) is not None]
    for key in missing:
        if not rows.shape or not isinstance(rows[key], Tensor):
            raise missing_key(under_next(key), rows.batch)
    keys = _episode_keys(keys) if missing else keys
    if not rows.shape.numel():
        for key in missing:
            put(rows.batch, under_next(key), rows[key])
    elif has_next:
        leave_out_lost(rows, keys, reads)
        for key in missing:
            _from_own_row(rows, keys, key, is_mask=key == mask_key)
    elif missing:
        _from_following_rows(rows, keys, missing)
