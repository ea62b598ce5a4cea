"""Returns and advantages.

All tensors of a call have one shape. Flags may be bool, integer or float. ``gamma`` and ``lmbda`` are numbers, or
tensors that broadcast to ``reward``. Results are at least float32, and differentiable.
"""

import math

import torch
from torch import Tensor

from rlloss._torch import under_dispatch_mode, under_transform
from rlloss.functional.scan import check_broadcasts, discounted_scan, time_axis
from rlloss.functional.shapes import as_flag, check_same_shape, widen


def _floats(*tensors: Tensor) -> list[Tensor]:
    if any(x.dtype == torch.float64 for x in tensors):
        return [x.double() for x in tensors]
    return [widen(x) for x in tensors]


def _factor(name: str, factor: Tensor | float, reward: Tensor) -> Tensor | float:
    if isinstance(factor, Tensor):
        check_broadcasts(name, factor, reward)
        # A scalar tensor promotes like a number, so it may keep its precision.
        return factor.to(reward.dtype) if factor.ndim or not reward.ndim else widen(factor)
    if not 0 <= factor <= 1:
        raise ValueError(f"{name} must be in [0, 1], not {factor}.")
    return factor


def one_step_return(reward: Tensor, next_value: Tensor, *, terminated: Tensor, gamma: Tensor | float) -> Tensor:
    """``reward + gamma * next_value``, and the reward alone on a terminated step, whatever its next value.

    >>> one_step_return(torch.zeros(2), torch.ones(2), terminated=torch.tensor([0, 1]), gamma=1.0)
    tensor([1., 0.])
    """
    check_same_shape(reward=reward, next_value=next_value, terminated=terminated)
    reward, next_value = _floats(reward, next_value)
    # Select instead of multiplying by a mask: a terminal state's value may be NaN.
    return reward + _factor("gamma", gamma, reward) * torch.where(as_flag(terminated), 0.0, next_value)


def lambda_return(
    reward: Tensor,
    next_value: Tensor,
    *,
    terminated: Tensor,
    done: Tensor,
    gamma: Tensor | float,
    lmbda: Tensor | float,
    time_dim: int,
) -> Tensor:
    """Blend the n-step returns along each trajectory::

        G[t] = reward[t] + gamma * ((1 - lmbda) * next_value[t] + lmbda * G[t + 1])

    A ``terminated`` step earns its reward alone. Any other ``done`` step, like the last one, bootstraps fully from
    ``next_value``.

    >>> never = torch.zeros(3, dtype=torch.bool)
    >>> lambda_return(torch.ones(3), torch.zeros(3), terminated=never, done=never, gamma=0.5, lmbda=1.0, time_dim=0)
    tensor([1.7500, 1.5000, 1.0000])
    """
    check_same_shape(reward=reward, next_value=next_value, terminated=terminated, done=done)
    axis = time_axis(reward, time_dim)
    reward, next_value = _floats(reward, next_value)
    gamma, lmbda = _factor("gamma", gamma, reward), _factor("lmbda", lmbda, reward)
    terminated = as_flag(terminated)
    cut = as_flag(done) | terminated
    if reward.shape[axis]:
        cut.select(axis, -1).fill_(True)
    onward = lmbda * (~cut).to(reward.dtype)
    own = one_step_return(reward, next_value, terminated=terminated, gamma=gamma * (1 - onward))
    return discounted_scan(own, gamma * onward, time_dim=axis)


def _can_fuse(tensors: list[Tensor], factors: tuple[Tensor | float, ...], axis: int) -> bool:
    """Whether the one-pass CPU kernel applies: plain data, constant factors, no gradient and time innermost."""
    if torch.compiler.is_compiling() or under_transform() or under_dispatch_mode():
        return False
    scalars = [factor for factor in factors if isinstance(factor, Tensor)]
    graph = torch.is_grad_enabled()
    return (
        all(type(x) is Tensor and x.is_cpu and not (graph and x.requires_grad) for x in tensors + scalars)
        and all(factor.ndim == 0 for factor in scalars)
        and tensors[0].numel() > 0
        and math.prod(tensors[0].shape[axis + 1 :]) == 1
    )


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    *,
    terminated: Tensor,
    done: Tensor,
    gamma: Tensor | float,
    lmbda: Tensor | float,
    time_dim: int,
) -> tuple[Tensor, Tensor]:
    """The generalised advantage estimate ``A`` and the value target ``A + value``::

        A[t] = reward[t] + gamma * next_value[t] - value[t] + gamma * lmbda * A[t + 1]

    ``terminated`` removes the bootstrap and cuts the recursion; ``done`` only cuts it.

    >>> ones, never = torch.ones(2), torch.zeros(2, dtype=torch.bool)
    >>> gae(ones, ones, ones, terminated=never, done=never, gamma=0.5, lmbda=1.0, time_dim=0)
    (tensor([0.7500, 0.5000]), tensor([1.7500, 1.5000]))
    """
    check_same_shape(reward=reward, value=value, next_value=next_value, terminated=terminated, done=done)
    axis = time_axis(reward, time_dim)
    reward, value, next_value = _floats(reward, value, next_value)
    gamma, lmbda = _factor("gamma", gamma, reward), _factor("lmbda", lmbda, reward)
    terminated, done = as_flag(terminated), as_flag(done)
    inputs = [reward, value, next_value, terminated, done]
    if _can_fuse(inputs, (gamma, lmbda), axis):
        from rlloss.functional.kernels import cpu

        return cpu.gae(inputs, reward.shape[axis], float(gamma), float(lmbda))
    error = one_step_return(reward, next_value, terminated=terminated, gamma=gamma) - value
    advantage = discounted_scan(error, gamma * lmbda * (~(done | terminated)).to(error.dtype), time_dim=axis)
    return advantage, advantage + value
