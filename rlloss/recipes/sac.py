"""Soft actor-critic."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

import rlloss
from rlloss.modules import TanhGaussianActor
from rlloss.training import (
    TRANSITION,
    OffPolicyConfig,
    Run,
    Spaces,
    default_entropy,
    draw_batches,
    due_updates,
    make_buffer,
    make_critics,
    mlp,
)

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(OffPolicyConfig):
    alpha: float = 1.0
    """Where the learned temperature starts."""
    target_entropy: float | None = None
    """What the temperature steers the entropy to, for actions between -1 and 1; by default minus the action's size."""

    signed = ("target_entropy",)
    presets: ClassVar = {
        "pendulum": {
            "frames": 6000,
            "envs": 4,
            "steps": 10,
            "warmup_frames": 400,
            "hidden": (64, 64),
            "batch_size": 128,
            "lr": 3e-3,
            "gamma": 0.98,
            "tau": 0.02,
        },
        "mujoco": {"warmup_frames": 5000, "alpha": 0.2},
    }


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    return TanhGaussianActor(mlp(spaces.observation_size, config.hidden, 2 * spaces.action_size), spaces.action_spec)


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("sac", config) as run:
        env = run.make_env(config.envs, continuous=True)
        actor, critics = make_policy(config, run.spaces).to(run.device), make_critics(run, config)
        entropy = default_entropy(run.spaces) if config.target_entropy is None else config.target_entropy
        loss = rlloss.SACLoss(actor, critics, target_entropy=entropy, gamma=config.gamma, alpha=config.alpha)
        parts = {"critics": "qvalue", "actor": "actor", "alpha": "alpha"}
        optimizer = run.adam({name: loss[part].trained_parameters() for name, part in parts.items()}, config.lr)
        buffer = make_buffer(run, config)
        run.track(loss=loss, optimizer=optimizer, buffer=buffer)
        update = run.update(loss, optimizer, tau=config.tau, max_grad_norm=math.inf)

        for rollout in run.collect(env, actor, config.steps, random_frames=config.warmup_frames):
            buffer.extend(rollout.select(*TRANSITION).reshape(-1))
            updates = due_updates(run, config)
            for batch in draw_batches(buffer, len(updates)):
                update(batch)
            if updates and run.logging:
                run.record(loss.diagnostics(batch))
        return run.finish(actor)
