"""The settings, critics, buffer and schedule of the recipes that learn from replay."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

from tensordict import TensorDictBase
from torch import nn
from torchrl.data import TensorDictReplayBuffer
from torchrl.modules import ValueOperator

from rlloss.modules import EnsembleMLP
from rlloss.plumbing.entries import stack_rows, unstack
from rlloss.training.config import WarmupConfig
from rlloss.training.envs.gym_batch import Spaces
from rlloss.training.limits import Capacity, Copies, Count, Rows, Share, Widths, training_bytes
from rlloss.training.run import Run

TRANSITION = ["observation", "action", ("next", "observation"), ("next", "reward"), ("next", "terminated")]
DRAWN_AT_ONCE = 32


@dataclass(kw_only=True)
class OffPolicyConfig(WarmupConfig):
    envs: Copies = 1
    """Parallel environments in each process."""
    steps: Rows = 20
    """Steps of each environment between rounds of updates."""
    warmup_frames: int = 1000
    """Frames of random actions before learning starts."""
    updates_per_frame: float = 1.0
    """Gradient updates for each frame that a process collects (the update-to-data ratio)."""
    buffer_size: Capacity = 1_000_000
    """How many transitions the replay buffer keeps."""
    batch_size: Rows = 256
    """Transitions in each update."""
    hidden: Widths = (256, 256)
    """The widths of the hidden layers."""
    critics: Count = 2
    """How many critics there are."""
    lr: float = 1e-3
    """Adam's learning rate."""
    gamma: Share = 0.99
    """The discount factor."""
    tau: Share = 0.005
    """The step size of the target networks' soft (Polyak) update."""

    may_be_zero: ClassVar[tuple[str, ...]] = ("gamma",)

    def least_memory(self) -> int:
        return super().least_memory() + training_bytes(self.hidden, self.batch_size, self.critics)


def make_critics(run: Run, config: OffPolicyConfig) -> nn.Module:
    inputs = run.spaces.observation_size + run.spaces.action_size
    network = EnsembleMLP(inputs, members=config.critics, hidden=config.hidden)
    return ValueOperator(network, ["observation", "action"]).to(run.device)


def make_buffer(run: Run, config: Any) -> TensorDictReplayBuffer:
    """A uniform buffer, from the settings ``buffer_size`` and ``batch_size``."""
    return TensorDictReplayBuffer(storage=run.storage(config.buffer_size), batch_size=config.batch_size)


def updates_earned(frames: float, batch: int, per_frame: float) -> range:
    """The numbers of the updates that the last ``batch`` of ``frames`` past the warm-up has earned."""
    return range(int(max(0, frames - batch) * per_frame), int(frames * per_frame))


def due_updates(run: Run, config: Any) -> range:
    """The same for the latest batch, from ``warmup_frames``, ``envs``, ``steps`` and ``updates_per_frame``."""
    frames = (run.frames - config.warmup_frames) / run.processes.count
    return updates_earned(frames, config.envs * config.steps, config.updates_per_frame)


def draw_stacks(buffer: Any, count: int) -> Iterator[TensorDictBase]:
    """``count`` batches from a uniform buffer, as stacks for ``update.many``. A call costs more than its rows."""
    size = buffer.batch_size
    for drawn in range(0, count, DRAWN_AT_ONCE):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Got conflicting batch_sizes")
            rows = buffer.sample(size * min(DRAWN_AT_ONCE, count - drawn))
        yield stack_rows(rows.exclude("index"), size)


def draw_batches(buffer: Any, count: int) -> Iterator[TensorDictBase]:
    """The same batches, one by one."""
    return chain.from_iterable(map(unstack, draw_stacks(buffer, count)))


def default_entropy(spaces: Spaces) -> float:
    """Minus the action's size, as it would be for bounds of -1 and 1."""
    return sum(math.log((high - low) / 2) - 1 for low, high in zip(spaces.low, spaces.high, strict=True))
