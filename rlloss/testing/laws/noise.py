"""What holds for actions that a loss makes up: noisy ones, and uniform ones."""

from functools import partial
from typing import NamedTuple

import torch

from rlloss.testing.entries import differs
from rlloss.testing.experiment import Experiment, watching
from rlloss.testing.laws.samples import AFFINE, ELEMENTWISE, GAUSSIAN, UNIFORM, comes_from, drawing
from rlloss.testing.probe import failure
from rlloss.testing.report import need
from rlloss.testing.trace import Op, Trace


def _limits(draw: Op) -> tuple[float, ...]:
    """Those of a uniform draw."""
    return (*draw.args[1:3], 0.0, 1.0)[:2] if draw.name == "uniform" else (0.0, 1.0)


class Smoothing(NamedTuple):
    """Noise that is added to an action after its tanh."""

    draw: Op
    squash: Op
    add: Op
    side: int

    def at(self, e: Experiment, level: float, squashed: float | None = None) -> Trace:
        """With every draw at this many standard deviations, or at a like quantile."""
        if self.draw.name in GAUSSIAN:
            edits = drawing(self.draw, level)
        else:
            low, high = _limits(self.draw)
            edits = {self.draw.place: lambda x: torch.full_like(x, low + (high - low) * (0.5 + level / 8))}
        if squashed is not None:
            edits[self.squash.place] = lambda x: x * 0 + squashed
        return e.trace(None, edits)


def _smoothings(e: Experiment) -> list[Smoothing]:
    found = []
    for op in (op for op in e.base.named("add") if len(op.inputs) == 2):
        for side in (0, 1):
            makers = [x.op for x in op.inputs[side].ancestors(ELEMENTWISE) if x.op is not None]
            draw = next((each for each in makers if each.name in GAUSSIAN + UNIFORM), None)
            squash = op.inputs[1 - side].made_by({"tanh"}, AFFINE)
            if draw and squash and not any(each.name in ("tanh", "linear") for each in makers):
                found.append(Smoothing(draw, squash, op, side))
    need(found, "it adds no noise to an action")
    return found


@watching
def check_noise(e: Experiment) -> None:
    for each in e.once(_smoothings):
        term, action = e.base.term_of(each.add.out), each.add.out.data
        if each.draw.out.data.numel() < action.numel():
            raise failure(
                f"In {term}, one draw of {list(each.draw.out.data.shape)} at {each.draw.line} is the noise of all "
                f"actions, {list(action.shape)}.",
                "noise with the shape of one action, or of one number for each row.",
            )
        low, high = (each.at(e, level).ops[each.add.place].inputs[each.side].data for level in (-1.0, 1.0))
        if differs(low, -high, 1e-6).any():
            raise failure(
                f"In {term}, the noise that {each.add.line} adds to an action is not centred: opposite draws give "
                f"{low.flatten()[0]:.3g} and {high.flatten()[0]:.3g}.",
                "rand in place of randn, or a clamp with the wrong limits.",
            )


def check_noisy_bounds(e: Experiment) -> None:
    for each in e.once(_smoothings):
        readers = [
            (op.place, i)
            for op in e.base.named("cat", "linear")
            for i, x in enumerate(op.inputs)
            if comes_from(x, each.add, ELEMENTWISE)
        ]
        for sign in (-1.0, 1.0) if readers else ():
            plain, noisy = each.at(e, 0.0, sign), each.at(e, 3 * sign, sign)
            for place, i in readers:
                bound, found = (trace.ops[place].inputs[i].data for trace in (plain, noisy))
                if (beyond := sign * (found - bound) > 1e-6).any():
                    raise failure(
                        f"In {e.base.term_of(each.add.out)}, a critic is asked about the action "
                        f"{found[beyond][0]:.4g}, outside the actor's bound of {bound[beyond][0]:.4g}.",
                        f"noise that is added, at {each.add.line}, without a clamp afterwards.",
                    )


def check_uniform_bounds(e: Experiment) -> None:
    """Uniform actions reach as far as the stored ones, and do not lie on one side of them."""
    actions = [e.batch[key] for key in e.roles.now("action") if e.batch[key].is_floating_point()]
    # With one dimension, a draw may as well be a flow's time or a quantile.
    need(actions and actions[0].shape[-1] > 1, "it draws no uniform action")
    low, high, size = actions[0].min(), actions[0].max(), actions[0].shape[-1]
    draws = [op for op in e.base.named(*UNIFORM) if op.out.data.shape[-1:] == (size,)]
    joins = [
        (draw, op.place, i)
        for op in e.base.named("cat")
        for i, x in enumerate(op.inputs)
        for draw in draws
        if comes_from(x, draw, AFFINE | {"repeat"}) and x.data.shape[-1] == size
    ]
    joins = [
        (draw, place, i)
        for draw, place, i in joins
        if all(x.edge is None for x in e.base.ops[place].inputs[i].ancestors(AFFINE))
    ]
    need(joins, "it draws no uniform action")
    for draw, place, i in joins:
        limits = _limits(draw)
        traces = [e.trace(None, {draw.place: partial(torch.full_like, fill_value=x)}, only=[place]) for x in limits]
        ends = torch.stack([trace.ops[place].inputs[i].data for trace in traces])
        is_plain = all(len(x.reshape(-1, size).unique(dim=0)) == 1 for x in ends)  # And no noise around an action.
        if is_plain and not (ends.min() <= low + 1e-6 and high - 1e-6 <= ends.max()):
            raise failure(
                f"The uniform actions from {draw.line} lie in [{ends.min():.3g}, {ends.max():.3g}], and the stored "
                f"ones in [{low:.3g}, {high:.3g}].",
                "a draw from [0, 1] that is not scaled to the bounds, or is scaled wrongly.",
            )
