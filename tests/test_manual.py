"""Every block of Python in the manual runs, after the blocks above it, with the names that its page takes for given."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch
import torchrl.objectives
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import Compose, GymEnv, InitTracker, TransformedEnv
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import MLP, QValueActor, ValueOperator
from torchrl.objectives import SoftUpdate
from torchrl.trainers import TargetNetUpdaterHook, Trainer

import rlloss
from rlloss.data import MixedReplayBuffer, ModelRollout, ModelUncertainty, UncertaintyPenalty
from rlloss.modules import DeterministicActor, GaussianDynamics, TanhGaussianActor
from rlloss.recipes._shared.catalog import recipe_module
from rlloss.recipes.cli import main
from rlloss.training.functions import pendulum_reward
from tests import scores

BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
# The examples of testing.md have a test of their own, which compares what they print.
PAGES = [
    p
    for p in sorted(Path(__file__).parents[1].glob("docs/*.md"))
    if BLOCK.search(p.read_text()) and p.stem != "testing"
]
IMPORTED = [torch, rlloss, TensorDictModule, LazyTensorStorage, ReplayBuffer, Compose, InitTracker, TransformedEnv]
IMPORTED += [MultiStepTransform, MLP, QValueActor, SoftUpdate, TargetNetUpdaterHook, Trainer, GaussianDynamics]
IMPORTED += [MixedReplayBuffer, ModelRollout, ModelUncertainty, UncertaintyPenalty]
QUICKER = {
    "total_frames=6000": "total_frames=20",
    "total_frames=100_000": "total_frames=16",
    "frames=20_000": "frames=2048, epochs=1, eval_episodes=1",
    "n_trials=20": "n_trials=2",
    "range(80)": "range(2)",
    "env.rollout(1000": "env.rollout(10",
    "compile=True)": "compile='replay')",
    "fullgraph=True": "backend='eager'",
}


def value():
    return ValueOperator(MLP(3, 1, num_cells=[8]))


def given(page):
    env = GymEnv("Pendulum-v1")
    actor = TanhGaussianActor(MLP(3, 2, num_cells=[8]), env.action_spec)
    with torch.no_grad():
        batch = env.rollout(16, actor)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(16), batch_size=8)
    buffer.extend(batch)
    q1, q2 = (ValueOperator(MLP(4, 1, num_cells=[8]), ["observation", "action"]) for _ in range(2))
    critics = rlloss.Ensemble([q1, q2])
    loss = rlloss.SACLoss(actor, critics, target_entropy=-1.0)
    names = {name: value() for name in ("value", "task_value", "bonus_value", "cost_value")}
    names |= {"env": env, "actor": actor, "batch": batch, "buffer": buffer, "q1": q1, "q2": q2, "critics": critics}
    names |= {"loss": loss, "optimizer": torch.optim.Adam(loss.trained_parameters()), "action_spec": env.action_spec}
    names |= {"collector": [batch[None].clone()], "observation_size": 3, "state_size": 3, "action_size": 1}
    names |= dict.fromkeys(("steps", "epochs", "updates"), 2) | {x.__name__: x for x in IMPORTED}
    match page:
        case "odd-input":
            names["update"] = rlloss.Update(loss, names["optimizer"])
        case "curiosity":
            names |= {"predictor": nn.Linear(3, 4), "target": nn.Linear(3, 4)}
        case "dreamer":
            names["buffer"] = types.SimpleNamespace(sample=lambda: batch.reshape(2, 8))
        case "from-torchrl":
            theirs = {"their_ppo": torchrl.objectives.ClipPPOLoss(actor, value())}
            theirs["their_sac"] = torchrl.objectives.SACLoss(actor, q1, target_entropy=-1.0)
            collector = Collector(env, actor, frames_per_batch=8)
            options = {"total_frames": 8, "frame_skip": 1, "optim_steps_per_batch": 1, "optimizer": names["optimizer"]}
            names |= theirs | {"trainer": Trainer(collector=collector, loss_module=loss, **options)}
        case "offline":
            names |= {"training_rows": batch, "held_out_rows": batch, "real": ReplayBuffer(storage=buffer.storage)}
        case "offline-model-free":
            names["q"] = TensorDictModule(nn.Linear(3, 2), ["observation"], ["action_value"])
        case "value-based":
            names |= {"env": GymEnv("CartPole-v1"), "observation_size": 4, "actions": 2}
        case "svg":
            names |= {"first_transitions": batch, "reward": pendulum_reward}
        case "scaling":
            loss, rollout = rlloss.PPOLoss(actor, names["value"]), rlloss.GAE(names["value"])(batch.clone())
            curiosity = rlloss.IntrinsicReward(rlloss.RNDLoss(nn.Linear(3, 4), nn.Linear(3, 4)))
            names |= {"loss": loss, "batch": rollout, "rollout": rollout, "intrinsic_reward": curiosity}
            optimizer = torch.optim.Adam(loss.trained_parameters())
            names |= {"optimizer": optimizer, "update": rlloss.Update(loss, optimizer)}
            names |= {"trpo": rlloss.optim.TRPO(actor.parameters()), "surrogate": rlloss.TrustRegionLoss(actor)}
    return names


def given_again(block, names):
    """What a later example takes for given, in place of an earlier one's."""
    if "TD3Loss" in block:
        names["actor"] = DeterministicActor(nn.Linear(3, 1), names["action_spec"])
        names |= {
            f"{n}_optimizer": torch.optim.Adam(names[key].parameters())
            for n, key in (("actor", "actor"), ("critic", "critics"))
        }
    if "Trainer(" in block:
        names["collector"] = Collector(names["env"], names["actor"], frames_per_batch=8)


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "manual", types.ModuleType("manual"))
    names = vars(sys.modules["manual"])
    names |= {} if page.stem == "start" else given(page.stem)
    for block in BLOCK.findall(page.read_text()):
        if "cudagraphs=True" in block:  # tests/cuda runs the same call.
            continue
        for slow, quick in QUICKER.items():
            block = block.replace(slow, quick)
        if "DistributedDataParallel" in block:
            request.getfixturevalue("process_group")
        given_again(block, names)
        exec(block, names)
    assert all(x.isfinite().all() for x in names["loss"].parameters()) if "loss" in names else "policy" in names


@pytest.mark.parametrize("command", scores.rows())
def test_a_command_on_the_page_of_scores_is_valid(command, monkeypatch):
    name, *flags = scores.arguments(command)
    monkeypatch.setattr(
        recipe_module(name), "train", lambda config: config.check() or {"eval_episodes": 0, "wall_seconds": 0}
    )
    assert main(["train", name, *flags]) == 0
