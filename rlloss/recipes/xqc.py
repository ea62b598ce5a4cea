"""XQC: soft actor-critic with batch normalisation, weights of unit length and categorical critics."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import rlloss
from rlloss.modules import InEvalMode, RunningMoments, TanhGaussianActor
from rlloss.optim import unit_rows
from rlloss.training import (
    TRANSITION,
    OffPolicyConfig,
    Run,
    RunError,
    Spaces,
    Width,
    Widths,
    draw_stacks,
    due_updates,
    make_buffer,
    scale_rewards,
)

__all__ = ["Config", "train"]

# About a thirtieth of the paper's arithmetic for each frame, for a CPU.
_SMALL = {"hidden": (128, 128), "critic_hidden": (128, 128, 128), "updates_per_frame": 1.0, "lr": 1e-3, "tau": 0.01}


@dataclass(kw_only=True)
class Config(OffPolicyConfig):
    warmup_frames: int = 5000
    """Frames of random actions before learning starts."""
    updates_per_frame: float = 2.0
    """Gradient updates for each frame that a process collects (the update-to-data ratio)."""
    hidden: Widths = (256, 256, 256, 256)
    """The widths of the actor's hidden layers."""
    critic_hidden: Widths = (512, 512, 512, 512)
    """The widths of the critics' hidden layers."""
    lr: float = 3e-4
    """Adam's learning rate."""
    atoms: Width = 101
    """How many atoms each critic's distribution of returns has."""
    max_value: float = 5.0
    """The largest of them, in standard deviations of the discounted return. The smallest is its negative."""
    policy_delay: int = 3
    """The actor and the temperature are trained once in this many updates."""
    alpha: float = 0.01
    """The initial value of the learned entropy temperature."""

    presets: ClassVar = {
        "mujoco": {"gamma": 0.995},
        "dmc": {"action_repeat": 2},
        "mujoco-small": {**_SMALL, "gamma": 0.995},
        "dmc-small": {**_SMALL, "action_repeat": 2},
        "pendulum": {
            "frames": 6000,
            "warmup_frames": 1000,
            "updates_per_frame": 1.0,
            "hidden": (64, 64),
            "critic_hidden": (64, 64),
            "batch_size": 128,
            "lr": 3e-3,
            "gamma": 0.98,
            "tau": 0.02,
        },
    }

    def check(self) -> None:
        super().check()
        if min(self.atoms, self.batch_size) < 2:
            raise RunError("xqc needs --atoms and --batch-size of at least 2.")


class NormalizedMLP(nn.Module):
    """Batch normalisation of the inputs, and after each hidden linear layer."""

    def __init__(self, inputs: int, hidden: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        sizes = [inputs, *hidden]
        self.layers = nn.Sequential(first := nn.BatchNorm1d(inputs, 1e-3, 0.01))
        # The next normalisation undoes this shift, so its gradient is only rounding, which Adam would follow.
        first.bias.requires_grad_(False)
        for before, after in itertools.pairwise(sizes):
            self.layers.extend([nn.Linear(before, after, bias=False), nn.BatchNorm1d(after, 1e-3, 0.01), nn.ReLU()])
        self.layers.append(nn.Linear(sizes[-1], outputs))
        unit_rows(self)()

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, -1)
        return self.layers(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    network = NormalizedMLP(spaces.observation_size, config.hidden, 2 * spaces.action_size)
    return TanhGaussianActor(network, spaces.action_spec)


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("xqc", config) as run:
        env = run.make_env(config.envs, continuous=True)
        actor, size = make_policy(config, run.spaces).to(run.device), run.spaces.action_size
        inputs = run.spaces.observation_size + size
        members = [NormalizedMLP(inputs, config.critic_hidden, config.atoms) for _ in range(config.critics)]
        support = torch.linspace(-config.max_value, config.max_value, config.atoms)
        critics = rlloss.CategoricalCritic(members, support).to(run.device)
        loss = rlloss.XQCLoss(actor, critics, target_entropy=-size / 2, gamma=config.gamma, alpha=config.alpha)
        optimizer = run.adam({name: loss[name].trained_parameters() for name in loss}, config.lr)
        buffer, returns = make_buffer(run, config), RunningMoments().to(run.device)
        run.track(loss=loss, optimizer=optimizer, buffer=buffer, returns=returns)
        run.watch(actor)
        options = {
            "every": dict.fromkeys(["actor", "alpha"], config.policy_delay),
            "after_step": [unit_rows(critics), unit_rows(actor)],
        }
        update = run.update(loss, optimizer, tau=config.tau, max_grad_norm=math.inf, **options)

        for rollout in run.collect(env, InEvalMode(actor), config.steps, random_frames=config.warmup_frames):
            buffer.extend(rollout.select(*TRANSITION).reshape(-1))
            scale_rewards(rollout, returns, config.gamma)  # For its statistics: the buffer keeps the raw rewards.
            updates, scale = due_updates(run, config), returns.std.clamp_min(1e-2).float()
            for batches in draw_stacks(buffer, len(updates)):
                update.many(batches.set(("next", "reward"), batches["next", "reward"] / scale))
            if updates and run.logging:
                run.record({**loss.diagnostics(batches[-1]), "reward_scale": scale})
        return run.finish(actor)
