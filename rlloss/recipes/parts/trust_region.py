"""The settings that the trust-region recipes share."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tensordict import TensorDictBase

from rlloss.training.config import RunConfig
from rlloss.training.limits import Ceiling, Copies, Rows, Share, Widths

__all__ = ["TrustRegionConfig"]


@dataclass(kw_only=True)
class TrustRegionConfig(RunConfig):
    envs: Copies = 16
    """Parallel environments in each process."""
    steps: Rows = 128
    """Steps of each environment in a rollout, on which the actor takes one step."""
    hidden: Widths = (64, 64)
    """The widths of the hidden layers."""
    log_std: float = 0.0
    """The initial log standard deviation of a continuous action, in half-ranges unless --no-scale-actions."""
    gamma: Share = 0.99
    """The discount factor."""
    lmbda: Share = 0.97
    """GAE's lambda."""
    max_kl: Ceiling = 0.01
    """The bound on the mean KL divergence of one step of the actor."""
    damping: float = 1e-3
    """Added to the diagonal of the Fisher matrix."""
    line_search: bool = True
    """Check each step of the actor with a backtracking line search, and shorten it if need be."""
    critic_steps: int = 80
    """Steps of the value network on each whole rollout."""

    presets: ClassVar = {
        "mujoco": {"frames": 1_000_000, "damping": 0.1, "log_std": -0.5, "critic_steps": 20, "lmbda": 0.95}
    }
    signed: ClassVar[tuple[str, ...]] = ("log_std",)
    may_be_zero: ClassVar[tuple[str, ...]] = ("gamma", "lmbda")


def named(part: str, metrics: TensorDictBase) -> dict[str, Any]:
    return {f"{part}/{name}": value for name, value in metrics.items()}
