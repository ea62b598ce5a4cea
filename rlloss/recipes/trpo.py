"""Trust region policy optimisation."""

import math
from dataclasses import dataclass
from typing import Any

import rlloss
from rlloss.modules import RunningMoments
from rlloss.optim import TRPO
from rlloss.recipes.parts.trust_region import TrustRegionConfig
from rlloss.training import Copies, Run, make_policy, make_value, scale_rewards

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(TrustRegionConfig):
    envs: Copies = 8
    """Parallel environments in each process."""
    cg_iterations: int = 10
    """The most conjugate-gradient iterations of one step."""
    critic_lr: float = 1e-3
    """Adam's learning rate for the value network."""


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("trpo", config) as run:
        env = run.make_env(config.envs)
        actor: Any = make_policy(config, run.spaces).to(run.device)
        observations, returns = actor.network[0], RunningMoments(1).to(run.device)
        value = make_value(config, run.spaces, observations).to(run.device)
        gae = rlloss.GAE(value, gamma=config.gamma, lmbda=config.lmbda)
        loss = rlloss.Compose({"actor": rlloss.TrustRegionLoss(actor), "critic": rlloss.ValueLoss(value)})
        trpo = TRPO(
            actor.parameters(),
            max_kl=config.max_kl,
            damping=config.damping,
            cg_iterations=config.cg_iterations,
            line_search=config.line_search,
        )
        adam = run.adam(value.parameters(), config.critic_lr)
        run.track(loss=loss, trpo=trpo, adam=adam, returns=returns)
        improve = run.observed(loss["actor"], lambda rows: trpo.step(loss["actor"].closure(rows)), prefix="actor/")
        fit_critic = run.update(loss["critic"], adam, max_grad_norm=math.inf, prefix="critic/")

        for rollout in run.collect(env, actor, config.steps):
            scale_rewards(rollout, returns, config.gamma)
            gae(rollout)
            improve(rollout)
            rows = rollout.select(*loss["critic"].in_keys).reshape(-1).lock_()
            for _ in range(config.critic_steps):
                fit_critic(rows)
            if run.logging:
                run.record(loss.diagnostics(rollout))
            # Only now: the step above compares with the policy that collected, normaliser included.
            observations.update(rollout["observation"])
        return run.finish(actor)
