"""What the on-policy recipes share."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from rlloss.functional import discounted_scan
from rlloss.modules import RunningMoments


def scale_rewards(rollout: TensorDictBase, returns: RunningMoments, gamma: float) -> None:
    """Divide the rewards by the running deviation of discounted returns, so that one learning rate suits many tasks."""
    reward = rollout["next", "reward"]
    returns.update(discounted_scan(reward, gamma * ~rollout["next", "done"], time_dim=1))
    rollout["next", "reward"] = reward / returns.std.clamp_min(1e-2).to(reward.dtype)


def minibatches(rows: TensorDictBase, size: int, epochs: int) -> Iterator[TensorDictBase]:
    """Each row once an epoch, in a new order; the last minibatch may be short."""
    rows = rows.reshape(-1)
    for _ in range(epochs):
        yield from rows[torch.randperm(len(rows), device=rows.device)].split(size)
