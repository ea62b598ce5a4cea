"""What all value estimators share."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.batch import n_steps
from rlloss.batch.context import Context, Supplied, context_for
from rlloss.batch.episodes import EpisodeKeys, read_terminated
from rlloss.batch.mismatches import check_not_inverted
from rlloss.batch.missing_successors import complete_next, leave_out_lost
from rlloss.batch.order import read_cuts
from rlloss.batch.successors import successors
from rlloss.core.literal_keys import literal_keys
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import as_dtype, as_flag, pad_right
from rlloss.plumbing.calls import call, check_keyed
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.entries import scratch
from rlloss.plumbing.faults import Flag
from rlloss.plumbing.keys import Key, Keys, Renamable, under_next, unique
from rlloss.plumbing.modes import training_modes, using
from rlloss.plumbing.names import suggesting
from rlloss.plumbing.torchrl_internals import EstimatorBase


class Estimator(Renamable, Tunable, EstimatorBase):
    """Turns rewards and the value of what follows into a target.

    :meth:`value_estimate` returns the target, differentiable, and writes nothing. Calling the estimator writes a
    detached ``value_target`` into the batch. Masked rows get zero. A subclass writes :meth:`estimate`.

    Args:
        value: The network that writes ``state_value``, or ``None`` to read the stored ``state_value`` and
            ``("next", "state_value")``.
        gamma: The discount factor, in [0, 1].
        keys: Other names for the entries, as for :meth:`set_keys`. ``continuation`` is off by default; it names a
            number c in [0, 1] under ``"next"`` that makes the discount ``gamma * c``.
    """

    @dataclass
    class _AcceptedKeys(EpisodeKeys):
        reward: Key = "reward"
        value: Key = "state_value"
        value_target: Key = "value_target"
        advantage: Key = "advantage"
        continuation: Key | None = None
        # Never read. TorchRL's PPO forwards this name to its estimator.
        sample_log_prob: Key = "action_log_prob"

    gamma: Tensor
    loss_mask_key: Key | None = "auto"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = suggesting(cls.__init__)  # type: ignore[method-assign]

    @suggesting
    def __init__(self, value: nn.Module | None, *, gamma: float = 0.99, keys: Keys | None = None) -> None:
        super().__init__(value_network=None if value is None else check_keyed("value", value))
        self.value: Any = value
        self.register_coefficient("gamma", gamma, 0, 1)
        self._start_keys(keys)

    def next_keys(self) -> list[Key]:
        """What is read under ``"next"`` to value a row's successor."""
        return [self.tensor_keys.value] if self.value is None else list(self.value.in_keys)

    def reads(self) -> list[Key]:
        """Further entries that the estimator reads. Those that :meth:`estimate` spells out count without it."""
        return []

    @property
    def in_keys(self) -> list[Key]:
        keys = self.tensor_keys
        read = [keys.reward, keys.done, keys.terminated, *self.next_keys()]
        following = map(under_next, read + ([keys.continuation] if keys.continuation else []))
        spelled = [key for method in (type(self).estimate, type(self).outputs) for key in literal_keys(method)]
        return unique([*following, *self.reads(), *spelled])

    @property
    def out_keys(self) -> list[Key]:
        return [self.tensor_keys.value_target]

    def estimate(self, rows: Context) -> Tensor:
        """The target of each row, ``[*batch, *agents, 1]``, or ``K`` quantiles or rewards in place of the 1."""
        raise NotImplementedError(f"{type(self).__name__} must implement estimate(rows).")

    def next_value(self, rows: Context, following: TensorDictBase | None = None) -> Tensor:
        """The value of each row's successor, ``[*batch, *agents, 1]``; on a terminated row it means nothing."""
        self._complete(rows)
        if self.value is None or rows.supplied.values:
            return rows.column(under_next(self.tensor_keys.value))
        following = self.successors(rows) if following is None else following
        with using(rows.supplied.target_params, self.value):
            return self._value_in(rows, call(self.value, following))

    def _value_in(self, rows: Context, result: TensorDictBase) -> Tensor:
        keys = self.tensor_keys
        return rows.value_of(self.value, result, keys.value, rows.get(under_next(keys.reward)))

    def successors(self, rows: Context) -> TensorDictBase:
        """The entries under ``"next"``, safe to pass through a network: a terminated row holds its own observation."""
        keys = self.tensor_keys
        self._complete(rows)
        return successors(rows, keys, read_terminated(rows, keys), reads=self.next_keys())

    def _complete(self, rows: Context) -> None:
        """Find each row's successor, or leave the row out. Whichever method is asked first does so."""
        if not rows.supplied.values and self not in rows.completed:
            rows.completed.append(self)
            rows.once(self._find_successors, rows)  # With gradients if the call has them, whoever asks.

    def _find_successors(self, rows: Context) -> None:
        reads = self.next_keys()
        (leave_out_lost if reads == [self.tensor_keys.value] else complete_next)(rows, self.tensor_keys, reads)

    def transition(self, rows: Context, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The reward, the ``terminated`` flags and the discount, to go with the values ``like``."""
        keys = self.tensor_keys
        self._complete(rows)
        gamma, reward = self.gamma, rows.column(under_next(keys.reward), like)
        if rows.get(keys.steps_to_next_obs) is not None:
            gamma = n_steps.discount(rows, keys, gamma, like)
        gamma = as_dtype(gamma, reward.dtype)
        if rows.supplied.continuation is not None:
            gamma = gamma * rows.supplied.continuation
        elif keys.continuation is not None:
            gamma = gamma * rows.column(under_next(keys.continuation), like)
        if rows.unknown is not None:
            # The row's target is then its own value, which teaches nothing to a caller that overlooks the mask.
            unknown = pad_right(rows.unknown, reward.ndim)
            reward, gamma = reward.masked_fill(unknown, 0), torch.where(unknown, 1.0, gamma)
        check_not_inverted(rows, keys, terminated := read_terminated(rows, keys, like))
        return reward, terminated, gamma

    def cuts(self, rows: Context, like: Tensor, *, episodic: bool = True) -> Tensor:
        """The rows after which a recursion over time stops, shaped as ``like``."""
        self._complete(rows)
        return read_cuts(rows, self.tensor_keys, like, episodic=episodic, reads=self.next_keys)

    def _read(self, td: TensorDictBase, params: Any, target_params: Any) -> Context:
        return context_for(self, td, Supplied(params, target_params))

    def _outputs_in(self, ctx: Context) -> dict[Key, Tensor]:
        with torch.no_grad():
            return {key: stop_gradient(x) for key, x in self.outputs(ctx).items()}

    def _estimate_in(self, ctx: Context) -> Tensor:
        if type(self).value_estimate is Estimator.value_estimate:
            return self.estimate(ctx)
        self._complete(ctx)
        return self.value_estimate(scratch(ctx.batch))

    def _target_in(self, ctx: Context) -> Tensor:
        with torch.no_grad():
            return stop_gradient(self._estimate_in(ctx))

    def value_estimate(self, tensordict: TensorDictBase, target_params: TensorDictBase | None = None) -> Tensor:
        """The target, ``[*batch, *agents, 1]``, differentiable down to the next observation.

        ``target_params`` is how TorchRL's functional losses pass the value network's target weights.
        """
        with Flag(type(self).__name__) as flag, training_modes():
            rows = self._read(tensordict, None, target_params)
            target = rows.result(self.estimate(rows))
        return flag.spoil({"target": target})["target"]

    def outputs(self, rows: Context) -> dict[Key, Tensor]:
        """What a call writes, by key. List the same keys in ``out_keys``."""
        return {self.tensor_keys.value_target: self.estimate(rows)}

    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
    ) -> TensorDictBase:
        """Write the detached results into ``tensordict`` and return it; if it is locked, into a shallow copy."""
        with Flag(type(self).__name__) as flag, torch.no_grad(), training_modes():
            rows = self._read(tensordict, params, target_params)
            outputs = self.outputs(rows)
        return write_results(tensordict, rows, outputs, flag)


def write_results(td: TensorDictBase, rows: Context, outputs: dict[Key, Tensor], flag: Flag) -> TensorDictBase:
    """``td`` with an estimator's ``outputs``, and TorchRL's mask for the rows whose successor is unknown."""
    results = flag.spoil({key: stop_gradient(rows.result(x)) for key, x in outputs.items()})
    td = scratch(td) if td.is_locked else td
    for key, x in results.items():
        td.set(key, x)
    if rows.unknown is not None:
        known, before = ~rows.restore(rows.unknown), td.get("shifted_valid", None)
        td.set("shifted_valid", known if before is None else as_flag(before) & pad_right(known, before.ndim))
    return td


def check_estimator_type(estimator: Any) -> None:
    if not isinstance(estimator, Estimator):
        raise TypeError(
            f"estimator must be an rlloss.Estimator, such as rlloss.GAE, not a {type(estimator).__module__}."
            f"{type(estimator).__name__}."
        )
