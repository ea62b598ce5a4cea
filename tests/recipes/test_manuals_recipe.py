"""The recipe that the manual shows, and the slips that its reader may make."""

import re
from pathlib import Path

import pytest

from rlloss.cli import main
from rlloss.training.files import read_json, read_tensors

PAGE = (Path(__file__).parents[2] / "docs" / "own-recipes.md").read_text()
SOURCE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]


def train(folder, *flags, old="", new=""):
    assert old in SOURCE
    (file := folder / "shown.py").write_text(SOURCE.replace(old, new))
    common = "--env Pendulum-v1 --frames 1024 --eval-episodes 1 --no-progress"
    return main(["train", str(file), *common.split(), "--out", str(folder / "run"), *flags])


def test_it_trains_and_resumes(tmp_path):
    assert train(tmp_path) == train(tmp_path, "--resume", "--frames", "2048") == 0
    assert read_json(tmp_path / "run/summary.json")["frames"] == 2048


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("run.track(loss=loss, optimizer=optimizer)", "pass", "run.track"),
        ("run.track(loss=loss, ", "run.track(actor=actor, ", "run.track"),
        ("Config(RunConfig)", "Config", "subclass"),
        ("return run.finish", "run.finish", "returned nothing"),
        ('may_be_zero = ("entropy_coeff",)', "", "may_be_zero"),
    ],
)
def test_a_slip_is_named(tmp_path, capsys, old, new, cause):
    assert train(tmp_path, old=old, new=new) == 1
    assert cause in capsys.readouterr().err


def test_a_config_without_its_decorator_is_refused_before_its_flags_are_read(tmp_path, capsys):
    assert train(tmp_path, "--lr", "0.1", old="@dataclass(kw_only=True)") == 1
    assert "Put @dataclass" in capsys.readouterr().err


def test_a_resumed_run_keeps_where_a_set_coefficient_has_gone(tmp_path):
    def weight():
        return float(read_tensors(tmp_path / "run/checkpoint.pt")["shared"]["loss"]["weights.entropy"])

    doubling = {
        "old": "        return run.finish",
        "new": "        loss.weights['entropy'] *= 2\n        return run.finish",
    }
    train(tmp_path, "--set", "entropy=0.5", **doubling)
    train(tmp_path, "--resume", "--frames", "2048", **doubling)
    assert weight() == 2
    train(tmp_path, "--resume", "--frames", "3072", "--set", "entropy=0.125", **doubling)
    assert weight() == 0.25
