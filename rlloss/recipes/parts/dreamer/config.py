"""The settings of the recipe ``dreamer-v3``, and the published ones as presets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from rlloss.training.config import RunError, WarmupConfig
from rlloss.training.limits import Capacity, Ceiling, Copies, Count, Rows, Share, Width, training_bytes
from rlloss.training.off_policy import updates_earned

_PUBLISHED = {"batch_size": 16, "length": 64, "horizon": 15, "groups": 32, "bins": 255, "limit": 20.0, "image_size": 64}
_PUBLISHED |= {"gamma": 1 - 1 / 333, "tau": 0.02, "entropy_coeff": 3e-4, "harmonize": False, "anneal": False}
_PUBLISHED |= {"standardize": False, "sample_state": True, "updates_per_frame": 512 / (16 * 64)}


def _first_release(belief_size: int, width: int, depth: int, channels: int) -> dict[str, Any]:
    sizes = {"belief_size": belief_size, "width": width, "depth": depth, "head_depth": depth, "channels": channels}
    return {
        **_PUBLISHED,
        **sizes,
        "classes": 32,
        "carry": False,
        "continuation": "mode",
        "model_lr": 1e-4,
        "actor_lr": 3e-5,
        "critic_lr": 3e-5,
    }


def _current_release(width: int) -> dict[str, Any]:
    sizes = {"belief_size": 8 * width, "width": width, "classes": width // 16, "channels": width // 16}
    rates = dict.fromkeys(("model_lr", "actor_lr", "critic_lr"), 4e-5)
    rules = {
        "version": "2025",
        "optimizer": "laprop",
        "carry": True,
        "continuation": "discount",
        "depth": 3,
        "head_depth": 1,
    }
    return {**_PUBLISHED, **sizes, **rates, **rules}


PRESETS = {
    "dmc": {
        "frames": 50_000,
        "action_repeat": 2,
        "envs": 4,
        "length": 16,
        "updates_per_frame": 0.15,
        "actor_lr": 3e-4,
        "free_nats": 0.3,
    },
    "xs": _first_release(256, 256, 1, 24),  # From the 2023 paper's table; the official code starts at "s".
    "s": _first_release(512, 512, 2, 32),
    "m": _first_release(1024, 640, 3, 48),
    "l": _first_release(2048, 768, 4, 64),
    "xl": _first_release(4096, 1024, 5, 96),
    "1m": _current_release(64),
    "12m": _current_release(256),
    "25m": _current_release(384),
    "50m": _current_release(512),
    "100m": _current_release(768),
    "200m": _current_release(1024),
    "400m": _current_release(1536),
}


@dataclass(kw_only=True)
class Config(WarmupConfig):
    pixels: bool = False
    """Observe the rendered image instead of the environment's vector."""
    image_size: Count = 32
    """The side of that image; for convolutions, a multiple of 16."""
    version: Literal["2023", "2025"] = "2023"
    """The first release of DreamerV3, or the current one. It sets the networks, the KL weights, the actor's gradient
    and the replay critic. The presets 1m to 400m also take that release's optimiser and continuation."""
    harmonize: bool = True
    """Learn the weights of the reconstruction, reward and KL terms."""
    gradient: Literal["reinforce", "dynamics"] | None = None
    """The actor's gradient; by default the version's."""
    continuation: Literal["mode", "probability", "discount"] = "probability"
    """How dreams use the continuation head. With its mode, an ending that the model is unsure of never happens."""
    standardize: bool = True
    """Standardise vector observations by their running moments, and subtract the mean image from images."""
    carry: bool = True
    """Resume each window from a stored belief, which every update refreshes."""
    sample_state: bool = False
    """Sample the latent state in evaluation too, as the published presets do. An exported policy takes its mode."""
    sample_dreams: bool = True
    """Dream with samples of the prior, instead of its mode."""
    normalize_returns: bool = True
    """Divide advantages by the running range of the returns."""
    model_first: bool = False
    """Step the model and then dream in it, as the 2023 release does. It costs a second pass over the batch."""

    envs: Copies = 8
    """Parallel environments in each process."""
    steps: Rows = 10
    """Steps of each environment between rounds of updates."""
    warmup_frames: int = 1000
    """Frames that each process collects with the untrained actor before learning starts."""
    updates_per_frame: float = 0.1
    """Gradient updates for each frame that a process collects (the update-to-data ratio)."""
    buffer_size: Capacity = 1_000_000
    """How many transitions the replay buffer keeps."""
    batch_size: Rows = 16
    """Windows in each update."""
    length: Rows = 8
    """Transitions in each window."""
    max_starts: Rows | None = None
    """How many episodes a window has room for at first; by default enough for episodes of nine steps."""
    horizon: Rows = 15
    """Imagined actions from each replayed state."""

    width: Width = 64
    """The size of the hidden layers."""
    depth: Count = 1
    """Hidden layers in the encoder, the decoder, the actor and the critic."""
    head_depth: Count = 1
    """Hidden layers in the reward and continuation heads."""
    belief_size: Width = 64
    """The size of the deterministic state."""
    groups: Count = 16
    """Categorical variables in the stochastic state."""
    classes: Count = 8
    """Classes of each."""
    smallest_map: int = 4
    """The side of the convolutions' smallest feature map. They have at most four stages, each of which halves it."""
    channels: Count = 0
    """The base number of channels of convolutional image networks. 0 takes MLPs for --pixels, and 16 for an
    environment's own images."""
    bins: Width = 63
    """Bins of the reward head and the critic."""
    limit: float = 10.0
    """The symlog of the largest reward or return that those bins can hold."""

    optimizer: Literal["adam", "laprop"] = "adam"
    """laprop is the current release's, with adaptive gradient clipping and a warm-up."""
    warmup: int = 1000
    """Updates over which laprop's learning rates rise."""
    model_lr: float = 3e-3
    """The learning rate of the world model and the harmonizers."""
    actor_lr: float = 1e-3
    """The actor's learning rate."""
    critic_lr: float = 2e-3
    """The critic's learning rate."""
    anneal: bool = True
    """Anneal the learning rates linearly to zero."""
    model_clip: Ceiling = 1000.0
    """Clips the gradient norm of the world model and the harmonizers."""
    actor_clip: Ceiling = 100.0
    """Clips the gradient norm of the actor."""
    critic_clip: Ceiling = 100.0
    """Clips the gradient norm of the critic."""
    gamma: Share = 0.99
    """The discount factor."""
    lmbda: Share = 0.95
    """The lambda of the returns."""
    tau: Share = 0.05
    """The step size of the slow critic's soft (Polyak) update."""
    slow_every: int = 1
    """The slow critic moves once in this many updates."""
    entropy_coeff: float = 3e-4
    """The weight of the actor's entropy."""
    kl_weights: tuple[float, float] | None = None
    """The weights of the dynamics and the representation in the KL; by default the version's. With harmonizers only
    their ratio counts."""
    free_nats: float = 1.0
    """The KL below which the model is not asked to predict its latent state better (free bits)."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = PRESETS
    may_be_zero: ClassVar[tuple[str, ...]] = ("warmup", "channels", "lmbda", "entropy_coeff", "free_nats", "kl_weights")

    def least_memory(self) -> int:
        layers = (self.belief_size + self.groups * self.classes, *[self.width] * self.depth)
        return training_bytes(layers, self.batch_size * self.length * self.horizon, 2)

    def check(self) -> None:
        super().check()
        if self.pixels and self.channels and self.image_size % 16:
            raise RunError(f"--image-size must be a multiple of 16, not {self.image_size}.")
        if self.version == "2025" and self.belief_size % 8:
            raise RunError(f"--belief-size must be a multiple of the 2025 cell's 8 blocks, not {self.belief_size}.")
        if self.model_first and self.version == "2025":
            raise RunError("--model-first needs --version 2023: the 2025 critic also trains the model.")
        if self.bins < 2 or self.limit > 80:
            raise RunError(f"--bins must be at least 2 and --limit at most 80, not {self.bins} and {self.limit}.")
        if self.buffer_size < (least := self.envs * max(self.length, self.steps)):
            raise RunError(f"--buffer-size must hold a window and a batch of each environment, {least} transitions.")

    def update_numbers(self, frames: int) -> range:
        """The numbers of the updates that the latest batch has earned, once a process has collected ``frames``."""
        collected = frames - max(self.warmup_frames, self.envs * self.length)
        return updates_earned(collected, self.envs * self.steps, self.updates_per_frame)
