"""Implicit Q-learning from a log."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import TensorDictReplayBuffer, TensorStorage
from torchrl.modules import ValueOperator

import rlloss
from rlloss.recipes.parts import offline
from rlloss.recipes.parts.offline import make_policy as make_policy
from rlloss.training import TRANSITION, Rows, Run, RunError, Share, draw_batches, training_bytes

__all__ = ["Config", "train"]

CURVE_POINTS, CURVE_EPISODES = 10, 10


@dataclass(kw_only=True)
class Config(offline.LogConfig):
    frames: int = 20_000
    """How many updates to make; no environment steps are trained on."""
    batch_size: Rows = 256
    """Transitions in each update."""
    lr: float = 1e-3
    """Adam's learning rate. The actor's is annealed linearly to zero."""
    gamma: Share = 0.99
    """The discount factor."""
    tau: Share = 0.01
    """The step size of the target networks' soft (Polyak) update."""
    expectile: float = 0.7
    """How far above the mean of the logged actions' values the state value aims; 0.5 is the mean."""
    beta: float = 3.0
    """The inverse temperature, or how strongly the policy prefers the better logged actions; 0 only clones."""
    return_range: float = 1000.0
    """Rewards are scaled so that the best and the worst episode differ by this much; 0 leaves them as they are."""

    may_be_zero = ("gamma", "beta", "return_range")

    def least_memory(self) -> int:
        return training_bytes(self.hidden) + training_bytes(self.critic_hidden or self.hidden, self.batch_size, 3)

    def check(self) -> None:
        super().check()
        if self.expectile >= 1:
            raise RunError(f"--expectile must be below 1, not {self.expectile}.")


def reward_scale(log: TensorDictBase, return_range: float) -> float:
    """The factor on the rewards that gives ``beta`` one meaning for logs in any unit."""
    earned = log["next", "reward"].flatten().cpu().double().cumsum(0)[log["next", "done"].flatten().cpu()]
    returns = earned.diff(prepend=torch.zeros(1))
    if return_range and returns.max() == returns.min():
        raise RunError("All the log's episodes have the same return, which gives no scale. Pass --return-range 0.")
    return return_range / float(returns.max() - returns.min()) if return_range else 1.0


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("iql", config) as run:
        log, as_read, in_order, _ = offline.read_data(run, config)
        if config.return_range and not in_order:
            raise RunError("The log's rows are not in order, so its returns are unknown. Pass --return-range 0.")
        rows, spaces = log.select(*TRANSITION), run.spaces
        rows["next", "reward"] = rows["next", "reward"] * reward_scale(log, config.return_range)
        buffer = TensorDictReplayBuffer(storage=TensorStorage(rows, device=run.device), batch_size=config.batch_size)

        actor = offline.make_actor(config, spaces).to(run.device)
        policy = offline.as_policy(actor, config, spaces)
        observations = actor.network[0]
        observations.update(rows["observation"])
        network = offline.make_critic_network(config, spaces, 2)
        critics = TensorDictSequential(
            TensorDictModule(observations, ["observation"], ["scaled_observation"]),
            ValueOperator(network, ["scaled_observation", "action"], ["state_action_value"]),
        ).to(run.device)
        head = offline.make_network(config, spaces, config.critic_hidden or config.hidden, 1)
        value = ValueOperator(nn.Sequential(observations, head))
        options = {"expectile": config.expectile, "beta": config.beta, "gamma": config.gamma}
        loss = rlloss.IQLLoss(actor, critics, value.to(run.device), **options)  # type: ignore[arg-type]
        actor_optimizer = run.adam({"actor": actor.parameters()}, config.lr)
        critic_optimizer = run.adam({"critics": critics.parameters(), "value": value.parameters()}, config.lr)
        log_id = offline.identify(as_read)
        run.track(loss=loss, actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer, log=log_id)
        offline.check_same_log(log_id, as_read, config.data)
        run.watch(policy)
        update = run.update(loss, [actor_optimizer, critic_optimizer], tau=config.tau, max_grad_norm=math.inf)

        batches = draw_batches(buffer, config.frames)
        for number in run.steps(config.frames):
            run.anneal(actor_optimizer, config.lr)
            update(batch := next(batches))
            if run.logging:
                run.record(loss.diagnostics(batch))
            if config.env and number * CURVE_POINTS // config.frames > (number - 1) * CURVE_POINTS // config.frames:
                score = run.evaluate(policy, CURVE_EPISODES, seed=config.seed)
                run.record({"return": score["eval_return_mean"]})
        return run.finish(policy, transitions=len(log))
