"""Maximum a posteriori policy optimisation, for continuous or discrete actions."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tensordict.nn import TensorDictModule
from torch import nn

import rlloss
from rlloss.modules import CategoricalActor, TanhGaussianActor
from rlloss.training import (
    TRANSITION,
    Ceiling,
    Count,
    OffPolicyConfig,
    Run,
    RunError,
    Share,
    Spaces,
    draw_stacks,
    due_updates,
    make_buffer,
    make_critics,
    mlp,
)

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(OffPolicyConfig):
    critics: Count = 1
    """How many critics there are."""
    tau: Share = 0.02
    """The step size of the targets' soft (Polyak) update. The actor must stay near its own target."""
    samples: Count = 20
    """The continuous actions that are weighed in each state."""
    epsilon: float = 0.1
    """The KL divergence that their weights may have from the target actor."""
    kl_limit: float = 0.0025
    """The limit on the actor's KL divergence from its target; for a Gaussian, of the mean in each dimension."""
    std_kl_limit: float = 1e-6
    """The same for the standard deviation."""
    dual_lr: float = 1e-2
    """The learning rate of the temperature and the Lagrange multipliers."""
    max_grad_norm: Ceiling = 40.0
    """Clips the gradient norm of the actor, of the critics and of the duals."""

    presets: ClassVar = {
        "pendulum": {
            "frames": 20_000,
            "envs": 4,
            "steps": 10,
            "updates_per_frame": 0.5,
            "hidden": (64, 64),
            "batch_size": 128,
            "lr": 2e-3,
            "gamma": 0.98,
            "tau": 0.05,
        }
    }

    def check(self) -> None:
        super().check()
        if self.samples < 2:
            raise RunError("--samples must be at least 2.")


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    if spaces.discrete:
        network = mlp(spaces.observation_size, config.hidden, spaces.choices)
        return CategoricalActor(network, mask_key="action_mask" if spaces.masked else None)
    return TanhGaussianActor(mlp(spaces.observation_size, config.hidden, 2 * spaces.action_size), spaces.action_spec)


def critics_for(run: Run, config: Config) -> nn.Module:
    spaces = run.spaces
    if not spaces.discrete:
        return make_critics(run, config)
    networks = (mlp(spaces.observation_size, config.hidden, spaces.choices) for _ in range(config.critics))
    return rlloss.Ensemble(TensorDictModule(x, ["observation"], ["action_value"]) for x in networks).to(run.device)


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("mpo", config) as run:
        env, spaces = run.make_env(config.envs), run.spaces
        if spaces.factors or not all(abs(bound) < float("inf") for bound in (*spaces.low, *spaces.high)):
            raise RunError(
                f"mpo needs bounded continuous actions or one discrete action, unlike {config.env}. Try ppo."
            )
        actor, critics = make_policy(config, spaces).to(run.device), critics_for(run, config)
        loss = rlloss.MPOLoss(
            actor,
            critics,
            action_size=None if spaces.discrete else spaces.action_size,
            gamma=config.gamma,
            epsilon=config.epsilon,
            kl_limit=config.kl_limit,
            std_kl_limit=config.std_kl_limit,
            samples=config.samples,
        )
        optimizer = run.adam({"critics": critics.parameters(), "actor": actor.parameters()}, config.lr)
        dual_optimizer, buffer = run.adam({"duals": loss.duals()}, config.dual_lr), make_buffer(run, config)
        run.track(loss=loss, optimizer=optimizer, dual_optimizer=dual_optimizer, buffer=buffer)
        update = run.update(loss, [optimizer, dual_optimizer], tau=config.tau, max_grad_norm=config.max_grad_norm)

        kept = [*TRANSITION, *(["action_mask", ("next", "action_mask")] if spaces.masked else [])]
        for rollout in run.collect(env, actor, config.steps, random_frames=config.warmup_frames):
            buffer.extend(rollout.select(*kept).reshape(-1))
            updates = due_updates(run, config)
            for batches in draw_stacks(buffer, len(updates)):
                update.many(batches)
            if updates and run.logging:
                run.record(loss.diagnostics(batches[-1]))
        return run.finish(actor)
