"""Settings beyond their limits, and a machine that runs out."""

import math
import resource
from dataclasses import dataclass
from typing import Annotated

import pytest

from rlloss.cli import main
from rlloss.recipes import RunError, sac
from rlloss.recipes.catalog import RECIPES, recipe_module
from rlloss.training import Limits, Run, RunConfig
from tests.compatibility.runs import tiny_run


def one_line(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("recipe", "flags", "words"),
    [
        ("sac", "--hidden 100000 100000", "--hidden must be at most 32,768"),
        ("sac", "--critics 1000000", "--critics must be at most 1,024"),
        ("sac", f"--batch-size {10**10}", "--batch-size must be at most 16,777,216"),
        ("sac", "--hidden 30000 30000 --critics 1000", "The networks would take"),
        ("sac", "--hidden 30000 --batch-size 16000000 --critics 100", "The networks would take"),
        ("sac", f"--envs 1000 --steps 16000000 --frames {10**11} --buffer-size 100", "A rollout would take"),
        ("ppo", "--eval-episodes 100000000", "--eval-episodes must be at most"),
        ("ppo", "--threads 100000", "--threads must be at most"),
        ("crossq", "--critic-hidden 30000 30000 --critics 1000", "The networks would take"),
        ("tqc", "--quantiles 30000 --batch-size 100000", "The networks would take"),
        ("impala", "--workers 100000", "--workers must be at most"),
        ("offline-sac", "--members 1000 --model-hidden 30000 30000", "The networks would take"),
        ("dreamer-v3", "--width 1000000", "--width must be at most"),
        ("dreamer-v3", "--max-starts 1000000000", "--max-starts must be at most"),
        ("dreamer-v3", "--batch-size 1000000 --horizon 1000000", "The networks would take"),
    ],
)
def test_a_size_beyond_its_limit_gets_one_line_and_leaves_nothing(recipe, flags, words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 2**36}))
    assert main([*tiny_run(recipe, tmp_path / "run"), *flags.split()]) == 1
    assert words in one_line(capsys)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", [name for name in RECIPES if recipe_module(name).Config.presets])
def test_every_preset_is_within_the_limits(recipe):
    kind = recipe_module(recipe).Config
    for name in kind.presets:
        RunConfig.check(config := kind.preset(name))
        assert config.least_memory() < 2**33


@dataclass(kw_only=True)
class Own(RunConfig):
    tau: float = 2.0
    gamma: float = 5.0
    patience: float = math.inf
    share: Annotated[float, Limits(-1, 1)] = -1.0


def test_limits_are_declared_on_the_field_and_not_guessed_from_its_name():
    Own().check()
    with pytest.raises(RunError, match="--share must be at most 1"):
        Own(share=1.5).check()
    with pytest.raises(RunError, match="--share must be -1 or more"):
        Own(share=math.nan).check()
    with pytest.raises(RunError, match="--tau must be at most 1"):
        sac.Config(tau=2.0).check()


def test_settings_that_are_no_fields_are_refused():
    class Undecorated(RunConfig):
        frames: int = 5

    with pytest.raises(RunError, match="'frames' would be lost"):
        Undecorated().check()


def test_a_full_disk_gets_one_line_and_spares_the_checkpoint(tmp_path, capsys):
    assert main([*tiny_run("sac", tmp_path), "--hidden", "64", "64"]) == 0
    whole, limits = (tmp_path / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
    try:
        status = main(["train", "sac", "--resume", "--out", str(tmp_path), "--frames", "80"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "checkpoint.pt cannot be written, and stays as it was: File too large" in one_line(capsys)
    assert (tmp_path / "checkpoint.pt").read_bytes() == whole


def test_too_many_episodes_are_refused_before_their_environments_are_made(tmp_path, capsys):
    assert main(tiny_run("ppo", tmp_path)) == 0
    assert main(["evaluate", str(tmp_path), "--episodes", "100000000"]) == 1
    assert "at most 65,536" in capsys.readouterr().err


def test_a_run_without_a_policy_yet_says_so(tmp_path, capsys):
    with Run("sac", sac.Config(out=tmp_path)) as run:
        run.checkpoint()
    assert main(["evaluate", str(tmp_path)]) == 1
    assert "has saved no policy yet" in one_line(capsys)


@pytest.mark.parametrize("command", ["compare {0} --picture {0}/a.xyz", "evaluate {0} --video {0}/a.xyz"])
def test_an_unknown_kind_of_file_is_refused_before_any_work(command, tmp_path, capsys):
    assert main(tiny_run("ppo", tmp_path)) == 0
    capsys.readouterr()
    assert main(command.format(tmp_path).split()) == 1
    printed = capsys.readouterr()
    assert "must end in" in printed.err and not printed.out
