"""Demonstrations as LeRobot and robomimic store them."""

import json
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlloss.logs.columns import Columns
from rlloss.logs.errors import CUT_OFF, LogError
from rlloss.logs.tables import Table

#: The columns that are added to robomimic's: each row's demonstration, and those of its flags that mark a success.
DEMO, SUCCESSES = "demo", "rewarded dones"
#: Columns in which each value is one whole episode.
EPISODE_LABELS = ("episode_index", DEMO)


def _without_cameras(observations: list[str], cameras: list[str], named: bool) -> list[str]:
    if cameras and not named:
        warnings.warn(f"The cameras {cameras} are not among the observations, which are vectors.", stacklevel=2)
    return [name for name in observations if name not in cameras]


def open_lerobot(folder: Path, table: Table) -> dict[str, Any]:
    """Open the frames of a dataset of version 2 or 3, and return its features."""
    info = json.loads((folder / "meta" / "info.json").read_text(encoding="utf-8"))
    files = sorted((folder / "data").rglob("*.parquet"))
    if not files:
        raise LogError("The LeRobot dataset has no Parquet files under data/. Versions 2 and 3 are read.")
    table.open_parquet(files)
    if (frames := table.count()) != info.get("total_frames", frames):
        raise LogError(f"The LeRobot dataset has {frames} frames, and meta/info.json {info['total_frames']}. {CUT_OFF}")
    return info.get("features", {})


def lerobot_roles(names: list[str], features: dict[str, Any], named: bool) -> dict[str, list[str]]:
    """The roles of a dataset's columns, or of one of its files'. Other tables get none."""
    if "episode_index" not in names or not (features or "frame_index" in names):
        return {}
    kinds = {name: feature.get("dtype") for name, feature in features.items()}
    cameras = [name for name, kind in kinds.items() if kind in ("video", "image")]
    cameras += [name for name in names if name.startswith("observation.image") and name not in kinds]
    seen = [name for name in names if name.startswith("observation.") and kinds.get(name) != "string"]
    # Beside either of these, next.done is both kinds of ending.
    told_apart = {"next.terminated", "next.truncated"} & set(names)
    roles = {
        "observations": _without_cameras(seen, cameras, named),
        "actions": [] if "action" in names else [name for name in names if name.startswith("action.")],
        "terminals": [name for name in names if name == "next.done" and not told_apart],
        "episodes": ["episode_index"],
        "time": ["frame_index"] if "frame_index" in names else [name for name in names if name == "index"],
    }
    return {role: found for role, found in roles.items() if found}


def demonstrations(stored: Columns) -> list[str]:
    """robomimic's groups, in the order of their numbers."""
    found = [match for name in stored if (match := re.fullmatch(r"(data/demo_(\d+))/actions", name))]
    return [match[1] for match in sorted(found, key=lambda match: int(match[2]))]


def _has_no_final_observations(groups: list[Any], seen: list[str]) -> bool:
    """robomimic's conversion of D4RL fills each last row of ``next_obs`` with that of ``obs``."""
    pairs = ((group.get(name, ()), group.get(f"next_{name}", ())) for group in groups for name in seen)
    return bool(seen) and all(len(now) and len(after) and np.array_equal(now[-1], after[-1]) for now, after in pairs)


def robomimic_columns(
    file: Any, demos: list[str], read: Callable[[Any], Any], named: bool
) -> tuple[Columns, dict[str, list[str]]]:
    """The arrays of all demonstrations one after the other, and their roles."""
    first, names = file[demos[0]], list[str]()
    first.visit(names.append)
    lengths = [len(file[demo]["actions"]) for demo in demos]

    def joined(name: str) -> np.ndarray:
        for demo, steps in zip(demos, lengths, strict=True):
            if (rows := len(file[demo].get(name, ()))) != steps:
                raise LogError(f"{name!r} has {rows} rows in {demo}, which has {steps} actions.")
        return np.concatenate([read(file[demo][name]) for demo in demos])

    columns: Columns = {name: partial(joined, name) for name in names if hasattr(first[name], "dtype")}
    seen = sorted(name for name in columns if name.startswith("obs/"))
    roles = {
        "observations": _without_cameras(seen, [name for name in seen if first[name].ndim > 3], named),
        "terminals": [name for name in columns if name == "dones"],
        "episodes": [DEMO],
    }
    if seen and not roles["observations"] and not named:
        raise LogError(f"All its observations are images. Name one, as in --columns observations={seen[0]}.")
    columns[DEMO] = partial(np.repeat, np.arange(len(demos)), lengths)
    # robosuite's tasks end only in success, which is a sparse reward of 1. Two done modes flag every last step too.
    if "model_file" in first.attrs and {"dones", "rewards"} <= columns.keys():
        dones, rewards = joined("dones").ravel(), joined("rewards").ravel()
        if rewards.any() and np.isin(rewards, (0, 1)).all():
            columns[SUCCESSES], roles["terminals"] = partial(np.multiply, dones, rewards), [SUCCESSES]
    roles = {role: found for role, found in roles.items() if found}
    if _has_no_final_observations([file[demo] for demo in demos], seen):
        roles["next_observations"] = []
    return columns, roles
