"""Soft actor-critic."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

import rlloss
from rlloss.modules import TanhGaussianActor
from rlloss.recipes.parts.pixels import SMALL_PIXELS, Observing, PixelConfig
from rlloss.training import Run, Spaces, default_entropy, due_updates, mlp

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(PixelConfig):
    alpha: float = 1.0
    """The initial value of the learned entropy temperature."""
    target_entropy: float | None = None
    """The target entropy, for actions as the networks see them. By default it is minus the action's size, as for
    bounds of -1 and 1."""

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
        "small-pixels": SMALL_PIXELS,
    }


def make_actor(config: Config, spaces: Spaces, observing: Observing) -> nn.Module:
    network = mlp(observing.size, config.hidden, 2 * spaces.action_size)
    return TanhGaussianActor(network, spaces.action_spec, in_keys=[observing.key])


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    observing = Observing(config, spaces)
    return observing.policy(make_actor(config, spaces, observing))


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("sac", config) as run:
        env = run.make_env(config.envs, continuous=True, pixels=config.form)
        observing = Observing(config, run.spaces)
        actor = make_actor(config, run.spaces, observing)
        policy, critics = observing.policy(actor).to(run.device), observing.critics(run)
        entropy = default_entropy(run.spaces) if config.target_entropy is None else config.target_entropy
        sac = rlloss.SACLoss(actor, critics, target_entropy=entropy, gamma=config.gamma, alpha=config.alpha)
        loss = observing.loss(sac)
        groups = {name: loss[name].trained_parameters() for name in ("actor", "alpha")}
        optimizer = run.adam({"critics": observing.trained_with(critics), **groups}, config.lr)
        buffer = observing.buffer(run)
        run.track(loss=loss, optimizer=optimizer, buffer=buffer)
        run.watch(policy)
        update = run.update(loss, optimizer, tau=config.tau, max_grad_norm=math.inf)

        for rollout in run.collect(env, policy, config.steps, random_frames=config.warmup_frames):
            observing.store(buffer, rollout)
            updates = due_updates(run, config)
            for batches in observing.batches(buffer, len(updates)):
                update.many(batches)
            if updates and run.logging:
                run.record(loss.diagnostics(batches[-1]))
        return run.finish(policy)
