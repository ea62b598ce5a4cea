"""Twin delayed deterministic policy gradients."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

import rlloss
from rlloss.modules import DeterministicActor
from rlloss.training import (
    TRANSITION,
    Ceiling,
    OffPolicyConfig,
    Run,
    Spaces,
    draw_batches,
    due_updates,
    make_buffer,
    make_critics,
    mlp,
)

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(OffPolicyConfig):
    policy_delay: int = 2
    """The actor and the targets move once in this many updates."""
    exploration_noise: float = 0.1
    """The deviation of the noise on collected actions, in half-ranges of the action."""
    target_noise: float = 0.2
    """The deviation of the noise on the target's actions, in the same unit."""
    noise_clip: Ceiling = 0.5
    """The largest noise on the target's actions, in the same unit."""

    may_be_zero = (*OffPolicyConfig.may_be_zero, "exploration_noise", "target_noise", "noise_clip")
    presets: ClassVar = {"mujoco": {"warmup_frames": 10_000}}


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    return DeterministicActor(mlp(spaces.observation_size, config.hidden, spaces.action_size), spaces.action_spec)


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("td3", config) as run:
        env = run.make_env(config.envs, continuous=True)
        actor, critics = make_policy(config, run.spaces).to(run.device), make_critics(run, config)
        spec = run.spaces.action_spec.to(run.device)
        loss = rlloss.TD3Loss(
            actor,
            critics,
            action_spec=spec,
            gamma=config.gamma,
            target_noise=config.target_noise,
            noise_clip=config.noise_clip,
        )
        actor_optimizer = run.adam({"actor": actor.parameters()}, config.lr)
        critic_optimizer = run.adam({"critics": critics.parameters()}, config.lr)
        buffer = make_buffer(run, config)
        run.track(loss=loss, actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer, buffer=buffer)
        run.watch(actor)
        every = dict.fromkeys(["actor", "targets"], config.policy_delay)
        update = run.update(
            loss, [actor_optimizer, critic_optimizer], tau=config.tau, max_grad_norm=math.inf, every=every
        )

        def add_noise(action: Tensor) -> Tensor:
            noise = torch.randn_like(action) * config.exploration_noise * (spec.high - spec.low) / 2
            return (action + noise).clamp(spec.low, spec.high)

        explorer = TensorDictSequential(actor, TensorDictModule(add_noise, ["action"], ["action"]))
        for rollout in run.collect(env, explorer, config.steps, random_frames=config.warmup_frames):
            buffer.extend(rollout.select(*TRANSITION).reshape(-1))
            updates = due_updates(run, config)
            for batch in draw_batches(buffer, len(updates)):
                update(batch)
            if updates and run.logging:
                run.record(loss.diagnostics(batch))
        return run.finish(actor)
