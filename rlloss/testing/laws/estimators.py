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
from rlloss.testing.entries import FLAGS, Roles, changed, differs, disturbed, time_dim
from rlloss.testing.experiment import Experiment
from rlloss.testing.keys import keys_by_name, mask_keys
from rlloss.testing.probe import Probe, blaming, cloned, failure
from rlloss.testing.report import need
from rlloss.testing.trace import Trace
from rlloss.testing.watchers import Widened

LENGTH, MIDDLE, LAST = 6, 2, 5
GAMMA = 0.6


class Trajectory:
    """``LENGTH`` consecutive steps in which nothing ends, and a float64 copy of the estimator to run on them."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe = probe.fork(double=True)
        self.estimator, self.named = probe.module.eval(), keys_by_name(probe.module)
        self.episodic = all(getattr(part, "episodic", True) for part in walk(self.estimator))
        self.support: Tensor | None = getattr(self.estimator, "support", None)
        self.sets_gamma = probe.is_ours or self.estimator.adapted.takes_gamma
        self.gamma: float | None = GAMMA if self.sets_gamma else self.estimator.gamma
        shake(probe, 0.05)
        self.roles = Roles(probe.module, probe.batch)
        self.batch = self.roles.batch = batch = self._rows(probe.batch)
        for key in self.roles.now("is_init"):
            batch[key] = torch.zeros_like(batch[key])
        flags = self.roles.after(*FLAGS)
        for key, x in list(batch["next"].items(True, True)):
            own = fetch(batch, key)
            if isinstance(own, Tensor) and own.shape == x.shape and under_next(key) not in flags:
                batch[under_next(key)] = own.roll(-1, 0)
        like = batch[flags[0] if flags else self.keys("reward")[0]]
        self.has_time_limits = self.named["done"].isdisjoint(self.named["terminated"])
        for key in [under_next(key) for name in FLAGS for key in self.named[name]] or flags:
            batch[key] = torch.zeros_like(like, dtype=torch.bool if probe.is_ours else like.dtype)
        self.has_time_limits &= probe.is_ours or self.roles.has_time_limits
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
        marks = self.roles.now("traj_ids", "index", "steps_to_next_obs")
        return cloned(rows[(kept * LENGTH)[:LENGTH]].exclude(*marks, *mask_keys(self.estimator)))

    def keys(self, name: str) -> list[Key]:
        return self.roles.after(name)

    def experiment(self) -> Experiment:
        need(self.probe.is_ours or self.probe.batch.ndim == 1, "the law needs a batch with one dimension")
        return Experiment(self.probe, batch=self.batch)

    def bootstraps(self) -> bool:
        """Whether a value counts in its targets, as it does not in a Monte Carlo return."""
        states = self.roles.next_states
        other = disturbed(self.batch, [*states, *(key[1:] for key in states if key[1:] in self.batch)])
        return self.probe.is_ours or bool(self.compare(self.outputs(self.batch), self.outputs(other), slice(None)))

    def ending(self, flag: str, step: int) -> TensorDictBase:
        batch = cloned(self.batch)
        for key in (*self.keys(flag), *self.keys("done")):
            batch[key][step] = True
        return batch

    def paying(self, amount: Tensor | float, steps: Any, batch: TensorDictBase | None = None) -> TensorDictBase:
        batch = cloned(self.batch if batch is None else batch)
        for key in self.keys("reward"):
            batch[key][steps] += amount
        return batch

    def _foreign(self, batch: TensorDictBase) -> dict[Key, Tensor]:
        """A call on trajectories that are laid out as in the user's batch, which their code may rely on."""
        rank, time = self.probe.batch.ndim, time_dim(self.probe.batch)
        need(batch.ndim <= rank, "the batch has only one dimension")
        rows: Any = torch.stack([batch, batch]).contiguous() if batch.ndim < rank else batch
        rows = rows.reshape(*[1] * (rank - rows.ndim), *rows.shape).transpose(-1, time).contiguous()
        with Widened():
            found = self.estimator(rows.refine_names(*self.probe.batch.names))
        found = {
            name: x.transpose(rank - 1, time).reshape(-1, batch.shape[-1], x.numel() // rows.numel())
            for name, x in found.items()
        }
        advantage = found.get("advantage")
        if advantage is not None and advantage.mean().abs() < 1e-9:
            del found["advantage"]  # It is standardised, so every row counts in it.
        return {name.removeprefix("value_"): x[0] if batch.ndim == 1 else x for name, x in found.items()}

    def outputs(self, batch: TensorDictBase, gamma: float | None = None) -> dict[Key, Tensor]:
        """The target, as ``"target"``, and the advantage if there is one, each as one mean per row."""
        need(gamma is None or self.sets_gamma, "the function has no argument named gamma")
        self.probe.rewind()
        self.estimator.gamma = self.gamma if gamma is None else gamma
        found: dict[Key, Tensor]
        with torch.no_grad(), ConstantDraws():
            if not self.probe.is_ours:
                found = self._foreign(cloned(batch))
            else:
                found = {"target": self.estimator.value_estimate(cloned(batch))}
                if (key := self.estimator.tensor_keys.advantage) in self.estimator.out_keys:
                    found["advantage"] = self.estimator(cloned(batch))[key]
        if self.support is not None:
            found["target"] = (found["target"] * self.support).sum(-1)
        return {name: x.reshape(*batch.shape, -1).mean(-1) for name, x in found.items()}

    def compare(self, a: dict[Key, Tensor], b: dict[Key, Tensor], rows: Any) -> str | None:
        """How ``b`` differs from ``a`` in these rows, as a clause."""
        for name in (name for name in a if name in b):
            x, y = a[name][rows].flatten(), b[name][rows].flatten()
            if (wrong := ~torch.isclose(x, y, rtol=1e-6, atol=1e-7)).any():
                return f"the {name} is {y[wrong][0]:.6g} instead of {x[wrong][0]:.6g}"
        return None


def law(check: Callable[[Trajectory], None]) -> Callable[[Probe], None]:
    @wraps(check)
    def run(probe: Probe) -> None:
        need(
            probe.batch.numel() and Roles(probe.module, probe.batch).after("reward"),
            "the batch has no ('next', 'reward')",
        )
        cause = "an estimator that needs more than a short trajectory in float64. If so, skip this law."
        with warnings.catch_warnings(action="ignore"), blaming("On a trajectory made from the batch's rows", cause):
            if Trajectory not in probe.shared:
                probe.shared[Trajectory] = Trajectory(probe)
            check(probe.shared[Trajectory])

    return run


@law
def check_termination(t: Trajectory) -> None:
    need(t.episodic, "its returns run on across episodes")
    for step in (MIDDLE, LAST):
        batch = t.ending("terminated", step)
        if t.probe.is_ours:
            expected, why = t.outputs(batch, 0.0), "which is what gamma = 0 gives"
        else:
            rows = torch.arange(LENGTH) == step
            expected, why = t.outputs(disturbed(batch, t.roles.next_states, rows)), "which another next state gives"
        if problem := t.compare(expected, t.outputs(batch), step):
            raise failure(
                f"Something is bootstrapped after a termination: {problem}, {why}.",
                "the terminated flag ignored or read from another row, or truncated used in its place.",
            )


@law
def check_truncation(t: Trajectory) -> None:
    need(t.episodic, "its returns run on across episodes")
    need(t.bootstraps(), "no value counts in its targets")
    plain = t.outputs(t.batch)
    if torch.equal(plain["target"], t.outputs(t.ending("terminated", LAST))["target"]):
        raise failure(
            "The batch's last row is treated as a termination: its next value does not count.",
            "a recursion that starts from zero, or the cuts used in place of the terminated flag.",
        )
    for step in (LAST, MIDDLE) if t.has_time_limits else ():
        expected, found = t.outputs(t.batch[: step + 1]), t.outputs(t.ending("truncated", step))
        if problem := t.compare(expected, found, slice(step + 1)):
            raise failure(
                f"A truncation does not bootstrap as the end of a batch does: {problem}.",
                "done used in place of terminated, so that a time limit ends the episode; or a recursion that is cut "
                "by terminated alone.",
            )


@law
def check_rewards(t: Trajectory) -> None:
    gamma = None if t.support is None else 0.1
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
    last = LAST if t.bootstraps() else LAST - 1
    zero, half, full = (t.outputs(t.batch, gamma)["target"][last] for gamma in (0.0, 0.05, 0.1))
    weight = t.outputs(t.paying(0.05, last), 0.0)["target"][last] - zero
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
    need(t.gamma is not None, "pass gamma to as_estimator")
    need(t.support is None and t.bootstraps(), "its targets are distributions, or no value counts in them")
    keys, batch = value_keys(t.estimator), t.paying(1 - (t.gamma or 0.0), slice(None))
    networks = writers(t.estimator, keys)
    if t.probe.is_ours:
        stored = [key for key in (*keys, *map(under_next, keys)) if key in t.estimator.in_keys]
    else:
        stored = [] if networks else [*t.roles.now("value"), *t.roles.after("value")]
        # All of them or none: a function may store one value and compute the other.
        plain = t.outputs(t.batch)
        is_read = [t.compare(plain, t.outputs(disturbed(t.batch, [key])), slice(None)) for key in stored]
        stored = stored if not t.probe.parameters or (len(stored) > 1 and all(is_read)) else []
    need(networks or stored, "its values come neither from the batch nor from a network with keys")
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
    marked: dict[str, TensorDictBase] = {}
    if t.probe.is_ours:
        marked |= {f"a change of {key!r}": t.batch.copy().set(key, after.long()) for key in t.named["traj_ids"]}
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
                "a recursion that is not cut by done, or where Estimator.cuts says, or a flag from another row.",
            )
    two = torch.stack([t.batch, t.batch]).contiguous()
    if not t.probe.is_ours and t.probe.batch.ndim == 1:
        return
    if problem := t.compare(t.outputs(two), t.outputs(t.paying(1.0, 1, two)), 0):
        raise failure(f"A reward crosses to another trajectory: {problem}.", "a scan along the wrong dimension.")


@law
def check_fixed_point(t: Trajectory) -> None:
    """If every step's reward and next value add up to its own value, all returns agree, and no advantage is left."""
    need(t.episodic and t.support is None and t.bootstraps(), "its targets are no returns with a bootstrap")
    need(t.gamma, "pass gamma to as_estimator")
    reward = t.batch[t.keys("reward")[0]]
    need(reward.numel() == LENGTH, "its rows have several rewards")

    def one_step(batch: TensorDictBase) -> Tensor:
        return torch.stack([t.outputs(batch[: step + 1])["target"][-1] for step in range(LENGTH)])

    actions = [key for key in t.roles.now("action") if t.batch[key].dtype != torch.bool]
    with Trace() as trace:
        plain = t.outputs(t.batch)
    need(not trace.named("log_softmax", "logsumexp", "randn", "randn_like", "normal"), "its values may hold an entropy")
    other = t.outputs(changed(t.batch, actions, lambda x: x.roll(1, 0)))
    need(not t.compare(plain, other, slice(None)), "its targets depend on the stored actions")
    ends = one_step(t.batch)
    need(not differs(one_step(t.paying(1.0, slice(None))), ends + 1, 1e-6).any(), "it rescales the rewards")
    values = ((ends - reward.flatten()) / (t.gamma or 1.0)).roll(1)  # Of each row's own state, from the second row on.
    batch = t.paying(pad_right(values - ends, reward.ndim), slice(None))
    ended = t.paying(pad_right(values - reward.flatten(), reward.ndim)[LAST], LAST, t.ending("terminated", LAST))
    for rows, steps in ((batch, slice(1, None)), (ended, LAST)):
        if problem := t.compare({"target": values, "advantage": 0 * values}, t.outputs(rows), steps):
            raise failure(
                f"With rewards for which the values are exactly right, {problem}.",
                "a value that is read one step early or late, a discount that is not gamma, or a terminated flag "
                "that hides the row's own value.",
            )
