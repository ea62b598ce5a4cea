"""The networks see actions between -1 and 1, and all that a user gets back is in the environment's units."""

import json
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type

from rlloss.cli import main
from rlloss.recipes import evaluate, evaluate_run, export_run, load_policy
from rlloss.training import EnvSettings, GymBatch, load_function
from rlloss.training.files import read_json, read_tensors
from tests.compatibility.runs import TINY_RUNS, has_trained, tiny_run, weights
from tests.recipes.toys import Echo, named

LEVER = "tests.recipes.toys:Lever-v0"
BOUNDS = [(-1.0, 1.0), (-0.02, 0.02), (100.0, 600.0)]
# Impala's workers make each run another.
REPEATABLE = [x for x, flags in TINY_RUNS.items() if x not in ("dqn", "impala", "grpo")]


def in_units(action, low, high):
    return low + (action + 1) / 2 * (high - low)


def train(recipe, folder, low, high, flags="", rows=60):
    arguments = [*tiny_run(recipe, folder), "--env", LEVER, "--env-kwargs", json.dumps({"low": low, "high": high})]
    if "--data" in arguments:
        place, action = np.random.default_rng(0).uniform(-1, 1, (2, rows, 1)) * [[[0.6]], [[1.0]]]
        columns = {"observations": place, "next_observations": np.roll(place, -1, 0), "rewards": -abs(action - place)}
        ends = np.arange(rows) % 5 == 4
        np.savez(
            arguments[arguments.index("--data") + 1], actions=in_units(action, low, high), terminals=ends, **columns
        )
    assert main([*arguments, *flags.split()]) == 0
    return read_json(folder / "summary.json")["eval_return_mean"]


def mode(policy, **entries):
    torch.manual_seed(0)  # A planner draws even without exploration.
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return policy(TensorDict(entries, [3]).set("is_init", torch.ones(3, 1, dtype=torch.bool)))


@pytest.mark.parametrize(
    "recipe", [x if x in ("sac", "ppo", "iql") else pytest.param(x, marks=pytest.mark.slow) for x in REPEATABLE]
)
def test_a_seed_gives_the_same_run_in_any_unit(recipe, tmp_path):
    # Conjugate gradients magnify rounding, so trpo gets units that scale without any.
    units = [BOUNDS[0], (-1 / 64, 1 / 64), (-512.0, 512.0)] if recipe == "trpo" else BOUNDS
    scores = [train(recipe, tmp_path / str(i), *bounds) for i, bounds in enumerate(units)]
    assert has_trained(tmp_path / "0")
    places = torch.tensor([[-0.5], [0.0], [0.5]])
    plain = mode(load_policy(tmp_path / "0"), observation=places)["action"]
    for i, (low, high) in enumerate(units[1:], 1):
        assert_close(weights(tmp_path / str(i)), weights(tmp_path / "0"), rtol=0, atol=1e-4)
        assert scores[i] == pytest.approx(scores[0], abs=1e-3)
        action = mode(load_policy(tmp_path / str(i)), observation=places)["action"]
        assert_close(action, in_units(plain, low, high), rtol=0, atol=1e-3 * (high - low))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "bounds", "flags"),
    [
        ("sac", BOUNDS[1], "--frames 700 --updates-per-frame 1 --lr 0.01 --alpha 0.1 --gamma 0 --batch-size 64"),
        ("td3", BOUNDS[2], "--frames 700 --updates-per-frame 1 --lr 0.003 --gamma 0 --batch-size 64"),
        ("impala", BOUNDS[2], "--frames 24000 --envs 32 --steps 5 --lr 0.02 --gamma 0"),
        ("iql", BOUNDS[1], "--frames 400 --lr 0.01 --gamma 0 --batch-size 64 --return-range 20"),
    ],
)
def test_a_recipe_learns_in_small_and_in_large_units(recipe, bounds, flags, tmp_path):
    """The best fixed action earns -1.5."""
    assert train(recipe, tmp_path / "run", *bounds, f"--hidden 32 --eval-episodes 20 {flags}", rows=2000) > -0.5


def test_without_an_environment_a_logs_extremes_are_the_bounds(tmp_path):
    for name, bounds in {"a": BOUNDS[0], "b": BOUNDS[2]}.items():
        train("offline-sac", tmp_path / name, *bounds, "--env= --env-kwargs {}", rows=200)
    assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=1e-4)
    logged = np.load(tmp_path / "b-log.npz")["actions"]
    assert np.ravel(read_tensors(tmp_path / "b/policy.pt")["spaces"]["units"]) == pytest.approx(
        [logged.min(), logged.max()]
    )


def test_only_bounded_elements_are_scaled(monkeypatch):
    low, high = np.float32([100, -np.inf, -1e10, -3e38]), np.float32([600, 5, 1e10, 3e38])
    name = named(monkeypatch, lambda: Echo(actions=Box(low, high)))
    env = GymBatch(EnvSettings(name, scale_actions=True))
    assert (env.spaces.low, env.spaces.high) == ((-1, *low[1:]), (1, *high[1:]))
    step = env.step(env.reset().set("action", torch.tensor([[0.5, 7.0, 20.0, -3.0]])))
    assert step["next", "reward"] == 475 + 5 + 20 - 3


def test_a_reward_function_gets_the_environments_units():
    spaces = GymBatch(EnvSettings(LEVER, {"low": 100.0, "high": 600.0}, scale_actions=True)).spaces
    reward = load_function("reward", lambda _, action, __: action[..., 0], spaces, torch.device("cpu"))
    action = torch.tensor([[0.5]], requires_grad=True)
    reward(None, action, None).backward()
    assert (reward(None, action, None), action.grad) == (475, 250)


def test_a_loaded_policys_log_probability_is_a_density_in_the_environments_units(tmp_path):
    train("sac", tmp_path, 100.0, 600.0)
    policy, state = load_policy(tmp_path), TensorDict(observation=torch.zeros(5, 1), batch_size=[5])
    out = policy(state.clone())
    inner = policy.policy.get_dist(state).log_prob((out["action"] - 350) / 250)
    assert_close(out["action_log_prob"], inner - math.log(250), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "space",
    [
        Box(100, 600, (2,)),
        Discrete(3, start=10),
        pytest.param(Box(-3, 7, (1,), np.int64), marks=pytest.mark.slow),
        pytest.param(MultiDiscrete([2, 3], start=[-1, 5]), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_logged_loaded_or_exported_action_is_the_one_that_is_executed(space, tmp_path, monkeypatch):
    env = named(monkeypatch, lambda: Echo(actions=space))
    assert main([*tiny_run("ppo", tmp_path), "--env", env, "--save-log", "--log-std", "1"]) == 0
    log = np.load(tmp_path / "experience.npz")
    assert_close(log["actions"].reshape(60, -1).sum(1).astype("f"), log["rewards"])  # It pays what it executes.

    policy, observation = load_policy(tmp_path), torch.tensor([[-1.0], [0.0], [1.0]])
    for action in policy(TensorDict(observation=torch.zeros(50, 1), batch_size=[50]))["action"].detach().numpy():
        assert space.contains(action.astype(space.dtype)) and np.all(action == action.astype(space.dtype))
    export_run(tmp_path, tmp_path / "policy.pt2")
    (exported,) = torch.export.load(tmp_path / "policy.pt2").module()(observation)
    assert_close(exported, mode(policy, observation=observation)["action"])
    assert evaluate(policy, env, 2)["eval_return_mean"] == evaluate_run(tmp_path, episodes=2)["eval_return_mean"]


def test_an_action_that_cannot_vary_is_refused_in_one_line(tmp_path, capsys):
    assert main([*tiny_run("sac", tmp_path), "--env", LEVER, "--env-kwargs", '{"low": 5, "high": 5}']) == 1
    assert "Element 0 of the action has no room between its bounds: low is 5 and high is 5" in capsys.readouterr().err
