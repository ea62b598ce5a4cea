"""Which rows follow each other in time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from torch import Tensor
from torch.nn.functional import pad

from rlloss.batch.chaining import unchained
from rlloss.batch.episodes import features, read_done
from rlloss.batch.mismatches import check_not_in_turn
from rlloss.batch.pieces import check_time_is_whole
from rlloss.batch.rows import Rows
from rlloss.batch.states import state_pairs
from rlloss.functional.shapes import as_flag, pad_right
from rlloss.plumbing.entries import put
from rlloss.plumbing.faults import refuse_if
from rlloss.plumbing.keys import Key, under_next


def _changes(rows: Rows, before: Tensor, after: Tensor) -> Tensor:
    """Whether each row of ``before`` differs from the following row of ``after``, ``[*batch]`` with one step less."""
    return (features(rows, before)[..., :-1, :] != features(rows, after)[..., 1:, :]).any(-1)


def _positions(rows: Rows, key: Key) -> Tensor:
    """A buffer's index as ``[*batch, dimensions]``, with the position in time first."""
    if isinstance(rows[key], TensorDictBase):  # From an ensemble of buffers.
        return torch.cat([features(rows, rows[unravel_key((key, name))]) for name in ("index", "buffer_ids")], -1)
    if rows[key].dtype in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(
            f"{key!r} holds {rows[key].dtype}, which cannot tell neighbours in a large replay buffer "
            "apart, and integers were expected. Cast only the batch's floating-point entries; or, if this entry is "
            "not a buffer's index, name another with set_keys(index=...)."
        )
    return features(rows, rows[key])


def _replay_gaps(rows: Rows, keys: Any) -> Tensor:
    """Whether a replay buffer drew each row and the following one independently."""
    move = _positions(rows, keys.index).diff(dim=-2)
    follows = (move[..., 0] == 1) & (move[..., 1:] == 0).all(-1)
    stays = (move == 0).all(-1)
    if len(rows.shape) > 1:  # A trajectory that was stored whole has one index.
        ignored = torch.zeros_like(stays) if rows.mask is None else ~(rows.mask[..., 1:] & rows.mask[..., :-1])
        follows = follows | (stays | ignored).all(-1, keepdim=True)
    if rows.get("next") is None:
        return ~follows
    # Only the data shows a ring's wrap, an index of the user's own, or a flattened trajectory.
    moves, chained = torch.zeros_like(stays), torch.ones_like(stays)
    for key, (now, after) in state_pairs(rows.batch).items():
        if key not in rows.memory and (after.is_floating_point() or after.dtype == torch.uint8):
            moves, chained = moves | _changes(rows, now, now), chained & ~_changes(rows, after, now)
    for after in rows["next"].values(True, True):
        if isinstance(after, Tensor) and after.is_floating_point():
            moves = moves | (stays & _changes(rows, after, after))  # Not one row drawn twice.
    return ~(follows | (moves & chained))


def read_gaps(rows: Rows, keys: Any, like: Tensor, *, across: Tensor | None = None, masks: bool = True) -> Tensor:
    """Where a mark says that the following row does not continue this one, whatever ``done`` says; shaped as ``like``.

    The last row always is such a gap. A new episode after a row marked in ``across`` is none. With ``masks``, a masked
    row continues none.
    """
    if not rows.shape:
        raise ValueError("A recursion over time needs a time dimension, and the batch's batch_size is []. Set it.")
    if not like.numel():
        return torch.ones_like(like, dtype=torch.bool)
    restarts = broken = torch.zeros((*rows.shape[:-1], rows.shape[-1] - 1), dtype=torch.bool, device=like.device)
    if (is_init := rows.get(keys.is_init)) is not None:
        restarts = restarts | features(rows, as_flag(is_init))[..., 1:, :].all(-1)
    if (ids := rows.get(keys.traj_ids)) is not None:
        restarts = restarts | _changes(rows, ids, ids)
    if masks and rows.mask is not None:
        broken = broken | ~(rows.mask[..., 1:] & rows.mask[..., :-1])
    if rows.get(keys.index) is not None:
        broken = broken | _replay_gaps(rows, keys)
    last = broken.new_ones((*rows.shape[:-1], 1))
    restarts, broken = (pad_right(torch.cat([x, last], -1), like.ndim) for x in (restarts, broken))
    if masks and (agents := rows.mask_for(like)) is not rows.mask and agents is not None:
        broken = broken | pad_right(~(agents & agents.roll(-1, len(rows.shape) - 1)), like.ndim)
    return (broken | (restarts if across is None else restarts & ~across)).expand_as(like)


def read_cuts(
    rows: Rows, keys: Any, like: Tensor, *, episodic: bool = True, reads: Callable[[], Sequence[Key]] | None = None
) -> Tensor:
    """The rows after which a recursion over time stops, shaped as ``like``."""
    check_time_is_whole(rows, "an estimator or a term")
    done = read_done(rows, keys, like)
    if rows.shape:
        check_not_in_turn(rows, keys)
    cuts = done | read_gaps(rows, keys, like) if episodic else read_gaps(rows, keys, like, across=done)
    if (steps := rows.get(keys.steps_to_next_obs)) is not None:
        # An n-step reward holds the following rows' rewards already.
        cuts = cuts | rows.as_column(keys.steps_to_next_obs, as_flag(steps - 1), like)
    breaks = unchained(rows, keys, (cuts if episodic else cuts | done)[..., :1], done, reads=reads)
    return cuts if breaks is None else cuts | pad_right(breaks, cuts.ndim)


def restart_networks(rows: Rows, keys: Any) -> None:
    """Set ``is_init`` wherever a row does not continue the one before, so that recurrent networks restart there."""
    check_time_is_whole(rows, "a recurrent network")
    is_init = rows["is_init"]
    like = is_init.new_empty((*rows.shape, 1))
    ends = read_gaps(rows, keys, like, masks=False)
    for flag in (keys.done, keys.terminated, keys.truncated):
        flags = rows.get(under_next(flag))
        if flags is not None and (flags.shape == rows.shape or flags.shape[-1] == 1):
            ends = ends | features(rows, as_flag(flags)).all(-1, keepdim=True)
    states = [(rows.get(key), rows.get(under_next(key))) for key in rows.memory]
    if rows.get(keys.steps_to_next_obs) is None:
        # From its stored state, a row needs no other before it.
        strict = any(now is None for now, _ in states)
        cuts = ends if rows.mask is None else ends | read_gaps(rows, keys, like)
        if (breaks := unchained(rows, keys, cuts, strict=strict)) is not None:
            ends = ends | breaks.unsqueeze(-1)
    ends = ends[..., :-1, 0]
    for key, (now, after) in zip(rows.memory, states, strict=True):
        if now is None and after is not None:
            written = (features(rows, after)[..., :-1, :] != 0).any(-1) & ~ends
            refuse_if(
                2 * written.sum() > (~ends).sum(),
                f"The batch has {under_next(key)!r} in each row and no {key!r}, so the policy acted without memory, "
                "unlike the network that would learn. Give the environment its make_tensordict_primer().",
            )
        elif now is not None and after is not None:
            # A pass over whole sequences writes zeros in place of the states between their ends.
            ends = ends | (_changes(rows, after, now) & (features(rows, after)[..., :-1, :] != 0).any(-1))
    put(rows.batch, "is_init", is_init | pad_right(pad(ends, (1, 0)), is_init.ndim))
