"""A lab's own recipe, its callbacks and coefficients, and runs that are interrupted or collide."""

import ast
import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tyro

import rlloss
from rlloss.cli import main
from rlloss.recipes import RunError, load_policy, sac
from rlloss.recipes.catalog import RECIPES, recipe_module
from rlloss.training import Callback, Run
from rlloss.training.files import read_json, read_tensors
from tests.compatibility.runs import tiny_run


def copy_of_sac(folder):
    """With another activation, and one more term."""
    source = Path(sac.__file__).read_text()
    changes = {
        "2 * spaces.action_size)": "2 * spaces.action_size, nn.Tanh)",
        "groups = {": "loss = rlloss.Compose({x: loss[x] for x in loss} | {'more': rlloss.EntropyLoss(actor)})\n"
        "        groups = {",
    }
    for old, new in changes.items():
        assert old in source
        source = source.replace(old, new)
    (folder / "my_sac.py").write_text(source)
    return str(folder / "my_sac.py")


def test_a_copied_recipe_trains_resumes_evaluates_and_exports_only_as_itself(tmp_path, capsys):
    recipe, run = copy_of_sac(tmp_path), str(tmp_path / "run")
    assert main(["train", recipe, *tiny_run("sac", tmp_path / "run")[2:], "--set", "more=0.25"]) == 0
    assert main(["train", recipe, "--resume", "--out", run, "--frames", "100"]) == 0
    assert read_tensors(tmp_path / "run/checkpoint.pt")["shared"]["loss"]["weights.more"] == 0.25
    assert main(["evaluate", run, "--recipe", recipe, "--episodes", "1"]) == 0
    assert main(["export", run, f"{run}.pt2", "--recipe", recipe]) == 0
    with pytest.raises(RunError, match="does not act as"):
        load_policy(run)
    assert main(["train", "sac", "--resume", "--out", run, "--frames", "200"]) == 1
    assert "recipe of your own" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_imports_only_public_names(recipe):
    for node in ast.walk(ast.parse(Path(recipe_module(recipe).__file__).read_text())):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("rlloss")):
            assert not node.level
            assert "._" not in node.module
            assert {name.name for name in node.names} <= set(importlib.import_module(node.module).__all__)


def test_reading_a_run_imports_no_function_that_it_names(tmp_path, monkeypatch, capsys):
    (tmp_path / "lab.py").write_text("import gymnasium\ndef make():\n    return gymnasium.make('Pendulum-v1')\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main([*tiny_run("sac", tmp_path / "run"), "--env", "lab:make"]) == 0
    del sys.modules["lab"]
    assert main(["evaluate", str(tmp_path / "run")]) == 1
    assert "--env lab:make" in capsys.readouterr().err
    assert "lab" not in sys.modules


class Notes(Callback):
    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def before_update(self, run, loss, batch):
        self.events.append("before")

    def after_update(self, run, loss, batch, metrics):
        self.events.append("after")
        run.record({"notes": float(len(self.events))})

    def after_evaluation(self, run, score):
        self.events.append(run.frames)
        if run.frames == self.stop_at:
            run.checkpoint()
            raise KeyboardInterrupt


def config_of(folder, **settings):
    config = tyro.cli(sac.Config, args=tiny_run("sac", folder)[2:], default=sac.Config(compile=False))
    vars(config).update(settings)
    return config


def test_callbacks_surround_each_update_and_evaluations_leave_the_run_alone(tmp_path):
    sac.train(config_of(tmp_path / "a", callbacks=(notes := Notes(),), eval_every=40))
    assert notes.events == ["before", "after"] * 5 + [40] + ["before", "after"] * 5
    assert (tmp_path / "a/metrics/scalars/eval_return.csv").read_text().startswith("40,")
    plain = sac.train(config_of(tmp_path / "b"))
    assert plain["eval_return_mean"] == read_json(tmp_path / "a/summary.json")["eval_return_mean"]


def test_a_callback_is_named_on_the_command_line(tmp_path):
    assert main([*tiny_run("trpo", tmp_path), "--callbacks", "tests.recipes.test_own_recipes:Notes"]) == 0
    assert (tmp_path / "metrics/scalars/notes.csv").exists()


@pytest.mark.parametrize("flags", ["--set kl.free_nats=0.5", "--free-nats 0.5", "--free-nats 2 --set kl.free_nats=0.5"])
def test_a_coefficient_is_set_by_its_name(tmp_path, capsys, flags):
    assert main([*tiny_run("dreamer-v3", tmp_path), "--set", "nonsense=1"]) == 1
    assert "free_nats" in capsys.readouterr().err
    assert main([*tiny_run("dreamer-v3", tmp_path), *flags.split()]) == 0
    state = read_tensors(tmp_path / "checkpoint.pt")["shared"]["loss"]
    assert [float(x) for name, x in state.items() if name.endswith("free_nats")] == [0.5]


def test_a_stopped_extension_is_evaluated_at_its_latest_checkpoint(tmp_path, capsys):
    sac.train(config_of(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        sac.train(config_of(tmp_path, resume=True, frames=200, eval_every=100, callbacks=(Notes(stop_at=100),)))
    assert not (tmp_path / "summary.json").exists()
    assert main(["evaluate", str(tmp_path), "--episodes", "1"]) == 0
    assert "from frame 100" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_second_command_on_a_folder_is_refused(flags, tmp_path, capsys):
    with Run("sac", config_of(tmp_path)) as run:
        run.checkpoint()
        assert main([*tiny_run("sac", tmp_path), *flags]) == 1
    assert "Another command is running" in capsys.readouterr().err


@pytest.mark.parametrize("left", [["config.json"], ["checkpoint.pt"], ["config.json", "checkpoint.pt"]])
@pytest.mark.parametrize("resume", [False, True])
def test_a_start_that_was_killed_blocks_nothing(left, resume, tmp_path):
    with Run("sac", config_of(tmp_path)) as run:
        run.checkpoint()
    for name in {"config.json", "checkpoint.pt"} - set(left):
        (tmp_path / name).unlink()
    flags = ["--resume"] if resume and left == ["config.json"] else ["--buffer-size", "50"]
    assert main([*tiny_run("sac", tmp_path), *flags]) == 0


@pytest.mark.parametrize(
    ("recipe", "flags", "words"),
    [
        ("ppo", "--clip-epsilon 2", "at most 1"),
        ("sac", "--alpha inf", "finite"),
        ("sac", f"--seed {10**30}", "--seed"),
        ("ppo", "--envs 1000000", "--envs"),
        ("sac", f"--buffer-size {10**13} --frames {10**13}", "--buffer-size"),
        ("sac", "--env-kwargs {g:1}", "JSON"),
        ("sac", '--env-kwargs {"gravity":1}', "gravity"),
        ("sac", "--set actor=much", "NAME=NUMBER"),
        ("sac", "--callbacks nowhere:Thing", "callback"),
        ("dqn", "--env Pendulum-v1", "discrete"),
    ],
)
def test_a_setting_that_cannot_work_gets_one_line_and_leaves_nothing(recipe, flags, words, tmp_path, capsys):
    assert main([*tiny_run(recipe, tmp_path / "run"), *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not (tmp_path / "run").exists()


def test_a_device_that_is_not_there_gets_one_line(tmp_path, capsys):
    assert main(tiny_run("sac", tmp_path)) == 0
    assert main(["evaluate", str(tmp_path), "--device", "cuda:99"]) == 1
    assert "is not available" in capsys.readouterr().err


def test_a_warm_up_beyond_the_run_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="nothing will be learned"):
        sac.train(config_of(tmp_path, warmup_frames=100))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["offline-sac", "iql"])
def test_resuming_on_another_log_is_refused(recipe, tmp_path, capsys):
    flags = tiny_run(recipe, tmp_path / "run")
    assert main(flags) == 0
    log = dict(np.load(tmp_path / "run-log.npz"))
    np.savez(tmp_path / "run-log.npz", **log | {"rewards": -log["rewards"]})
    assert main([*flags, "--resume", "--frames", "20"]) == 1
    assert "not the log" in capsys.readouterr().err


def test_a_score_that_is_not_finite_is_never_written(tmp_path):
    with pytest.raises(RunError, match="score is nan"), Run("sac", config := config_of(tmp_path)) as run:
        run.finish(sac.make_policy(config, run.make_env(1).spaces), score=float("nan"))
    assert not (tmp_path / "summary.json").exists()


def test_an_earlier_runs_settings_are_the_defaults(tmp_path):
    assert main([*tiny_run("sac", tmp_path / "a"), "--lr", "0.02"]) == 0
    assert main(["train", "sac", "--from", str(tmp_path / "a/config.json"), "--out", str(tmp_path / "b")]) == 0
    a, b = (json.loads((tmp_path / name / "config.json").read_text())["config"] for name in "ab")
    assert {name for name in a if a[name] != b[name]} == {"out"}


def test_the_help_loads_no_pytorch():
    code = "import sys; from rlloss.cli import main; main(['--help']); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")
    assert "SACLoss" in dir(rlloss)
