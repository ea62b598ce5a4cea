"""Run each block of Python on a page, after the blocks above it, with the names that its page takes for given."""

import re
import sys
import types

import torch
import torchrl.objectives
from tensordict.nn import TensorDictModule, TensorDictSequential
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
from rlloss.training.functions import pendulum_reward

BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
IMPORTED = [torch, rlloss, TensorDictModule, LazyTensorStorage, ReplayBuffer, Compose, InitTracker, TransformedEnv]
IMPORTED += [MultiStepTransform, MLP, QValueActor, SoftUpdate, TargetNetUpdaterHook, Trainer, GaussianDynamics]
IMPORTED += [nn, Collector, TensorDictReplayBuffer, TensorDictSequential, ValueOperator]
IMPORTED += [MixedReplayBuffer, ModelRollout, ModelUncertainty, UncertaintyPenalty]
QUICKER = {
    "LazyTensorStorage(50_000), batch_size=256": "LazyTensorStorage(16), batch_size=2",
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
    names |= dict.fromkeys(("steps", "epochs", "updates"), 2) | {x.__name__.rpartition(".")[2]: x for x in IMPORTED}
    match page:
        case "odd-input":
            names["update"] = rlloss.Update(loss, names["optimizer"])
        case "constraints":
            cost = batch["action"].abs()
            batch["next"].update({"cost": cost, "episode_cost": cost.cumsum(0)})
            batch["next", "done"][-1] = batch["next", "truncated"][-1] = True
            names |= {"collector": [batch[None].clone()], "buffer": types.SimpleNamespace(sample=batch.clone)}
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


def run_page(page, text, request):
    monkeypatch, folder = request.getfixturevalue("monkeypatch"), request.getfixturevalue("tmp_path")
    monkeypatch.chdir(folder)
    monkeypatch.setitem(sys.modules, "manual", types.ModuleType("manual"))
    names = vars(sys.modules["manual"])
    names |= {} if page in ("start", "testing") else given(page)
    for block in BLOCK.findall(text):
        if "cudagraphs=True" in block:  # tests/cuda runs the same call.
            continue
        for slow, quick in QUICKER.items():
            block = block.replace(slow, quick)
        if "DistributedDataParallel" in block:
            torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=0, world_size=1)
            request.addfinalizer(torch.distributed.destroy_process_group)
        given_again(block, names)
        exec(block, names)
    if page == "testing":
        names["test_my_loss"]()
    else:
        assert all(x.isfinite().all() for x in names["loss"].parameters()) if "loss" in names else "policy" in names


def run_readme(text, monkeypatch):
    monkeypatch.setitem(sys.modules, "readme", types.ModuleType("readme"))  # Pickling looks a class up by its module.
    names = vars(sys.modules["readme"])
    for block in BLOCK.findall(text):
        exec(block.replace("compile=True)", "compile='replay')"), names)
    assert set(names["out"].keys()) >= {"loss_sac_qvalue", "loss_sac_actor", "loss_sac_alpha", "loss_penalty"}
    names["test_gradients"]()
