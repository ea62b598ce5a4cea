"""What the on-policy recipes share."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import ValueOperator

from rlloss.functional import discounted_scan
from rlloss.modules import RunningMoments
from rlloss.plumbing.entries import split_rows
from rlloss.training.envs.gym_batch import Spaces
from rlloss.training.networks import on_images, on_policy_actor, orthogonal_mlp

# The discounted sum at the end of the last rollout, for each environment. A resumed run starts new episodes.
_sums: WeakKeyDictionary[RunningMoments, Tensor] = WeakKeyDictionary()


def scale_rewards(rollout: TensorDictBase, returns: RunningMoments, gamma: float) -> None:
    """Divide the rewards by the standard deviation of their running discounted sum.

    One learning rate then suits many tasks. Time is the last dimension of ``rollout``. The sum restarts with each
    episode, and runs on from call to call.
    """
    reward = rollout["next", "reward"]
    by_environment = (-1, *reward.shape[rollout.ndim - 1 :])
    earned, carried = reward.reshape(by_environment).clone(), _sums.get(returns)
    goes_on = (gamma * ~rollout["next", "done"]).expand_as(reward).reshape(by_environment)
    if carried is not None and len(carried) == len(earned):
        earned[:, :1] += carried
    sums = discounted_scan(earned.flip(1), goes_on.roll(1, 1).flip(1), time_dim=1).flip(1)
    _sums[returns] = (sums * goes_on)[:, -1:]
    returns.update(sums)
    rollout["next", "reward"] = reward / returns.std.clamp_min(1e-2).to(reward.dtype)


def minibatches(rows: TensorDictBase, size: int, epochs: int) -> Iterator[TensorDictBase]:
    """Each row once per epoch, in a new order; the last minibatch may be short."""
    rows = rows.reshape(-1)
    for _ in range(epochs):
        yield from split_rows(rows[torch.randperm(len(rows), device=rows.device)], size)


def make_policy(config: Any, spaces: Spaces) -> nn.Module:
    """An actor with the widths ``config.hidden``, whose ``network[0]`` is a normaliser, or convolutions for images."""
    # The normaliser is inside the policy, so that a saved one takes raw observations.
    observations = RunningMoments(1 if spaces.pixels else spaces.observation_size, clip=10)
    network = _network(config, spaces, observations, spaces.action_size, 0.01)
    return on_policy_actor(network, spaces, log_std=getattr(config, "log_std", 0.0))


def make_value(config: Any, spaces: Spaces, observations: nn.Module) -> Any:
    """A value network of the same widths, behind the actor's normaliser. For images it has its own convolutions."""
    return ValueOperator(_network(config, spaces, observations, 1, 1.0), spaces.observation_keys)


def _network(config: Any, spaces: Spaces, observations: nn.Module, outputs: int, gain: float) -> nn.Module:
    if spaces.pixels:
        return on_images(spaces, lambda size: orthogonal_mlp(size, (), outputs, output_gain=gain))
    return nn.Sequential(
        observations, orthogonal_mlp(spaces.observation_size, config.hidden, outputs, output_gain=gain)
    )
