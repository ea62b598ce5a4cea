"""IMPALA: worker processes act, and one learner corrects for their lag with V-trace."""

from dataclasses import dataclass
from typing import Any

import rlloss
from rlloss.modules import RunningMoments
from rlloss.training import (
    Ceiling,
    Copies,
    Count,
    Rows,
    Run,
    RunConfig,
    Share,
    Widths,
    collect_in_workers,
    make_policy,
    make_value,
)

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(RunConfig):
    workers: Count = 2
    """Processes that collect."""
    envs: Copies = 16
    """Parallel environments in each worker."""
    steps: Rows = 20
    """Steps of each environment in a rollout, which makes one update."""
    hidden: Widths = (64, 64)
    """The widths of the hidden layers, for vector observations. Images get a convolutional network of a fixed size."""
    lr: float = 3e-3
    """Adam's learning rate, annealed linearly to zero."""
    gamma: Share = 0.99
    """The discount factor."""
    entropy_coeff: float = 0.01
    """The weight of the entropy bonus."""
    max_grad_norm: Ceiling = 1.0
    """Clips the gradient norm, for the actor and for the value network."""

    may_be_zero = ("gamma", "entropy_coeff")
    adjustable = ("workers",)


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("impala", config) as run:
        run.make_env(1, images=True, vector=True)
        actor: Any = make_policy(config, run.spaces).to(run.device)
        observations: RunningMoments = actor.network[0]
        value = make_value(config, run.spaces, observations).to(run.device)
        loss = rlloss.ImpalaLoss(actor, value, gamma=config.gamma, entropy_coeff=config.entropy_coeff)
        optimizer = run.adam({"actor": actor.parameters(), "value": value.parameters()}, config.lr)
        run.track(loss=loss, optimizer=optimizer)
        update = run.update(loss, optimizer, max_grad_norm=config.max_grad_norm)

        for rollout in collect_in_workers(run, actor, workers=config.workers, envs=config.envs, steps=config.steps):
            run.anneal(optimizer, config.lr)
            update(rollout)
            if run.logging:
                run.record(loss.diagnostics(rollout))
            if not run.spaces.pixels:
                observations.update(rollout["observation"])
        return run.finish(actor)
