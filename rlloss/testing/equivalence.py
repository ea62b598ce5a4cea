"""Do two losses give the same values and gradients?"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.plumbing.constant_draws import ConstantDraws
from rlloss.testing.adapters import ANY, as_estimator
from rlloss.testing.checks import is_estimator, is_loss
from rlloss.testing.probe import ESTIMATE, Probe, cloned, differentiate, failure, isolated, mismatch
from rlloss.testing.report import Report
from rlloss.testing.routes import copies_of

# A Gaussian and a uniform number, for every draw. Two sets, so that no clamp hides a difference.
DRAWS = ((0.3, 0.1), (-1.7, 0.8))
CAUSE = "another default (the discount, a coefficient, the distance, a factor of 1/2), reduction or target network."


class _Draws(ConstantDraws):
    """A scan, as in TorchRL's flow policies, runs as it is. What its body draws follows the seed."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "tags"):
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


def _call(probe: Probe, draws: tuple[float, float]) -> dict[str, Tensor]:
    probe.rewind()
    with _Draws(*draws):
        outputs = probe.evaluate(cloned(probe.batch))
    if not probe.is_estimator:
        return probe.objectives(outputs)
    keys = {str(getattr(probe.module.tensor_keys, x)) if probe.is_ours else x: x for x in ("value_target", "advantage")}
    return {keys[name]: x.flatten() for name, x in outputs.items() if name in keys and name != ESTIMATE}


def _gradients(probe: Probe, objectives: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of the total. A function's objective moves only what it is said to train."""
    total = {name: torch.zeros_like(p) for name, p in probe.parameters.items()}
    for objective, value in objectives.items():
        group = None if probe.trains is None else probe.trains.get(objective, probe.trains.get(ANY, []))
        moved = None if group is None else copies_of(probe, group)
        for name, x in differentiate(value, probe.parameters).items():
            total[name] += x if moved is None or probe.parameters[name] in moved else 0
    return total


def _pieces(probe: Probe, gradients: dict[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each parameter with its gradient, and then its slices, since TorchRL stacks an ensemble's members."""
    for name, p in probe.parameters.items():
        yield name, p, gradients[name]
        yield from (
            (f"{name}[{i}]", p[i], gradients[name][i]) for i in range(len(p) if p.ndim > 0 and len(p) <= 32 else 0)
        )


def _unmatched(probe: Probe, own: dict[str, Tensor], other: Probe, theirs: dict[str, Tensor]) -> str | None:
    floor = max((float(x.abs().max()) for x in own.values() if x.numel()), default=0.0)
    candidates = [(p.squeeze(), gradient.squeeze()) for _, p, gradient in _pieces(other, theirs)]

    def problems(p: Tensor, gradient: Tensor) -> list[str | None]:
        twins = [x for weights, x in candidates if weights.shape == p.squeeze().shape and weights.equal(p.squeeze())]
        return [mismatch(x, gradient.squeeze(), floor) for x in twins]

    # One without a gradient may be a target with the same weights. The call the other way round covers it.
    for name, p in ((name, p) for name, p in probe.parameters.items() if own[name].any()):
        found = [problems(p, own[name])]
        if None not in found[0] and p.ndim and all(members := [*map(problems, p[:32], own[name][:32])]):
            found = members
        if not found[0]:
            return f"{probe.name} trains {name}, and {other.name} has no parameter with the same weights"
        for each in (each for each in found if each and None not in each):
            return f"In {probe.name}, the gradient of {name} {each[0]}"
    return None


def check_equivalent(ours: Any, theirs: Any, batch: TensorDictBase, *, seed: int = 0) -> Report:
    """Raise an ``AssertionError`` unless two losses have the same values and gradients, or two estimators' agree.

    Objectives are compared by name, if both have the same names, and otherwise their totals are. Parameters are paired
    by their weights, so the two may share networks or hold equal copies. Every element of a random draw gets the same
    number, so it does not matter in which order or shape they draw.

    Args:
        ours: One of our losses or estimators, one of TorchRL's, or the result of :func:`as_loss` or
            :func:`as_estimator`.
        theirs: Another.
        batch: A batch that both accept.
        seed: For draws that cannot be made constant.
    """
    __tracebackhide__ = True
    if not (is_loss(ours) and is_loss(theirs)) and not (is_estimator(ours) and is_estimator(theirs)):
        raise TypeError("Pass two losses or two estimators. Wrap a plain function in as_loss or as_estimator.")
    with isolated():
        first, second = (Probe(x if is_loss(x) else as_estimator(x), batch, seed) for x in (ours, theirs))
        for draws in DRAWS:
            a, b = _call(first, draws), _call(second, draws)
            if a.keys() != b.keys() and not first.is_estimator:
                pairs = {"the total": (first.total(a), second.total(b))}
            else:
                pairs = {name: (a[name], b[name]) for name in a if name in b}
            for name, (x, y) in pairs.items():
                if problem := mismatch(y.detach(), x.detach(), 1e-3):
                    raise failure(f"In {first.name}, {name} {problem}, which {second.name} gives.", CAUSE)
            if not first.is_estimator:
                own, other = _gradients(first, a), _gradients(second, b)
                if problem := _unmatched(first, own, second, other) or _unmatched(second, other, first, own):
                    raise failure(f"{problem}.", "a detach in only one of them, or networks with other weights.")
    if first.is_estimator:
        return Report(["values"], {"gradients": "estimators train nothing"})
    return Report(["values", "gradients"])
