"""Proximal policy optimisation."""

from dataclasses import dataclass
from typing import Any, ClassVar

import rlloss
from rlloss.modules import RunningMoments
from rlloss.training import (
    Ceiling,
    Copies,
    Rows,
    Run,
    RunConfig,
    Share,
    Widths,
    in_groups,
    make_policy,
    make_value,
    minibatches,
    scale_rewards,
)

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(RunConfig):
    envs: Copies = 16
    """Parallel environments in each process."""
    steps: Rows = 128
    """Steps of each environment in a rollout."""
    epochs: int = 10
    """Passes over each rollout."""
    batch_size: Rows = 256
    """Rows in a minibatch."""
    hidden: Widths = (64, 64)
    """The widths of the hidden layers, for vector observations. Images get a convolutional network of a fixed size."""
    log_std: float = 0.0
    """The initial log standard deviation of a continuous action, in half-ranges unless --no-scale-actions."""
    lr: float = 1e-3
    """Adam's learning rate, annealed linearly to zero."""
    gamma: Share = 0.99
    """The discount factor."""
    lmbda: Share = 0.95
    """GAE's lambda."""
    clip_epsilon: Share = 0.2
    """PPO's clip range. The likelihood ratio is clipped this far from 1."""
    entropy_coeff: float = 0.0
    """The weight of the entropy bonus."""
    max_grad_norm: Ceiling = 0.5
    """Clips the gradient norm, for the actor and for the value network."""

    may_be_zero = ("gamma", "lmbda", "entropy_coeff")
    signed = ("log_std",)
    presets: ClassVar = {
        "cartpole": {
            "frames": 24_576,
            "envs": 32,
            "steps": 64,
            "epochs": 8,
            "batch_size": 1024,
            "hidden": (32, 32),
            "lr": 1e-2,
            "lmbda": 0.98,
            "clip_epsilon": 0.3,
        },
        "minigrid": {"envs": 8, "batch_size": 128, "entropy_coeff": 0.01},
        "mujoco": {"frames": 1_000_000, "batch_size": 64, "lr": 3e-4, "log_std": -0.5},
    }


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("ppo", config) as run:
        env = run.make_env(config.envs, images=True, vector=True)
        actor: Any = make_policy(config, run.spaces).to(run.device)
        observations, returns = actor.network[0], RunningMoments(1).to(run.device)
        value = make_value(config, run.spaces, observations).to(run.device)
        gae = rlloss.GAE(value, gamma=config.gamma, lmbda=config.lmbda)
        loss = rlloss.PPOLoss(actor, value, clip_epsilon=config.clip_epsilon, entropy_coeff=config.entropy_coeff)
        optimizer = run.adam({"actor": actor.parameters(), "value": value.parameters()}, config.lr, eps=1e-5)
        run.track(loss=loss, optimizer=optimizer, returns=returns)
        update = run.update(loss, optimizer, max_grad_norm=config.max_grad_norm)

        for rollout in run.collect(env, actor, config.steps):
            scale_rewards(rollout, returns, config.gamma)
            gae(rollout)
            run.anneal(optimizer, config.lr)
            for batches in in_groups(minibatches(rollout.select(*loss.in_keys), config.batch_size, config.epochs)):
                update.many(batches)
            if run.logging:
                run.record(loss.diagnostics(rollout))
            if not run.spaces.pixels:
                # Only now: the ratios above compare with the policy that collected, normaliser included.
                observations.update(rollout["observation"])
        return run.finish(actor)
