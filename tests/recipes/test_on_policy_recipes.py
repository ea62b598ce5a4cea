import json

import pytest
import torch

import rlloss
from rlloss.cli import main
from rlloss.training.files import read_tensors
from tests.recipes.toys import Counter

pytestmark = pytest.mark.slow

CURIOUS = "--warmup-frames 20 --epochs 2 --lr 0.03"
SMALL = {
    "trpo": "--critic-steps 2 --max-kl 0.1",
    "acktr": "--critic-steps 2 --max-kl 0.1",
    "ppo-rnd": CURIOUS,
    "ppo-vae": CURIOUS,
}


@pytest.fixture
def train(tmp_path, device):
    def run(recipe, flags="", env="Counter-v0"):
        common = f"--env {env} --envs 2 --steps 10 --hidden 8 --eval-episodes 1 --no-progress --device {device}"
        return main(f"train {recipe} {common} {SMALL[recipe]} --out {tmp_path} {flags}".split())

    return run


def shared_state(folder):
    return read_tensors(folder / "checkpoint.pt")["shared"]


@pytest.mark.parametrize("recipe", SMALL)
def test_a_resumed_run_learns_continuous_actions_and_keeps_its_state(recipe, train, tmp_path):
    assert train(recipe, "--frames 100") == 0
    assert main(["train", recipe, "--resume", "--out", str(tmp_path), "--frames", "240"]) == 0

    summary, state = json.loads((tmp_path / "summary.json").read_text()), shared_state(tmp_path)
    assert summary["frames"] == 240
    assert summary["eval_return_mean"] > 1  # An untrained policy earns about 0, and the best one 5.
    optimizer = {"trpo": "adam", "acktr": "critic"}.get(recipe, "optimizer")
    curious = optimizer == "optimizer"
    assert state[optimizer]["state"][0]["step"] == 2 * (11 if curious else 12)
    if curious:
        assert state["intrinsic"]["moments.count"].item() == pytest.approx(220, abs=0.01)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("trpo", "--no-line-search"),
        ("acktr", "--eigen --critic adam"),
        ("ppo-rnd", "--pixels --steps 2 --warmup-frames 4 --frames 8"),
        ("ppo-vae", "--pixels --reconstruction ssim --steps 2 --warmup-frames 4 --frames 8"),
    ],
)
def test_discrete_actions_and_pixels_leave_a_policy_that_runs_again(recipe, flags, train, tmp_path):
    assert train(recipe, f"--frames 40 {flags}", env="CartPole-v1") == 0

    assert main(["evaluate", str(tmp_path), "--episodes", "1"]) == 0
    assert list((tmp_path / "metrics").rglob("*explained_variance*"))


@pytest.mark.parametrize("recipe", ["ppo-rnd", "ppo-vae"])
def test_the_papers_preset_has_its_frames_one_trunk_and_a_steady_rate(recipe, train, tmp_path):
    flags = "--preset paper --pixels --steps 2 --warmup-frames 4 --frames 12 --lr 1e-4"
    assert train(recipe, flags, env="CartPole-v1") == 0
    state = shared_state(tmp_path)
    assert read_tensors(tmp_path / "policy.pt")["spaces"]["observation_shape"] == (4, 84, 84)
    assert [(len(group["params"]), group["lr"]) for group in state["optimizer"]["param_groups"]] == [
        (10, 1e-4),
        (2, 1e-4),
    ]
    assert state["returns"]["count"] < 1  # No reward was scaled.


def test_the_sign_of_a_reward_replaces_it(train, monkeypatch):
    seen, forward = [], rlloss.RewardStreams.forward
    monkeypatch.setattr(
        rlloss.RewardStreams, "forward", lambda me, td: seen.append(td["next", "reward"]) or forward(me, td)
    )
    assert train("ppo-rnd", "--rewards sign --frames 40") == 0
    assert seen[0].unique().tolist() == [-1, 1]


def test_pretraining_the_vae_steps_only_its_own_optimizer(train, tmp_path):
    assert train("ppo-vae", "--frames 20 --pretrain-epochs 3") == 0

    state = shared_state(tmp_path)
    assert state["curiosity_optimizer"]["state"][0]["step"] == 3
    assert not state["optimizer"]["state"]


def test_the_gradient_clip_shrinks_what_the_optimizers_see(train, tmp_path):
    assert train("ppo-rnd", "--frames 40 --epochs 1 --max-grad-norm 1e-4") == 0

    # After one step, Adam's first moment is a tenth of the gradient.
    for name, groups in (("optimizer", 2), ("curiosity_optimizer", 1)):
        moments = [x["exp_avg"].flatten() for x in shared_state(tmp_path)[name]["state"].values()]
        assert 10 * torch.cat(moments).norm().item() == pytest.approx(1e-4 * groups**0.5, rel=1e-2)


def test_a_nan_reward_ends_the_run_although_the_optimizers_skip_it(train, monkeypatch, capsys):
    monkeypatch.setattr(Counter, "event", "nan")

    assert train("acktr", "--envs 1 --steps 80 --frames 160") == 1
    assert "gave a reward that is not finite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("recipe", "flags", "cause"),
    [
        ("ppo-vae", "--reconstruction ssim", "needs --pixels"),
        ("ppo-rnd", "--proportion 2", "--proportion must be at most 1"),
        ("acktr", "--compile", "--compile only with --critic adam"),
    ],
)
def test_settings_that_cannot_work_are_refused(recipe, flags, cause, train, capsys):
    assert train(recipe, flags) == 1
    assert cause in capsys.readouterr().err
