"""The latent states that all terms share, and the target of their values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlloss.algorithms.tdmpc2.networks import two_values
from rlloss.batch.context import Context
from rlloss.core.estimator import Estimator
from rlloss.functional.returns import one_step_return
from rlloss.plumbing.calls import call
from rlloss.plumbing.coefficients import Tunable, check_count
from rlloss.plumbing.keys import Key, Renamable, under_next, unique


def outputs_of(module: Any, ctx: Context, *inputs: Tensor) -> list[Tensor]:
    """What ``module`` writes for these values of its ``in_keys``."""
    result = call(module, TensorDict(dict(zip(module.in_keys, inputs, strict=True)), ctx.shape))
    return [result[key] for key in module.out_keys]


class LatentQ(Estimator):
    """Bootstrap from the smaller of two random target critics, at the encoded next state and the prior's action."""

    def __init__(self, encoder: Any, prior: Any, critics: Any, *, gamma: float) -> None:
        super().__init__(None, gamma=gamma)
        self.encoder, self.prior, self.critics = encoder, prior, critics
        self.register_coefficient("gamma", gamma, 0, 1)  # Again, now that the networks tell the device.

    def next_keys(self) -> list[Key]:
        return list(self.encoder.in_keys)

    def next_value(self, rows: Context, following: TensorDictBase | None = None) -> Tensor:
        after = rows.over(self.successors(rows) if following is None else following)
        latent = after.run(self.encoder)[self.encoder.out_keys[0]]
        action = outputs_of(self.prior, after, latent)[0]
        return two_values(self.critics, latent, action, "target").amin(-1, keepdim=True)

    def estimate(self, rows: Context) -> Tensor:
        value = self.next_value(rows)
        reward, terminated, gamma = self.transition(rows, value)
        return one_step_return(reward, value, terminated=terminated, gamma=gamma)


class Steps(NamedTuple):
    """For each row: its latent state, its action and the predicted next state, and ``[*batch, 1]`` of the rest."""

    latent: Tensor
    action: Tensor
    predicted: Tensor
    #: Whether the row's latent state is its encoded observation.
    is_start: Tensor
    #: ``rho`` to the power of the number of predictions that led to that state.
    weight: Tensor


class Unroll(Renamable, Tunable):
    """Predicts latent states along the stored actions.

    It starts anew from the encoded observation after each cut, and after ``horizon`` steps.
    """

    @dataclass
    class _AcceptedKeys:
        action: Key = "action"

    rho: Tensor

    def __init__(self, encoder: nn.Module, dynamics: nn.Module, estimator: LatentQ, horizon: int, rho: float) -> None:
        super().__init__()
        self.encoder: Any = encoder
        self.dynamics, self.estimator, self.horizon = dynamics, estimator, check_count("horizon", horizon)
        self.register_coefficient("rho", rho, 0, 1)
        self._start_keys(None)

    @property
    def in_keys(self) -> list[Key]:
        return unique([*self.encoder.in_keys, self.tensor_keys.action, *self.estimator.in_keys])

    def _depths(self, ctx: Context) -> Tensor:
        keys = self.estimator.tensor_keys
        if ctx.get(keys.steps_to_next_obs) is not None:
            raise ValueError(
                f"The batch has {keys.steps_to_next_obs!r}, so its rows span several steps, and TD-MPC2's model learns "
                "single ones. Sample them without MultiStep."
            )
        reward = ctx.column(under_next(keys.reward))
        cuts = self.estimator.cuts(ctx, reward.new_empty((*ctx.shape, 1)))[..., 0]
        time = torch.arange(ctx.shape[-1], device=cuts.device)
        return ((time - (time * cuts.roll(1, -1)).cummax(-1).values) % self.horizon).unsqueeze(-1)

    def _steps(self, ctx: Context) -> Steps:
        depth, action = self._depths(ctx), ctx[self.tensor_keys.action]
        latent = encoded = ctx.run(self.encoder)[self.encoder.out_keys[0]]
        if encoded.shape[:-1] != ctx.shape or action.shape[:-1] != ctx.shape:
            raise ValueError(
                f"TD-MPC2 needs a vector for each row of {list(ctx.shape)}, and the latent states are "
                f"{list(encoded.shape)} and the actions {list(action.shape)}."
            )
        ctx.refuse(
            action.abs() > 1.01,
            f"{self.tensor_keys.action!r} leaves [-1, 1], where TD-MPC2's prior and planner act. Rescale the actions.",
        )
        action = action.to(encoded.dtype)
        # All rows step at once, since an unroll may start anywhere. After n passes, those of depth n are right.
        for _ in range(min(self.horizon, ctx.shape[-1]) - 1):
            latent = torch.where(depth == 0, encoded, outputs_of(self.dynamics, ctx, latent, action)[0].roll(1, -2))
        return Steps(latent, action, outputs_of(self.dynamics, ctx, latent, action)[0], depth == 0, self.rho**depth)

    def forward(self, ctx: Context) -> Steps:
        return ctx.once(self._steps, ctx)
