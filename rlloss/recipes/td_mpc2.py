"""TD-MPC2: plan in a latent model, towards learned values."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import SliceSampler, TensorDictReplayBuffer
from torchrl.modules import SimplicialNormalization, TdMpc2Planner, TdMpc2QEnsemble, WorldModel

import rlloss
from rlloss.modules import PlanningPolicy, PolicyPrior
from rlloss.training import (
    TRANSITION,
    Ceiling,
    Count,
    OffPolicyConfig,
    Rows,
    Run,
    RunError,
    Share,
    Spaces,
    Width,
    Widths,
    draw_batches,
    due_updates,
)

__all__ = ["Config", "train"]

SIMPLEX = 8


@dataclass(kw_only=True)
class Config(OffPolicyConfig):
    batch_size: Rows = 256
    """Sequences in each update."""
    hidden: Widths = (512, 512)
    """The widths of the hidden layers. The encoder has one, as wide as the first."""
    latent_size: Width = 512
    """The length of a latent state, a multiple of 8."""
    bins: Width = 101
    """The bins of the rewards and values, between -10 and 10 in symlog space."""
    critics: Count = 5
    """How many critics there are. Each value is that of two of them."""
    lr: float = 3e-4
    """Adam's learning rate. The encoder's is 0.3 times this."""
    tau: Share = 0.01
    """The step size of the target networks' soft (Polyak) update."""
    horizon: Count = 3
    """The steps that the model predicts, in training and in planning."""
    plan: bool = True
    """Act by planning. Without it the prior acts, which is much quicker."""
    samples: Rows = 512
    """The sequences of actions that the planner tries in each iteration. It keeps the best eighth."""
    iterations: Count = 6
    """The planner's iterations for each action."""
    max_grad_norm: Ceiling = 20.0
    """Clips the gradient norm of the encoder, of the prior and of the rest."""

    presets: ClassVar = {
        "dmc": {"action_repeat": 2, "warmup_frames": 2500},
        "pendulum": {
            "frames": 10_000,
            "updates_per_frame": 0.5,
            "batch_size": 64,
            "hidden": (64, 64),
            "latent_size": 32,
            "bins": 51,
            "critics": 2,
            "lr": 3e-3,
            "gamma": 0.975,
            "tau": 0.03,
            "samples": 64,
            "iterations": 2,
        },
    }

    def check(self) -> None:
        super().check()
        if self.latent_size % SIMPLEX:
            raise RunError(f"--latent-size must be a multiple of {SIMPLEX}, not {self.latent_size}.")
        if min(self.critics, self.bins) < 2 or self.samples < 8:
            raise RunError("td-mpc2 needs --critics and --bins of at least 2, and --samples of at least 8.")
        if self.horizon > min(self.steps, self.buffer_size // self.envs):
            raise RunError("--horizon must be at most --steps, and fit into each environment's share of the buffer.")


class Network(nn.Module):
    """An MLP with layer normalisation and Mish. A ``latent`` state ends in softmaxes over groups of 8."""

    def __init__(self, inputs: int, hidden: tuple[int, ...], outputs: int, *, latent: bool = False) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for before, after in itertools.pairwise([inputs, *hidden, outputs]):
            nn.init.trunc_normal_((layer := nn.Linear(before, after)).weight, std=0.02)
            nn.init.zeros_(layer.bias)
            self.layers.extend([layer, nn.LayerNorm(after), nn.Mish()])
        self.layers = self.layers[:-1].append(SimplicialNormalization(SIMPLEX)) if latent else self.layers[:-2]

    def from_zero(self) -> "Network":
        nn.init.zeros_(self.layers[-1].weight)  # type: ignore[arg-type]
        return self

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layers(torch.cat(inputs, -1))


def make_planner(config: Config, spaces: Spaces) -> TdMpc2Planner:
    size, hidden, reads = config.latent_size, config.hidden, ["latent", "action"]
    both = size + spaces.action_size
    model = WorldModel(
        TensorDictModule(Network(spaces.observation_size, hidden[:1], size, latent=True), ["observation"], ["latent"]),
        TensorDictModule(Network(both, hidden, size, latent=True), reads, [("next", "latent")]),
        TensorDictModule(Network(both, hidden, config.bins).from_zero(), reads, [("next", "reward_logits")]),
    )
    members = [Network(both, hidden, config.bins).from_zero() for _ in range(config.critics)]
    return TdMpc2Planner(
        model,
        PolicyPrior(Network(size, hidden, 2 * spaces.action_size)),
        TdMpc2QEnsemble(members, num_bins=config.bins, vmin=-10.0, vmax=10.0),
        horizon=config.horizon,
        discount=config.gamma,
        num_samples=config.samples,
        num_elites=config.samples // 8,
        num_pi_trajs=max(1, config.samples * 3 // 64),
        iterations=config.iterations,
        action_dim=spaces.action_size,
    )


def acting(planner: TdMpc2Planner, plan: bool) -> nn.Module:
    policy = PlanningPolicy(planner)
    return policy if plan else policy.without_planning()


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    return acting(make_planner(config, spaces), config.plan)


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("td-mpc2", config) as run:
        env = run.make_env(config.envs, continuous=True)
        planner = make_planner(config, run.spaces).to(run.device)
        model, prior, critics = planner.world_model, planner.policy_prior, planner.q_ensemble
        loss = rlloss.TDMPC2Loss(model, prior, critics, horizon=config.horizon, gamma=config.gamma)
        rest = [p for x in (model.dynamics, model.reward_head, critics.q_params) for p in x.parameters()]
        optimizers = {
            "encoder_optimizer": run.adam({"encoder": model.encoder.parameters()}, 0.3 * config.lr),
            "model_optimizer": run.adam({"model": rest}, config.lr),
            "actor_optimizer": run.adam({"actor": prior.parameters()}, config.lr, eps=1e-5),
        }
        # Each environment is one long "stream". The loss restarts its unroll where a sequence crosses an episode's end.
        buffer = TensorDictReplayBuffer(
            storage=run.storage(config.buffer_size, ndim=2),
            sampler=SliceSampler(slice_len=config.horizon, traj_key="stream", cache_values=True),
            batch_size=config.batch_size * config.horizon,
        )
        run.track(loss=loss, buffer=buffer, **optimizers)
        update = run.update(loss, list(optimizers.values()), tau=config.tau, max_grad_norm=config.max_grad_norm)

        policy = acting(planner, config.plan)
        kept = [*TRANSITION, ("next", "done"), "is_init"]
        for rollout in run.collect(env, policy, config.steps, random_frames=config.warmup_frames):
            stream = torch.zeros(rollout.shape, dtype=torch.long, device=run.device)
            buffer.extend(rollout.select(*kept).set("stream", stream))
            updates = due_updates(run, config)
            for batch in draw_batches(buffer, len(updates)):
                update(batch.select(*kept))
            if updates and run.logging:
                run.record(loss.diagnostics(batch.select(*kept)))
        if not config.plan:
            return run.finish(policy)
        unplanned = run.evaluate(acting(planner, plan=False), config.eval_episodes)
        return run.finish(policy, eval_prior_return_mean=unplanned["eval_return_mean"])
