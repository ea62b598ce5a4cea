import json

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlloss.cli import main
from rlloss.recipes import RunError, load_policy, ppo
from rlloss.training import Callback
from rlloss.training.files import read_tensors, write_atomically
from tests.recipes.toys import Counter

OFF_POLICY = "--warmup-frames 100 --updates-per-frame 0.25 --batch-size 16"
SMALL = {"sac": OFF_POLICY, "td3": OFF_POLICY, "ppo": "--envs 1 --steps 20 --epochs 2"}


@pytest.fixture
def train(tmp_path, device):
    def run(recipe, flags="", env="Counter-v0"):
        common = f"--env {env} --frames 200 --hidden 8 --eval-episodes 2 --no-progress --device {device}"
        return main(f"train {recipe} {common} {SMALL[recipe]} --out {tmp_path} {flags}".split())

    return run


@pytest.mark.parametrize("recipe", SMALL)
def test_a_run_learns_and_leaves_a_policy_that_runs_again(recipe, train, tmp_path, capsys):
    assert train(recipe, "--frames 400 --lr 0.03") == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["frames"] == 400
    assert summary["eval_return_mean"] > 1.5  # An untrained policy earns about 0, and the best one 5.
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert load_policy(tmp_path)(TensorDict(observation=torch.zeros(1, device="cpu")))["action"].shape == (1,)
    capsys.readouterr()
    assert main(["evaluate", str(tmp_path), "--episodes", "2"]) == 0
    assert f"Return: {summary['eval_return_mean']:.2f} " in capsys.readouterr().out


@pytest.mark.parametrize("event", ["interrupt", "crash"])
def test_a_stopped_run_resumes_with_its_optimiser_buffer_and_log(event, train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Counter, "event", event)
    if event == "crash":
        with pytest.raises(SystemExit):
            train("sac", "--save-log --checkpoint-seconds 0")
    else:
        assert train("sac", "--save-log") == 130
        assert "Continue with --resume" in capsys.readouterr().err
    stopped = read_tensors(tmp_path / "checkpoint.pt")
    assert stopped["frames"] == (140 if event == "crash" else 160)

    assert main(["train", "sac", "--resume", "--out", str(tmp_path)]) == 0
    finished = read_tensors(tmp_path / "checkpoint.pt")
    assert finished["shared"]["optimizer"]["state"][0]["step"] == 25
    actions = finished["ranks"][0]["buffer"]["rows"]["action"]
    assert torch.equal(actions[: stopped["frames"]], stopped["ranks"][0]["buffer"]["rows"]["action"])
    log = np.load(tmp_path / "experience.npz")
    assert np.array_equal(log["actions"], actions)
    assert log["next_observations"][:, 0].tolist() == [1, 2, 3, 4, 5] * 40
    assert np.loadtxt(tmp_path / "metrics/scalars/return.csv", delimiter=",")[:, 0].tolist() == list(range(20, 201, 20))


@pytest.mark.parametrize("recipe", ["sac", "ppo"])
def test_a_non_finite_loss_ends_the_run_and_spares_the_checkpoint(recipe, train, tmp_path, monkeypatch, capsys):
    class Spoil(Callback):
        def before_update(self, run, loss, batch):
            batch["observation"] = batch["observation"] * (torch.nan if run.frames > 100 else 1)

    monkeypatch.setattr("rlloss.training.run.load_callback", lambda _: Spoil())
    assert train(recipe, "--checkpoint-seconds 0 --callbacks spoil") == 1
    assert "'observation' holds nan" in capsys.readouterr().err
    assert all(x.isfinite().all() for x in read_tensors(tmp_path / "checkpoint.pt")["shared"]["loss"].values())


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ("Nowhere-v0", "", "'Nowhere-v0' cannot be made"),
        ("CartPole-v1", "", "needs bounded continuous actions"),
        ("Counter-v0", "--device cuda:99", "'cuda:99' is not available"),
        ("Counter-v0", "--device abacus", "'abacus' is not available"),
        ("Counter-v0", "--device cpu --cudagraphs", "needs --device cuda"),
        ("Counter-v0", "--gamma 2", "--gamma must be at most 1"),
        ("Counter-v0", "--batch-size 0", "--batch-size must be above 0"),
        ("Counter-v0", "--frames 5", "less than one batch"),
        ("Counter-v0", "--preset best", "no preset 'best'"),
        ("Counter-v0", "--resume", "no run to resume"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run_behind(env, flags, message, train, tmp_path, capsys):
    assert train("sac", flags, env) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_finished_run_is_neither_overwritten_nor_continued_as_another(train, tmp_path, capsys):
    assert train("ppo", "--frames 20 --tensorboard") == 0
    assert list((tmp_path / "tensorboard").glob("events*"))
    checkpoint = tmp_path / "checkpoint.pt"
    whole = checkpoint.read_bytes()
    for recipe, flags, message in [
        ("ppo", "", "already holds a run"),
        ("sac", "--resume", "holds a run of ppo"),
        ("ppo", "--resume --gamma 0.5", "has --gamma 0.99"),
    ]:
        assert train(recipe, flags) == 1
        assert message in capsys.readouterr().err
    assert checkpoint.read_bytes() == whole

    flipped = bytearray(whole)
    flipped[whole.index(b"wall_seconds")] ^= 1
    for damaged in (whole[:-100], flipped):
        checkpoint.write_bytes(damaged)
        assert train("ppo", "--resume") == 1
        assert "checkpoint.pt is damaged" in capsys.readouterr().err
    torch.save({"format_version": 99}, checkpoint)
    assert train("ppo", "--resume") == 1
    assert "format version 99" in capsys.readouterr().err


def test_a_write_that_fails_half_way_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_atomically(path, lambda file: (file.write(b"new"), 1 / 0))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_from_python_a_seed_gives_the_same_run_twice(tmp_path):
    def weights(name, seed):
        config = ppo.Config(
            env="CartPole-v1", frames=64, envs=2, steps=16, epochs=1, eval_episodes=1, seed=seed, out=tmp_path / name
        )
        ppo.train(config)
        return torch.cat([p.flatten() for p in load_policy(tmp_path / name).parameters()])

    first = weights("a", 0)
    assert torch.equal(first, weights("b", 0))
    assert not torch.equal(first, weights("c", 1))
    with pytest.raises(RunError, match="already holds a run"):
        weights("a", 0)
