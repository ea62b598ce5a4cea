"""Read a log of transitions."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlloss.logs import layouts, stacks, steps
from rlloss.logs.columns import BREAKS, TIMES, Block, Layout
from rlloss.logs.errors import LogError
from rlloss.logs.formats import open_columns
from rlloss.logs.ordering import read_ends, sort_by_time
from rlloss.logs.rewards import by_name, relabel
from rlloss.logs.roles import FLAGS, match, missing
from rlloss.logs.tables import Table

_NO_REWARD = "Name it with --columns rewards=NAME, or compute it with --reward."


class Log(NamedTuple):
    """A log, and what was understood of its file.

    Attributes:
        rows: The transitions. Their rewards are NaN if the file has none.
        roles: The file's columns in each role.
        names: All of its columns.
        left_out: How many of its rows gave no transition, by reason.
        in_order: Whether each episode's rows follow one another.
    """

    rows: TensorDict
    roles: dict[str, Layout]
    names: list[str]
    left_out: dict[str, int]
    in_order: bool

    @property
    def state(self) -> Layout:
        """The observations, then the exogenous columns."""
        return self.roles["observations"] + self.roles.get("exogenous", ())

    def require_rewards(self, path: str | Path) -> None:
        if "rewards" not in self.roles:
            raise LogError(f"{path}: {missing('rewards', self.names, _NO_REWARD)}")


def load_log(
    path: str | Path,
    *,
    observation_spec: Any = None,
    action_spec: Any = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    reward: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    decimal_comma: bool = False,
    time_limit: int = 0,
) -> TensorDict:
    """Read a log as ``[N]`` transitions with TorchRL's keys, in float32 and on the CPU.

    The result has ``observation``, ``action`` and, under ``"next"``, ``observation``, ``reward``, ``terminated``,
    ``truncated`` and ``done``; with exogenous columns, ``exogenous`` in both places. Observations and actions are
    flattened to vectors. An array's integer actions stay integers unless ``action_spec`` is continuous. The last row
    ends an episode.

    Without ``next_observations``, a row's successor is the following row's observation, never across an episode's
    end: a terminated row gets NaN, which losses ignore, and a row cut by a time limit is left out.

    Args:
        path: A CSV, Parquet, ``.npz`` or HDF5 file, what ``TensorDict.save`` or a replay buffer's ``dumps`` wrote, an
            imitation, LeRobot or robomimic dataset, or a local Minari dataset's folder or id. Most need the
            ``offline`` extra.
        observation_spec: The spec of one observation, which the log's, with its exogenous columns, must fit.
        action_spec: The spec of one action. Actions beyond its bounds are clipped, as an environment executes
            them. If most are, they are in another unit, and are refused.
        columns: The file's names for some roles, in place of the usual names: ``observations``, ``actions``,
            ``rewards``, ``next_observations``, ``terminals``, ``timeouts``, ``dones``, ``exogenous``, ``episodes``
            (a new value starts one), ``time`` (a regular clock, which sorts the rows) and ``order`` (which only sorts).
        reward: ``reward(state, action, next_state)``, which replaces the file's rewards or stands in for them. Its
            arguments are batches, and can be indexed by a column's name. A state includes the exogenous columns.
        decimal_comma: Read 1,234 in a table as 1.234. It is needed only if no cell settles the decimal mark.
        time_limit: For a log with one flag for both kinds of ending: episodes of this many steps are truncated, and
            shorter ones terminate.

    Raises:
        LogError: The log cannot be used. The message names the column and the row, counted from 0.
    """
    log = open_log(path, columns, decimal_comma, observation_spec, action_spec, time_limit=time_limit)
    if reward is None:
        log.require_rewards(path)
    else:
        relabel(log.rows, by_name(reward, log.state, log.roles["actions"]))
    return log.rows


def open_log(
    path: str | Path,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    decimal_comma: bool = False,
    observation_spec: Any = None,
    action_spec: Any = None,
    *,
    check_order: bool = True,
    time_limit: int = 0,
) -> Log:
    """As ``load_log``. Without ``check_order``, rows whose order or clock is in doubt are taken as they come."""
    given = columns or {}
    try:
        blocks, names, left_out = _read(Path(path).expanduser(), given, decimal_comma)
        labelled = "episodes" in blocks and blocks["episodes"].layout[0][0] != stacks.ENVIRONMENTS
        _check_marks(blocks, names, bool(given) or labelled)
        _check_values(blocks)
        _fit(blocks, observation_spec, action_spec)
        for clock in blocks.keys() & TIMES:
            sort_by_time(blocks, clock, check_order)
        if check_order and "order" not in given and not blocks.keys() & {"next_observations", "episodes", *TIMES}:
            stacks.refuse_turns(blocks["observations"])
        resets = steps.resets(blocks)
        late = steps.after_termination(blocks)
        terminated, truncated, in_order = read_ends(blocks, check_order)
        if check_order and not in_order:  # Each environment that takes turns has a last row.
            lasts = slice(-steps.environments(blocks), None)
            truncated[lasts] |= ~terminated[lasts]
        if time_limit:
            limited = _at_time_limit(blocks, terminated | truncated, resets | late, in_order, time_limit)
            terminated, truncated = terminated & ~limited, truncated | limited
        if "terminals" not in given and _has_one_flag(blocks) and not truncated[~late].any():
            steps.refuse_time_limits(terminated, resets | late, blocks["terminals"])
        if not in_order and "exogenous" in blocks and "next_exogenous" not in blocks:
            raise LogError("Exogenous columns need rows in order. Name the columns for 'time' and 'episodes'.")
        roles = {role: block.layout for role, block in blocks.items()}
        arrays = {role: blocks.pop(role).values for role in list(blocks)}
        rows = _transitions(arrays, terminated[:, None], truncated[:, None], resets | late)
    except LogError as error:
        raise LogError(f"{path}: {error}") from error.__cause__
    left_out |= {
        "they go from an episode's final observation to the next one's first": int(resets.sum()),
        "they follow their episode's termination": int(late.sum()),
        "they end an episode, and nothing says what came next": int((~(resets | late)).sum()) - len(rows),
    }
    return Log(rows, roles, names, {reason: count for reason, count in left_out.items() if count}, in_order)


def _read(
    path: Path, given: Mapping[str, str | Sequence[str]], decimal_comma: bool
) -> tuple[dict[str, Block], list[str], dict[str, int]]:
    """The blocks of the rows that were written, all the file's names, and how many rows were left out, by reason."""
    with open_columns(path, given, decimal_comma) as (stored, own):
        names, roles = list(stored), match(list(stored), given, own)
        if isinstance(stored, Table):
            _check_shapes(blocks := stored.read(roles))
            steps.refuse_totals(blocks)
            return blocks, names, stored.left_out
        layouts.adapt(stored, blocks := stacks.read_stacked(stored, roles))
    _check_shapes(blocks)
    if spare := 0 if own else steps.unused_rows(blocks):
        blocks = {role: Block(values[:-spare], layout) for role, (values, layout) in blocks.items()}
    return blocks, names, {"they hold only zeros": spare}


def _has_one_flag(blocks: dict[str, Block]) -> bool:
    """Whether the file is imitation's, LeRobot's or robomimic's, which mark a time limit as they do a termination."""
    if "terminals" not in blocks:
        return False
    imitation = BREAKS in blocks and blocks[BREAKS].layout[0][0] == "indices"
    flag = blocks["terminals"].layout[0][0]
    return imitation or flag == "next.done" or (flag == "dones" and steps.are_demonstrations(blocks))


def _at_time_limit(
    blocks: dict[str, Block], ends: np.ndarray, no_steps: np.ndarray, in_order: bool, limit: int
) -> np.ndarray:
    if "timeouts" in blocks:
        raise LogError(f"{blocks['timeouts']} already marks the time limits. Leave out --time-limit.")
    if not in_order:
        raise LogError("--time-limit needs rows in order. Name the columns for 'time' and 'episodes'.")
    limited = steps.at_time_limit(ends, no_steps, limit)
    for block in (blocks[role] for role in ("next_observations", "next_exogenous") if role in blocks):
        block.refuse(~np.isfinite(block.values) & limited[:, None], "a time limit needs what was observed after it.")
    return limited


def _check_shapes(blocks: dict[str, Block]) -> None:
    lengths = [len(block.values) for block in blocks.values()]
    usual = max(lengths, key=lengths.count)
    reference = list(blocks.values())[lengths.index(usual)]
    for role, block in blocks.items():
        rows, width = block.values.shape
        if width != 1 and role in (*FLAGS, BREAKS, "rewards", *TIMES):
            raise LogError(f"{block} has shape {[rows, width]}, and one number per row was expected.")
        if rows != usual:
            raise LogError(
                f"{block} has {rows} rows and {reference} has {usual}, so row {min(rows, usual)} is incomplete. Every "
                "column needs one row for each step."
            )
        now = blocks[role.removeprefix("next_")]
        if width != now.values.shape[1]:
            raise LogError(f"{block} has {width} numbers in each row, and {now} has {now.values.shape[1]}.")


def _check_marks(blocks: dict[str, Block], names: list[str], named: bool) -> None:
    """Refuse a file that does not show its episodes' ends, unless the user has said what its columns are."""
    if "dones" in blocks and not blocks.keys() & {"terminals", "timeouts"}:
        advice = (
            f"{blocks['dones']} alone cannot tell an ending from a time limit: name it as 'terminals' or 'timeouts'."
        )
        raise missing("terminals", names, advice)
    if named or BREAKS in blocks:
        return
    if not blocks.keys() & {"terminals", "dones"}:
        raise missing("terminals", names, "If no episode terminates, say so with --columns terminals=")
    if not blocks.keys() & {"timeouts", "dones", "next_observations"}:
        advice = "Without it a reset would pass for a step. Name what marks episodes with --columns episodes=NAME, or "
        raise missing("timeouts", names, advice + "if there is no time limit say so with --columns timeouts=")


def _check_values(blocks: dict[str, Block]) -> None:
    ended = [blocks[role].values != 0 for role in ("terminals", "dones") if role in blocks][:1]
    if ended and "terminals" not in blocks:
        ended[0] &= blocks["timeouts"].values == 0
    for role, block in blocks.items():
        if role in (*FLAGS, BREAKS):
            block.refuse((block.values != 0) & (block.values != 1), "0 or 1 was expected.")
            continue
        bad = ~np.isfinite(block.values)
        block.refuse(
            bad & ~ended[0] if ended and role.startswith("next_") else bad,
            "a finite float32 was expected. Correct it, or remove the row and mark the one before it in 'timeouts'.",
        )


def _fit(blocks: dict[str, Block], observation_spec: Any, action_spec: Any) -> None:
    for role, spec in (("observations", observation_spec), ("actions", action_spec)):
        parts = [blocks[role], *([blocks["exogenous"]] if role == "observations" and "exogenous" in blocks else [])]
        if spec is not None and (width := sum(part.values.shape[1] for part in parts)) != spec.shape.numel():
            raise LogError(
                f"{' with '.join(map(str, parts))} has {width} numbers in each row, from row 0 on, and the "
                f"environment's {role} have {spec.shape.numel()}."
            )
    if action_spec is None or not action_spec.dtype.is_floating_point:
        return
    actions = blocks["actions"].values.astype(np.float32, copy=False)
    block = blocks["actions"] = Block(actions, blocks["actions"].layout)
    if getattr(action_spec.space, "low", None) is not None:
        low, high = (bound.reshape(-1).numpy(force=True) for bound in (action_spec.space.low, action_spec.space.high))
        if (bad := (actions < low) | (actions > high)).any():
            if (bad.mean(0) > 0.5).any():
                far = (actions < low - 1e-4 * (high - low)) | (actions > high + 1e-4 * (high - low))
                block.refuse(
                    far & (far.mean(0) > 0.5),
                    "most of that column is beyond the environment's action bounds. Convert the log to the "
                    "environment's unit or, if the environment clipped these actions, clip them.",
                )
            warnings.warn(
                f"{block.first(bad)}, beyond the action bounds. {bad.any(1).sum()} of {len(actions)} rows are clipped "
                "to them, as the environment would.",
                stacklevel=4,
            )
            actions.clip(low, high, out=actions)


def _transitions(
    arrays: dict[str, np.ndarray], terminated: np.ndarray, truncated: np.ndarray, no_steps: np.ndarray
) -> TensorDict:
    """``no_steps`` marks the rows to leave out. Each holds what was observed after the row above it."""
    arrays.setdefault("rewards", np.full(terminated.shape, np.nan, np.float32))
    continued = ~(terminated | truncated) | np.append(no_steps[1:], False)[:, None]
    if "exogenous" in arrays and "next_exogenous" not in arrays:
        outside = arrays["exogenous"]
        arrays["next_exogenous"] = np.where(continued, np.roll(outside, -1, 0), outside)
    unknown = (~continued & ~terminated)[:, 0] & ~no_steps & ("next_observations" not in arrays)
    # The row before one that is left out now ends its episode.
    truncated[:-1, 0] |= unknown[1:] & ~terminated[:-1, 0]
    if no_steps.any() or "next_observations" not in arrays:
        kept = np.flatnonzero(~(unknown | no_steps))
        if not len(kept):
            raise LogError(
                "There are no 'next_observations', and no row has a successor within its episode. If the episodes' "
                "rows are mixed, name a column for 'time'."
            )
        terminated, truncated, derived = terminated[kept], truncated[kept], {}
        if "next_observations" not in arrays:
            derived["next_observations"] = following = arrays["observations"].take(kept + 1, 0, mode="clip")
            following[~continued[kept, 0]] = np.nan
        arrays = {role: _compact(x, kept) for role, x in arrays.items()} | derived
    entries = {
        "observation": arrays["observations"],
        "action": arrays["actions"],
        ("next", "observation"): arrays["next_observations"],
        ("next", "reward"): arrays["rewards"],
        ("next", "terminated"): terminated,
        ("next", "truncated"): truncated,
        ("next", "done"): terminated | truncated,
    }
    if "exogenous" in arrays:
        entries |= {"exogenous": arrays["exogenous"], ("next", "exogenous"): arrays["next_exogenous"]}
    return TensorDict({key: torch.from_numpy(x) for key, x in entries.items()}, [len(terminated)], device="cpu")


def _compact(x: np.ndarray, kept: np.ndarray, block: int = 65_536) -> np.ndarray:
    """``x[kept]`` for ascending ``kept``, in the memory of ``x``."""
    for start in range(0, len(kept), block):
        rows = kept[start : start + block]
        x[start : start + len(rows)] = x[rows]
    return x[: len(kept)]
