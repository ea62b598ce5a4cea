"""A run that began before a log's order was checked."""

import json
import shutil

import numpy as np
import pytest

from rlloss.cli import main
from rlloss.training.files import read_json
from tests.compatibility.runs import STORED


@pytest.mark.slow
def test_a_stored_run_with_an_uneven_clock_resumes_and_a_new_one_is_refused(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(STORED / "runs" / "iql.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    stored = json.loads((path := tmp_path / "run/config.json").read_text())
    stored["config"]["columns"] = ["time=at"]
    path.write_text(json.dumps(stored))
    with np.load(log := stored["config"]["data"]) as file:
        arrays = {**file, "at": np.cumsum(3.0 ** (np.arange(60) % 5))}
    np.savez(log, **arrays)
    for frames in (12, 14):  # The second reads what today's release wrote.
        assert main(["train", "iql", "--resume", "--out", "run", "--frames", str(frames)]) == 0
        assert read_json(tmp_path / "run/summary.json")["frames"] == frames
    assert main(["train", "iql", "--data", log, "--columns", "time=at", "--out", "new"]) == 1
    assert "rises unevenly" in capsys.readouterr().err
