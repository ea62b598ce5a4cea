"""Runs of release 0.1, which read some logs otherwise."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch

from rlloss.cli import main
from rlloss.training.files import read_json, read_tensors
from tests.compatibility.runs import STORED, tiny_run

ROW = np.arange(60)
RESUME = ["train", "iql", "--resume", "--out", "run", "--frames", "12"]


def digest(*arrays):
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()


def older_run(folder, columns=(), **more):
    """The stored run, as if it had begun on a log of 60 rows, of which that release made 60 transitions."""
    shutil.unpack_archive(STORED / "runs" / "iql.zip", folder)
    states = np.repeat(np.arange(61, dtype="f")[:, None], 3, 1)
    log = {"obs": states[:-1], "acts": np.cos(ROW, dtype="f"), "rews": (1 + ROW**2).astype("f"), "next_obs": states[1:]}
    log |= more
    np.savez(folder / "run-log.npz", **log)
    label = json.loads((path := folder / "run/config.json").read_text())
    path.write_text(json.dumps(label | {"config": label["config"] | {"columns": columns}}))
    checkpoint = torch.load(path := folder / "run/checkpoint.pt")
    checkpoint["shared"]["log"] = {"transitions": 60, "log_digest": digest(log["obs"][:60], log["acts"], log["rews"])}
    torch.save(checkpoint, path)
    return log


MISREAD = {
    "had 60 transitions when the run began, not 57": {"terminals": ROW % 20 >= 18, "episode_terminals": ROW % 20 == 19},
    "ends 3 of 4 episodes after 18 steps": {
        "obs": np.zeros((64, 3), "f"),
        "indices": [18, 36, 54],
        "terminal": [True] * 4,
    },
}


@pytest.mark.parametrize("cause", MISREAD)
def test_a_run_whose_log_was_misread_is_refused_and_left_as_it_is(cause, tmp_path, monkeypatch, capsys):
    older_run(tmp_path, **MISREAD[cause])
    monkeypatch.chdir(tmp_path)
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")}
    assert main(RESUME) == 1
    error = capsys.readouterr().err
    assert cause in error and "read it otherwise. Start a new run." in error
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.slow
def test_a_run_keeps_the_episodes_that_it_saw_in_stamps(tmp_path, monkeypatch):
    """Five minutes apart. As plain numbers they jump at each full hour."""
    log = older_run(tmp_path, ["time=at"], at=202403110000 + ROW // 12 * 100 + ROW % 12 * 5)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="4 gap"):
        assert main(RESUME) == 0
    known = read_tensors(tmp_path / "run/checkpoint.pt")["shared"]["log"]
    assert known["outcome_digest"] == digest(log["next_obs"], ROW < 0, ROW % 12 == 11)


@pytest.mark.slow
def test_a_run_is_refused_if_only_its_logs_flags_have_changed(tmp_path, capsys):
    *flags, out = tiny_run("iql", tmp_path / "run")
    log = older_run(tmp_path / "other", terminals=ROW % 20 == 19)
    np.savez(tmp_path / "run-log.npz", **log)
    assert main([*flags, out]) == 0
    np.savez(tmp_path / "run-log.npz", **log | {"terminals": ROW % 30 == 29})
    assert main(["train", "iql", "--resume", "--out", out, "--frames", "12"]) == 1
    assert "is not the log that the run began with" in capsys.readouterr().err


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
