"""From an environment's name to a Gymnasium environment that gives a vector or channels-first images."""

import importlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from torchrl.envs import EnvBase

from rlloss._extras import MissingExtraError, require
from rlloss.training.config import RunConfig, RunError
from rlloss.training.envs.spaces import Pixels, Spaces
from rlloss.training.envs.wrappers import FinalObservation, Flattened, MaskInInfo, VectorInInfo

# The start of an id, the package that registers it, and rlloss's extra for that.
FAMILIES = {
    "ALE/": (["ale_py", "cv2"], "atari"),
    "MiniGrid-": (["minigrid"], "minigrid"),
    "dm_control/": (["dm_control", "shimmy"], "dm-control"),
}


def names_a_function(name: str) -> bool:
    """Whether ``name`` is ``module:function``, and not Gymnasium's ``module:Name-v0``."""
    return ":" in name and name.partition(":")[2].isidentifier()


def _entry(env: gymnasium.Env, key: str) -> gymnasium.Env:
    return wrappers.TransformObservation(env, lambda x: x[key], env.observation_space[key])  # type: ignore[index]


def _from_torchrl(env: EnvBase) -> gymnasium.Env:
    if env.batch_size:
        raise RunError(f"The function must return one environment, and this one has the batch size {env.batch_size}.")
    name = f"rlloss/TorchRL{id(env)}-v0"
    EnvBase.register_gym(name, entry_point=lambda **_: env, to_numpy=True, backend="gymnasium")
    try:
        return gymnasium.make(name, disable_env_checker=True)
    finally:
        del gymnasium.registry[name]


def _entries(space: Any, path: tuple[str, ...] = ()) -> list[Any]:
    """The leaves of ``space`` in the order that Gymnasium flattens them, as :attr:`Spaces.entries` holds them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [leaf for key, child in children for leaf in _entries(child, (*path, str(key)))]
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return [(path, (spaces.flatdim(space),) if space.shape is None else tuple(space.shape), ())]
    first = np.ravel(space.start)
    last = first + np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return [(path, tuple(space.shape or ()), tuple(zip(first.tolist(), last.tolist(), strict=True)))]


def _unstacked(env: gymnasium.Env) -> gymnasium.Env:
    """A stack of colour frames as one image, with the frames' channels one after another."""
    _, *frame = env.observation_space.shape or ()

    def join(x: np.ndarray) -> np.ndarray:
        return np.concatenate(x if frame[0] < min(frame[1:]) else np.moveaxis(x, -1, 1))

    shape = join(np.empty(env.observation_space.shape or ())).shape
    return wrappers.TransformObservation(env, join, spaces.Box(0, 255, shape, np.uint8))


def _check_resolution(name: str, seen: Spaces) -> None:
    """Saved policies and logs hold float32, which has to tell a few hundred actions apart."""
    for low, high in zip(seen.low, seen.high, strict=True):
        if 0 < high - low < 256 * float(np.finfo(np.float32).eps) * max(-low, high):
            raise RunError(
                f"{name} takes an action between {low} and {high}, which is too narrow for float32, so far from 0. "
                "Shift it with gymnasium.wrappers.TransformAction, in a function."
            )


@dataclass(frozen=True)
class EnvSettings:
    """All that is needed to make an environment again.

    Attributes:
        name: A Gymnasium id, or ``module:function``.
        kwargs: The arguments to make it with.
        action_repeat: How many of its steps each action lasts.
        pixels: Observe the rendered image, in this form.
        images: The form to give the environment's own images; by default they keep theirs.
        raw: No preprocessing: flatten images, and ignore action masks.
        scale_actions: Take each bounded continuous action between -1 and 1.
        frame_stacks: A stack of colour frames is an image, and not a vector.
    """

    name: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    action_repeat: int = 1
    pixels: Pixels | None = None
    images: Pixels | None = None
    raw: bool = False
    scale_actions: bool = False
    frame_stacks: bool = True

    @classmethod
    def of(cls, config: RunConfig, pixels: Pixels | None = None, images: Pixels | None = None) -> "EnvSettings":
        """Those of a run."""
        preparation = config.raw_env, config.scale_actions, config.frame_stacks
        return cls(config.env, config.keywords(), config.action_repeat, pixels, images, *preparation)

    @property
    def is_atari(self) -> bool:
        return self.name.rpartition(":")[2].startswith("ALE/") and not self.raw and self.kwargs.get("obs_type") != "ram"

    def _is_image(self, space: Any) -> bool:
        shape: Any = space.shape or ()
        is_stack = self.frame_stacks and len(shape) == 4 and min(shape[1], shape[3]) <= 4
        is_picture = is_stack or len(shape) == 3 or (len(shape) == 2 and min(shape) >= 32)
        return isinstance(space, spaces.Box) and space.dtype == np.uint8 and is_picture

    def _function(self) -> Callable[..., Any] | None:
        module, _, name = self.name.partition(":")
        return getattr(importlib.import_module(module), name, None) if names_a_function(self.name) else None

    def _plain(self, render: bool) -> gymnasium.Env:
        options = {**self.kwargs, **({"render_mode": "rgb_array"} if render else {})}
        if (function := self._function()) is None:
            for start, (packages, extra) in FAMILIES.items():
                for package in packages if self.name.startswith(start) else ():
                    require(package, extra)
            if self.is_atari:  # The preprocessing skips frames itself, and the time limit comes after it.
                options = {"frameskip": 1} | options | {"max_episode_steps": None}
            return gymnasium.make(self.name, disable_env_checker=True, **options)
        takes_limit = "max_episode_steps" in inspect.signature(function).parameters
        limit = None if takes_limit else options.pop("max_episode_steps", None)
        env = function(**options)
        env = _from_torchrl(env) if isinstance(env, EnvBase) else env
        if not isinstance(env, gymnasium.Env):
            raise RunError(f"{self.name} must return a Gymnasium or a TorchRL environment, not a {type(env).__name__}.")
        return wrappers.TimeLimit(env, limit) if limit else env

    def _atari(self, env: Any) -> gymnasium.Env:
        no_ops = 30 if env.unwrapped.get_action_meanings()[0] == "NOOP" else 0
        env = wrappers.AtariPreprocessing(env, no_ops, grayscale_obs=self.images is None or self.images.gray)
        if (limit := self.kwargs.get("max_episode_steps") or 0) > 0:
            env = wrappers.TimeLimit(env, -(-limit // self.action_repeat))
        return wrappers.FrameStackObservation(env, 4) if self.images is None else env

    def _prepared(self, env: gymnasium.Env) -> gymnasium.Env:
        if self.is_atari:
            return self._atari(env)
        space: Any = env.observation_space
        keys = list(space) if isinstance(space, spaces.Dict) else []
        if keys == ["direction", "image", "mission"]:  # MiniGrid's view is a grid of codes, not a picture.
            return wrappers.FlattenObservation(_entry(env, "image"))
        if "action_mask" in keys or env.has_wrapper_attr("action_masks"):
            env = MaskInInfo(env)
        if "action_mask" in keys:
            keys.remove("action_mask")
            env = wrappers.FilterObservation(env, keys)
        images = [key for key in keys if self._is_image(space[key])]
        if len(images) > 1:
            raise RunError(
                f"{self.name} observes several images, {images}, and a recipe takes one. Pick with "
                "gymnasium.wrappers.FilterObservation in a function, or flatten all with --raw-env."
            )
        if not images or self.pixels is not None:
            return env
        return VectorInInfo(env, images[0]) if len(keys) > 1 else _entry(env, images[0])

    def _observed(self, env: gymnasium.Env) -> gymnasium.Env:
        if self.pixels is not None:
            env.reset(seed=0)
            env = wrappers.AddRenderObservation(env)
        elif self.raw or not self._is_image(env.observation_space):
            is_box = isinstance(env.observation_space, spaces.Box)
            return env if is_box and len(env.observation_space.shape or ()) != 3 else Flattened(env)
        shape: Any = env.observation_space.shape
        form = self.pixels or self.images
        if len(shape) == 4:
            if form is None:
                return _unstacked(env)
            # Such a recipe keeps its own history, as a stack of frames or as a recurrent state.
            env = wrappers.TransformObservation(env, lambda x: x[-1], spaces.Box(0, 255, shape := shape[1:], np.uint8))
        is_first = len(shape) == 3 and shape[0] < min(shape[1:])
        if form is None:
            order = (lambda x: x[None]) if len(shape) == 2 else (lambda x: x) if is_first else _channels_first
            return wrappers.TransformObservation(env, order, spaces.Box(0, 255, order(np.empty(shape)).shape, np.uint8))
        one = (1 if form.gray else 3, form.size, form.size)
        shrink = (lambda x: form.shrink(np.moveaxis(x, 0, -1))) if is_first else form.shrink
        env = wrappers.TransformObservation(env, shrink, spaces.Box(0, 255, one, np.uint8))
        return wrappers.ReshapeObservation(
            wrappers.FrameStackObservation(env, form.frames), (form.frames * one[0], *one[1:])
        )

    def make(self, *, render: bool = False) -> gymnasium.Env:
        """A new environment. With ``render``, it can draw itself."""
        if not self.name:
            raise RunError("Name an environment with --env, such as --env Pendulum-v1.")
        try:
            env: gymnasium.Env = FinalObservation(self._plain(render or self.pixels is not None))
            env = wrappers.RepeatAction(env, self.action_repeat) if self.action_repeat > 1 else env
            return self._observed(env if self.raw else self._prepared(env))
        except MissingExtraError:
            raise
        except gymnasium.error.DependencyNotInstalled as error:
            raise RunError(
                f'{self.name} needs a package that is missing: {error}. For the usual ones, pip install ".[envs]".'
            ) from error
        except NotImplementedError as error:
            raise RunError(f"The observations of {self.name} cannot be flattened into a vector.") from error
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise RunError(f"The environment {self.name!r} cannot be made: {error}") from error
        except Exception as error:
            if not type(error).__module__.startswith("mujoco"):
                raise
            raise RunError(f"MuJoCo failed: {error}. To render without a display, set MUJOCO_GL=egl.") from error

    def describe(self, env: gymnasium.Env) -> Spaces:
        shape: Any = env.observation_space.shape
        if shape is None:
            raise RunError(f"{self.name} has observations of no fixed size, {env.observation_space}.")
        seen, actions = Spaces(tuple(shape) if len(shape) == 3 else (math.prod(shape),)), env.action_space
        whole = env.get_wrapper_attr("flattened_space") if env.has_wrapper_attr("flattened_space") else None
        if isinstance(whole, spaces.Dict):
            entries = () if list(whole) == ["observation"] else tuple(_entries(whole))
            seen = replace(seen, entries=entries, vector_size=spaces.flatdim(whole) if seen.pixels else 0)
        if isinstance(actions, spaces.Box):
            low, high = (tuple(x.astype(float).ravel().tolist()) for x in (actions.low, actions.high))
            seen = replace(seen, low=low, high=high, integer=actions.low.dtype.kind != "f")
            if self.scale_actions and actions.dtype == np.float64:
                _check_resolution(self.name, seen)
            return seen.scaled() if self.scale_actions else seen
        if not isinstance(actions, spaces.Discrete | spaces.MultiDiscrete):
            raise RunError(
                f"{self.name} has the action space {actions}, and the recipes take Box, Discrete or MultiDiscrete."
            )
        start = tuple(np.ravel(actions.start).tolist()) if np.any(actions.start) else ()
        seen = replace(seen, start=start, masked=not self.raw and "action_mask" in env.reset(seed=0)[1])
        if isinstance(actions, spaces.Discrete):
            return replace(seen, choices=int(actions.n))
        factors = tuple(actions.nvec.ravel().tolist())
        return replace(seen, choices=sum(factors), factors=factors)


_channels_first = partial(np.moveaxis, source=-1, destination=0)
