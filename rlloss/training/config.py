"""The settings that all recipes share."""

import dataclasses
import inspect
import json
import math
import sys
import typing
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeAlias

import tyro

from rlloss import migrations
from rlloss.training.limits import Copies, Count, Limits, Widths, training_bytes

if TYPE_CHECKING:
    Importable: TypeAlias = Any
    Choice: TypeAlias = bool | None
else:
    Importable = str  # What the command line can parse. From Python, the object itself will do too.
    # Two flags. Without either it is None, and the run chooses.
    Choice = Annotated[bool, tyro.conf.arg(help_behavior_hint="(default: as the run sees fit)")]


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
    """Flatten images into vectors and ignore action masks, with no preprocessing."""
    scale_actions: bool = True
    """The networks see each bounded continuous action between -1 and 1, whatever its unit in the environment."""
    frame_stacks: bool = True
    """A stack of colour frames is an image, and not a vector."""
    env_workers: bool = False
    """Step each copy of the environment in a process of its own, which pays for a slow simulator."""
    frames: int = 100_000
    """How many frames to train on, over all processes. A frame is --action-repeat steps of an environment."""
    seed: Annotated[int, Limits(0, 2**64 - 1)] = 0
    """Seeds the networks, the exploration and the environments."""
    out: Path | None = None
    """The run's folder; by default runs/RECIPE-ENV-seedSEED."""
    device: str = "cpu"
    """Where the networks and the data live, such as cuda."""
    compile: Choice = None
    """Compile each whole update and the acting policy, or refuse what cannot be. By default a run compiles whatever it
    can, if 8,000 updates remain."""
    cudagraphs: bool = False
    """Capture each update as a CUDA graph."""
    bfloat16: bool = False
    """Run the updates' forward passes in bfloat16, which pays only on hardware for it. Weights stay in float32."""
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
    eval_episodes: Copies = 100
    """How many fresh episodes the final score is the mean of."""
    eval_steps: Annotated[int, Limits(0)] = 0
    """The most steps of an evaluation episode, for an environment whose episodes may never end. 0 leaves the
    environment's time limit; without one, an episode that does not end is an error."""
    eval_every: Annotated[int, Limits(0)] = 0
    """Frames between evaluations during training, of up to 10 episodes each; 0 makes none."""
    checkpoint_seconds: Annotated[float, Limits(0, math.inf)] = 60.0
    """Seconds between checkpoints."""
    threads: Count = 1
    """PyTorch's CPU threads. More pay only for large networks."""
    progress: bool = True
    """Show a progress bar."""

    #: Named settings that suit one task, chosen with ``--preset`` or :meth:`preset`.
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    #: The numbers that may be zero. All others must be positive, unless ``signed`` or their ``Limits`` say otherwise.
    may_be_zero: ClassVar[tuple[str, ...]] = ()
    signed: ClassVar[tuple[str, ...]] = ()
    #: The recipe's own fields that may change when a run is resumed.
    adjustable: ClassVar[tuple[str, ...]] = ()
    #: Those of them that change only how the run is scored, and so need no further training.
    scoring: ClassVar[tuple[str, ...]] = ()
    #: For a field that you add to your recipe with another default, the value that its earlier runs go on with.
    former: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def preset(cls, name: str, **settings: Any) -> Self:
        """The named preset, with ``settings`` on top."""
        if name not in cls.presets:
            raise RunError(f"This recipe has no preset {name!r}. Its presets are: {', '.join(cls.presets) or 'none'}.")
        return cls(**{**cls.presets[name], **settings})

    @classmethod
    def _limits(cls, name: str, hint: Any) -> Limits:
        owner = next((base for base in cls.__mro__ if name in inspect.get_annotations(base)), cls)
        # Nothing is known of a setting of one's own, which may be a limit that infinity turns off.
        limits = Limits() if owner.__module__.startswith("rlloss.") else Limits(most=math.inf)
        declared = (x for each in (hint, *typing.get_args(hint)) for x in getattr(each, "__metadata__", ()))
        limits = next((x for x in declared if isinstance(x, Limits)), limits)
        if limits.least is None and name in (*cls.signed, *cls.may_be_zero, "warmup_frames"):
            return Limits(-max(limits.most, sys.float_info.max) if name in cls.signed else 0, limits.most)
        return limits

    def least_memory(self) -> int:
        """The bytes that the networks need at the least, whatever the environment."""
        hints = typing.get_type_hints(type(self), include_extras=True)
        return sum(training_bytes(getattr(self, name)) for name, hint in hints.items() if hint == Widths)

    def check(self) -> None:
        """Refuse numbers that cannot be meant."""
        kind, hints = type(self), typing.get_type_hints(type(self), include_extras=True)
        check_fields(kind)
        for name, value in vars(self).items():
            limits = self._limits(name, hints.get(name))
            for number in value if isinstance(value, tuple | list) else (value,):
                is_number = isinstance(number, int | float) and not isinstance(number, bool)
                if is_number and (problem := limits.problem(number)):
                    own = number <= 0 and not kind.__module__.startswith("rlloss.")
                    hint = f" Your Config can allow it: list {name!r} in may_be_zero or in signed." if own else ""
                    raise RunError(f"{flag(name)} must be {problem}, not {number}.{hint}")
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
    "scale_actions",
    "frame_stacks",
    "bfloat16",
    "seed",
    "save_log",
}

# Those of them that do change what it learns from then on.
LEARNED_WITH = ("frames", "set", "callbacks")


def check_fields(kind: type[RunConfig]) -> None:
    """Refuse settings that a dataclass passes over: they would have no flags, or would keep their base's default."""
    hints, fields = typing.get_type_hints(kind), {field.name for field in dataclasses.fields(kind)}
    for base in (base for base in kind.__mro__ if issubclass(base, RunConfig)):
        annotated = inspect.get_annotations(base)
        for name in annotated if "__dataclass_fields__" not in vars(base) else ():
            if ClassVar not in (hints[name], typing.get_origin(hints[name])):
                raise RunError(f"The setting {name!r} would be lost. Put @dataclass(kw_only=True) above its Config.")
        for name in sorted(fields & vars(base).keys() - annotated.keys()):
            if (value := vars(base)[name]) != kind.__dataclass_fields__[name].default:
                raise RunError(
                    f"{name} = {value!r} would have no effect. Give it a type, as in {name}: "
                    f"{type(value).__name__} = {value!r}, in a Config with @dataclass(kw_only=True)."
                )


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
