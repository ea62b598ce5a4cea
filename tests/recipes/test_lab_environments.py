"""Environments as people have them, through the command."""

import json
import sys

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlloss.cli import main
from rlloss.recipes import evaluate_run, load_policy
from rlloss.training import EnvSettings, GymBatch
from rlloss.training.files import read_json, read_tensors
from tests.compatibility.runs import has_trained, tiny_run
from tests.recipes.toys import Dial, named

pytestmark = pytest.mark.slow

QUIZ = "tests.recipes.toys:Quiz-v0"


def run_on(recipe, folder, env, *flags, **kwargs):
    return main([*tiny_run(recipe, folder), "--env", env, "--env-kwargs", json.dumps(kwargs), *flags])


def step(env, action):
    return env.step_and_maybe_reset(env.reset().set("action", action))[0]["next"]


def test_keyword_arguments_and_action_repeat_reach_the_environment():
    env = GymBatch(EnvSettings("tests.recipes.toys:Dial-v0", {"high": 2}, action_repeat=3))
    assert step(env, torch.tensor([[4.0]]))["reward"] == 3 * 2


def test_an_integer_action_is_rounded():
    assert step(GymBatch("tests.recipes.toys:Dial-v0"), torch.tensor([[2.99]]))["reward"] == 3


@pytest.mark.parametrize("recipe", ["ppo", "ppo-rnd", "ppo-vae", "dqn", "dreamer-v3"])
def test_an_environments_own_images_go_to_convolutions(recipe, tmp_path):
    assert run_on(recipe, tmp_path, QUIZ, image=[40, 36, 3]) == 0
    assert any(isinstance(layer, nn.Conv2d) for layer in load_policy(tmp_path).modules())
    assert has_trained(tmp_path)
    assert 0 <= evaluate_run(tmp_path, episodes=2)["eval_return_mean"] <= 1


@pytest.mark.parametrize(("given", "taken"), [((8, 9, 3), (3, 8, 9)), ((3, 8, 9), (3, 8, 9)), ((40, 50), (1, 40, 50))])
def test_images_come_channels_first(given, taken):
    assert GymBatch(EnvSettings(QUIZ, {"image": given})).reset()["pixels"].shape == (1, *taken)


def test_a_recipe_for_vectors_refuses_images_unless_told_to_flatten(tmp_path, capsys):
    assert run_on("trpo", tmp_path / "run", QUIZ, image=[4, 4, 3]) == 1
    assert "observes images" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
    assert run_on("trpo", tmp_path / "run", QUIZ, "--raw-env", image=[4, 4, 3]) == 0


@pytest.mark.parametrize(("mask", "factors"), [(None, [3, 4]), ("method", [3, 4]), ("observation", [3])])
def test_ppo_learns_multi_discrete_and_masked_actions(mask, factors, tmp_path):
    flags = ["--frames", "1600", "--envs", "8", "--hidden", "16", "--lr", "0.03", "--eval-episodes", "20"]
    assert run_on("ppo", tmp_path, QUIZ, *flags, factors=factors, mask=mask) == 0
    assert read_json(tmp_path / "summary.json")["eval_return_mean"] == 1


@pytest.mark.parametrize("recipe", ["dqn", "ppo-rnd", "trpo", "acktr"])
def test_no_recipe_takes_a_forbidden_action_even_at_random(recipe, tmp_path):
    assert run_on(recipe, tmp_path, QUIZ, mask="info") == 0  # The environment asserts it.
    assert has_trained(tmp_path)


def test_worker_processes_give_the_same_run(tmp_path):
    for name, flags in {"here": [], "workers": ["--env-workers"]}.items():
        assert run_on("ppo", tmp_path / name, QUIZ, *flags, mask="info") == 0
    torch.testing.assert_close(*(load_policy(tmp_path / name).state_dict() for name in ("here", "workers")))


@pytest.mark.parametrize("env", ["tests.recipes.toys:narrow_dial", "torchrl.envs:PendulumEnv"])
def test_a_function_may_return_a_gymnasium_or_a_torchrl_environment(env, tmp_path):
    assert run_on("sac", tmp_path, env, max_episode_steps=5) == 0
    assert has_trained(tmp_path)
    assert np.isfinite(evaluate_run(tmp_path, episodes=2)["eval_return_mean"])


def test_sac_reaches_its_entropy_within_narrow_bounds(tmp_path):
    flags = ["--frames", "500", "--updates-per-frame", "1", "--lr", "0.03", "--alpha", "0.1"]
    assert run_on("sac", tmp_path, "tests.recipes.toys:narrow_dial", *flags) == 0
    assert read_json(tmp_path / "summary.json")["eval_return_mean"] > 0.3  # Of 0.5 at most.
    assert np.loadtxt(tmp_path / "metrics/scalars/alpha/alpha.csv", delimiter=",")[-1, 1] < 0.1


def test_atari_is_preprocessed_and_trains_on_clipped_rewards_but_scores_true_ones():
    pytest.importorskip("ale_py")
    env = GymBatch(EnvSettings("ALE/MsPacman-v5"), clip_rewards=True)
    state, rewards = env.reset(), []
    assert state["pixels"].shape == (1, 4, 84, 84)
    while not env.returns:
        result, state = env.step_and_maybe_reset(env.rand_action(state))
        rewards.append(result["next", "reward"].item())
    assert set(rewards) == {0, 1}
    assert env.returns[0] >= 10 * sum(rewards)  # The least that the game pays is 10.


@pytest.mark.parametrize("game", ["Pong", "Backgammon"])  # The second has no action that does nothing.
def test_an_atari_time_limit_counts_the_agents_steps(game):
    pytest.importorskip("ale_py")
    env = GymBatch(EnvSettings(f"ALE/{game}-v5", {"max_episode_steps": 40}))
    assert env.rollout(100).shape == (1, 40)


@pytest.mark.parametrize(
    ("recipe", "env", "package"),
    [("ppo", "MiniGrid-DoorKey-5x5-v0", "minigrid"), ("sac", "dm_control/cartpole-swingup-v0", "shimmy")],
)
def test_other_families_go_by_their_plain_ids(recipe, env, package, tmp_path):
    pytest.importorskip(package)
    assert run_on(recipe, tmp_path, env) == 0
    assert has_trained(tmp_path)


def test_a_missing_family_names_its_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    assert run_on("ppo", tmp_path, "MiniGrid-DoorKey-5x5-v0") == 1
    assert "'minigrid' extra" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "words"),
    [("reward", "reward that is not finite at step 1"), ("observation", "observation that"), ("raises", "has gone")],
)
def test_a_failing_environment_leaves_a_checkpoint_that_resumes(fault, words, tmp_path, capsys):
    assert run_on("dqn", tmp_path, QUIZ, "--frames", "100", fault=fault) == 1
    assert words in capsys.readouterr().err
    stored = read_tensors(tmp_path / "checkpoint.pt")
    assert stored["frames"] == 60
    assert all(x.isfinite().all() for x in TensorDict(stored["ranks"][0]["buffer"]["rows"]).values(True, True))
    assert main(["train", "dqn", "--resume", "--out", str(tmp_path)]) == 0


def test_an_episode_that_never_ends_has_no_score_until_its_steps_are_given(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("rlloss.training.evaluation.LONGEST_EPISODE", 7)
    env = named(monkeypatch, lambda: gymnasium.wrappers.TransformReward(Dial(), lambda _: 1.0))
    assert run_on("ppo", tmp_path, env) == 1
    assert "--eval-steps" in capsys.readouterr().err
    assert not (tmp_path / "summary.json").exists()
    assert main(["train", "ppo", "--resume", "--out", str(tmp_path), "--eval-steps", "9"]) == 0
    assert read_json(tmp_path / "summary.json")["eval_return_mean"] == 9
    assert [evaluate_run(tmp_path, episodes=1, eval_steps=x)["eval_return_mean"] for x in (None, 4)] == [9, 4]
    assert run_on("ppo", tmp_path / "limited", env, max_episode_steps=12) == 0
    assert read_json(tmp_path / "limited/summary.json")["eval_return_mean"] == 12


def test_other_action_bounds_are_refused(tmp_path, capsys):
    gymnasium.register("WideDial-v0", "tests.recipes.toys:Dial", kwargs={"dtype": "float32"}, max_episode_steps=5)
    assert run_on("sac", tmp_path, "tests.recipes.toys:narrow_dial") == 0
    assert main(["evaluate", str(tmp_path), "--env", "WideDial-v0"]) == 1
    assert "high=(5.0,)" in capsys.readouterr().err
