"""The settings of the offline recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

from rlloss.dynamics.penalties import UncertaintyKind
from rlloss.recipes.parts.offline.log_config import ActivationName, BackboneName, LogConfig
from rlloss.training.config import RunError, flag
from rlloss.training.functions import FunctionSetting
from rlloss.training.limits import Capacity, Copies, Count, Rows, Share, Width, Widths, training_bytes


@dataclass(kw_only=True)
class Config(LogConfig):
    frames: int = 5000
    """How many SAC updates to make after the preparation; no environment steps are trained on. 0 only clones."""
    terminated: FunctionSetting = ""
    """terminated(state, action, next_state), as module:function. By default it is learned."""
    held_out: float = 0.2
    """Without --env, the fraction of the log that is kept back for the model that scores the policy."""
    double_validation: bool = False
    """Split the log in half, train a policy in a model of each, and score it in the other's. The better is saved."""
    both_halves: bool = True
    """Off, --double-validation trains only the first half's policy."""
    whole_episodes: bool = True
    """Hold out whole episodes, if there are 20 or more. Otherwise it is runs of up to 100 rows."""
    episode_length: int = 0
    """The steps that an estimated return covers; by default those of the log's longest episode."""

    members: Count = 7
    """The size of the model ensemble."""
    elites: int = 5
    """How many members the rollouts use."""
    model_hidden: Widths = (64, 64, 64)
    """The widths of the model's hidden layers."""
    model_backbone: BackboneName = "mlp"
    """The model's kind of network."""
    model_activation: ActivationName = "silu"
    """The model's activation."""
    bootstrap: bool = True
    """Give each member its own resample of the rows, so that they disagree where the data is thin."""
    weight_decay: float = 0.01
    """The model's decoupled weight decay, as in AdamW."""
    model_updates: int = 3000
    """The most updates of a model."""
    cloning_updates: int = 2000
    """The most updates of behaviour cloning."""
    pretraining_updates: int = 500
    """Updates of the critics alone, on the log."""
    filter_updates: int = 500
    """Updates of the transition filter, if --candidates or the penalty needs one."""
    filter_hidden: Widths = (64, 64)
    """The widths of the filter's hidden layers."""
    filter_every: int = 10
    """The filter's updates between two snapshots."""
    filter_snapshots: Count = 50
    """How many snapshots it averages."""
    fit_lr: float = 3e-3
    """Adam's learning rate for the models and cloning, annealed linearly to zero, and for the filter, constant."""
    patience: int = 5
    """Checks of the held-out loss, 100 updates apart, that may bring no gain before early stopping ends a fit."""

    horizon: Rows = 5
    """The steps of a model rollout."""
    rollouts: Rows = 1000
    """How many rollouts start at once."""
    updates_per_rollout: int = 200
    """SAC updates between two rounds of rollouts."""
    sample_states: bool = True
    """Sample the model's next state, instead of taking its mean."""
    redraw_every: int = 1
    """Steps between two draws of a rollout's member; 0 keeps one for the whole trajectory."""
    candidates: Copies = 0
    """Above 0, the transition filter picks each next state from this many; 50 is usual."""
    filter_temperature: float = 0.1
    """The softmax temperature of that choice; 0 takes the most realistic."""
    filter_threshold: float | None = None
    """End a rollout before a step that the filter finds less realistic than this; 0.6 is usual."""
    disturbance: float = 0.0
    """The size of each trajectory's change of dynamics, in standard deviations of the data; 0.05 is usual."""
    disturbance_networks: Copies = 100
    """How many such changes there are."""
    disturbance_hidden: Width = 16
    """The width of the random network behind each."""
    disturbed: tuple[str, ...] = ()
    """The observations to disturb, by the names that rlloss inspect shows; by default all."""
    lookahead: int = 0
    """Leave out this many steps before a predicted termination."""
    penalty: UncertaintyKind = "aleatoric"
    """How the model's uncertainty is measured."""
    penalty_weight: float = 0.0
    """What a unit of uncertainty takes from a model row's reward; 0.5 to 5 is usual."""
    penalty_draws: Copies = 20
    """For filter-std, how many next states the standard deviation is taken over."""
    penalty_reward: bool = True
    """For aleatoric, include the standard deviation of a learned reward."""
    real_ratio: Share = 0.05
    """The fraction of each batch that comes from the log."""
    buffer_size: Capacity = 100_000
    """How many model transitions are kept."""

    batch_size: Rows = 256
    """Transitions in each update."""
    critics: Count = 4
    """How many critics there are."""
    lr: float = 1e-3
    """Adam's learning rate for SAC."""
    gamma: Share = 0.99
    """The discount factor."""
    tau: Share = 0.01
    """The step size of the target networks' soft (Polyak) update."""
    alpha: float = 0.2
    """The fixed entropy temperature."""
    kl_weight: float = 1.0
    """The weight of the KL divergence from the cloned policy."""
    reverse_kl: bool = False
    """Use KL(policy || clone), which stays inside the clone's actions, instead of KL(clone || policy)."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "mujoco": {"frames": 15_000, "hidden": (128, 128), "model_hidden": (128, 128, 128), "model_updates": 4000},
        "large": {
            "frames": 200_000,
            "model_hidden": (200, 200, 200, 200),
            "model_updates": 50_000,
            "cloning_updates": 20_000,
            "pretraining_updates": 10_000,
            "fit_lr": 1e-3,
            "patience": 20,
            "horizon": 20,
            "sample_states": False,
            "redraw_every": 0,
            "real_ratio": 0.0,
            "buffer_size": 1_000_000,
            "batch_size": 1024,
            "hidden": (256, 256),
            "lr": 4e-5,
        },
    }
    may_be_zero: ClassVar[tuple[str, ...]] = (
        *("frames", "pretraining_updates", "redraw_every", "candidates", "disturbance", "lookahead"),
        *("penalty_weight", "real_ratio", "gamma", "alpha", "kl_weight"),
        *("episode_length", "weight_decay", "filter_temperature", "filter_threshold"),
    )
    adjustable: ClassVar[tuple[str, ...]] = ("episode_length",)
    scoring: ClassVar[tuple[str, ...]] = ("episode_length",)

    def least_memory(self) -> int:
        critics = training_bytes(self.critic_hidden or self.hidden, self.batch_size, self.critics)
        return training_bytes(self.hidden) + critics + training_bytes(self.model_hidden, self.batch_size, self.members)

    @property
    def needs_filter(self) -> bool:
        return bool(self.candidates or (self.penalty_weight and self.penalty.startswith("filter")))

    def check(self) -> None:
        super().check()
        problems = {
            f"--penalty must be one of {get_args(UncertaintyKind)}.": self.penalty not in get_args(UncertaintyKind),
            f"--penalty {self.penalty} has no effect until --penalty-weight is above 0.": (
                self.penalty != Config.penalty and not self.penalty_weight
            ),
            f"--elites {self.elites} is more than --members {self.members}.": self.elites > self.members,
            f"--held-out must be below 1, not {self.held_out}.": self.held_out >= 1,
            f"--filter-updates must be at least {self.filter_every}, for one snapshot.": self.filter_updates
            < self.filter_every,
            "--penalty-draws must be at least 2.": self.penalty_draws < 2,
            "--filter-threshold has no effect without --candidates.": self.filter_threshold and not self.candidates,
            "--disturbed has no effect until --disturbance is above 0.": self.disturbed and not self.disturbance,
            f"{flag('buffer_size')} must hold one round, --rollouts times --horizon.": (
                self.buffer_size < self.rollouts * self.horizon
            ),
        }
        for message, found in problems.items():
            if found:
                raise RunError(message)
