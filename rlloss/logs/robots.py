"""Demonstrations as LeRobot and robomimic store them."""

import json
import re
import shlex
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


def _vectors(observations: list[str], others: list[str], named: bool) -> list[str]:
    """The observations without the ``others``, cameras and text, which only the user may choose to do without."""
    kept = [name for name in observations if name not in others]
    if others and not named:
        way = f"To learn without them, pass --columns {shlex.quote('observations=' + ','.join(kept))}"
        raise LogError(
            f"The dataset observes {others}, which are cameras or text, and a log's observations are vectors. "
            + (way if kept else "Store features of them in a column, and name that with --columns observations=NAME")
        )
    return kept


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
    seen = [name for name in names if name.startswith("observation.")]
    text = [name for name in seen if kinds.get(name) == "string"]
    # Beside either of these, next.done is both kinds of ending.
    told_apart = {"next.terminated", "next.truncated"} & set(names)
    roles = {
        "observations": _vectors(seen, cameras + text, named),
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
    cameras = [name for name in seen if first[name].ndim > 3]
    if seen and cameras == seen and not named:
        raise LogError(f"All its observations are images. Name one, as in --columns observations={seen[0]}.")
    roles = {
        "observations": _vectors(seen, cameras, named),
        "terminals": [name for name in columns if name == "dones"],
        "episodes": [DEMO],
    }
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
