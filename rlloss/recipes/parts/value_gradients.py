"""The settings and networks that the value-gradient recipes share, and the loop of the one-step ones."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import ValueOperator

import rlloss
from rlloss.dynamics.transitions import TransitionFunction
from rlloss.modules import GaussianDynamics, TanhGaussianActor
from rlloss.training.config import WarmupConfig
from rlloss.training.envs.gym_batch import Spaces
from rlloss.training.functions import FunctionSetting, load_function, pendulum_reward
from rlloss.training.limits import Capacity, Ceiling, Copies, Count, Rows, Share, Widths, training_bytes
from rlloss.training.networks import mlp
from rlloss.training.off_policy import TRANSITION, draw_stacks, due_updates, make_buffer
from rlloss.training.run import Run

__all__ = [
    "OneStepConfig",
    "SaturationPenalty",
    "ValueGradientConfig",
    "is_warming_up",
    "make_model",
    "make_policy",
    "make_value",
    "train_one_step",
    "transitions",
]

REWARDS = {"Pendulum-v1": pendulum_reward}


@dataclass(kw_only=True)
class ValueGradientConfig(WarmupConfig):
    frames: int = 30_000
    """How many frames to train on, over all processes. A frame is --action-repeat steps of an environment."""
    warmup_frames: int = 1000
    """Frames of the untrained policy before learning starts. They set the model's standardisation."""
    reward: FunctionSetting = ""
    """A differentiable reward(state, action, next_state), as module:function, or 'model' to learn one. By default
    Pendulum-v1 without --action-repeat has its true reward, and every other environment a learned one."""
    buffer_size: Capacity = 1_000_000
    """How many transitions the replay buffer keeps."""
    batch_size: Rows = 256
    """Replayed transitions in each update."""
    hidden: Widths = (64, 64)
    """The widths of the hidden layers of the actor and the value."""
    model_hidden: Widths = (64, 64)
    """The widths of the model's hidden layers."""
    members: Count = 1
    """How many models there are. The actor follows the mean of their gradients."""
    noise: float = 0.5
    """The policy's fixed standard deviation, before the tanh; 0 learns it."""
    lr: float = 1e-3
    """Adam's learning rate."""
    gamma: Share = 0.99
    """The discount factor."""
    tau: Share = 0.02
    """The step size of the target value network's soft (Polyak) update."""
    max_ratio: Ceiling = 5.0
    """The clip of the importance ratios."""
    kl_coeff: float = 0.0
    """The initial weight of the adaptive KL penalty; 0 is off."""
    kl_target: float = 0.01
    """The KL divergence that the penalty aims for in a round of updates."""

    may_be_zero: ClassVar[tuple[str, ...]] = ("gamma", "kl_coeff", "noise")

    def least_memory(self) -> int:
        return sum(
            training_bytes(x, self.batch_size, n) for x, n in [(self.hidden, 2), (self.model_hidden, self.members)]
        )


@dataclass(kw_only=True)
class OneStepConfig(ValueGradientConfig):
    envs: Copies = 4
    """Parallel environments in each process."""
    steps: Rows = 25
    """Steps of each environment between rounds of updates."""
    updates_per_frame: float = 0.5
    """Gradient updates for each frame that a process collects (the update-to-data ratio)."""


class FixedNoise(nn.Module):
    """Appends a constant log standard deviation to each mean.

    With no entropy term a learned one collapses, which ends exploration and sends every ratio to 0 or to its clip.
    """

    def __init__(self, deviation: float) -> None:
        super().__init__()
        self.log_std = math.log(deviation)

    def forward(self, mean: Tensor) -> Tensor:
        return torch.cat([mean, torch.full_like(mean, self.log_std)], -1)


class SaturationPenalty(rlloss.Loss):
    """``loss_saturation``: the square of how far the policy's mean, before the tanh, lies beyond 2.

    With no entropy term nothing else stops an early, wrong value from pushing it to where the tanh has no gradient.
    """

    def __init__(self, actor: nn.Module) -> None:
        super().__init__()
        self.actor = actor

    def terms(self, ctx: rlloss.Context) -> dict[str, Tensor]:
        dist: Any = ctx.dist(self.actor)
        return {"loss_saturation": (dist.loc.abs() - 2).relu().square().sum(-1)}

    def trains(self) -> dict[str, list[nn.Module]]:
        return {"loss_saturation": [self.actor]}


def make_policy(config: ValueGradientConfig, spaces: Spaces) -> nn.Module:
    network = mlp(spaces.observation_size, config.hidden, (1 if config.noise else 2) * spaces.action_size)
    return TanhGaussianActor(network.append(FixedNoise(config.noise)) if config.noise else network, spaces.action_spec)


def make_value(run: Run, config: ValueGradientConfig) -> nn.Module:
    # Smooth units, since the actor learns from this network's gradient for its input.
    return ValueOperator(mlp(run.spaces.observation_size, config.hidden, 1, nn.SiLU)).to(run.device)


def make_model(run: Run, config: ValueGradientConfig) -> tuple[GaussianDynamics, TransitionFunction | None]:
    """The model, and the reward function or ``None`` if the model has a head for it."""
    setting = (
        ""
        if config.reward == "model"
        else config.reward or (REWARDS.get(config.env, "") if config.action_repeat == 1 else "")
    )
    reward = load_function("reward", setting, run.spaces, run.device, differentiable=True)
    sizes, members = (run.spaces.observation_size, run.spaces.action_size), config.members
    model = GaussianDynamics(*sizes, members=members, elites=members, hidden=config.model_hidden, reward=reward is None)
    return model.to(run.device), reward


def is_warming_up(run: Run, config: Any) -> bool:
    """Whether the latest batch began within the warm-up."""
    return run.frames - config.envs * config.steps * run.processes.count <= config.warmup_frames


def transitions(rollout: TensorDictBase) -> TensorDictBase:
    return rollout.select(*TRANSITION, "action_log_prob").reshape(-1)


def train_one_step(run: Run, config: OneStepConfig, env: Any, **softness: Any) -> dict[str, Any]:
    """SVG(1). ``softness`` holds :class:`~rlloss.SVGLoss`'s ``temperature`` and ``target_entropy``."""
    actor, value = make_policy(config, run.spaces).to(run.device), make_value(run, config)
    model, reward = make_model(run, config)
    svg = rlloss.SVGLoss(actor, value, model, reward, gamma=config.gamma, max_ratio=config.max_ratio, **softness)
    parts = {name: svg[name] for name in svg}
    if not softness:
        parts["saturation"] = SaturationPenalty(actor)
    if config.kl_coeff:
        parts["kl"] = rlloss.AdaptiveKLLoss(actor, target=config.kl_target, coeff=config.kl_coeff, snapshot=True)
    loss = rlloss.Compose(parts)
    groups = {name: loss[name].trained_parameters() for name in ("model", "value", "actor", "alpha") if name in loss}
    optimizer = run.adam(groups, config.lr)
    buffer = make_buffer(run, config)
    run.track(loss=loss, optimizer=optimizer, buffer=buffer)
    update = run.update(loss, optimizer, tau=config.tau, max_grad_norm=math.inf)

    for rollout in run.collect(env, actor, config.steps):
        buffer.extend(transitions(rollout))
        if is_warming_up(run, config):
            model.standardize(buffer[:])
        updates = due_updates(run, config)
        for batches in draw_stacks(buffer, len(updates)):
            update.many(batches)
        if updates and config.kl_coeff:
            loss["kl"].adapt(buffer.sample())
        if updates and run.logging:
            run.record(loss.diagnostics(buffer.sample()))
    return run.finish(actor)
