"""Rows that are no steps: unused space, totals, resets, and what follows an episode's termination."""

import numpy as np

from rlloss.logs.columns import BREAKS, Block
from rlloss.logs.errors import LogError
from rlloss.logs.robots import DEMO, EPISODE_LABELS, SUCCESSES
from rlloss.logs.stacks import ENVIRONMENTS


def _flagged(blocks: dict[str, Block], *more: str) -> np.ndarray:
    marks = [blocks[role].values[:, 0] != 0 for role in ("terminals", "timeouts", "dones", *more) if role in blocks]
    return np.logical_or.reduce([np.zeros(len(blocks["actions"].values), bool), *marks])


def unused_rows(blocks: dict[str, Block]) -> int:
    """How many rows of zeros at the end were never written, in a store that was made too large."""
    used = np.logical_or.reduce([block.values.any(1) for block in blocks.values()])
    spare = int(used[::-1].argmax())
    last = len(used) - spare - 1
    if not spare or _flagged(blocks, BREAKS)[last]:
        return spare
    if "next_observations" in blocks:
        return spare if blocks["next_observations"].values[last].any() else 0
    # An episode may begin at zero and never come back.
    later = ~np.roll(_flagged(blocks, BREAKS), 1)[1 : last + 1]
    if not (later & ~blocks["observations"].values[1 : last + 1].any(1)).any():
        return spare if spare > 1 else 0
    if spare > 1:
        raise LogError(
            f"The last {spare} rows hold only zeros, which could be unused space or, since earlier observations are "
            f"zero too, steps. Remove them, or mark the last row that was written in 'timeouts'."
        )
    return 0


def refuse_totals(blocks: dict[str, Block]) -> None:
    """Refuse a table whose last row holds the sums of those above it."""
    parts = [blocks[role].values for role in ("observations", "actions")]
    if len(parts[0]) > 5 and any((abs(x[-1]) > 2 * np.maximum(x[:-1].max(0), -x[:-1].min(0))).any() for x in parts):
        sums = np.concatenate([np.isclose(x[:-1].sum(0, np.float64), x[-1], 1e-3) & (x[-1] != 0) for x in parts])
        if sums.sum() > 1:
            raise LogError(f"Row {len(parts[0]) - 1} holds the sums of the rows above it. Remove the row of totals.")


def _moves(blocks: dict[str, Block], rows: np.ndarray, scale: np.ndarray) -> np.ndarray:
    now = blocks["observations"].values
    after = blocks["next_observations"].values[rows] if "next_observations" in blocks else now[rows + 1]
    return np.linalg.norm((after - now[rows]) / scale, axis=1)


def environments(blocks: dict[str, Block]) -> int:
    """How many environments take turns, as in a vector environment's steps stacked and flattened."""
    if "next_observations" not in blocks:
        return 1
    now, after = blocks["observations"].values, blocks["next_observations"].values
    stride = int((now[1:4097] == after[0]).all(1).argmax()) + 1 if len(now) > 1 else 1
    return stride if (now[stride : 2 * stride] == after[: len(now[stride : 2 * stride])]).all() else 1


def resets(blocks: dict[str, Block]) -> np.ndarray:
    """The rows in which Gymnasium's next-step autoreset goes from a final observation to the next first one.

    Such a row follows every ending, has no flag and a reward of 0. So can a true first step, which differs in that
    the observations jump before it and not in it.
    """
    flagged, stride = _flagged(blocks), environments(blocks)
    now, found = blocks["observations"].values, np.zeros(len(flagged), bool)
    rows = np.flatnonzero(flagged[:-stride]) + stride
    if "episodes" in blocks and blocks["episodes"].layout[0][0] == ENVIRONMENTS:
        rows = rows[blocks["episodes"].values[rows, 0] == blocks["episodes"].values[rows - stride, 0]]
    fits = ~flagged[rows]
    rewards = blocks["rewards"].values[:, 0] if "rewards" in blocks else None
    if rewards is not None:
        fits &= rewards[rows] == 0
    if chained := "next_observations" in blocks:
        fits &= (blocks["next_observations"].values[rows - stride] == now[rows]).all(1)
    if not fits.any() or fits.mean() < 0.8:  # Not all: environments may be stored one after the other.
        return found
    rows = rows[fits]
    judged = rows[rows + stride + (not chained) < len(now)][:1000]
    only_zeros = rewards is not None and (rewards == 0).sum() == len(rows)
    if len(judged) < (1 if chained or only_zeros else 3) or (not chained and rewards is None):
        return found
    scale = now[:: 1 + len(now) // 10_000].std(0) + 1e-30
    before, own, after = (_moves(blocks, judged + shift, scale) for shift in (-stride, 0, stride))
    shown = (own > 1.5 * np.maximum(before, after)).mean() >= 0.75
    if chained and not shown and (before > 1.5 * np.maximum(own, after)).mean() < 0.5:
        # Otherwise only a reward that is never 0 elsewhere shows it, or the one state in which all episodes begin.
        dense = rewards is not None and (rewards == 0).sum() - len(rows) <= 0.01 * len(rewards)
        starts = blocks["next_observations"].values[judged]
        shown = dense or (len(judged) > 2 and (starts == starts[0]).all() and (now[judged] != now[judged[0]]).any())
    found[rows] = shown
    return found


def are_demonstrations(blocks: dict[str, Block]) -> bool:
    """Whether the episodes and their terminations are robomimic's."""
    names = [blocks[role].layout[0][0] for role in ("episodes", "terminals") if role in blocks]
    return names in ([DEMO, "dones"], [DEMO, SUCCESSES])


def after_termination(blocks: dict[str, Block]) -> np.ndarray:
    """The rows that a file stores at the end of an episode, below the one that terminates it.

    d3rlpy and LeRobot repeat its flag there, beside the final observation. robomimic goes on after a success, which
    may be lost again.
    """
    rows = len(blocks["actions"].values)
    if "terminals" in blocks and BREAKS in blocks and blocks[BREAKS].layout[0][0] not in (BREAKS, "index", "indices"):
        lasts = blocks[BREAKS].values[:, 0] != 0
    elif "terminals" in blocks and "episodes" in blocks and blocks["episodes"].layout[0][0] in EPISODE_LABELS:
        lasts = np.append(np.diff(blocks["episodes"].values, axis=0).any(1), True)
    else:
        return np.zeros(rows, bool)
    terminal = blocks["terminals"].values[:, 0] != 0
    if are_demonstrations(blocks):
        earlier = np.cumsum(terminal) - terminal
        return earlier > np.maximum.accumulate(np.where(np.roll(lasts, 1), earlier, 0))
    repeats = np.append(False, terminal[1:] & terminal[:-1] & ~lasts[:-1])
    runs = np.cumsum(~repeats)
    return repeats & np.isin(runs, runs[lasts])


def _episode_lengths(ends: np.ndarray, no_steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's last row, and its number of steps."""
    return np.flatnonzero(ends & ~no_steps), np.diff(np.flatnonzero(ends[~no_steps]), prepend=-1)


def at_time_limit(ends: np.ndarray, no_steps: np.ndarray, limit: int) -> np.ndarray:
    """The rows that end an episode of ``limit`` steps."""
    lasts, lengths = _episode_lengths(ends, no_steps)
    if lengths.max(initial=0) > limit:
        raise LogError(
            f"The episode that ends in row {lasts[lengths.argmax()]} has {lengths.max()} steps, which is more than "
            f"--time-limit {limit}."
        )
    return np.isin(np.arange(len(ends)), lasts[lengths == limit])


def refuse_time_limits(terminated: np.ndarray, no_steps: np.ndarray, flags: Block) -> None:
    """Refuse a flag for both kinds of ending if episodes pile up at the greatest length, as at a time limit."""
    _, lengths = _episode_lengths(terminated, no_steps)
    if len(lengths) < 3:
        return
    longest, name = lengths == (limit := lengths.max()), flags.layout[0][0]
    if longest.all():
        raise LogError(
            f"{flags} ends every episode after {limit} steps. If that is a time limit, pass --columns terminals= "
            f"and if the episodes do terminate, --columns terminals={name}"
        )
    if longest.sum() > 2 + 2 * (~longest & (lengths >= limit - 3)).sum():
        raise LogError(
            f"{flags} ends {longest.sum()} of {len(lengths)} episodes after {limit} steps and none later. If that is "
            f"a time limit, pass --time-limit {limit} and if they do terminate, --columns terminals={name}"
        )
