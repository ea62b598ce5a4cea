"""The settings that all recipes share."""

import dataclasses
import json
import math
import typing
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from rlloss import migrations

if TYPE_CHECKING:
    Importable: TypeAlias = Any
else:
    Importable = str  # What the command line can parse. From Python, the object itself will do too.

# Settings whose names hold one of these words are limits, which may be infinite.
_LIMITS = ("max", "clip", "seconds")


class RunError(Exception):
    """A run cannot start or go on, for the reason in the message."""


@dataclass(kw_only=True)
class RunConfig:
    """Each field is a flag of ``rlloss train``."""

    env: str = ""
    """A Gymnasium id, such as Pendulum-v1; 'package:Name-v0' imports the package first. Or module:function, which
    returns a Gymnasium or a TorchRL environment."""
    env_kwargs: str = "{}"
    """The environment's keyword arguments, as JSON."""
    action_repeat: int = 1
    """How many of the environment's steps each action lasts. Together they count as one frame."""
    raw_env: bool = False
    """Do no preprocessing: flatten images into vectors, and ignore action masks."""
    env_workers: bool = False
    """Step each copy of the environment in a process of its own, which pays for a slow simulator."""
    frames: int = 100_000
    """How many environment steps to train on, over all processes."""
    seed: int = 0
    """Seeds the networks, the exploration and the environments."""
    out: Path | None = None
    """The run's folder; by default runs/RECIPE-ENV-seedSEED."""
    device: str = "cpu"
    """Where the networks and the data live, such as cuda."""
    compile: bool = False
    """Compile each whole update, and the acting policy. The first run takes a minute or more to start."""
    cudagraphs: bool = False
    """Capture each update as a CUDA graph."""
    resume: bool = False
    """Continue the run in the folder from its checkpoint."""
    tensorboard: bool = False
    """Log to TensorBoard as well as to CSV files."""
    logger: str = ""
    """Log to one of TorchRL's loggers too, such as wandb or mlflow."""
    set: tuple[str, ...] = ()
    """Weights and coefficients of the loss by name, such as kl.free_nats=0.5. A wrong name lists them all."""
    callbacks: tuple[Importable, ...] = ()
    """Each a Callback or its class, as module:name."""
    save_log: bool = False
    """Write the experience to experience.npz, which offline-sac can learn from."""
    eval_episodes: int = 100
    """How many fresh episodes the final score is the mean of."""
    eval_every: int = 0
    """Frames between evaluations during training, of up to 10 episodes each; 0 makes none."""
    checkpoint_seconds: float = 60.0
    """The time between checkpoints."""
    threads: int = 1
    """PyTorch's CPU threads. More pay only for large networks."""
    progress: bool = True
    """Show a progress bar."""

    #: Named settings that suit one task, chosen with ``--preset`` or :meth:`preset`.
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    #: The numbers that may be zero. All others must be positive, except those in ``signed``.
    may_be_zero: ClassVar[tuple[str, ...]] = ()
    signed: ClassVar[tuple[str, ...]] = ()
    #: The recipe's own fields that may change when a run is resumed.
    adjustable: ClassVar[tuple[str, ...]] = ()
    #: For a field that you add to your recipe with another default, the value that its earlier runs go on with.
    former: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def preset(cls, name: str, **settings: Any) -> Self:
        """The named preset, with ``settings`` on top."""
        if name not in cls.presets:
            raise RunError(f"This recipe has no preset {name!r}. Its presets are: {', '.join(cls.presets) or 'none'}.")
        return cls(**{**cls.presets[name], **settings})

    def check(self) -> None:
        """Refuse numbers that cannot be meant."""
        for name, value in vars(self).items():
            for number in value if isinstance(value, tuple) else (value,):
                if isinstance(number, bool) or not isinstance(number, int | float) or name in self.signed:
                    continue
                zero = name in (*self.may_be_zero, "seed", "checkpoint_seconds", "eval_every", "warmup_frames")
                if math.isnan(number) or number < 0 or (number == 0 and not zero):
                    own = not type(self).__module__.startswith("rlloss.")
                    hint = f" Your Config can allow it: list {name!r} in may_be_zero or in signed." if own else ""
                    raise RunError(f"{flag(name)} must be {'0 or more' if zero else 'above 0'}, not {number}.{hint}")
                if name in ("gamma", "lmbda", "tau", "clip_epsilon") and number > 1:
                    raise RunError(f"{flag(name)} must be at most 1, not {number}.")
                if number == math.inf and not any(word in name for word in _LIMITS):
                    raise RunError(f"{flag(name)} must be finite.")
        if self.seed >= 2**64:
            raise RunError("--seed must be below 2^64.")
        self.keywords()
        if 0 < self.frames <= getattr(self, "warmup_frames", 0):
            warnings.warn("--warmup-frames is not below --frames, so nothing will be learned.", stacklevel=2)

    def keywords(self) -> dict[str, Any]:
        """The environment's keyword arguments."""
        try:
            return {**(json.loads(self.env_kwargs) if isinstance(self.env_kwargs, str) else self.env_kwargs)}
        except (ValueError, TypeError) as error:
            raise RunError(f"""--env-kwargs must be a JSON object, such as '{{"g": 5.0}}': {error}""") from error

    def to_json(self) -> dict[str, Any]:
        """Plain values. A function is stored as its import path."""
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of :meth:`to_json`. A field that was added since takes its ``former`` value, or its default."""
        hints, stored = typing.get_type_hints(cls), migrations.settings(stored)
        settings: dict[str, Any] = dict(cls.former)
        for name in {field.name for field in dataclasses.fields(cls)} & stored.keys():
            value = tuple(stored[name]) if isinstance(stored[name], list) else stored[name]
            is_path = Path in (hints[name], *typing.get_args(hints[name]))
            settings[name] = Path(value) if is_path and isinstance(value, str) else value
        return cls(**settings)


WarmupFrames: TypeAlias = int


@dataclass(kw_only=True)
class WarmupConfig(RunConfig):
    """The settings of a recipe that collects before it learns."""

    warmup_frames: int = 1000
    """Frames that are collected before learning starts."""


# What may differ when a run is resumed: how it runs, and not what it learns.
ADJUSTABLE = {field.name for field in dataclasses.fields(RunConfig)} - {
    "env",
    "env_kwargs",
    "action_repeat",
    "raw_env",
    "seed",
    "save_log",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if callable(value) or hasattr(value, "after_update"):
        return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__qualname__)}"
    return str(value) if isinstance(value, Path) else value
