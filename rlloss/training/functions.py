"""Reward and termination functions: a user's, by import path, and the ones that come with rlloss."""

import pkgutil
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from rlloss.dynamics.transitions import TransitionFunction, evaluate
from rlloss.logs.rewards import by_name
from rlloss.training.config import RunError, flag
from rlloss.training.envs.spaces import Spaces
from rlloss.training.envs.units import ActionUnits

if TYPE_CHECKING:
    FunctionSetting: TypeAlias = str | TransitionFunction
else:
    FunctionSetting = str  # What the command line can parse. From Python, the function itself will do too.


def pendulum_reward(state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
    """The reward of Gymnasium's ``Pendulum-v1``, differentiable, from ``(cos, sin, velocity)`` and the torque.

    >>> pendulum_reward(torch.tensor([1.0, 0.0, 2.0]), torch.zeros(1), torch.zeros(3))
    tensor(-0.4000)
    """
    cos, sin, velocity = state.unbind(-1)
    return -(torch.atan2(sin, cos).square() + 0.1 * velocity.square() + 0.001 * action[..., 0].clamp(-2, 2).square())


def _in_units(fn: TransitionFunction, units: ActionUnits) -> TransitionFunction:
    return lambda state, action, next_state: fn(state, units.to_environment(action), next_state)


def load_function(
    name: str, setting: FunctionSetting, spaces: Spaces, device: torch.device, *, differentiable: bool = False
) -> TransitionFunction | None:
    """The function that the setting ``name`` stands for, tried once so that a mistake shows before any training.

    It is called with actions as ``spaces`` bounds them, and the user's function gets them in the environment's units.
    """
    if not setting:
        return None
    try:
        fn = pkgutil.resolve_name(setting) if isinstance(setting, str) else setting
    except (ImportError, AttributeError, ValueError) as error:
        raise RunError(
            f"{flag(name)} {setting} cannot be imported: {error}. Write it as module:function, such as "
            "my_task:reward for my_task.py in this folder."
        ) from error
    if named := spaces.columns:
        fn = by_name(fn, named["observations"] + named["exogenous"], named["actions"])
    if spaces.units:
        fn = _in_units(fn, ActionUnits(spaces, device))
    sizes = spaces.observation_size, spaces.action_size, spaces.observation_size
    # As many rows as no vector has entries, so that indexing the wrong dimension shows.
    inputs = [torch.ones(sum(sizes), size, device=device, requires_grad=differentiable) for size in sizes]
    try:
        result = evaluate(name, fn, *inputs)
    except Exception as error:
        raise RunError(
            f"{flag(name)} must be a function of three batches of tensors (state, action, next_state), and calling it "
            f"gave {type(error).__name__}: {error}"
        ) from error
    if differentiable and not result.requires_grad:
        raise RunError(
            f"{flag(name)} has no gradient. Write it in PyTorch operations, or learn it with --reward model."
        )
    return fn
