"""Truncated quantile critics."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn
from torchrl.modules import ValueOperator

import rlloss
from rlloss.modules import EnsembleMLP, TanhGaussianActor
from rlloss.training import (
    TRANSITION,
    OffPolicyConfig,
    Run,
    RunError,
    Spaces,
    Width,
    default_entropy,
    draw_stacks,
    due_updates,
    make_buffer,
    mlp,
)

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(OffPolicyConfig):
    quantiles: Width = 25
    """How many quantiles each critic predicts."""
    drop: int = 2
    """How many of the largest next quantiles the target leaves out, per critic."""
    alpha: float = 1.0
    """The initial value of the learned entropy temperature."""

    may_be_zero = (*OffPolicyConfig.may_be_zero, "drop")
    presets: ClassVar = {"mujoco": {"warmup_frames": 5000, "alpha": 0.2}}

    def least_memory(self) -> int:
        pairs = self.critics**2 * self.quantiles * (self.quantiles - self.drop)
        return super().least_memory() + 4 * self.batch_size * pairs

    def check(self) -> None:
        super().check()
        if self.drop >= self.quantiles:
            raise RunError(f"--drop {self.drop} leaves none of --quantiles {self.quantiles}.")


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    return TanhGaussianActor(mlp(spaces.observation_size, config.hidden, 2 * spaces.action_size), spaces.action_spec)


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("tqc", config) as run:
        env = run.make_env(config.envs, continuous=True)
        actor = make_policy(config, run.spaces).to(run.device)
        inputs = run.spaces.observation_size + run.spaces.action_size
        network = EnsembleMLP(inputs, config.quantiles, members=config.critics, hidden=config.hidden)
        critics = ValueOperator(network, ["observation", "action"]).to(run.device)
        loss = rlloss.TQCLoss(
            actor,
            critics,
            target_entropy=default_entropy(run.spaces),
            drop=config.drop,
            gamma=config.gamma,
            alpha=config.alpha,
        )
        parts = {"critics": "qvalue", "actor": "actor", "alpha": "alpha"}
        optimizer = run.adam({name: loss[part].trained_parameters() for name, part in parts.items()}, config.lr)
        buffer = make_buffer(run, config)
        run.track(loss=loss, optimizer=optimizer, buffer=buffer)
        update = run.update(loss, optimizer, tau=config.tau, max_grad_norm=math.inf)

        for rollout in run.collect(env, actor, config.steps, random_frames=config.warmup_frames):
            buffer.extend(rollout.select(*TRANSITION).reshape(-1))
            updates = due_updates(run, config)
            for batches in draw_stacks(buffer, len(updates)):
                update.many(batches)
            if updates and run.logging:
                run.record(loss.diagnostics(batches[-1]))
        return run.finish(actor)
