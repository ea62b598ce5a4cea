"""Actor-critic with a Kronecker-factored trust region."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import rlloss
from rlloss.modules import RunningMoments
from rlloss.optim import KFAC
from rlloss.recipes.parts.trust_region import TrustRegionConfig
from rlloss.training import Ceiling, Run, RunError, Share, make_policy, make_value, scale_rewards

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(TrustRegionConfig):
    eigen: bool = False
    """Use EKFAC in place of K-FAC."""
    decay: Share = 0.05
    """The weight of the old Kronecker factors in their running average."""
    critic: Literal["kfac", "adam"] = "kfac"
    """The value network's optimiser."""
    critic_max_kl: Ceiling = 0.01
    """For kfac, the bound on half the mean squared change of the value in one step."""
    critic_lr: float = 1e-3
    """For adam, the learning rate."""

    may_be_zero = ("gamma", "lmbda", "decay")

    def check(self) -> None:
        super().check()
        if self.cudagraphs or (self.compile and self.critic == "kfac"):
            raise RunError("K-FAC needs hooks, so acktr takes no --cudagraphs, and --compile only with --critic adam.")


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("acktr", config) as run:
        env = run.make_env(config.envs)
        actor: Any = make_policy(config, run.spaces).to(run.device)
        observations, returns = actor.network[0], RunningMoments(1).to(run.device)
        value = make_value(config, run.spaces, observations).to(run.device)
        gae = rlloss.GAE(value, gamma=config.gamma, lmbda=config.lmbda)
        loss = rlloss.Compose({"actor": rlloss.TrustRegionLoss(actor), "critic": rlloss.ValueLoss(value)})
        factors: dict[str, Any] = {"damping": config.damping, "decay": config.decay, "eigen": config.eigen}
        optimizers: dict[str, Any] = {
            "actor": KFAC(actor, max_kl=config.max_kl, line_search=config.line_search, **factors),
            "critic": KFAC(value, max_kl=config.critic_max_kl, **factors)
            if config.critic == "kfac"
            else run.adam(value.parameters(), config.critic_lr),
        }
        run.track(loss=loss, returns=returns, **optimizers)

        def natural_step(name: str) -> Any:
            part, optimizer = loss[name], optimizers[name]
            return run.observed(part, lambda rows: optimizer.step(part.closure(rows)), prefix=f"{name}/")

        improve, fit_critic = natural_step("actor"), natural_step("critic")
        if config.critic == "adam":
            fit_critic = run.update(loss["critic"], optimizers["critic"], max_grad_norm=math.inf, prefix="critic/")

        for rollout in run.collect(env, actor, config.steps):
            scale_rewards(rollout, returns, config.gamma)
            gae(rollout)
            rows = rollout.select(*loss.in_keys)
            improve(rows)
            for _ in range(config.critic_steps):
                fit_critic(rows)
            if run.logging:
                run.record(loss.diagnostics(rollout))
            # Only now: the step above compares with the policy that collected, normaliser included.
            observations.update(rollout["observation"])
        return run.finish(actor)
