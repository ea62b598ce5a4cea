"""Twin delayed deterministic policy gradients."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

import rlloss
from rlloss.modules import DeterministicActor
from rlloss.recipes.parts.pixels import SMALL_PIXELS, Observing, PixelConfig
from rlloss.training import Ceiling, Run, Spaces, due_updates, mlp

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(PixelConfig):
    policy_delay: int = 2
    """The actor and the targets are updated once in this many updates."""
    exploration_noise: float = 0.1
    """The standard deviation of the noise on collected actions, in half-ranges of the action."""
    target_noise: float = 0.2
    """The standard deviation of the noise on the target's actions (target policy smoothing), in the same unit."""
    noise_clip: Ceiling = 0.5
    """The largest noise on the target's actions, in the same unit."""

    may_be_zero = (*PixelConfig.may_be_zero, "exploration_noise", "target_noise", "noise_clip")
    presets: ClassVar = {"mujoco": {"warmup_frames": 10_000}, "small-pixels": SMALL_PIXELS}


def make_actor(config: Config, spaces: Spaces, observing: Observing) -> nn.Module:
    network = mlp(observing.size, config.hidden, spaces.action_size)
    return DeterministicActor(network, spaces.action_spec, in_keys=[observing.key])


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    observing = Observing(config, spaces)
    return observing.policy(make_actor(config, spaces, observing))


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("td3", config) as run:
        env = run.make_env(config.envs, continuous=True, pixels=config.form)
        observing = Observing(config, run.spaces)
        actor = make_actor(config, run.spaces, observing)
        policy, critics = observing.policy(actor).to(run.device), observing.critics(run)
        spec = run.spaces.action_spec.to(run.device)
        td3 = rlloss.TD3Loss(
            actor,
            critics,
            action_spec=spec,
            gamma=config.gamma,
            target_noise=config.target_noise,
            noise_clip=config.noise_clip,
        )
        loss = observing.loss(td3)
        actor_optimizer = run.adam({"actor": actor.parameters()}, config.lr)
        critic_optimizer = run.adam({"critics": observing.trained_with(critics)}, config.lr)
        buffer = observing.buffer(run)
        run.track(loss=loss, actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer, buffer=buffer)
        run.watch(policy)
        every = dict.fromkeys(["actor", "targets"], config.policy_delay)
        update = run.update(
            loss, [actor_optimizer, critic_optimizer], tau=config.tau, max_grad_norm=math.inf, every=every
        )

        def add_noise(action: Tensor) -> Tensor:
            noise = torch.randn_like(action) * config.exploration_noise * (spec.high - spec.low) / 2
            return (action + noise).clamp(spec.low, spec.high)

        explorer = TensorDictSequential(policy, TensorDictModule(add_noise, ["action"], ["action"]))
        for rollout in run.collect(env, explorer, config.steps, random_frames=config.warmup_frames):
            observing.store(buffer, rollout)
            updates = due_updates(run, config)
            for batches in observing.batches(buffer, len(updates)):
                update.many(batches)
            if updates and run.logging:
                run.record(loss.diagnostics(batches[-1]))
        return run.finish(policy)
