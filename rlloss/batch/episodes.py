"""Where episodes end, where a recursion over time is cut, and what follows a row."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from rlloss.batch.pieces import from_whole
from rlloss.batch.rows import Rows
from rlloss.functional.shapes import as_flag, pad_right
from rlloss.plumbing.keys import Key, MissingKeyError, missing_key, under_next


@dataclass
class EpisodeKeys:
    """The flags under ``"next"``, and the optional entries that tell trajectories apart."""

    done: Key = "done"
    terminated: Key = "terminated"
    truncated: Key = "truncated"
    is_init: Key = "is_init"
    traj_ids: Key = ("collector", "traj_ids")
    index: Key = "index"
    steps_to_next_obs: Key = "steps_to_next_obs"


_NAMES = tuple(field.name for field in fields(EpisodeKeys))


def episode_keys(keys: Any) -> EpisodeKeys:
    """Those of a term's ``tensor_keys``, and the usual ones for the names that it does not declare."""
    if isinstance(keys, EpisodeKeys):
        return keys
    return EpisodeKeys(**{name: getattr(keys, name) for name in _NAMES if hasattr(keys, name)})


def _flag(rows: Rows, key: Key, like: Tensor | None) -> Tensor | None:
    key = under_next(key)
    x = rows.get(key)
    return None if x is None else rows.as_column(key, as_flag(x), like)


def _shared(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """A team's flag beside the agents' own."""
    return pad_right(a, b.ndim), pad_right(b, a.ndim)


def _last_steps(rows: Rows, keys: Any, steps: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """A function that reads an entry at each n-step row's last step, and the rows whose last step is there."""
    time, length = len(rows.shape) - 1, rows.shape[-1]
    steps = features(rows, steps)[..., 0].long()
    last = (torch.arange(length, device=steps.device) + steps - 1).clamp(0, length - 1)

    def at_last(x: Tensor) -> Tensor:
        return x.gather(time, pad_right(last, x.ndim).expand_as(x))

    # In a shuffled batch the row at that distance is a stranger, so it must prove to end in the same state.
    same = at_last(steps) == 1
    unmoved = (keys.done, keys.terminated, keys.truncated, getattr(keys, "reward", None))
    for key in rows["next"].keys(True, True):
        if isinstance(x := rows[under_next(key)], Tensor) and key not in unmoved and "reward" not in str(key):
            there = at_last(x)
            same = same & features(rows, (x == there) | (x.isnan() & there.isnan())).all(-1)
    return at_last, same


def read_terminated(rows: Rows, keys: Any, like: Tensor | None = None) -> Tensor:
    """The ``terminated`` flags, ``[*batch, *agents, 1]``, derived from the other two if need be."""
    terminated = stored_terminated(rows, keys, like)
    key = getattr(keys, "steps_to_next_obs", None)
    if rows.get(key) is None or not rows.shape or not terminated.numel():
        return terminated
    ended = from_whole(rows, _terminated_later, keys)
    return terminated | rows.as_column(under_next(keys.terminated), ended, terminated)


def _terminated_later(rows: Rows, keys: Any) -> Tensor:
    """MultiStep moves the observation to a row's last step, but not the flags."""
    terminated = stored_terminated(rows, keys, None)
    at_last, found = _last_steps(rows, keys, rows.as_column(keys.steps_to_next_obs, rows[keys.steps_to_next_obs]))
    return at_last(terminated) & pad_right(found, terminated.ndim)


def stored_terminated(rows: Rows, keys: Any, like: Tensor | None) -> Tensor:
    terminated = _flag(rows, keys.terminated, like)
    if terminated is not None:
        return terminated
    done, truncated = _flag(rows, keys.done, like), _flag(rows, keys.truncated, like)
    if done is None:
        raise missing_key(under_next(keys.terminated), rows.batch)
    if truncated is None:
        raise MissingKeyError(
            f"The batch has {under_next(keys.done)!r} but neither {under_next(keys.terminated)!r} nor "
            f"{under_next(keys.truncated)!r}, so endings cannot be told from time limits. Add one of them; or, if no "
            f"episode is cut short by a time limit, call set_keys(terminated={keys.done!r})."
        )
    done, truncated = _shared(done, truncated)
    return done & ~truncated


def read_done(rows: Rows, keys: Any, like: Tensor | None = None) -> Tensor:
    """The ``done`` flags, ``[*batch, *agents, 1]``: a termination or a truncation."""
    terminated = read_terminated(rows, keys, like)
    ended = _flag(rows, keys.done, like)
    ended = _flag(rows, keys.truncated, like) if ended is None else ended
    if ended is None:
        advice = f"If no episode is cut short by a time limit, call set_keys(done={keys.terminated!r})."
        raise missing_key(under_next(keys.done), rows.batch, advice)
    ended, terminated = _shared(ended, terminated)
    return ended | terminated


def features(rows: Rows, x: Tensor) -> Tensor:
    """``x`` as ``[*batch, features]``."""
    return x.reshape(*rows.shape, x.shape[len(rows.shape) :].numel())


def per_entry(rows: Rows, flags: Tensor, x: Tensor) -> Tensor:
    """``flags``, ``[*batch, *agents, 1]``, shaped to select from ``x``: by agent if ``x`` has agents, else by row."""
    if x.shape[: flags.ndim - 1] == flags.shape[:-1]:
        return flags if x.ndim == flags.ndim else pad_right(flags[..., 0], x.ndim)
    return pad_right(features(rows, flags).all(-1), x.ndim)


def finite_rows(x: Tensor, ndim: int) -> Tensor:
    """Whether everything behind the first ``ndim`` dimensions of ``x`` is finite."""
    return x.isfinite().flatten(ndim).all(-1) if x.ndim > ndim else x.isfinite()
