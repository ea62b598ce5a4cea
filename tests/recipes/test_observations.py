"""Dictionaries, stacks of frames, images beside vectors, and final observations."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type

from rlloss.cli import main
from rlloss.recipes import evaluate_run, export_run, load_policy
from rlloss.training import EnvSettings, GymBatch
from rlloss.training.files import read_json
from tests.compatibility.runs import has_trained, tiny_run
from tests.recipes.toys import Echo, Quiz, named

PARTS = [
    ("speed", Box(-1, 1, (2, 2))),
    ("observation", Box(-1, 1, (1,))),
    ("gear", Discrete(3, start=1)),
    ("arm", Dict(grip=MultiDiscrete([2, 3]), pair=Tuple([Box(0, 1, ()), Box(0, 1, (2,))]))),
]


def by_name(sample):
    arm = sample["arm"]
    entries = {"arm.pair.1": arm["pair"][1], "arm.pair.0": arm["pair"][0], "arm.grip": arm["grip"]}
    entries |= {name: sample[name] for name in ("gear", "observation", "speed")}
    return {name: torch.as_tensor(np.array([x, x])) for name, x in entries.items()}


@pytest.mark.parametrize("suffix", [None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("pt2", "onnx"))])
def test_a_policy_takes_a_dictionarys_entries_by_name(suffix, tmp_path, monkeypatch):
    space = Dict(PARTS, seed=0)
    assert main([*tiny_run("td3", tmp_path), "--env", named(monkeypatch, lambda: Echo(space)), "--hidden", "32"]) == 0
    policy, sample = load_policy(tmp_path), space.sample()
    flat = torch.as_tensor(gymnasium.spaces.flatten(space, sample)).float().expand(2, -1)
    expected, entries = policy(TensorDict(observation=flat, batch_size=[2]))["action"], by_name(sample)
    if suffix is None:
        out = policy(TensorDict(entries, [2]).unflatten_keys("."))
        assert_close(out["observation"], entries["observation"])
        found = out["action"]
    else:
        path = tmp_path / f"policy.{suffix}"
        assert set(export_run(tmp_path, path)) == set(entries)
    if suffix == "pt2":
        (found,) = torch.export.load(path).module()(entries)
    if suffix == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        found = torch.from_numpy(session.run(None, {name: x.numpy() for name, x in entries.items()})[0])
    assert_close(found, expected)


def test_an_environment_with_its_entries_in_another_order_is_refused(tmp_path, monkeypatch, capsys):
    parts = [("b", Box(0, 1, (1,))), ("a", Box(0, 1, (1,)))]
    assert main([*tiny_run("sac", tmp_path), "--env", named(monkeypatch, lambda: Echo(Dict(parts)))]) == 0
    parts.reverse()
    assert main(["evaluate", str(tmp_path)]) == 1
    assert "observes ['b', 'a'], in that order" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_an_environment_that_resets_itself_gives_its_final_observation(key, monkeypatch):
    class SelfResetting(Echo):
        def reset(self, **options):
            self.steps = 0
            return np.float32([0]), {}

        def step(self, action):
            self.steps += 1
            if self.steps < 3:
                return np.float32([self.steps]), 0.0, False, False, {}
            return self.reset()[0], 0.0, False, True, {key: np.float32([3])}

    rollout = GymBatch(EnvSettings(named(monkeypatch, SelfResetting))).rollout(5, break_when_any_done=False)
    assert rollout["observation"].flatten().tolist() == [0, 1, 2, 0, 1]
    assert rollout["next", "observation"].flatten().tolist() == [1, 2, 3, 1, 2]


@pytest.mark.parametrize("frame", [(8, 9, 3), (3, 8, 9)])
def test_stacked_colour_frames_are_one_image_with_the_newest_last(frame, monkeypatch):
    name = named(monkeypatch, lambda: Echo(Box(0, 255, (4, *frame), np.uint8)))
    stack, image = (EnvSettings(name, frame_stacks=x).make().reset(seed=0)[0] for x in (False, True))
    assert image.shape == (12, 8, 9)
    assert np.array_equal(image[-3:], stack[-1] if frame[0] == 3 else stack[-1].transpose(2, 0, 1))


@pytest.mark.parametrize("recipe", ["ppo", pytest.param("dreamer-v3", marks=pytest.mark.slow)])
def test_stacked_colour_frames_go_to_convolutions(recipe, tmp_path, monkeypatch):
    env = named(monkeypatch, lambda: gymnasium.wrappers.FrameStackObservation(Quiz(image=(8, 8, 3)), 4))
    assert main([*tiny_run(recipe, tmp_path), "--env", env]) == 0
    assert any(isinstance(layer, nn.Conv2d) for layer in load_policy(tmp_path).modules())


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("ppo", "--frames 1600 --envs 16 --epochs 10"),
        pytest.param("dqn", "--frames 600 --batch-size 32 --n-steps 1", marks=pytest.mark.slow),
        pytest.param("impala", "--frames 6400 --envs 16 --lr 0.001", marks=pytest.mark.slow),
    ],
)
def test_a_recipe_learns_from_an_image_and_the_vector_beside_it(recipe, flags, tmp_path):
    env = "tests.recipes.toys:TwoClues"
    assert main([*tiny_run(recipe, tmp_path), "--env", env, "--eval-episodes", "30", *flags.split()]) == 0
    assert has_trained(tmp_path)
    assert read_json(tmp_path / "summary.json")["eval_return_mean"] == 1  # Either clue alone earns 0.5.
    assert evaluate_run(tmp_path, episodes=8)["eval_return_mean"] == 1
    pixels, dial = torch.full((2, 3, 6, 6), 255, dtype=torch.uint8), torch.tensor([[0.0], [1.0]])
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert load_policy(tmp_path)(TensorDict(pixels=pixels, dial=dial, batch_size=[2]))["action"].tolist() == [1, 3]
    if recipe == "dqn":
        export_run(tmp_path, tmp_path / "policy.pt2")
        exported = torch.export.load(tmp_path / "policy.pt2").module()
        assert exported({"pixels": pixels, "dial": dial})[0].tolist() == [1, 3]


def test_a_recipe_that_would_ignore_the_vector_refuses_it(tmp_path, capsys):
    assert main([*tiny_run("ppo-rnd", tmp_path), "--env", "tests.recipes.toys:TwoClues"]) == 1
    assert "does not take both" in capsys.readouterr().err
