"""What holds for a likelihood ratio: it is clipped on the side where it could do harm, and never around 1."""

import math
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.batch.context import Context
from rlloss.core.loss import Loss
from rlloss.core.reduction import is_objective
from rlloss.functional.shapes import pad_right
from rlloss.plumbing.entries import fetch
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, under_next
from rlloss.testing.estimator_laws import LENGTH, MIDDLE, Trajectory, law
from rlloss.testing.keys import keys_by_name
from rlloss.testing.probe import Probe, cloned, failure

SMALL, LARGE = (0.01, 0.02), (100.0, 200.0)
WRONG_SIDE = "clamp(min=...) in place of clamp(max=...), or a maximum in place of a minimum."


def _on_policy(probe: Probe, batch: TensorDictBase) -> dict[Key, Tensor]:
    """The log-probabilities that the batch would hold if the present actor had collected it, where they can be had."""
    part: Any
    for part in walk(probe.module):
        keys: Any = getattr(part, "tensor_keys", None)
        stored = fetch(batch, keys.sample_log_prob) if hasattr(keys, "sample_log_prob") else None
        if isinstance(stored, Tensor) and hasattr(part, "actor") and hasattr(keys, "action"):
            probe.rewind()
            with torch.no_grad(), suppress(ValueError, TypeError, KeyError, RuntimeError):
                found = Context(cloned(batch)).log_prob(part.actor, keys.action)
                return {keys.sample_log_prob: found.reshape(stored.shape)}
    return {}


def _at(ratio: float, batch: TensorDictBase, own: dict[Key, Tensor], rows: Any = ...) -> TensorDictBase:
    batch = cloned(batch).update({key: x.clone() for key, x in own.items()})
    for key in own:
        batch[key][rows] -= math.log(ratio)
    return batch


def _moves(pair: list[Tensor]) -> Tensor:
    return (pair[1] - pair[0]).abs() > 1e-10 * (1 + pair[0].abs())


@law
def check_estimator_ratios(t: Trajectory) -> None:
    if not (own := _on_policy(t.probe, t.batch)):
        return

    def influence(ratio: float) -> Tensor:
        """Of each reward on each target, with this ratio in one row."""
        batch = _at(ratio, t.batch, own, MIDDLE)
        targets = torch.stack([t.outputs(t.paying(1.0, step, batch))["target"] for step in range(MIDDLE, LENGTH)])
        return targets - t.outputs(batch)["target"]

    if (_moves([*map(influence, LARGE)]) & ~_moves([*map(influence, SMALL)])).any():
        raise failure("A reward's weight in the target grows with a large ratio, and ignores a small one.", WRONG_SIDE)


def _by_row(probe: Probe, batch: TensorDictBase, own: dict[Key, Tensor]) -> dict[str, list[Tensor]]:
    """Each objective's rows at two small ratios, two near 1 and two large ones."""
    with torch.no_grad():
        calls = [probe.call(_at(ratio, batch, own)) for ratio in (*SMALL, 0.999, 1.001, *LARGE)]
    names = [name for name, x in calls[0].items() if is_objective(name) and x.shape[: batch.ndim] == batch.shape]
    return {name: [each[name].reshape(batch.numel(), -1).sum(-1) for each in calls] for name in names}


def _check_surrogate(probe: Probe, own: dict[Key, Tensor], advantages: list[Key]) -> None:
    batch = cloned(probe.batch)
    gains = torch.arange(batch.numel(), device=batch[advantages[0]].device) % 2 == 0
    for key in advantages:
        batch[key] = pad_right((2.0 * gains - 1).reshape(batch.shape), batch[key].ndim).expand_as(batch[key]).double()
    opposite = _by_row(probe, batch.copy().update({key: -batch[key] for key in advantages}), own)
    for name, rows in _by_row(probe, batch, own).items():
        small, near, large = _moves(rows[:2]), _moves(rows[2:4]), _moves(rows[4:])
        counts = _moves([rows[2], opposite[name][2]])
        if (counts & torch.where(gains, large & ~small, small & ~large)).any():
            raise failure(
                f"{name} goes on paying for a ratio that has moved the way that the advantage asks.", WRONG_SIDE
            )
        if (counts & (small | large) & ~near).any():
            what = f"{name} is flat at a ratio of 1, so the policy that collected the batch learns nothing from it."
            raise failure(what, "1 - epsilon and 1 + epsilon swapped.")


def check_loss_ratios(probe: Probe) -> None:
    if not isinstance(probe.module, Loss) or not probe.batch.ndim or not probe.batch.numel():
        return
    named = keys_by_name(probe.module)
    if all(fetch(probe.batch, key) is None for key in named["sample_log_prob"]):
        return
    # The loss may give only means, or have no float64, which another check reports.
    with suppress(ValueError, RuntimeError):
        probe = probe.fork(double=True)
        probe.module.reduction = "none"
        if not (own := _on_policy(probe, probe.batch)):
            return
        if advantages := [key for key in named["advantage"] if fetch(probe.batch, key) is not None]:
            return _check_surrogate(probe, own, advantages)
        # A loss may make its own advantages, so both signs of the reward must show the fault.
        rewards = [key for key in map(under_next, named["reward"]) if fetch(probe.batch, key) is not None]
        batches = [probe.batch.copy().update({key: probe.batch[key] + x for key in rewards}) for x in (-100.0, 100.0)]
        found = [_by_row(probe, batch, own) for batch in batches]
        for name in found[0]:
            if all(_moves(each[name][4:]).any() and not _moves(each[name][:2]).any() for each in found):
                raise failure(f"{name} grows with a large likelihood ratio, and ignores a small one.", WRONG_SIDE)
