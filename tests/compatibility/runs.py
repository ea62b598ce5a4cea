"""The smallest run of each recipe."""

from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type

from rlloss.recipes import load_policy
from rlloss.recipes.catalog import recipe_module
from rlloss.training.envs.gym_batch import Spaces
from rlloss.training.files import read_tensors
from tests.language.support import saved_model, saved_weights, write_task

STORED = Path(__file__).parent / "stored"

_OFF_POLICY = "--hidden 4 --warmup-frames 20 --updates-per-frame 0.25 --batch-size 8"
_ON_POLICY = "--hidden 4 --envs 2 --steps 10"
_MODEL = "--hidden 4 --model-hidden 4 --batch-size 8"
_SVG = f"{_MODEL} --envs 1 --steps 20 --warmup-frames 20"
TINY_RUNS = {
    "sac": _OFF_POLICY,
    "td3": _OFF_POLICY,
    "tqc": f"{_OFF_POLICY} --quantiles 3 --drop 1",
    "crossq": f"{_OFF_POLICY} --critic-hidden 4",
    "xqc": f"{_OFF_POLICY} --critic-hidden 4 --atoms 5",
    "mpo": f"{_OFF_POLICY} --samples 3",
    "td-mpc2": f"{_OFF_POLICY} --latent-size 8 --bins 5 --critics 2 --horizon 2 --samples 8 --iterations 1",
    "dqn": f"{_OFF_POLICY} --env CartPole-v1 --envs 2 --steps 10 --n-steps 2",
    "impala": f"{_ON_POLICY} --workers 1",
    "iql": "--hidden 4 --batch-size 8 --frames 10",
    "ppo": f"{_ON_POLICY} --epochs 2",
    "ppo-rnd": f"{_ON_POLICY} --epochs 2 --warmup-frames 20",
    "ppo-vae": f"{_ON_POLICY} --epochs 2 --warmup-frames 20",
    "trpo": f"{_ON_POLICY} --critic-steps 2",
    "acktr": f"{_ON_POLICY} --critic-steps 2",
    "offline-sac": f"{_MODEL} --frames 10 --model-updates 10 --cloning-updates 10 --pretraining-updates 10 "
    "--members 2 --elites 2 --rollouts 5 --horizon 2",
    "svg1": f"{_SVG} --updates-per-frame 0.1",
    "soft-svg": f"{_SVG} --updates-per-frame 0.1",
    "svg-inf": f"{_SVG} --replay-updates 1 --actor-updates 1",
    "dreamer-v3": "--envs 2 --warmup-frames 20 --batch-size 2 --length 3 --horizon 2 --width 4 --belief-size 8 "
    "--groups 2 --classes 2 --bins 5",
    "grpo": "--groups 2 --group-size 5 --max-new-tokens 4 --lr 0.01 --beta 0.1",
}


def tiny_run(recipe, folder):
    """The command's arguments. An offline recipe's log, or a model with its prompts, is written beside the run."""
    flags = f"train {recipe} --env Pendulum-v1 --frames 60 --eval-episodes 1 --no-progress {TINY_RUNS[recipe]}".split()
    if recipe in ("offline-sac", "iql"):
        uniform, log = np.random.default_rng(0).uniform, folder.with_name(f"{folder.name}-log.npz")
        ends = {"terminals": np.zeros(60), "timeouts": np.arange(60) % 10 == 9}
        np.savez(log, observations=uniform(size=(60, 3)), actions=uniform(size=60), rewards=uniform(size=60), **ends)
        flags += ["--data", str(log)]
    if recipe == "grpo":
        model, prompts = write_task(folder.parent)
        flags += ["--env", "", "--model", str(model), "--prompts", str(prompts)]
    return [*flags, "--out", str(folder)]


def act(folder):
    """What the run's saved policy does with one fixed observation."""
    if (folder / "model").exists():
        return saved_model(folder / "model")(torch.tensor([[3, 4]])).logits.detach()
    size = read_tensors(folder / "policy.pt")["spaces"]["observation_shape"][0]
    state = TensorDict(observation=torch.tensor([[0.6, 0.8, -1.0, 0.1]])[:, :size], batch_size=[1])
    policy = load_policy(folder)
    torch.manual_seed(0)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return policy(state.set("is_init", torch.ones(1, 1, dtype=torch.bool)))["action"]


def weights(folder):
    """The parameters of the run's saved policy, as one vector."""
    if (folder / "model").exists():
        return saved_weights(folder / "model")
    return torch.cat([p.detach().flatten() for p in load_policy(folder).parameters()])


def has_trained(folder):
    """Whether the saved policy's parameters differ from those that the run's seed started it with."""
    if (folder / "model").exists():
        return not torch.equal(weights(folder), saved_weights(folder.parent / "start"))
    stored = read_tensors(folder / "policy.pt")
    recipe = recipe_module(stored["recipe"])
    torch.manual_seed(stored["config"]["seed"])
    start = recipe.make_policy(recipe.Config.from_json(stored["config"]), Spaces(**stored["spaces"]))
    return not torch.equal(weights(folder), torch.cat([p.detach().flatten() for p in start.parameters()]))


def stored_runs():
    """``{file: recipe}``. A recipe's later files are named RECIPE.2.zip and so on."""
    return {path.name: path.name.partition(".")[0] for path in sorted((STORED / "runs").glob("*.zip"))}
