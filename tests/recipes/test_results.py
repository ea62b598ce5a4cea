"""From runs to a result: seeds, comparisons, videos, exports and loggers."""

import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
import scipy.stats
import torch

from rlloss.cli import main
from rlloss.recipes import export_run
from rlloss.training.comparison import interquartile_mean, interval
from rlloss.training.files import read_json
from tests.compatibility.runs import act, tiny_run


def test_the_interquartile_mean_and_its_interval_are_scipys():
    scores = np.random.default_rng(1).normal(size=40)
    assert interquartile_mean(scores) == pytest.approx(scipy.stats.trim_mean(scores, 0.25))
    assert interquartile_mean(np.array([0.0, 6.0, 60.0])) == pytest.approx(0 / 6 + 6 * 4 / 6 + 60 / 6)
    peer = scipy.stats.bootstrap(
        (scores,), lambda x: scipy.stats.trim_mean(x, 0.25), method="percentile", n_resamples=2000, rng=0
    )
    assert interval(scores)[1:] == pytest.approx(peer.confidence_interval, abs=0.04)


def test_seeds_are_compared_in_groups_of_equal_settings(tmp_path, capsys):
    for lr in ("0.01", "0.02"):
        flags = ["--env", "CartPole-v1", "--frames", "200", "--lr", lr, "--seeds", "0", "1"]
        assert main([*tiny_run("ppo", tmp_path / lr), *flags]) == 0
    capsys.readouterr()
    assert main(["compare", str(tmp_path), "--picture", str(tmp_path / "both.png")]) == 0
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[2:4]]
    for lr, (label, finished, mean, *_) in zip(("0.01", "0.02"), rows, strict=True):
        scores = [read_json(tmp_path / lr / f"seed{seed}/summary.json")["eval_return_mean"] for seed in (0, 1)]
        assert (label, finished, float(mean)) == (f"ppo CartPole-v1 lr={lr}", "2 of 2", np.mean(scores))
    assert (tmp_path / "both.png").stat().st_size > 5000


@pytest.mark.parametrize("suffix", ["gif", "mp4"])
def test_a_video_shows_the_first_episode(suffix, tmp_path):
    imageio = pytest.importorskip("imageio.v2")
    assert main([*tiny_run("sac", tmp_path), "--env-kwargs", '{"max_episode_steps": 6}']) == 0
    assert main(["evaluate", str(tmp_path), "--episodes", "2", "--video", str(tmp_path / f"a.{suffix}")]) == 0
    frames = imageio.mimread(tmp_path / f"a.{suffix}")
    assert len(frames) == 6
    assert not np.array_equal(frames[0], frames[-1])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sac", "td3", "ppo", "dqn", "iql", "dreamer-v3", "xqc", "mpo"])
def test_an_exported_program_acts_as_the_policy(recipe, tmp_path):
    assert main(tiny_run(recipe, tmp_path / "run")) == 0
    names = export_run(tmp_path / "run", tmp_path / "policy.pt2")
    observation = torch.tensor([[0.6, 0.8, -1.0, 0.1]])[:, : 4 if recipe == "dqn" else 3]
    inputs = {"observation": observation, "is_init": torch.ones(1, 1, dtype=torch.bool), "belief": torch.zeros(1, 8)}
    action, *_ = torch.export.load(tmp_path / "policy.pt2").module()(*(inputs[name] for name in names))
    torch.testing.assert_close(action, act(tmp_path / "run"))


@pytest.mark.slow
def test_an_onnx_file_acts_as_the_policy(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    assert main(tiny_run("sac", tmp_path)) == 0
    assert main(["export", str(tmp_path), str(tmp_path / "policy.onnx")]) == 0
    (action,) = runtime.InferenceSession(tmp_path / "policy.onnx").run(
        None, {"observation": np.float32([[0.6, 0.8, -1]])}
    )
    torch.testing.assert_close(torch.from_numpy(action), act(tmp_path))


def test_one_of_torchrls_loggers_is_chosen_by_name(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    monkeypatch.setattr("torchrl.record.loggers.wandb._has_wandb", True)
    assert main([*tiny_run("sac", tmp_path), "--logger", "wandb"]) == 0
    experiment = wandb.init.return_value
    assert any("loss_actor" in call.args[0] for call in experiment.log.call_args_list)
    experiment.finish.assert_called_once()
