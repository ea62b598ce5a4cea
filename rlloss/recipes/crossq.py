"""CrossQ: soft actor-critic with normalised critics in place of target networks."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlloss
from rlloss.modules import TanhGaussianActor
from rlloss.training import (
    TRANSITION,
    OffPolicyConfig,
    Run,
    Spaces,
    Widths,
    default_entropy,
    draw_stacks,
    due_updates,
    make_buffer,
    mlp,
    training_bytes,
)

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(OffPolicyConfig):
    critic_hidden: Widths = (256, 256)
    """The widths of the critics' hidden layers. The paper's are 2048."""
    policy_delay: int = 3
    """The actor and the temperature are trained once in this many updates."""
    alpha: float = 1.0
    """The initial value of the learned entropy temperature."""

    tau: ClassVar[float] = 0.0  # type: ignore[misc]  # No targets, so no such setting.
    presets: ClassVar = {"mujoco": {"warmup_frames": 5000, "alpha": 0.2}}

    def least_memory(self) -> int:
        return training_bytes(self.hidden) + training_bytes(self.critic_hidden, 2 * self.batch_size, self.critics)


class Critic(nn.Module):
    """An MLP with batch normalisation before each linear layer."""

    def __init__(self, inputs: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise([inputs, *hidden, 1]):
            layers += [nn.BatchNorm1d(before, momentum=0.01, eps=1e-3), nn.Linear(before, after), nn.ReLU()]
        self.layers = nn.Sequential(*layers[:-1])

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([observation, action], -1))


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    return TanhGaussianActor(mlp(spaces.observation_size, config.hidden, 2 * spaces.action_size), spaces.action_spec)


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("crossq", config) as run:
        env = run.make_env(config.envs, continuous=True)
        actor = make_policy(config, run.spaces).to(run.device)
        inputs = run.spaces.observation_size + run.spaces.action_size
        critics = rlloss.Ensemble(
            TensorDictModule(Critic(inputs, config.critic_hidden), ["observation", "action"], ["state_action_value"])
            for _ in range(config.critics)
        ).to(run.device)
        loss = rlloss.CrossQLoss(
            actor, critics, target_entropy=default_entropy(run.spaces), gamma=config.gamma, alpha=config.alpha
        )
        critic_optimizer = run.adam({"critics": critics.parameters()}, config.lr, betas=(0.5, 0.999))
        groups = {name: loss[name].trained_parameters() for name in ("actor", "alpha")}
        actor_optimizer = run.adam(groups, config.lr, betas=(0.5, 0.999))
        buffer = make_buffer(run, config)
        run.track(loss=loss, actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer, buffer=buffer)
        every = dict.fromkeys(["actor", "alpha"], config.policy_delay)
        update = run.update(loss, [actor_optimizer, critic_optimizer], tau=None, max_grad_norm=math.inf, every=every)

        for rollout in run.collect(env, actor, config.steps, random_frames=config.warmup_frames):
            buffer.extend(rollout.select(*TRANSITION).reshape(-1))
            updates = due_updates(run, config)
            for batches in draw_stacks(buffer, len(updates)):
                update.many(batches)
            if updates and run.logging:
                run.record(loss.diagnostics(batches[-1]))
        return run.finish(actor)
