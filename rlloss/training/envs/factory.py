"""From an environment's name to a Gymnasium environment that gives a vector or channels-first images."""

import importlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from torchrl.envs import EnvBase

from rlloss._extras import MissingExtraError, require
from rlloss.training.config import RunError
from rlloss.training.envs.spaces import Pixels, Spaces

# The start of an id, the package that registers it, and rlloss's extra for that.
FAMILIES = {
    "ALE/": (["ale_py", "cv2"], "atari"),
    "MiniGrid-": (["minigrid"], "minigrid"),
    "dm_control/": (["dm_control", "shimmy"], "dm-control"),
}


def names_a_function(name: str) -> bool:
    """Whether ``name`` is ``module:function``, and not Gymnasium's ``module:Name-v0``."""
    return ":" in name and name.partition(":")[2].isidentifier()


def _is_image(space: Any) -> bool:
    shape = space.shape or ()
    is_picture = len(shape) == 3 or (len(shape) == 2 and min(shape) >= 32)
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and is_picture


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


class _MaskInInfo(gymnasium.Wrapper):
    """Puts an action mask in ``info``, from the observation or from an ``action_masks()`` method."""

    def _told(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        in_observation = isinstance(observation, dict) and "action_mask" in observation
        mask = observation["action_mask"] if in_observation else self.env.get_wrapper_attr("action_masks")()
        return {**info, "action_mask": mask}

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return observation, self._told(observation, info)

    def step(self, action: Any) -> Any:
        *results, info = self.env.step(action)
        return *results, self._told(results[0], info)


@dataclass(frozen=True)
class EnvSettings:
    """All that is needed to make an environment again.

    Attributes:
        name: A Gymnasium id, or ``module:function``.
        kwargs: The arguments to make it with.
        action_repeat: How many of its steps each action lasts.
        pixels: Observe the rendered picture, in this form.
        images: The form to give the environment's own images; by default they keep theirs.
        raw: No preprocessing: flatten images, and ignore action masks.
    """

    name: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    action_repeat: int = 1
    pixels: Pixels | None = None
    images: Pixels | None = None
    raw: bool = False

    @property
    def is_atari(self) -> bool:
        return self.name.rpartition(":")[2].startswith("ALE/") and not self.raw and self.kwargs.get("obs_type") != "ram"

    def _function(self) -> Callable[..., Any] | None:
        module, _, name = self.name.partition(":")
        return getattr(importlib.import_module(module), name, None) if names_a_function(self.name) else None

    def _plain(self, render: bool) -> gymnasium.Env:
        options = {**self.kwargs, **({"render_mode": "rgb_array"} if render else {})}
        if (function := self._function()) is None:
            for start, (packages, extra) in FAMILIES.items():
                for package in packages if self.name.startswith(start) else ():
                    require(package, extra)
            skips = {"frameskip": 1} if self.is_atari else {}  # The preprocessing skips frames itself.
            return gymnasium.make(self.name, disable_env_checker=True, **skips | options)
        takes_limit = "max_episode_steps" in inspect.signature(function).parameters
        limit = None if takes_limit else options.pop("max_episode_steps", None)
        env = function(**options)
        env = _from_torchrl(env) if isinstance(env, EnvBase) else env
        if not isinstance(env, gymnasium.Env):
            raise RunError(f"{self.name} must return a Gymnasium or a TorchRL environment, not a {type(env).__name__}.")
        return wrappers.TimeLimit(env, limit) if limit else env

    def _prepared(self, env: gymnasium.Env) -> gymnasium.Env:
        if self.is_atari:
            if self.images is None:
                return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)
            return wrappers.AtariPreprocessing(env, grayscale_obs=self.images.gray)
        space: Any = env.observation_space
        keys = list(space) if isinstance(space, spaces.Dict) else []
        if keys == ["direction", "image", "mission"]:  # MiniGrid's view is a grid of codes, not a picture.
            return wrappers.FlattenObservation(_entry(env, "image"))
        if "action_mask" in keys or env.has_wrapper_attr("action_masks"):
            env = _MaskInInfo(env)
        if "action_mask" in keys:
            keys.remove("action_mask")
            env = wrappers.FilterObservation(env, keys)
        if any(_is_image(space[key]) for key in keys) and len(keys) > 1:
            raise RunError(
                f"{self.name} observes an image beside other entries, {keys}, and a recipe takes one image or one "
                "vector. Pick with gymnasium.wrappers.FilterObservation in a function, or flatten all with --raw-env."
            )
        return _entry(env, keys[0]) if len(keys) == 1 and _is_image(space[keys[0]]) else env

    def _observed(self, env: gymnasium.Env) -> gymnasium.Env:
        if self.pixels is not None:
            env.reset(seed=0)
            env = wrappers.AddRenderObservation(env)
        elif self.raw or not _is_image(env.observation_space):
            is_box = isinstance(env.observation_space, spaces.Box)
            return env if is_box and len(env.observation_space.shape or ()) != 3 else wrappers.FlattenObservation(env)
        shape: Any = env.observation_space.shape
        is_first = len(shape) == 3 and shape[0] < min(shape[1:])
        if (form := self.pixels or self.images) is None:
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
            env = self._plain(render or self.pixels is not None)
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

    def describe(self, env: gymnasium.Env) -> Spaces:
        shape: Any = env.observation_space.shape
        if shape is None:
            raise RunError(f"{self.name} has observations of no fixed size, {env.observation_space}.")
        shape, actions = tuple(shape) if len(shape) == 3 else (math.prod(shape),), env.action_space
        if isinstance(actions, spaces.Box):
            low, high = (tuple(x.astype(float).ravel().tolist()) for x in (actions.low, actions.high))
            return Spaces(shape, low, high)
        if not isinstance(actions, spaces.Discrete | spaces.MultiDiscrete):
            raise RunError(
                f"{self.name} has the action space {actions}, and the recipes take Box, Discrete or MultiDiscrete."
            )
        masked = not self.raw and "action_mask" in env.reset(seed=0)[1]
        if isinstance(actions, spaces.Discrete):
            return Spaces(shape, choices=int(actions.n), masked=masked)
        factors = tuple(actions.nvec.ravel().tolist())
        return Spaces(shape, choices=sum(factors), factors=factors, masked=masked)


_channels_first = partial(np.moveaxis, source=-1, destination=0)
