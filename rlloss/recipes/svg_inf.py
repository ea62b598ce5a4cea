"""SVG(inf): stochastic value gradients through whole on-policy trajectories."""

from dataclasses import dataclass
from typing import Any

import rlloss
from rlloss.recipes.parts.value_gradients import (
    SaturationPenalty,
    ValueGradientConfig,
    is_warming_up,
    make_model,
    make_policy,
    make_value,
    transitions,
)
from rlloss.training import Ceiling, Copies, Rows, Run, draw_batches, make_buffer

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(ValueGradientConfig):
    envs: Copies = 8
    """Parallel environments in each process."""
    steps: Rows = 10
    """Steps of each environment in a round, which are the most that the gradient runs through."""
    bootstrap: bool = True
    """End each round's steps in a learned value. Without it, set --steps to the length of an episode."""
    replay_updates: int = 40
    """Updates of the model and the value, from replay, in a round."""
    actor_updates: int = 8
    """Updates of the actor, from the round's own trajectories. The KL penalty acts from the second on."""
    actor_lr: float = 1e-3
    """Adam's learning rate for the actor. --lr is that of the model and the value."""
    anneal: bool = True
    """Anneal the actor's learning rate linearly to zero."""
    max_grad_norm: Ceiling = 10.0
    """Clips the gradient norm of the actor."""
    kl_coeff: float = 0.2
    """The initial weight of the adaptive KL penalty; 0 is off."""
    exact_kl: bool = True
    """Compute the KL in closed form, from a copy of the policy. An estimate from the round's actions is noisy."""


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("svg-inf", config) as run:
        env = run.make_env(config.envs, continuous=True)
        actor = make_policy(config, run.spaces).to(run.device)
        value = make_value(run, config) if config.bootstrap else None
        model, reward = make_model(run, config)
        parts: dict[str, rlloss.Loss] = {"model": rlloss.ModelLikelihoodLoss(model)}
        if value is not None:
            target = rlloss.OneStepBootstrap(rlloss.Target(value), gamma=config.gamma)
            ratio = rlloss.ImportanceRatio(actor, max_ratio=config.max_ratio)
            parts["value"] = rlloss.FittedValueLoss(value, target, ratio=ratio)
        replayed = rlloss.Compose(parts)
        on_policy = rlloss.Compose(
            {
                "actor": rlloss.TrajectorySVGLoss(actor, model, reward, gamma=config.gamma, value=value),
                "kl": rlloss.AdaptiveKLLoss(
                    actor, target=config.kl_target, coeff=config.kl_coeff, snapshot=config.exact_kl
                ),
                "saturation": SaturationPenalty(actor),
            }
        )
        optimizer = run.adam(replayed.trained_parameters(), config.lr)
        actor_optimizer = run.adam({"actor": on_policy.trained_parameters()}, config.actor_lr)
        buffer = make_buffer(run, config)
        run.track(
            replayed=replayed, on_policy=on_policy, optimizer=optimizer, actor_optimizer=actor_optimizer, buffer=buffer
        )
        replay = run.update(replayed, optimizer, tau=config.tau)
        improve = run.update(on_policy, actor_optimizer, tau=None, max_grad_norm=config.max_grad_norm)

        for rollout in run.collect(env, actor, config.steps):
            buffer.extend(transitions(rollout))
            if is_warming_up(run, config):
                model.standardize(buffer[:])
            if run.frames <= config.warmup_frames:
                continue
            for batch in draw_batches(buffer, config.replay_updates):
                replay(batch)
            if config.anneal:
                run.anneal(actor_optimizer, config.actor_lr)
            for _ in range(config.actor_updates):
                improve(rollout)
            run.record({"kl/after_round": on_policy["kl"].adapt(rollout)})
            if run.logging:
                run.record(replayed.diagnostics(buffer.sample()))
        return run.finish(actor)
