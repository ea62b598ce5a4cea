"""Open a log in any of its formats as named columns, which are read only when asked for. Nothing is unpickled."""

import json
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlloss._extras import require
from rlloss.logs.columns import BREAKS, Columns
from rlloss.logs.episodic import d3rlpy_columns, imitation_columns, minari_by_id, minari_columns
from rlloss.logs.errors import LogError, reading
from rlloss.logs.limits import MOST_LEVELS, check_columns, check_levels
from rlloss.logs.robots import demonstrations, lerobot_roles, open_lerobot, robomimic_columns
from rlloss.logs.roles import recogniser
from rlloss.logs.tables import Table
from rlloss.plumbing.entries import stored_mask

FORMATS = (
    "a CSV, Parquet, .npz or HDF5 file, a saved TensorDict or replay buffer, or a Minari, LeRobot or imitation dataset"
)


class Source(NamedTuple):
    """A file's columns, and the roles that its format gives some of them."""

    columns: Columns | Table
    roles: Mapping[str, Sequence[str]] = {}


@contextmanager
def open_columns(path: Path, given: Mapping[str, str | Sequence[str]], decimal_comma: bool) -> Iterator[Source]:
    """The columns at ``path``, whose format is told by its content and not by its name."""
    with ExitStack() as held:
        with reading("It"):
            if (path / "meta" / "info.json").exists():
                table = held.enter_context(closing(Table()))
                features = open_lerobot(path, table)
                source = Source(table, lerobot_roles(table.names, features, "observations" in given))
            elif path.is_dir():
                source = Source(_folder(path, given))
            elif path.exists():
                source = _file(path, given, decimal_comma, held)
            else:
                source = Source(minari_columns(minari_by_id(path), given))
        check_columns(sum(1 for _ in source.columns))
        yield source


def _stored(dataset: Any, part: Any = ()) -> Any:
    """An HDF5 dataset's values. It may declare any size without holding anything."""
    size = math.prod(dataset.shape or ()) * dataset.dtype.itemsize
    if size > psutil.virtual_memory().total:
        raise LogError(
            f"{dataset.name[1:]!r} declares {len(dataset):,} rows, or {size / 2**30:,.0f} GiB, which is more than the "
            "memory. Resize it to the rows that were written, or save fewer."
        )
    return dataset[part]


def _field(file: Any, name: str, field: str) -> np.ndarray:
    """One column of a compound dataset."""
    return _stored(file[name], field)


def _hdf5(file: Any, named: bool) -> Source:
    stored: Columns = {}
    fields: list[tuple[str, str]] = []

    def visit(name: str, item: Any) -> None:
        check_levels(name, name.count("/"))
        if hasattr(item, "dtype"):
            stored[name] = lambda: _stored(file[name])
            fields.extend((name, field) for field in item.dtype.names or ())

    file.visititems(visit)
    tables, plain = {name for name, _ in fields}, stored.keys().isdisjoint(field for _, field in fields)
    for name, field in fields:
        stored.pop(name, None)
        stored[field if plain and len(tables) == 1 else f"{name}/{field}"] = partial(_field, file, name, field)
    if demos := demonstrations(stored):
        return Source(*robomimic_columns(file, demos, _stored, named))
    return Source(d3rlpy_columns(stored) if {"num_episodes", "actions_0"} <= stored.keys() else stored)


def _file(path: Path, given: Mapping[str, str | Sequence[str]], decimal_comma: bool, held: ExitStack) -> Source:
    with path.open("rb") as file:
        head = file.read(520)
    if not head:
        raise LogError("The file is empty.")
    if head.startswith(b"\x89HDF") or head[512:].startswith(b"\x89HDF"):
        if path.name == "main_data.hdf5" and (path.parent / "metadata.json").exists():
            return Source(minari_columns(path.parent, given))
        return _hdf5(held.enter_context(require("h5py", "offline").File(path, "r")), "observations" in given)
    names = []
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if "meta.json" in names:
            check_levels(deepest := max(names, key=lambda name: name.count("/")), deepest.count("/"))
            return Source(_tensordict(_load_tensordict(path)))
        if all(name.endswith(".npy") for name in names):
            arrays = held.enter_context(np.load(path, allow_pickle=False))
            return Source({name: partial(arrays.__getitem__, name) for name in arrays.files})
    if head.startswith(b"\x80") or any(name.endswith(".pkl") for name in names):
        raise LogError(
            "This is a pickle, such as torch.save writes, and nothing is unpickled. If you trust it, load it yourself "
            "and write it again with numpy.savez or TensorDict.save."
        )
    if head.startswith(b"MATLAB 5.0 MAT"):
        raise LogError("This MAT-file is older than version 7.3. Save it with -v7.3, or as CSV with writetable.")
    if names or head.startswith((b"\x93NUMPY", b"\xd0\xcf\x11\xe0")):
        raise LogError(f"The file is not {FORMATS}. If it is a workbook, save the sheet as CSV.")
    table = held.enter_context(closing(Table(decimal_comma)))
    if not head.startswith(b"PAR1"):
        table.open_csv(path, recogniser(given))
        return Source(table)
    table.open_parquet([path])
    return Source(table, lerobot_roles(table.names, {}, "observations" in given))


def _folder(path: Path, given: Mapping[str, str | Sequence[str]]) -> Columns:
    for folder in (path, path / "storage"):
        if (folder / "storage_metadata.json").exists():
            return _tensordict(_filled_rows(folder))
    if (path / "meta.json").exists():
        return _tensordict(_load_tensordict(path))
    if (path / "dataset_info.json").exists():
        return imitation_columns(path)
    for folder in (path / "data", path):
        if (folder / "metadata.json").exists():
            return minari_columns(folder, given)
    advice = "A run's folder holds experience.npz if it ran with --save-log: name that file."
    raise LogError(f"The folder is not {FORMATS}. {advice if (path / 'config.json').exists() else ''}".strip())


def _load_tensordict(path: Path) -> TensorDictBase:
    for deep in path.glob("*/" * (MOST_LEVELS + 1) + "meta.json"):
        check_levels(deep.relative_to(path).as_posix(), MOST_LEVELS + 1)
    return TensorDict.load_memmap(path, mode="r", allow_pickle=False)


def _filled_rows(storage: Path) -> TensorDictBase:
    """What a replay buffer's ``dumps`` wrote, oldest first and without the unused capacity."""
    length = json.loads((storage / "storage_metadata.json").read_text())["len"]
    if not length:
        raise LogError("The replay buffer has no rows.")
    rows, metadata = _load_tensordict(storage), storage.parent / "writer" / "metadata.json"
    writer = json.loads(metadata.read_text()) if metadata.exists() else {}
    # A storage with ndim > 1 has time first, and counts its length in steps times environments.
    time_first = rows.ndim > 1 and length != min(writer.get("write_count", length), len(rows))
    rows = rows[: length // rows.shape[1:].numel() if time_first else length]
    if oldest := writer.get("cursor", 0) % len(rows):
        rows = rows[torch.arange(len(rows), device="cpu").roll(-oldest)]
    return rows.permute(*range(1, rows.ndim), 0) if time_first else rows


def _tensordict(td: TensorDictBase) -> Columns:
    """The entries as flat rows, trajectory by trajectory and without padding."""
    if "time" in td.names[:-1]:
        time = td.names.index("time")
        td = td.permute(*(dim for dim in range(td.ndim) if dim != time), time)
    mask = stored_mask(td)
    kept = slice(None) if mask is None else mask.reshape(-1)

    def rows(x: Tensor) -> np.ndarray:
        x = x.float() if x.dtype == torch.bfloat16 else x
        return (x.flatten(0, td.ndim - 1)[kept] if td.ndim else x).numpy(force=True)

    def read(key: Any) -> np.ndarray:
        return np.array(rows(td.get(key)))  # A copy: the log must outlive the mapped file.

    columns: Columns = {"/".join(k) if isinstance(k, tuple) else k: partial(read, k) for k in td.keys(True, True)}
    if td.ndim > 1 or (td.ndim and mask is not None):
        valid = torch.ones(td.shape, dtype=torch.bool, device="cpu") if mask is None else mask
        ends = torch.cat([~valid[..., 1:], torch.ones_like(valid[..., :1])], -1)
        columns[BREAKS] = partial(rows, ends)
    return columns
