"""What holds for any estimator's targets, checked on one short trajectory made from the user's rows."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.functional.shapes import as_flag, pad_right
from rlloss.plumbing.constant_draws import ConstantDraws
from rlloss.plumbing.entries import fetch, map_leaves
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, under_next
from rlloss.testing.edits import editing, shake, value_keys, writers
from rlloss.testing.keys import keys_by_name, mask_keys
from rlloss.testing.probe import Probe, blaming, cloned, failure

LENGTH, MIDDLE, LAST = 6, 2, 5
GAMMA = 0.6
FLAGS = ("done", "terminated", "truncated")


class Trajectory:
    """``LENGTH`` consecutive steps in which nothing ends, and a float64 copy of the estimator to run on them."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe = probe.fork(double=True)
        self.estimator, self.named = probe.module.eval(), keys_by_name(probe.module)
        self.episodic = all(getattr(part, "episodic", True) for part in walk(self.estimator))
        self.support: Tensor | None = getattr(self.estimator, "support", None)
        shake(probe, 0.05)
        self.batch = batch = self._rows(probe.batch)
        for key in self.keys("is_init", after=False):
            batch[key] = torch.zeros_like(batch[key])
        for key, x in list(batch["next"].items(True, True)):
            own = fetch(batch, key)
            if isinstance(own, Tensor) and own.shape == x.shape and not any(key in self.named[n] for n in FLAGS):
                batch[under_next(key)] = own.roll(-1, 0)
        flags = [key for name in FLAGS for key in self.keys(name)]
        like = batch[flags[0]] if flags else self.batch[self.keys("reward")[0]]
        self.has_time_limits = self.named["done"].isdisjoint(self.named["terminated"])
        for key in (under_next(key) for name in FLAGS for key in self.named[name]):
            batch[key] = torch.zeros_like(like, dtype=torch.bool)
        for key in self.keys("continuation"):
            batch[key] = torch.ones_like(batch[key])
        centre = 0.0 if self.support is None else 0.85 * self.support.mean()
        for key in self.keys("reward"):
            steps = torch.arange(LENGTH, dtype=torch.float64, device=batch[key].device)
            batch[key] = centre + 0.1 * pad_right(steps.cos(), batch[key].ndim).expand_as(batch[key])

    def _rows(self, batch: TensorDictBase) -> TensorDictBase:
        rows = map_leaves(lambda _, x: x.nan_to_num(0.0, 0.0, 0.0) if x.is_floating_point() else x, batch)
        rows = rows.reshape(-1).rename(None)
        kept = list(range(len(rows)))
        for key in (key for key in mask_keys(self.estimator) if fetch(rows, key) is not None):
            valid = as_flag(rows[key]).reshape(len(rows), -1).all(-1).tolist()
            kept = [row for row in kept if valid[row]] or kept
        marks = [key for name in ("traj_ids", "index", "steps_to_next_obs") for key in self.named[name]]
        return cloned(rows[(kept * LENGTH)[:LENGTH]].exclude(*marks, *mask_keys(self.estimator)))

    def keys(self, name: str, *, after: bool = True) -> list[Key]:
        keys = [under_next(key) if after else key for key in self.named[name]]
        return [key for key in keys if fetch(self.batch, key) is not None]

    def ending(self, flag: str, step: int) -> TensorDictBase:
        batch = cloned(self.batch)
        for key in (*self.keys(flag), *self.keys("done")):
            batch[key][step] = True
        return batch

    def paying(self, amount: float, steps: Any, batch: TensorDictBase | None = None) -> TensorDictBase:
        batch = cloned(self.batch if batch is None else batch)
        for key in self.keys("reward"):
            batch[key][steps] += amount
        return batch

    def outputs(self, batch: TensorDictBase, gamma: float = GAMMA) -> dict[Key, Tensor]:
        """The target, as ``"target"``, and the advantage if there is one, each as one mean per row."""
        self.probe.rewind()
        self.estimator.gamma = gamma
        with torch.no_grad(), ConstantDraws():
            found = {"target": self.estimator.value_estimate(cloned(batch))}
            if (key := self.estimator.tensor_keys.advantage) in self.estimator.out_keys:
                found["advantage"] = self.estimator(cloned(batch))[key]
        if self.support is not None:
            found["target"] = (found["target"] * self.support).sum(-1)
        return {name: x.reshape(*batch.shape, -1).mean(-1) for name, x in found.items()}

    def compare(self, a: dict[Key, Tensor], b: dict[Key, Tensor], rows: Any) -> str | None:
        """How ``b`` differs from ``a`` in these rows, as a clause."""
        for name in a:
            x, y = a[name][rows].flatten(), b[name][rows].flatten()
            if (wrong := ~torch.isclose(x, y, rtol=1e-6, atol=1e-7)).any():
                return f"the {name} is {y[wrong][0]:.6g} instead of {x[wrong][0]:.6g}"
        return None


def law(check: Callable[[Trajectory], None]) -> Callable[[Probe], None]:
    @wraps(check)
    def run(probe: Probe) -> None:
        rewards = [fetch(probe.batch, under_next(key)) for key in keys_by_name(probe.module)["reward"]]
        if not probe.batch.numel() or any(x is None for x in rewards):
            return
        cause = "an estimator that needs more than a flat trajectory in float64. If so, skip this check."
        with warnings.catch_warnings(action="ignore"), blaming("On a trajectory made from the batch's rows", cause):
            check(Trajectory(probe))

    return run


@law
def check_termination(t: Trajectory) -> None:
    for step in (MIDDLE, LAST) if t.episodic else ():
        batch = t.ending("terminated", step)
        if problem := t.compare(t.outputs(batch, 0.0), t.outputs(batch), step):
            raise failure(
                f"Something is bootstrapped after a termination: {problem}, which is what gamma = 0 gives.",
                "the terminated flag ignored, or truncated used in its place.",
            )


@law
def check_truncation(t: Trajectory) -> None:
    plain = t.outputs(t.batch)
    if t.episodic and torch.equal(plain["target"], t.outputs(t.ending("terminated", LAST))["target"]):
        raise failure(
            "The batch's last row is treated as a termination: its next value does not count.",
            "a recursion that starts from zero, or the cuts used in place of the terminated flag.",
        )
    for step in (LAST, MIDDLE) if t.episodic and t.has_time_limits else ():
        expected, found = t.outputs(t.batch[: step + 1]), t.outputs(t.ending("truncated", step))
        if problem := t.compare(expected, found, slice(step + 1)):
            raise failure(
                f"A truncation does not bootstrap as the end of a batch does: {problem}.",
                "done used in place of terminated, so that a time limit ends the episode; or a recursion that is cut "
                "by terminated alone.",
            )


@law
def check_rewards(t: Trajectory) -> None:
    gamma = GAMMA if t.support is None else 0.1
    plain = t.outputs(t.batch, gamma)
    changes = [t.outputs(t.paying(0.05, step), gamma) for step in range(LENGTH)]
    for name in plain:
        effect = torch.stack([changed[name] - plain[name] for changed in changes])  # [reward's row, target's row]
        if (effect.triu(1).abs() > 1e-9).any():
            raise failure(f"The {name} depends on an earlier row's reward.", "a scan or a shift the wrong way in time.")
        if (effect < -1e-9).any() or not (effect.diagonal() > 0).any():
            raise failure(
                f"The {name} does not rise with the reward.",
                "a flipped sign, a reward read from another row, or importance ratios of zero on all these rows.",
            )


@law
def check_discount(t: Trajectory) -> None:
    zero, half, full = (t.outputs(t.batch, gamma)["target"][LAST] for gamma in (0.0, 0.05, 0.1))
    weight = t.outputs(t.paying(0.05, LAST), 0.0)["target"][LAST] - zero
    if full == zero and weight != 0:
        raise failure("The last row's target does not depend on gamma.", "a discount that is left out or written as 1.")
    if not torch.isclose(full - zero, 2 * (half - zero), rtol=1e-4, atol=1e-9):
        raise failure(
            "Doubling gamma does not double what the next value adds to the last row's target.",
            "gamma applied twice. An estimator that transforms its values can skip this check.",
        )
    if problem := t.compare(t.outputs(t.batch, 0.0), t.outputs(t.paying(1.0, slice(MIDDLE + 1, None)), 0.0), MIDDLE):
        raise failure(f"With gamma = 0 later rewards still count: {problem}.", "a recursion that leaves gamma out.")


@law
def check_shift(t: Trajectory) -> None:
    """Values that are higher by 1 everywhere belong to rewards that are higher by 1 - gamma."""
    keys, batch = value_keys(t.estimator), t.paying(1 - GAMMA, slice(None))
    networks = writers(t.estimator, keys)
    stored = [key for key in (*keys, *map(under_next, keys)) if key in t.estimator.in_keys]
    if t.support is not None or not (networks or stored):
        return
    for key in stored:
        batch[key] = batch[key] + 1
    expected = t.outputs(t.batch)
    expected["target"] = expected["target"] + 1
    with editing(networks, keys, lambda x: x + 1):
        found = t.outputs(batch)
    if problem := t.compare(expected, found, slice(None)):
        raise failure(
            f"With all values higher by 1 and all rewards by 1 - gamma, targets must rise by 1, and {problem}.",
            "a value with the wrong sign, a discount that is not gamma, or weights that do not add up to 1.",
        )


@law
def check_cuts(t: Trajectory) -> None:
    after = torch.arange(LENGTH, device=t.batch[t.keys("reward")[0]].device) > MIDDLE
    marked = {f"a change of {key!r}": t.batch.copy().set(key, after.long()) for key in t.named["traj_ids"]}
    for key in t.named["is_init"]:
        marked[f"{key!r}"] = t.batch.copy().set(key, (after & ~after.roll(1)).unsqueeze(-1))
    for key in mask_keys(t.estimator)[:1]:
        marked["a masked row"] = t.batch.copy().set(key, ~after | after.roll(1))
    if t.episodic:
        marked["a termination"] = t.ending("terminated", MIDDLE)
        marked["a truncation"] = t.ending("truncated", MIDDLE)
    for cut, batch in marked.items():
        if problem := t.compare(t.outputs(batch), t.outputs(t.paying(1.0, after, batch)), ~after):
            raise failure(
                f"A reward crosses {cut}: with other rewards behind it, {problem}.",
                "a recursion that is cut by the flags alone, and not where Estimator.cuts says.",
            )
    two = torch.stack([t.batch, t.batch]).contiguous()
    if problem := t.compare(t.outputs(two), t.outputs(t.paying(1.0, 1, two)), 0):
        raise failure(f"A reward crosses to another trajectory: {problem}.", "a scan along the wrong dimension.")
