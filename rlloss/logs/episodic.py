"""Formats that store each episode apart: Minari's, d3rlpy's second one and imitation's folders."""

import json
import re
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlloss._extras import require
from rlloss.logs.columns import BREAKS, Columns
from rlloss.logs.errors import CUT_OFF, LogError
from rlloss.logs.limits import check_levels


def minari_by_id(path: Path) -> Path:
    if path.is_absolute() or not re.fullmatch(r".+-v\d+", path.name):
        raise LogError("There is no such file or folder.")
    folder = require("minari.storage", "offline").get_dataset_path(path.as_posix()) / "data"
    if not folder.is_dir():
        raise LogError("There is no such file or folder, and no local Minari dataset with this id.")
    return folder


def _distinct(x: Any) -> set[bytes]:
    return {np.asarray(row).tobytes() for row in x}


def _parts(name: str, x: Any, space: dict[str, Any]) -> Iterator[tuple[str, np.ndarray | set[bytes]]]:
    """Each leaf of ``x``, flattened as Gymnasium does it, or its distinct values if no recipe would observe it.

    ``space`` is Minari's description, which keeps a dictionary's order. The space that Minari rebuilds does not.
    """
    check_levels(name, name.count("/"))
    if space["type"] in ("Dict", "Tuple"):
        inner = space["subspaces"] if space["type"] == "Dict" else dict(enumerate(space["subspaces"]))
        is_minigrid = list(inner) == ["direction", "image", "mission"]
        for key, each in inner.items():
            if key == "action_mask":
                yield f"{name}/{key}", _distinct(x[key])
            elif not (is_minigrid and key == "direction"):  # Its view turns with the agent.
                yield from _parts(f"{name}/{key}", x[key], each)
    elif space["type"] in ("Discrete", "MultiDiscrete"):
        counts, codes = np.ravel(space.get("nvec") or space["n"]), np.reshape(x, (len(x), -1))
        codes = codes - np.ravel(space.get("start", 0))
        yield name, np.concatenate([codes[:, i, None] == np.arange(n) for i, n in enumerate(counts)], 1)
    else:
        yield name, np.reshape(x, (len(x), -1)) if space["type"] in ("Box", "MultiBinary") else _distinct(x)


def _minari_arrays(
    episode: Any, spaces: dict[str, Any], places: dict[str, slice], unseen: dict[str, set[bytes]]
) -> dict[str, np.ndarray]:
    arrays = {"rewards": episode.rewards, "terminations": episode.terminations, "truncations": episode.truncations}
    for role, space in spaces.items():
        if role == "actions" and space["type"] not in ("Dict", "Tuple"):
            arrays[role] = np.asarray(episode.actions)
            continue
        kept, start = [], 0
        for name, x in _parts(role, getattr(episode, role), space):
            if isinstance(x, set):
                unseen.setdefault(name, set()).update(x)
            else:
                places[name] = slice(start, start := start + x.shape[1])
                kept.append(x)
        if not kept:
            raise LogError(f"{role!r} holds no numbers: its space is {space['type']}.")
        arrays[role] = np.concatenate(kept, 1)
    seen = arrays["observations"]
    if len(seen) != len(episode.rewards) + 1:
        raise LogError(
            f"'observations' has {len(seen)} rows in episode {episode.id}, which has {len(episode.rewards)} rewards. "
            "Minari stores one more observation than rewards."
        )
    last = np.arange(len(episode.rewards), 0, -1) == 1
    return arrays | {"observations": seen[:-1], "next_observations": seen[1:], BREAKS: last}


def minari_columns(folder: Path, given: Container[str]) -> Columns:
    """The entries of a dictionary are side by side in ``observations``, and apart as ``observations/NAME``."""
    dataset = require("minari", "offline").MinariDataset(folder)
    serialize, stored = (
        require("minari.serialization", "offline").serialize_space,
        (folder / "metadata.json").read_text(),
    )
    spaces = {
        f"{kind}s": json.loads(json.loads(stored).get(f"{kind}_space") or serialize(getattr(dataset, f"{kind}_space")))
        for kind in ("observation", "action")
    }
    arrays: dict[str, np.ndarray] = {}
    places: dict[str, slice] = {}
    unseen: dict[str, set[bytes]] = {}
    filled = 0
    for episode in dataset.iterate_episodes():
        steps = len(episode.rewards)
        for name, x in _minari_arrays(episode, spaces, places, unseen).items():
            if name not in arrays:  # Filled in place: joining the episodes afterwards would hold them twice.
                dtype = np.float32 if x.dtype.kind == "f" or name == "rewards" else x.dtype
                arrays[name] = np.empty((dataset.total_steps, *x.shape[1:]), dtype)
            if len(x) != steps:
                raise LogError(f"{name!r} has {len(x)} rows in episode {episode.id}, which has {steps} rewards.")
            arrays[name][filled : filled + steps] = x
        filled += steps
    if not filled:
        raise LogError("The Minari dataset has no episodes.")
    if filled != dataset.total_steps:
        raise LogError(f"The Minari dataset ends at row {filled} of {dataset.total_steps}. {CUT_OFF}")
    for name, values in unseen.items():
        if len(values) > 1 and (role := name.partition("/")[0]) not in given:
            raise LogError(
                f"{name!r} changes within the dataset, and neither text nor an action mask is read. To learn without "
                f"it, pass --columns {role}={role}"
            )
    for name, place in places.items():
        for prefix in ("", "next_") if name.startswith("observations") else ("",):
            if "/" in name:
                arrays[prefix + name] = arrays[prefix + name.partition("/")[0]][:, place]
    return {name: partial(arrays.__getitem__, name) for name in arrays}


def d3rlpy_columns(stored: Columns) -> Columns:
    """From ``observations_0``, ``actions_0``, ``rewards_0``, ``terminated_0``, ``observations_1`` and so on."""
    episodes = range(int(stored["num_episodes"]()))

    def joined(*names: str) -> np.ndarray:
        def steps(i: int) -> np.ndarray:
            parts = [stored[name.format(i)]() for name in names]
            return np.concatenate([x.reshape(len(x), -1) for x in parts], 1)

        return np.concatenate([steps(i) for i in episodes])

    def last(flagged: bool) -> np.ndarray:
        ends = [np.arange(len(stored[f"actions_{i}"]()), 0, -1) == 1 for i in episodes]
        return np.concatenate([x & bool(stored[f"terminated_{i}"]() or not flagged) for i, x in enumerate(ends)])

    count = sum(name.startswith("observations_0_") for name in stored)  # Of a tuple's elements.
    observations = [f"observations_{{}}_{part}" for part in range(count)] or ["observations_{}"]
    return {
        "observations": partial(joined, *observations),
        **{name: partial(joined, name + "_{}") for name in ("actions", "rewards")},
        "terminals": partial(last, True),
        BREAKS: partial(last, False),
    }


def imitation_columns(folder: Path) -> Columns:
    """From a Hugging Face dataset with one row per episode, to the columns of imitation's ``.npz`` files."""
    arrow = require("pyarrow", "offline")
    files = [folder / each["filename"] for each in json.loads((folder / "state.json").read_text())["_data_files"]]
    table = arrow.concat_tables([arrow.ipc.open_stream(file.read_bytes()).read_all() for file in files])
    if not {"obs", "acts", "terminal"} <= set(table.column_names):
        raise LogError(f"The dataset has the columns {table.column_names}, unlike imitation's. Save it as Parquet.")

    def steps(name: str) -> np.ndarray:
        return np.concatenate([np.asarray(episode.as_py()) for episode in table[name]])

    return {
        **{name: partial(steps, name) for name in ("obs", "acts", "rews") if name in table.column_names},
        "terminal": table["terminal"].to_numpy,
        "indices": lambda: np.cumsum([len(episode) for episode in table["acts"]])[:-1],
    }
