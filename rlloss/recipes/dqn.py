"""Double Q-learning with n-step returns and optional prioritized replay."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import TensorDictPrioritizedReplayBuffer
from torchrl.modules import QValueActor

import rlloss
from rlloss.training import (
    Capacity,
    Ceiling,
    Copies,
    NStepRows,
    Rows,
    Run,
    RunError,
    Share,
    Spaces,
    WarmupConfig,
    Widths,
    draw_batches,
    due_updates,
    make_buffer,
    mlp,
    on_images,
    training_bytes,
)

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(WarmupConfig):
    envs: Copies = 4
    """Parallel environments in each process."""
    steps: Rows = 32
    """Steps of each environment between rounds of updates."""
    warmup_frames: int = 1000
    """Frames of random actions before learning starts."""
    updates_per_frame: float = 0.5
    """Gradient updates for each frame that a process collects (the update-to-data ratio)."""
    buffer_size: Capacity = 1_000_000
    """How many transitions the replay buffer keeps."""
    batch_size: Rows = 128
    """Transitions in each update."""
    hidden: Widths = (128, 128)
    """The widths of the hidden layers, for vector observations. Images get a convolutional network of a fixed size."""
    lr: float = 1e-3
    """Adam's learning rate, annealed linearly to zero."""
    gamma: Share = 0.99
    """The discount factor."""
    tau: Share = 0.01
    """The step size of the target network's soft (Polyak) update."""
    n_steps: Rows = 5
    """How many rewards an n-step return sums before it bootstraps."""
    double: bool = True
    """Let the online network pick the next action that the target values (double DQN)."""
    epsilon: Share = 0.02
    """The final probability of a random action in epsilon-greedy exploration. It starts at 1."""
    exploration_frames: int = 10_000
    """The frames over which that probability falls."""
    prioritized: bool = False
    """Sample transitions by the size of their last TD error (prioritized replay)."""
    max_grad_norm: Ceiling = 10.0
    """Clips the gradient norm."""

    may_be_zero = ("gamma", "epsilon")
    presets: ClassVar = {
        "cartpole": {"frames": 50_000, "n_steps": 3, "hidden": (256, 256), "lr": 2e-3, "batch_size": 64}
    }

    def least_memory(self) -> int:
        return training_bytes(self.hidden, self.batch_size)


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    if spaces.pixels:
        network = on_images(spaces, lambda size: nn.Linear(size, spaces.choices))
    else:
        network = mlp(spaces.observation_size, config.hidden, spaces.choices)
    mask = "action_mask" if spaces.masked else None
    return QValueActor(network, in_keys=spaces.observation_keys, spec=spaces.action_spec, action_mask_key=mask)


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("dqn", config) as run:
        env = run.make_env(config.envs, images=True, vector=True)
        if not run.spaces.discrete or run.spaces.factors:
            raise RunError(f"dqn needs one discrete action, and {config.env} has another kind. Try ppo.")
        q = make_policy(config, run.spaces).to(run.device)
        loss = rlloss.DQNLoss(q, gamma=config.gamma, double=config.double)
        optimizer = run.adam(q.parameters(), config.lr)
        buffer = make_buffer(run, config)
        if config.prioritized:
            options = {"storage": buffer.storage, "batch_size": config.batch_size}
            buffer = TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, **options)
        n_steps = NStepRows(config.n_steps, config.gamma)
        run.track(loss=loss, optimizer=optimizer, buffer=buffer, n_steps=n_steps)
        run.watch(q)
        update = run.update(loss, optimizer, tau=config.tau, max_grad_norm=config.max_grad_norm)
        epsilon = torch.ones((), device=run.device)

        def explore(action: Tensor, mask: Tensor | None = None) -> Tensor:
            noise = torch.rand((*action.shape, run.spaces.choices), device=action.device) + 1
            random = (noise if mask is None else noise * mask).argmax(-1)
            return torch.where(torch.rand(action.shape, device=action.device) < epsilon, random, action)

        def lower_epsilon() -> None:
            epsilon.fill_(max(config.epsilon, 1 - run.frames / config.exploration_frames))

        lower_epsilon()
        masks = ["action_mask"] if run.spaces.masked else []
        explorer = TensorDictSequential(q, TensorDictModule(explore, ["action", *masks], ["action"]))
        state = [*run.spaces.observation_keys, *masks]
        kept = [*state, "action", *(("next", key) for key in (*state, "reward", "terminated", "done"))]
        for rollout in run.collect(env, explorer, config.steps, random_frames=config.warmup_frames):
            lower_epsilon()
            run.anneal(optimizer, config.lr)
            if (rows := n_steps(rollout.select(*kept))) is not None:
                buffer.extend(rows.select(*kept, "steps_to_next_obs").reshape(-1))
            updates = due_updates(run, config) if len(buffer) else range(0)
            batches = (buffer.sample() for _ in updates) if config.prioritized else draw_batches(buffer, len(updates))
            for batch in batches:
                update(batch)
                if config.prioritized:
                    buffer.update_tensordict_priority(batch)
            if updates and run.logging:
                run.record({**loss.diagnostics(batch), "epsilon": epsilon.clone()})
        return run.finish(q)
