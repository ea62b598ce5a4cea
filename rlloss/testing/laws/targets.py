"""What holds for a loss's targets, which are found where something that depends on the reward meets a prediction."""

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.functional.shapes import pad_right
from rlloss.plumbing.freezing import walk
from rlloss.testing.entries import alternating, changed, differs, disturbed, filled, pattern, steps_of
from rlloss.testing.experiment import Experiment, Meeting, meetings, watching
from rlloss.testing.probe import differentiate, failure
from rlloss.testing.report import need
from rlloss.testing.rows import reads_final_observation
from rlloss.testing.trace import Trace

DISTANCES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
DIFFERENCES = {"sub", "rsub"}
CROSS_ENTROPIES = {"mul", "cross_entropy", "kl_div"}


class Target(NamedTuple):
    meeting: Meeting
    term: str
    line: str
    is_distribution: bool

    def read(self, trace: Trace) -> Tensor:
        """Its numbers; for a distribution, the mean place of its mass."""
        x = self.meeting.dependent(trace).data
        return (x.abs() * torch.arange(x.shape[-1], device=x.device)).sum(-1) if self.is_distribution else x

    def __str__(self) -> str:
        return f"The target of {self.term}, at {self.line},"


class Targets:
    """The targets, and calls on a batch with small rewards in which no episode ends."""

    def __init__(self, e: Experiment) -> None:
        need(e.roles.after("reward") and e.roles.rewards, "the batch has no ('next', 'reward')")
        self.e, self.roles = e, e.roles
        self.batch = changed(e.roles.ending(e.batch, False), e.roles.rewards, lambda x: 0.2 * pattern(x))
        self.base, self.ended = e.trace(self.batch), e.trace(e.roles.ending(self.batch, True))
        # Far enough for an absolute error to change its sign, and uneven, since rewards may be standardised.
        low, high = (e.trace(changed(self.batch, e.roles.rewards, lambda x, by=by: by * (x + 1))) for by in (-30, 30))  # type: ignore[misc]
        self.found = [
            Target(each, self.base.term_of(each.op(self.base).out), each.op(self.base).line, is_distribution)
            for each in meetings(self.base, high, DISTANCES | DIFFERENCES | CROSS_ENTROPIES)
            if each.place in self.base.ops and each.place in self.ended.ops and each.other(self.base).edge is not None
            if (is_distribution := self._kind(each, low, high)) is not None
        ]
        need(self.found, "no prediction is compared with a target that depends on the reward")

    def _kind(self, meeting: Meeting, low: Trace, high: Trace) -> bool | None:
        op = meeting.op(self.base)
        if op.name in CROSS_ENTROPIES:
            # One row is enough, since a faulty projection loses mass in others.
            mass = meeting.dependent(self.ended).data.abs().sum(-1)
            return (
                True
                if meeting.dependent(self.base).data.shape[-1:] > (1,) and mass.ndim and (mass.max() - 1).abs() < 1e-5
                else None
            )
        below, above = (x.gradient(meeting.op(x).out) for x in (low, high))
        is_error = op.name in DISTANCES or differs(below, above).any()
        return False if is_error else None

    def read(self, batch: TensorDictBase) -> list[Tensor]:
        trace = self.e.trace(batch, only={target.meeting.place for target in self.found})
        return [target.read(trace) for target in self.found]

    def moved(self, batch: TensorDictBase, other: TensorDictBase) -> list[Tensor]:
        return [differs(a, b, 1e-7) for a, b in zip(self.read(batch), self.read(other), strict=True)]


def _episodic(e: Experiment) -> Targets:
    targets = e.once(Targets)
    need(e.roles.after("done", "terminated"), "the batch has no ('next', 'terminated') or ('next', 'done')")
    need(all(getattr(part, "episodic", True) for part in walk(e.probe.module)), "its returns run on across episodes")
    return targets


@watching
def check_termination(e: Experiment) -> None:
    t = _episodic(e)
    need(e.roles.next_states, "the batch has no floating-point state under 'next'")
    need(not reads_final_observation(e.probe.module), "it learns from the observation after a termination")
    ends = alternating(e.batch)
    for rows in (ends, ~ends):
        batch = e.roles.ending(t.batch, rows)
        for target, moved in zip(t.found, t.moved(batch, disturbed(batch, e.roles.next_states, rows)), strict=True):
            if moved.any():
                raise failure(
                    f"{target} depends on the state that follows a termination.",
                    "the terminated flag left out, inverted, read from another row, or applied to only one term of "
                    "the next value.",
                )
    paid = t.read(disturbed(e.roles.ending(t.batch, True), e.roles.rewards))
    for target, x in zip(t.found, paid, strict=True):
        if not differs(target.read(t.ended), x).any() and not target.is_distribution:
            raise failure(f"{target} loses the reward of a terminated row.", "(1 - terminated) * (reward + ...).")


@watching
def check_bootstrap(e: Experiment) -> None:
    t, roles, steps = _episodic(e), e.roles, steps_of(e.batch)
    need(roles.next_states, "the batch has no floating-point state under 'next'")
    last = steps == steps.max()
    ended, states = roles.ending(t.batch, last), [key[1:] for key in roles.next_states if key[1:] in e.batch]
    going, stopped = [target.read(t.base) for target in t.found], t.read(ended)
    bootstraps = [differs(a, b, 1e-7) for a, b in zip(going, stopped, strict=True)]
    need(any(x.any() for x in bootstraps), "no target bootstraps after the batch's last step")

    following = t.read(disturbed(t.batch, roles.next_states))
    # A discrete code of the state, such as a sampled latent, changes only with a large step.
    far = (changed(t.batch, roles.next_states, lambda x, by=by: by * pattern(x)) for by in (-30, 30))  # type: ignore[misc]
    is_tabular = any(x.dtype in (torch.long, torch.int, torch.uint8) for x in e.batch["next"].values(True, True))
    unmoved = [i for i, rows in enumerate(bootstraps) if rows.any() and not differs(going[i], following[i]).any()]
    for found in map(t.read, far if unmoved else ()):
        unmoved = [i for i in unmoved if not differs(going[i], found[i]).any()]
    for i in unmoved if not is_tabular else ():
        raise failure(
            f"{t.found[i]} bootstraps, but not from the next state.", "the row's own observation in its place."
        )

    def now(batch: TensorDictBase, rows: Tensor) -> TensorDictBase:
        def other(x: Tensor) -> Tensor:
            return torch.where(pad_right(rows.to(x.device), x.ndim), x.roll(1, -1) * (-1 if x.min() < 0 else 1), x)

        actions = [key for key in roles.now("action") if batch[key].is_floating_point()]
        return changed(disturbed(batch, states, rows), actions, other)

    elsewhere = t.read(now(t.batch, last))
    if not any(differs(a, b)[rows].any() for rows, a, b in zip(bootstraps, going, elsewhere, strict=True)):
        return
    # The row's own state may count in a bonus, or in a memory of the rows before it.
    bonus, history = t.read(now(ended, last)), t.read(now(disturbed(t.batch, roles.next_states, ~last), ~last))
    paid = t.read(disturbed(roles.ending(t.batch, True), roles.rewards, last))
    final = [differs(target.read(t.ended), x) for target, x in zip(t.found, paid, strict=True)]
    for i, target in enumerate(t.found):
        rows = bootstraps[i] & final[i]
        is_plain = not (differs(stopped[i], bonus[i]) | differs(going[i], history[i]))[rows].any()
        if is_plain and steps.max() > 0 and differs(going[i], elsewhere[i], 1e-7)[rows].any():
            raise failure(
                f"{target} has a next value that depends on the row's own observation or action.",
                "a next action that is chosen in the present state, or the stored action in its place.",
            )


@watching
def check_returns(e: Experiment) -> None:
    t, roles, steps = _episodic(e), e.roles, steps_of(e.batch)
    middle = (int(steps.max()) - 1) // 2
    need(middle >= 0, "the batch has only one step")
    early, single = steps <= middle, roles.ending(t.batch, True)
    alone = [target.read(t.ended) for target in t.found]
    # With every row terminated, a row's reward shows which numbers of a target are that row's.
    first, second = (t.read(disturbed(single, roles.rewards, rows)) for rows in (early, ~early))
    is_early, is_late = ([differs(a, b, 1e-7) for a, b in zip(alone, x, strict=True)] for x in (first, second))
    plain = [i for i in range(len(alone)) if not (is_early[i] & is_late[i]).all()]
    need(plain, "its targets are standardised over the batch")
    ends = {how: roles.ending(t.batch, steps == middle, how) for how in ("terminated", "truncated")}
    for how, batch in ends.items() if roles.has_time_limits and roles.after("done") else [*ends.items()][:1]:
        moved = t.moved(batch, disturbed(batch, roles.rewards, ~early))
        for i in (i for i in plain if (moved[i] & is_early[i]).any()):
            raise failure(
                f"{t.found[i]} takes rewards from beyond the end of a {how} episode.",
                "a recursion that is not cut by done, or a flag that is read one step early or late.",
            )
    paid = t.read(disturbed(t.batch, roles.rewards, early))
    for i in plain:
        if (differs(t.found[i].read(t.base), paid[i], 1e-7) & is_late[i] & ~is_early[i]).any():
            raise failure(f"{t.found[i]} depends on an earlier row's reward.", "a scan the wrong way in time.")
        if (first[i] < alone[i] - 1e-7).any() and not (first[i] > alone[i] + 1e-7).any():
            raise failure(f"{t.found[i]} falls when the reward rises.", "a flipped sign.")


def check_targets_are_constant(e: Experiment) -> None:
    t = e.once(Targets)
    carrying = [target for target in t.found if target.meeting.dependent(t.base).edge is not None]
    following = t.e.trace(disturbed(t.batch, e.roles.next_states)) if carrying else t.base
    for target in carrying:
        value = target.meeting.dependent(t.base)
        if differs(target.read(t.base), target.read(following)).any() and t.base.gradient(value).any():
            # One batched pass over trained and detached weights leaves a graph, through which nothing flows.
            gradients = differentiate((value.tensor * pattern(value.data)).sum(), e.parameters)
            for name in (name for name, x in gradients.items() if x.any()):
                raise failure(
                    f"{target} carries a gradient into {name}, so the next value is pulled towards the prediction.",
                    "a target that is computed without no_grad or detach. A residual-gradient method skips this law.",
                )


def check_mass(e: Experiment) -> None:
    t = e.once(Targets)
    need(projected := [target for target in t.found if target.is_distribution], "no target is a distribution")
    for reward in (0.0, 1.0, -1e3, 1e3):
        trace = e.trace(filled(e.roles.ending(t.batch, True), e.roles.rewards, reward))
        for target in projected:
            mass = target.meeting.dependent(trace).data.abs().sum(-1)
            if not ((mass - 1).abs() < 1e-5).all():
                raise failure(
                    f"{target} has a mass of {mass.min():.4g} instead of 1 for a return of {reward:g}.",
                    "a return exactly on an atom, where floor and ceil agree and both weights are 0, or one beyond "
                    "the support.",
                )
