"""The order of a log's rows, and where its episodes end."""

import warnings

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.logs.columns import BREAKS, Block
from rlloss.logs.errors import LogError
from rlloss.logs.times import from_stamps


def _refuse_hour_twice(clock: Block, order: np.ndarray, episode: np.ndarray) -> None:
    """Sorting would shuffle the two passes through the hour in which summer time ends into one another."""
    steps, sorted_steps = np.diff(clock.values[:, 0]), np.diff(clock.values[order, 0])[np.diff(episode) == 0]
    usual = np.median(steps)
    back = (steps < 0) & (abs(steps + 3600 - usual) < usual / 2) & (np.diff(episode[np.argsort(order)]) == 0)
    if back.any() and (steps < 0).mean() < 0.1 and (sorted_steps < 0.6 * usual).any():
        raise LogError(
            f"{clock} goes back an hour in row {back.argmax() + 1}, as at the end of summer time. Save it in UTC or "
            "with its offset, or name no column for 'time' if the rows are in order."
        )


def sort_by_time(blocks: dict[str, Block], clock: str, check_order: bool) -> None:
    """Put each episode's rows together in the order of their time, and the episodes in the order of their starts."""
    if check_order:  # An older run's episodes end where its timestamps jump as plain numbers.
        blocks[clock] = Block(from_stamps(blocks[clock].values), blocks[clock].layout)
    time, labels = blocks[clock].values[:, 0], blocks.get("episodes")
    order = np.argsort(time, kind="stable")
    episode = np.zeros(len(time), int)
    if labels is not None:
        _, starts, which = np.unique(_as_items(labels.values[order]), return_index=True, return_inverse=True)
        episode, order = np.sort(starts[which]), order[np.argsort(starts[which], kind="stable")]
    if (twice := (np.diff(time[order]) == 0) & (np.diff(episode) == 0)).any():
        first, second = order[twice.argmax() :][:2]
        raise LogError(
            f"{blocks[clock]} is the same in rows {first} and {second}. Remove a doubled row, or name the column that "
            "tells episodes or machines apart as 'episodes'. If the clock was saved without its seconds, or put back "
            "after summer time, save it whole and in UTC, or name no column for it."
        )
    if (np.diff(order) < 0).any():
        if check_order:
            _refuse_hour_twice(blocks[clock], order, episode)
        for role, (values, layout) in blocks.items():
            blocks[role] = Block(values[order], layout)


def _gaps(time: Block, ends: np.ndarray, check_order: bool) -> np.ndarray:
    """The rows after which the clock jumps."""
    steps = np.diff(time.values[:, 0], append=time.values[-1, 0])
    if ends.all():
        return ends
    usual = np.median(steps[~ends])
    if (abs(steps[~ends] / usual - 1) < 0.25).mean() <= 0.5:
        if not check_order:
            return ends
        raise LogError(
            f"{time} rises unevenly, from {steps[~ends].min():g} to {steps[~ends].max():g} between rows, so a gap "
            "cannot be told from a step. Resample the log or, if each row is one step, name the column as 'order'."
        )
    if (gaps := (steps > 1.5 * usual) & ~ends).any():
        message = f"{time} has {gaps.sum()} gap(s) of more than its usual step, {usual:g}. An episode ends at each."
        warnings.warn(message, stacklevel=2)
    return gaps


def _as_items(x: np.ndarray) -> np.ndarray:
    """Each row as one value that can be compared."""
    return np.ascontiguousarray(x + 0).view(f"V{x.shape[1] * x.itemsize}")[:, 0]


def _hashes(x: np.ndarray) -> np.ndarray:
    """One number per float32 row, which takes far less memory to search than the rows."""
    found = np.zeros(len(x), np.uint64)
    for column in x.T:
        found = found * np.uint64(0x9E3779B97F4A7C15) + (column + 0).view(np.uint32)
    return found


def are_among(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isin(_hashes(rows), _hashes(others))


def read_ends(blocks: dict[str, Block], check_order: bool) -> tuple[np.ndarray, np.ndarray, bool]:
    """``terminated`` and ``truncated``, from whichever marks there are, and whether the rows are in order."""
    now, after = blocks["observations"].values, blocks.get("next_observations")
    flags = {
        role: blocks[role].values[:, 0] != 0 for role in ("terminals", "timeouts", "dones", BREAKS) if role in blocks
    }
    never = np.zeros(len(now), bool)
    timeouts = flags.get("timeouts", never)
    terminated = flags.get("terminals", flags.get("dones", never) & ~timeouts)
    ends = np.logical_or.reduce([np.arange(len(now)) == len(now) - 1, *flags.values()])
    if "episodes" in blocks:
        ends[:-1] |= np.diff(blocks["episodes"].values, axis=0).any(1)
    if "time" in blocks:
        ends |= _gaps(blocks["time"], ends, check_order)
    in_order = True
    if after is not None:
        jumps = np.append((after.values[:-1] != now[1:]).any(1), False) & ~ends
        some = np.flatnonzero(jumps)[:: 1 + jumps.sum() // 10_000]
        if flags.keys() & {"timeouts", "dones"}:
            in_order = bool(np.allclose(after.values[some], now[some + 1], 1e-3, 1e-6))
            # A few rows that no other continues are where a recording stopped, as each environment's last one is.
            if check_order and not in_order and jumps.mean() < 0.05 and not are_among(after.values[some], now).any():
                in_order, ends = True, ends | jumps
        else:  # A time limit shows as a row that the following one does not continue, unless another row does.
            in_order = not jumps.any() or bool(are_among(after.values[some], now).mean() < 0.5)
            ends |= jumps
        if "episodes" in blocks and ends.mean() > 0.5 and not terminated.all():
            in_order = False
    return terminated, (ends & ~terminated) | timeouts, in_order


def episode_bounds(log: TensorDictBase) -> tuple[Tensor, Tensor]:
    """For each row of an ordered log, the first and the last row of its episode."""
    done = log["next", "done"].squeeze(-1)
    lasts, episode = done.nonzero().squeeze(-1), done.cumsum(0) - done.long()
    firsts = (lasts + 1).roll(1)
    firsts[0] = 0
    return firsts[episode], lasts[episode]
