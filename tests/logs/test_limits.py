import functools

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from tensordict import TensorDict

from rlloss.data import LogError, load_log
from rlloss.logs import limits

STEPS = {"act": [1.0, 2], "rew": [1.0, 2]}


def nested(levels):
    return functools.reduce(lambda x, _: [x], range(levels), 1.0)


def hdf5(path, columns):
    with h5py.File(path, "w") as file:
        file.update(columns)


def npz(path, columns):
    with path.open("wb") as file:
        np.savez(file, **columns)


def parquet(path, columns):
    pyarrow.parquet.write_table(pa.table(columns), path)


def csv(path, columns):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)]))


def tensordict(path, columns, archive=False):
    entries = {tuple(name.split("/")): torch.tensor(x) for name, x in columns.items()}
    TensorDict(entries, [2]).save(path, archive=archive)


@pytest.mark.parametrize("write", [csv, parquet, npz, hdf5, tensordict])
def test_columns_are_read_up_to_the_limit(write, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_COLUMNS", 3)
    write(tmp_path / "log", {"obs": [1.0, 2], **STEPS})
    assert len(load_log(tmp_path / "log", columns={"terminals": []})) == 1
    write(tmp_path / "wide", {"obs": [1.0, 2], "more": [1.0, 2], **STEPS})
    with pytest.raises(LogError, match=r"^.*more than 3 columns.*$"):
        load_log(tmp_path / "wide")


def test_a_header_of_a_million_names_is_refused(tmp_path):
    (tmp_path / "log").write_text(",".join(f"x{i}" for i in range(10**6)))
    with pytest.raises(LogError, match="more than 16,384 columns"):
        load_log(tmp_path / "log")


@pytest.mark.parametrize("write", [parquet, hdf5, tensordict, functools.partial(tensordict, archive=True)])
def test_nesting_is_read_up_to_the_limit(write, tmp_path):
    def load(levels):
        name = "obs" if write is parquet else "a/" * levels + "obs"
        write(tmp_path / str(levels), {name: [nested(levels if write is parquet else 0)] * 2, **STEPS})
        return load_log(tmp_path / str(levels), columns={"observations": name})

    assert load(16)["observation"].tolist() == [[1]]
    with pytest.raises(LogError, match=r"^.*nested more than 16 levels deep.*$"):
        load(17)
