"""A curiosity bonus as a reward stream."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.batch.context import Context
from rlloss.batch.rows import Rows
from rlloss.functional.scan import discounted_scan
from rlloss.functional.statistics import both, select
from rlloss.networks.moments import RunningMoments
from rlloss.plumbing.coefficients import Tunable, note_capture
from rlloss.plumbing.entries import scratch
from rlloss.plumbing.keys import Key, Keys, Renamable, under_next


@runtime_checkable
class Curiosity(Protocol):
    """What gives a bonus: :class:`~rlloss.RNDLoss`, :class:`~rlloss.VAELoss`, or a term of your own."""

    def context(self, batch: TensorDictBase) -> Context: ...

    def reward(self, td: TensorDictBase) -> Tensor: ...

    def update_normalizer(self, td: TensorDictBase) -> None: ...


class IntrinsicReward(Renamable, Tunable):
    """Writes a curiosity term's bonus, scaled by its running discounted return, at ``("next", "intrinsic_reward")``::

        F[t] = gamma * F[t - 1] + bonus[t]          reward[t] = bonus[t] / sqrt(var(F) + 1e-8)

    Call it once on each rollout, ``[*environments, time]``, before the term trains on it. It first merges the
    rollout into the term's observation normaliser. ``F`` runs along time in each environment, through episode ends
    and on into the next rollout. In evaluation mode nothing is updated.

    Args:
        curiosity: An :class:`~rlloss.RNDLoss` or a :class:`~rlloss.VAELoss`.
        gamma: The discount factor of ``F``, usually the intrinsic stream's.
        keys: Another name for ``intrinsic_reward``.
    """

    @dataclass
    class _AcceptedKeys:
        intrinsic_reward: Key = "intrinsic_reward"

    gamma: Tensor
    #: ``F`` at the end of the last rollout, for each environment; a single zero before the first.
    returns: Tensor

    def __init__(self, curiosity: Curiosity, *, gamma: float = 0.99, keys: Keys | None = None) -> None:
        super().__init__()
        if not isinstance(curiosity, Curiosity):
            raise TypeError(f"curiosity must be an RNDLoss or a VAELoss, not a {type(curiosity).__name__}.")
        self.curiosity = curiosity
        self.register_coefficient("gamma", gamma, 0, 1)
        self.register_exact("returns", torch.zeros_like(self.gamma))
        self.moments = RunningMoments().to(self.gamma.device)
        self._start_keys(keys)

    def reset(self) -> None:
        """Forget ``F`` but not its moments, for a new set of environments."""
        self.returns = torch.zeros_like(self.gamma)

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the reward into ``tensordict`` and return it; if it is locked, into a shallow copy."""
        note_capture(self)
        rows = self.curiosity.context(tensordict)
        if self.training:
            self._check_environments(rows)
            self.curiosity.update_normalizer(rows.batch)
        bonus = self.curiosity.reward(rows.batch)
        if self.training:
            self._accumulate(rows, bonus)
        reward = rows.restore(bonus / self.moments.std.to(bonus.dtype))
        tensordict = scratch(tensordict) if tensordict.is_locked else tensordict
        return tensordict.set(under_next(self.tensor_keys.intrinsic_reward), reward)

    def _check_environments(self, rows: Rows) -> None:
        if not rows.shape:
            raise ValueError("IntrinsicReward needs a time dimension, and the batch's batch_size is []. Set it.")
        if self.returns.ndim and self.returns.shape[:-2] != rows.shape[:-1]:
            raise ValueError(
                f"The running return is for environments of shape {list(self.returns.shape[:-2])}, and this rollout "
                f"has {list(rows.shape[:-1])}. Pass rollouts before flattening them, or call reset() first."
            )

    def _accumulate(self, rows: Rows, bonus: Tensor) -> None:
        bonus = bonus.reshape(*rows.shape, -1).to(self.returns.dtype)
        # F waits through a row that does not count. One NaN would otherwise stay in it for good.
        counts = both(rows.mask, bonus.isfinite())
        discount = select(self.gamma.expand_as(bonus), counts, 1.0)
        bonus = select(bonus, counts)
        bonus[..., :1, :] += discount[..., :1, :] * self.returns
        returns = discounted_scan(bonus.flip(-2), discount.flip(-2), time_dim=-2).flip(-2)
        self.moments.update(returns, counts)
        if self.returns.ndim:
            self.returns.copy_(returns[..., -1:, :])  # In place, for a CUDA graph to carry it from call to call.
        else:
            self.returns = returns[..., -1:, :].clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (saved := state_dict.get(prefix + "returns")) is not None and saved.shape != self.returns.shape:
            self.returns = self.returns.new_zeros(saved.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)
