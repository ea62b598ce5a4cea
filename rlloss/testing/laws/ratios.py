"""What holds for a likelihood ratio: it is clipped on the side where it could do harm, and never around 1."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.functional.shapes import pad_right
from rlloss.plumbing.entries import scratch
from rlloss.testing.entries import alternating, changed, differs
from rlloss.testing.experiment import Experiment, watching
from rlloss.testing.laws.estimators import LENGTH, MIDDLE, Trajectory, law
from rlloss.testing.laws.likelihoods import incentives
from rlloss.testing.laws.samples import GAUSSIAN
from rlloss.testing.laws.stored import Match, match
from rlloss.testing.laws.targets import DISTANCES
from rlloss.testing.probe import failure
from rlloss.testing.report import need

SMALL, LARGE = (0.01, 0.02), (100.0, 200.0)
WRONG_SIDE = "clamp(min=...) in place of clamp(max=...), or a maximum in place of a minimum."


def _stored(e: Experiment) -> Match:
    found = next((each for key in e.roles.now("sample_log_prob") if (each := match(e, key)) is not None), None)
    need(found, "no stored log-probability is compared with a fresh one")
    assert found is not None
    _check_same_action(e, found)
    return found


def _check_same_action(e: Experiment, stored: Match) -> None:
    fresh, actions = stored.meeting.other(e.base), e.roles.now("action")
    if not any(x.op is not None and x.op.name in (*GAUSSIAN, "multinomial") for x in fresh.ancestors()):
        return
    other = changed(e.batch, actions, lambda x: x.flatten(0, e.batch.ndim - 1).roll(1, 0).reshape(x.shape))
    is_changed = any(differs(other[key], e.batch[key]).any() for key in actions)
    if is_changed and not differs(fresh.data, stored.meeting.other(e.trace(other)).data).any():
        raise failure(
            f"The likelihood ratio at {stored.meeting.op(e.base).line} is of a new sample, not the stored action.",
            "a call of the policy that draws an action, in place of log_prob(action).",
        )


def _at(ratio: float, batch: TensorDictBase, stored: Match, rows: Tensor | None = None) -> TensorDictBase:
    where = 1 if rows is None else pad_right(rows.to(stored.own.device), stored.own.ndim)
    return scratch(batch, {stored.key: stored.own - math.log(ratio) * where})


def _is_upright(e: Experiment, stored: Match) -> bool:
    """Whether the fresh probability is the numerator."""
    return (stored.meeting.side == 1) != (stored.meeting.op(e.base).name == "rsub")


@law
def check_estimator_ratios(t: Trajectory) -> None:
    stored = _stored(t.experiment())

    def influence(ratio: float) -> Tensor:
        """Of each reward on each target, with this ratio in one row."""
        batch = _at(ratio, t.batch, stored, torch.arange(LENGTH) == MIDDLE)
        targets = torch.stack([t.outputs(t.paying(1.0, step, batch))["target"] for step in range(MIDDLE, LENGTH)])
        return targets - t.outputs(batch)["target"]

    large, small = (differs(influence(a), influence(b)) for a, b in (LARGE, SMALL))
    if (large & ~small).any():
        raise failure("A reward's weight in the target grows with a large ratio, and ignores a small one.", WRONG_SIDE)


def _check_surrogate(e: Experiment, stored: Match) -> None:
    given, gains = incentives(e), alternating(e.batch)
    signs = 2.0 * gains - 1

    def pull(ratio: float, signs: Tensor | float) -> Tensor:
        """The gradient for the log of each ratio."""
        trace = e.trace(_at(ratio, given.of(signs), stored))
        op = stored.meeting.op(trace)
        gradient = trace.gradient(op.out) * (op.out.data if op.name == "div" else 1)
        return (gradient if _is_upright(e, stored) else -gradient)[stored.counts]

    def surplus(ratio: float) -> Tensor:
        """Without what a penalty on the ratio adds, where the advantages can be taken away."""
        return pull(ratio, signs) - (pull(ratio, 0.0) if e.roles.advantages else 0.0)

    op = stored.meeting.op(e.base)
    term, near = e.base.term_of(op.out), surplus(1.0)
    gaining = (
        pad_right(gains.to(near.device), stored.own.ndim).expand_as(stored.own).flatten()[stored.places][stored.counts]
    )
    contrast = (pull(1.0, signs) - pull(1.0, -signs)) * (2.0 * gaining - 1)
    if (contrast > 1e-9).any() and not (contrast < -1e-9).any():
        raise failure(
            f"{term} makes an action less likely, the higher its advantage.",
            f"a flipped sign, or a ratio upside down at {op.line}: the stored log-probability is subtracted.",
        )
    small, middle, large = (x.abs() > 1e-12 for x in (surplus(SMALL[0]), near, surplus(LARGE[0])))
    if torch.where(gaining, large & ~small, small & ~large).any():
        raise failure(f"{term} goes on paying for a ratio that has moved the way that the advantage asks.", WRONG_SIDE)
    if ((small | large) & ~middle).any():
        raise failure(
            f"{term} is flat at a ratio of 1, so the policy that collected the batch learns nothing from it.",
            "1 - epsilon and 1 + epsilon swapped, or a log-ratio that is clipped as if it were the ratio.",
        )
    if (gaining & middle).any() and not (gaining & small).any():
        # A method may leave such rows out, which costs their whole advantage.
        unchanged, fallen = (sum(e.run(_at(x, given.of(signs), stored, gains)).values()) for x in (1.0, SMALL[0]))
        if fallen - unchanged < 0.6 * -near[gaining].sum():
            raise failure(
                f"{term} does not pull back a good action that has become far less likely.",
                "the clipped surrogate alone, without the minimum with the unclipped one.",
            )


def _objectives_at(ratio: float, e: Experiment, stored: Match) -> dict[str, Tensor]:
    """The ratio itself is set, since the stored entry may be in another weight too."""
    op, ratio = stored.meeting.op(e.base), ratio if _is_upright(e, stored) else 1 / ratio
    value = ratio if op.name == "div" else math.log(ratio)
    return e.trace(None, {op.place: lambda x: x.masked_fill(stored.counts, value)}, only=()).objectives


def _is_a_weight(e: Experiment, stored: Match, name: str) -> bool:
    """Whether the ratio is a constant in this objective. A surrogate does follow a bad action's large ratio."""
    if stored.meeting.op(e.base).out.edge is None:
        return True
    trace = e.trace(_at(LARGE[0], e.batch, stored))
    ratio = stored.meeting.op(trace).out
    return trace.reaches(ratio, name) and not trace.gradient(ratio, trace.objectives[name]).any()


@watching
def check_loss_ratios(e: Experiment) -> None:
    stored = _stored(e)
    op = stored.meeting.op(e.base)
    if op.out.edge is not None and (e.roles.advantages or e.roles.rewards):
        _check_surrogate(e, stored)
    if op.name in DISTANCES:  # A penalty on the change, and no ratio.
        return
    calls = [_objectives_at(ratio, e, stored) for ratio in (*SMALL, *LARGE)]
    for name in calls[0]:
        a, b, c, d = (x[name] for x in calls)
        if differs(c, d) and not differs(a, b) and _is_a_weight(e, stored, name):
            raise failure(f"{name} grows with a large likelihood ratio, and ignores a small one.", WRONG_SIDE)
