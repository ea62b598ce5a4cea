"""Soft SVG: one-step value gradients with an entropy bonus, whose weight is learned."""

from dataclasses import dataclass
from typing import Any

import rlloss
from rlloss.recipes.parts.value_gradients import (
    OneStepConfig,
    make_policy,  # noqa: F401
    train_one_step,
)
from rlloss.training import Run, default_entropy

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(OneStepConfig):
    noise: float = 0.0
    """The policy's fixed standard deviation, before the tanh; 0 learns it."""
    alpha: float = 1.0
    """The initial value of the learned entropy temperature."""
    target_entropy: float | None = None
    """The target entropy, for actions as the networks see them. By default it is minus the action's size, as for
    bounds of -1 and 1."""

    signed = ("target_entropy",)


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("soft-svg", config) as run:
        env = run.make_env(config.envs, continuous=True)
        entropy = default_entropy(run.spaces) if config.target_entropy is None else config.target_entropy
        return train_one_step(run, config, env, temperature=rlloss.Temperature(config.alpha), target_entropy=entropy)
