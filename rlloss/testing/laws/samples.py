"""What holds for sampled actions: their density, and the entropy that it gives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rlloss.testing.entries import differs, pattern
from rlloss.testing.experiment import Experiment, either, watching
from rlloss.testing.laws.likelihoods import check_entropies, check_normalization
from rlloss.testing.laws.targets import Targets
from rlloss.testing.probe import differentiate, failure
from rlloss.testing.report import need
from rlloss.testing.trace import VIEWS, Op, Place, Value

GAUSSIAN, UNIFORM = ("randn", "randn_like", "normal"), ("rand", "rand_like", "uniform")
AFFINE = VIEWS | {"add", "sub", "rsub", "mul", "div", "addcmul", "neg"}
ELEMENTWISE = AFFINE | {"clamp", "clamp_min", "clamp_max", "min", "max", "minimum", "maximum", "where"}
MOST_DRAWS = 4


def _moments(op: Op) -> tuple[Tensor | float, Tensor | float]:
    """The mean and standard deviation of a Gaussian draw."""
    if op.name != "normal":
        return 0.0, 1.0
    in_place = op.args[:1] and op.args[0] is op.out.tensor
    given = dict(zip(("mean", "std"), op.args[bool(in_place) :], strict=False)) | op.kwargs
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (given.get("mean", 0.0), given.get("std", 1.0)))
    return mean, std


def drawing(op: Op, noise: Tensor | float) -> dict[Place, Callable[[Tensor], Tensor]]:
    mean, std = _moments(op)
    return {op.place: lambda x: torch.zeros_like(x) + mean + std * noise}


def comes_from(value: Value, op: Op, through: set[str]) -> bool:
    return any(x.op is op for x in value.ancestors(through))


class Density(NamedTuple):
    """A Gaussian draw whose density the loss uses, and the operation that gives its log-probability, if one does."""

    draw: Op
    is_squashed: bool
    is_reparameterized: bool
    scored: Op | None
    sign: int


def _density(e: Experiment, draw: Op) -> Density | None:
    shape = draw.out.data.shape
    later = [op for op in e.base.named("tanh", "add", "addcmul") if op.out.data.shape == shape]
    later = [op for op in later if any(comes_from(x, draw, AFFINE) for x in op.inputs)]
    squash = next((op for op in later if op.name == "tanh"), None)
    shifted = draw if isinstance(_moments(draw)[0], Tensor) else next(iter(later), None)
    if shifted is None:
        return None
    noises = [0.4 * pattern(draw.out.data) + by for by in (-0.1, 0.6)]
    traces = [e.trace(None, drawing(draw, noise)) for noise in noises]
    need(all(x.ops.keys() == e.base.ops.keys() for x in traces), "its operations depend on its random draws")
    first, second = ((x.ops[squash.place].inputs[0] if squash else x.ops[shifted.place].out).data for x in traces)
    noise, sample = torch.stack(noises), torch.stack([first, second])
    slope = 1 - sample.tanh().square() if squash else torch.ones_like(sample)
    each = -0.5 * noise.square() - (slope * (second - first).abs() / 0.7).log()

    results = {
        place: torch.stack([x.ops[place].out.data for x in traces])
        for place, op in e.base.ops.items()
        if op.out.data.is_floating_point() and op.out.data.numel() <= shape.numel()
    }
    moving = {place: x for place, x in results.items() if differs(x[0], x[1]).any()}
    scorers = {id(op.method.distribution) for op in e.base.returned_by("log_prob") if op.method and op.place in moving}
    own = {id(draw.method.distribution)} if draw.method else set()
    squares = any(x.shape == noise.shape and not differs(x, noise.square(), 1e-6).any() for x in moving.values())
    squares = squares or any(op.inputs[1:] == [draw.out] * 2 for op in e.base.named("addcmul"))
    if not (squares or scorers & own) or len(scorers) > 1:
        return None  # In a ratio of two densities, the terms of a tanh cancel.

    found = Density(draw, squash is not None, shifted.out.edge is not None, None, 0)
    for kept in range(len(shape) if len(shape) <= e.batch.ndim else len(shape) - 1, 0, -1):
        # Public code adds 1e-6 inside the logarithm, which counts where the tanh is flat.
        right, counts = each.reshape(2, shape[:kept].numel(), -1).sum(-1), slope.reshape(2, shape[:kept].numel(), -1)
        counts = counts.amin(-1) > 1e-2
        if counts.sum() < 2 or not right[counts].isfinite().all():
            return None
        for place, x in ((place, x) for place, x in moving.items() if x.numel() == right.numel()):
            for sign in (1, -1):
                gap = (sign * x.reshape(right.shape) - right)[counts]
                if gap.max() - gap.min() < 2e-3:
                    return found._replace(scored=e.base.ops[place], sign=sign)
    return found


def _densities(e: Experiment) -> list[Density]:
    draws = [op for op in e.base.named(*GAUSSIAN) if op.out.data.ndim][:MOST_DRAWS]
    found = [density for draw in draws if (density := _density(e, draw)) is not None]
    need(found, "it takes no Gaussian sample's log-probability, and no softmax")
    return found


def _check_density(e: Experiment) -> None:
    for density in (density for density in e.once(_densities) if density.scored is None):
        terms = e.terms_moved_by(density.draw, e.base) or ["The loss"]
        raise failure(
            f"{terms[0]} uses the density of the sample from {density.draw.line}, but nothing that it computes is "
            "that sample's log-probability.",
            "a mean over the action's dimensions in place of a sum"
            + (
                "; or a correction for the tanh that is missing, flipped, or of another value." * density.is_squashed
                or "."
            ),
        )


def _check_importance(e: Experiment) -> None:
    """A log-sum-exp of values over sampled actions estimates an integral, so each is divided by its density."""
    drawn = {id(op.method.distribution): op.out for op in e.base.returned_by("sample", "rsample") if op.method}
    applies = False
    for total in (op for op in e.base.named("logsumexp") if op.method is None):
        summands = set(total.inputs[0].ancestors(AFFINE | {"cat", "stack", "sum"}))
        valued = {y for x in summands if x.op is not None and x.op.name == "linear" for y in x.ancestors()}
        for op in (op for op in e.base.returned_by("log_prob") if op.out in summands):
            if op.method is not None and drawn.get(id(op.method.distribution)) in valued:
                applies, denser = True, e.trace(None, {op.place: lambda x: x + 1}, only=[total.place])
                if (denser.ops[total.place].out.data > total.out.data + 1e-9).any():
                    raise failure(
                        f"In {e.base.term_of(total.out)}, the log-sum-exp at {total.line} counts a sampled action more "
                        "the likelier it was to be drawn.",
                        "an importance weight upside down: the sample's log-density is subtracted.",
                    )
    need(applies, "it takes no log-sum-exp over sampled actions")


def _check_sampled_entropy(e: Experiment) -> None:
    scored = [(density, density.scored) for density in e.once(_densities) if density.scored is not None]
    need(scored, "it has no entropy")
    for density, op in scored:
        for name, objective in e.base.objectives.items():
            gradient = density.sign * e.base.gradient(op.out, objective)
            if density.is_reparameterized and gradient.any() and (gradient <= 0).all():
                raise failure(
                    f"{name} falls with the log-probability of its own sample, at {op.line}, so it makes the policy "
                    "less random.",
                    "Q + alpha * log_prob in place of Q - alpha * log_prob.",
                )


def _surer(density: Density, by: float = 1.0) -> dict[Place, Callable[[Tensor], Tensor]]:
    return {density.scored.place: lambda x: x + by * density.sign} if density.scored else {}


def _check_soft_targets(e: Experiment) -> None:
    t = e.once(Targets)
    for density in e.once(_densities):
        surer = e.trace(t.batch, _surer(density), only={target.meeting.place for target in t.found})
        for target in t.found:
            change = target.read(surer) - target.read(t.base)
            if (change > 1e-7).any() and not (change < -1e-7).any():
                raise failure(
                    f"{target} rises with the log-probability of the next action, so it pays for a lack of entropy.",
                    "Q + alpha * log_prob in place of Q - alpha * log_prob.",
                )


def check_temperature(e: Experiment) -> None:
    """For an objective that trains nothing but a temperature, whose use the call may not show."""
    applies = False
    for name, objective in e.base.objectives.items():
        before = {key: x for key, x in differentiate(objective, e.parameters).items() if x.any()}
        if [x.numel() for x in before.values()] != [1]:
            continue
        ((key, gradient),) = before.items()
        for density in (density for density in e.once(_densities) if density.scored is not None):
            surer = (e.trace(None, _surer(density, by), only=()).objectives[name] for by in (1.0, 2.0))
            change, double = (differentiate(x, e.parameters)[key] - gradient for x in surer)
            # A temperature's gradient is linear in the log-probability. Another multiplier may see it in a weight.
            if change.abs() < 1e-9 or differs(double, 2 * change, 1e-6).any():
                continue
            applies = True
            if change > 0:
                raise failure(f"{name} lowers {key} when the entropy falls.", "a flipped sign.")
            # The gradient's root is the target.
            entropy = -(density.sign * density.scored.out.data).mean() + gradient / change  # type: ignore[union-attr]
            size = density.draw.out.data.shape[-1]
            if density.is_squashed and entropy > size * _widest(e):
                raise failure(
                    f"{name} asks for an entropy of {entropy.item():.3g}, which no policy within the bounds has, so "
                    f"{key} grows for ever.",
                    "a target entropy of plus the action's size, in place of minus.",
                )
    need(applies, "it learns no multiplier, temperature or weight")


def _widest(e: Experiment) -> float:
    """The entropy of a uniform action, for each dimension, in units that are at least the stored actions' own."""
    stored = [e.batch[key].abs().max().item() for key in e.roles.now("action")]
    return float(torch.tensor(2 * max([1.0, *stored])).log()) + 0.05


check_density = watching(either(_check_density, check_normalization, _check_importance))
check_entropy = watching(either(check_entropies, _check_sampled_entropy, _check_soft_targets))
