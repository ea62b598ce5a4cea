"""The log of an offline recipe: reading it, knowing it again, and splitting it."""

import dataclasses
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torchrl.data import Unbounded

from rlloss.dynamics.transitions import TransitionFunction
from rlloss.logs import rewards
from rlloss.logs.columns import element_names
from rlloss.logs.errors import LogError
from rlloss.logs.loading import Log, open_log
from rlloss.recipes.parts.offline.log_config import LogConfig, parse_columns
from rlloss.recipes.parts.offline.networks import resting_action, window_of
from rlloss.training.config import RunError
from rlloss.training.envs.gym_batch import Spaces
from rlloss.training.functions import load_function
from rlloss.training.run import Run

FEWEST_ROWS, FEWEST_EPISODES = 50, 20
_MISREAD = "If the file is as it was, the release that began the run read it otherwise. Start a new run."


class Data(NamedTuple):
    """A log, ready to train on.

    Attributes:
        log: The transitions, with the function's rewards if there is one. ``observation`` is a window's state,
            and actions are as ``run.spaces`` bounds them.
        as_read: The same before those changes.
        in_order: Whether each episode's rows follow one another.
        functions: The user's ``reward`` and ``terminated``, for such states, or ``None``.
    """

    log: TensorDictBase
    as_read: TensorDictBase
    in_order: bool
    functions: dict[str, Any]


@contextmanager
def log_errors(advice: str = "") -> Iterator[None]:
    try:
        yield
    except LogError as error:
        raise RunError(f"{error}{advice}") from error


def spaces_of(log: Log) -> Spaces:
    """The log's sizes and columns, with its extreme actions for bounds."""
    low, high = log.rows["action"].aminmax(dim=0)
    columns = {role: log.roles.get(role, ()) for role in ("observations", "exogenous", "actions")}
    return Spaces((sum(width for _, width in log.state),), tuple(low.tolist()), tuple(high.tolist()), columns=columns)


def _open(run: Run, config: LogConfig) -> Log:
    """The log. Sets ``run.spaces``; without an environment the bounds are the log's extremes."""
    true = run.make_env(1, continuous=True).spaces.unscaled() if config.env else None
    specs = () if true is None else (Unbounded(true.observation_shape), true.action_spec)
    # The way out that an error names is another setting, which a resume cannot take.
    with log_errors(f" ({_MISREAD})" if config.resume and not config.check_order else ""):
        columns, options = parse_columns(config.columns), {"time_limit": config.time_limit}
        log = open_log(config.data, columns, config.decimal_comma, *specs, check_order=config.check_order, **options)
        if not config.reward:
            log.require_rewards(config.data)
    if (count := len(log.rows)) < FEWEST_ROWS:
        raise RunError(f"{config.data} has {count} transitions, and {run.recipe} needs at least {FEWEST_ROWS}.")
    if not log.rows["action"].is_floating_point():
        raise RunError(
            f"{config.data} has integer actions, and {run.recipe} needs continuous ones. If they are amounts and "
            "not choices, store them as floats."
        )
    seen = spaces_of(log)
    run.spaces = seen if true is None else dataclasses.replace(true, columns=seen.columns)
    for name, low, high in zip(element_names(log.roles["actions"]), run.spaces.low, run.spaces.high, strict=True):
        if low == high:
            raise RunError(f"{name!r} in {config.data} never changes, so the log cannot tell what it does. Remove it.")
    run.spaces = run.spaces.scaled() if config.scale_actions else run.spaces
    return log


def read_data(run: Run, config: LogConfig) -> Data:
    """The log with all that the settings ask for, on the run's device. Sets ``run.spaces``."""
    log = _open(run, config)
    if config.history > 1 and not log.in_order:
        raise RunError(f"--history needs rows in order, unlike those of {config.data}. Name 'time' in --columns.")
    as_read, window = log.rows.to(run.device), window_of(config, run.spaces)
    names = ("reward", "terminated")
    found = {name: load_function(name, getattr(config, name, ""), run.spaces, run.device) for name in names}
    rows = as_read.copy()
    if reward := load_function("reward", config.reward, run.spaces.unscaled(), run.device):
        relabel(rows, reward)
    rows["action"] = run.scale_actions(rows["action"])

    def on_windows(function: Any) -> Any:
        return function and (lambda now, action, after: function(window.newest(now), action, window.newest(after)))

    functions = {name: on_windows(function) for name, function in found.items()}
    return Data(window.stack(rows, resting_action(run.spaces)), as_read, log.in_order, functions)


def _digest(log: TensorDictBase, *keys: Any) -> str:
    digest = hashlib.sha256()
    for key in keys:
        if key in log.keys(True):
            digest.update(log[key].contiguous().numpy(force=True))
    return digest.hexdigest()


def identify(log: TensorDictBase) -> dict[str, Any]:
    """What a checkpoint keeps of a log, to know it again. Older ones lack the second digest."""
    following = [("next", key) for key in ("observation", "exogenous", "terminated", "truncated")]
    return {
        "transitions": len(log),
        "log_digest": _digest(log, "observation", "action", ("next", "reward")),
        "outcome_digest": _digest(log, "exogenous", *following),
    }


def check_same_log(stored: dict[str, Any], log: TensorDictBase, path: str) -> None:
    if (count := stored["transitions"]) != len(log):
        raise RunError(f"{path} had {count} transitions when the run began, not {len(log)}. {_MISREAD}")
    if any(stored.get(name, x) != x for name, x in identify(log).items()):
        raise RunError(f"{path} is not the log that the run began with: its values have changed. {_MISREAD}")


def relabel(log: TensorDictBase, reward: TransitionFunction) -> None:
    """Give the log the rewards that the model's rows get."""
    with log_errors():
        rewards.relabel(log, reward)


def split(rows: TensorDictBase, share: float, seed: int) -> tuple[TensorDictBase, TensorDictBase]:
    """The rest, and about ``share`` of the rows.

    Neighbours are near copies, so they stay together: by the entry ``episode`` if it has enough values, or in runs.
    """
    group = torch.arange(len(rows), device="cpu") // max(1, min(100, len(rows) // 100))
    if (
        "episode" in rows
        and (episodes := rows["episode"].cpu().unique(return_inverse=True)[1]).max() + 1 >= FEWEST_EPISODES
    ):
        group = episodes
    if (count := int(group.max()) + 1) < 2:
        raise RunError("A subset of the log has too few rows to split. Choose a --held-out nearer to 0.5.")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu")
    held = (order < min(max(1, round(share * count)), count - 1))[group].to(rows.device)
    return rows[~held], rows[held]
