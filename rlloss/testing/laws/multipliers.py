"""A learned multiplier pushes back against its term, and a learned weight settles."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from rlloss.plumbing.freezing import walk
from rlloss.testing.entries import pattern
from rlloss.testing.experiment import Experiment, either, watching
from rlloss.testing.laws.likelihoods import MASKING, entropies, likelihoods
from rlloss.testing.laws.samples import check_temperature
from rlloss.testing.probe import differentiate, failure
from rlloss.testing.report import need
from rlloss.testing.routes import leaves_of
from rlloss.testing.trace import Value

MOST = 6


def _candidates(e: Experiment) -> dict[str, Tensor]:
    """Small parameters that belong to no layer, and to no distribution."""
    owners = [module._parameters for module in walk(e.probe.module)]
    in_layers = {p for own in owners if any(x is not None and x.ndim > 1 for x in own.values()) for p in own.values()}
    in_layers -= set(e.probe.module._parameters.values())
    in_layers |= {p for own in owners if "weight" in own or "bias" in own for p in own.values()}
    results = [*likelihoods(e.base), *e.base.returned_by("rsample", "entropy")]
    shaping = {id(x.tensor) for op in results for x in op.out.ancestors()}
    return {name: p for name, p in e.parameters.items() if p.ndim < 2 and p not in in_layers and id(p) not in shaping}


@contextmanager
def _moved(parameters: Mapping[str, Tensor], steps: Mapping[str, Tensor | float]) -> Iterator[None]:
    before = {name: parameters[name].detach().clone() for name in steps}
    for name, step in steps.items():
        parameters[name].data.add_(step)
    try:
        yield
    finally:
        for name, x in before.items():
            parameters[name].data.copy_(x)


def _gradients(e: Experiment, steps: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
    with _moved(e.parameters, steps):
        first, *others = e.run().values()
        return differentiate(sum(others, first), e.parameters)


def _sees_only_constants(e: Experiment, parameter: Tensor) -> bool:
    """Whether what ``parameter`` learns from is detached, as a multiplier's term is."""
    with suppress(RuntimeError):  # A network's kernel may have no second derivative.
        (gradient,) = torch.autograd.grad(e.base.total, [parameter], create_graph=True)
        return leaves_of(gradient) <= {parameter}
    return False


def _weighs(e: Experiment, parameter: Tensor) -> bool:
    """Whether one product gives a gradient both to ``parameter`` and to what it weighs."""

    def leaves(value: Value) -> set[int]:
        found, pending = set(), [value]
        while pending:
            if (x := pending.pop()).edge is not None and x not in found:
                found.add(x)
                pending += x.op.inputs if x.op else ()
        return {id(x.tensor) for x in found if x.op is None}

    if e.roles.advantages and not e.probe.is_ours:
        return False  # It may be a policy's standard deviation, which an advantage can push either way.
    products = [op.inputs for op in e.base.named("mul", "div") if len(op.inputs) == 2]
    pairs = [(a, b) for a, b in products if a.edge is not None and b.edge is not None]
    return any(leaves(x) == {id(parameter)} != leaves(y) for a, b in pairs for x, y in ((a, b), (b, a)))


def _is_its_own_term(e: Experiment, name: str, base: dict[str, Tensor], near: dict[str, Tensor]) -> bool:
    """Whether the parameter learns from the very term that it weighs: then every layer tells the same."""
    ratios = []
    for key in (key for key in base if key != name):
        if (size := (near[key] - base[key]).norm()) > 1e-9:
            moved = _gradients(e, {key: 1e-4 * (near[key] - base[key]) / size})
            ratios.append(float((moved[name] - base[name]).sum() / size))
    ratios = [x for x in ratios if abs(x) > 1e-12]
    return bool(ratios) and 0 < max(ratios) < 1.5 * min(ratios)


def _check_directions(e: Experiment) -> None:
    candidates, applies = dict([*_candidates(e).items()][:MOST]), False
    need(candidates, "it learns no multiplier, temperature or weight")
    networks = [name for name in e.parameters if name not in candidates]
    base = _gradients(e, {})
    for name, parameter in candidates.items():
        # What the parameter weighs: the direction in which it changes the networks' gradient.
        near, far = _gradients(e, {name: 0.1}), _gradients(e, {name: 0.3})
        a, b = (
            torch.cat([base[name].new_zeros(0), *((x[key] - base[key]).flatten() for key in networks)])
            for x in (near, far)
        )
        if a.norm() < 1e-9 or not base[name].any():
            continue
        step = {key: 1e-4 * (near[key] - base[key]) / a.norm() for key in networks}
        response = (_gradients(e, step)[name] - base[name]).sum()
        if response.abs() < 1e-12:
            continue
        term = next(key for key, x in e.base.objectives.items() if differentiate(x, {name: parameter})[name].any())
        if _sees_only_constants(e, parameter):
            applies = True
            if response > 0 and _is_its_own_term(e, name, base, near):
                raise failure(
                    f"{term} lowers the weight that {name} stands for when the term that it weighs rises, so a "
                    "constraint would be given up when it is broken.",
                    "a flipped sign: a multiplier maximises what the networks minimise.",
                )
        elif parameter.numel() == 1 and torch.cosine_similarity(a, b, 0) > 1 - 1e-9 and _weighs(e, parameter):
            applies = True
            if not _gradients(e, {name: -25.0})[name] < 0 < _gradients(e, {name: 25.0})[name]:
                raise failure(
                    f"{term} has no lowest point in {name}, so that weight would grow or shrink for ever.",
                    "a flipped sign, a missing penalty on the weight, or a multiplier that is not detached in the "
                    "term that it weighs.",
                )
    need(applies, "it learns no multiplier, temperature or weight")


def _check_discrete_temperature(e: Experiment) -> None:
    """Its target lies between the entropies of a deterministic policy and of a uniform one."""
    scores = [op.inputs[0].made_by({"linear"}, MASKING) for op in e.base.named("softmax", "log_softmax", "logsumexp")]
    layers, applies = {op.place for op in scores if op is not None}, False
    need(layers and entropies(e.base), "it learns no multiplier, temperature or weight")
    sharpness = [dict.fromkeys(layers, lambda x, by=by: 0 * x + by * pattern(x)) for by in (0.0, 1e3)]
    uniform, sure = (e.trace(None, edits, only=()).objectives for edits in sharpness)
    for name in e.base.objectives:
        most, least = (differentiate(x[name], e.parameters) for x in (uniform, sure))
        keys = [key for key in most if most[key].any() or least[key].any()]
        if (
            len(keys) == 1
            and most[keys[0]].numel() == 1
            and any(e.base.reaches(op.out, name) for op in entropies(e.base))
        ):
            applies = True
            if not least[keys[0]] < 0 <= most[keys[0]] + 1e-9:
                raise failure(
                    f"{name} does not raise {keys[0]} for a deterministic policy and lower it for a uniform one.",
                    "a flipped sign, or a target entropy outside (0, log(actions)).",
                )
    need(applies, "it learns no multiplier, temperature or weight")


check_multipliers = watching(either(_check_directions, check_temperature, _check_discrete_temperature))
