"""What the recipes for XQC, MPO and TD-MPC2, and SAC and TD3 on pixels, do beyond what all recipes share."""

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage
from torchrl.envs import ExplorationType, set_exploration_type

from rlloss.cli import main
from rlloss.recipes import export_run, load_policy
from rlloss.recipes.parts.pixels import Observing, PixelConfig
from rlloss.training import PictureBuffer, Run, Spaces
from rlloss.training.files import read_json, read_tensors
from tests.compatibility.runs import act, has_trained, tiny_run

SHORT = ["--env-kwargs", '{"max_episode_steps": 8}']
PIXELS = "--pixels --image-size 8 --stacked-frames 2 --features 4 --shift 1"


def test_xqc_ends_with_weights_of_unit_length(tmp_path):
    assert main([*tiny_run("xqc", tmp_path), *SHORT, "--lr", "0.1"]) == 0
    lengths = [x.weight.norm(dim=1) for x in load_policy(tmp_path).modules() if isinstance(x, torch.nn.Linear)]
    assert_close(torch.cat(lengths), torch.ones(4 + 2))


def test_mpo_takes_discrete_actions(tmp_path):
    assert main([*tiny_run("mpo", tmp_path), "--env", "CartPole-v1"]) == 0
    assert has_trained(tmp_path)
    assert act(tmp_path).item() in (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("plans", [True, False])
def test_td_mpc2_exports_its_prior(plans, tmp_path, capsys):
    assert main([*tiny_run("td-mpc2", tmp_path), *SHORT, "--plan" if plans else "--no-plan"]) == 0
    assert ("eval_prior_return_mean" in read_json(tmp_path / "summary.json")) == plans
    assert ("an export holds the prior" in capsys.readouterr().out) == plans

    assert export_run(tmp_path, tmp_path / "policy.pt2") == ["observation"]

    policy, observation = load_policy(tmp_path).policy, torch.randn(5, 3)
    policy = policy.without_planning() if plans else policy
    mean = policy.prior(policy.encoder(TensorDict(observation=observation, batch_size=[5])))["mean"]
    assert_close(torch.export.load(tmp_path / "policy.pt2").module()(observation)[0], 2 * mean)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("xqc", "--batch-size 1"),
        ("mpo", "--samples 1"),
        ("td-mpc2", "--latent-size 12"),
        ("td-mpc2", "--horizon 21"),
        ("td3", "--shift 64 --pixels"),
    ],
)
def test_settings_that_cannot_work_are_refused(recipe, flags, tmp_path, capsys):
    assert main([*tiny_run(recipe, tmp_path), *flags.split()]) == 1
    assert flags.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["sac", pytest.param("td3", marks=pytest.mark.slow)])
def test_pixels_are_stored_as_bytes_and_train_the_encoder_across_a_resume(recipe, tmp_path):
    assert main([*tiny_run(recipe, tmp_path), *SHORT, *PIXELS.split(), "--frames", "40"]) == 0
    before = read_tensors(tmp_path / "policy.pt")["weights"]
    assert main(["train", recipe, "--resume", "--out", str(tmp_path), "--frames", "60"]) == 0
    after = read_tensors(tmp_path / "policy.pt")["weights"]
    convolutions = [name for name, x in after.items() if x.ndim == 4]
    assert convolutions
    assert not any(torch.equal(before[name], after[name]) for name in convolutions)
    frames = read_tensors(tmp_path / "checkpoint.pt")["ranks"][0]["buffer"]["rows"]["pixels"]
    assert (frames.dtype, frames.shape[-3:], frames.shape[:-3].numel()) == (torch.uint8, (6, 8, 8), 60)


@pytest.mark.parametrize(("reward", "unit"), [(-400.0, 100.0), (0.4, 1.0), (0.0, 1.0)])
def test_critics_of_pixels_count_in_standard_deviations_of_large_returns(reward, unit):
    config = PixelConfig(pixels=True, features=3, hidden=(4,), gamma=0.5, batch_size=2)
    run = Run("sac", config)
    run.device, run.spaces = "cpu", Spaces((1, 8, 8), (-1.0,), (1.0,))
    observing, buffer = Observing(config, run.spaces), PictureBuffer(storage=LazyTensorStorage(100, ndim=2))
    critics, inputs = observing.critics(run), (torch.randn(5, 3), torch.randn(5, 1))
    before = critics(*inputs)
    # In each of 50 episodes the discounted sums are reward and 1.5 * reward.
    pixels, flags = torch.zeros(50, 2, 1, 8, 8, dtype=torch.uint8), torch.zeros(50, 2, 1, dtype=torch.bool)
    rewards = torch.full((50, 2, 1), reward)
    after = {"pixels": pixels, "reward": rewards.clone(), "done": flags, "terminated": flags}
    rollout = TensorDict(pixels=pixels, action=torch.zeros(50, 2, 1), is_init=flags, next=after, batch_size=[50, 2])

    observing.store(buffer, rollout)

    assert_close(critics(*inputs), unit * before, rtol=1e-4, atol=0)
    assert torch.equal(rollout["next", "reward"], rewards)
    assert torch.equal(buffer[:]["next", "reward"].flatten(), rewards.flatten())


@pytest.mark.slow
def test_a_policy_on_pixels_is_exported_with_its_encoder(tmp_path):
    assert main([*tiny_run("sac", tmp_path), *SHORT, *PIXELS.split()]) == 0
    assert export_run(tmp_path, tmp_path / "policy.pt2") == ["pixels"]
    pixels = torch.randint(256, (5, 6, 8, 8), dtype=torch.uint8)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = load_policy(tmp_path)(TensorDict(pixels=pixels, batch_size=[5]))["action"]
    assert_close(torch.export.load(tmp_path / "policy.pt2").module()(pixels)[0], expected)
