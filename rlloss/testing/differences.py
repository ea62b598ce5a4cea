"""Autograd against float64 finite differences along random directions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrl.modules import BatchRenorm1d

from rlloss.core.loss import Loss
from rlloss.functional.gradients import intercept_constants
from rlloss.plumbing.entries import fetch
from rlloss.plumbing.freezing import walk
from rlloss.testing.entries import FLAGS, Roles
from rlloss.testing.probe import Probe, blaming, differentiate, failure
from rlloss.testing.report import need
from rlloss.testing.routes import moving
from rlloss.testing.watchers import HeldConstants, HeldQuantiles

# One attempt for each step. A wrong gradient fails at every point and step; a kink spoils only some.
STEPS = (1e-6, 1e-7, 1e-5)
DIRECTIONS = 2
JITTER = 1e-3
RELATIVE_TOLERANCE = 1e-5
ROUNDING = 1e-14

Direction = Mapping[str, Tensor]


class Slope(NamedTuple):
    autograd: float
    measured: float
    tolerance: float

    @property
    def excess(self) -> float:
        error = abs(self.autograd - self.measured) / self.tolerance
        return error if error == error else float("inf")


def hold_estimates(module: nn.Module) -> None:
    """Put in evaluation mode the layers that detach an estimate on purpose: spectral norm and batch renormalisation."""
    for layer in walk(module):
        if isinstance(layer, BatchRenorm1d) or hasattr(layer, "n_power_iterations") or hasattr(layer, "weight_u"):
            layer.training = False


@contextmanager
def _moved(leaves: Mapping[str, Tensor], direction: Direction, step: float) -> Iterator[None]:
    # In place: a TorchRL loss holds its parameters in TensorDicts, which never see a substituted one.
    before = {name: leaves[name].detach().clone() for name in direction}
    for name, x in direction.items():
        leaves[name].data.add_(x, alpha=step)
    try:
        yield
    finally:
        for name, x in before.items():
            leaves[name].data.copy_(x)


class _Point:
    """The objectives around the present values of ``leaves``, with every ``stop_gradient`` result held fixed."""

    def __init__(self, probe: Probe, leaves: Mapping[str, Tensor], objectives: Sequence[str], hold_all: bool) -> None:
        self.probe, self.leaves = probe, leaves
        self.constants: list[Tensor] = []
        self.held = HeldConstants() if hold_all else None
        with intercept_constants(self._record), HeldQuantiles() as self.quantiles, self.held or nullcontext():
            found = probe.objectives(probe.call())
        self.values = {name: found[name].item() for name in objectives}
        self.gradients = {name: differentiate(found[name], leaves) for name in objectives}

    def _record(self, x: Tensor) -> Tensor:
        self.constants.append(x.clone())
        return x

    def at(self, direction: Direction, step: float) -> dict[str, float]:
        pending = self.constants[::-1]

        def replay(x: Tensor) -> Tensor:
            if not pending or pending[-1].shape != x.shape:
                raise failure(
                    "The calls of stop_gradient differ from one call of the loss to the next.",
                    "a branch or a shape that depends on values, or a result cached across calls.",
                )
            return pending.pop().clone()

        quantiles = HeldQuantiles(self.quantiles) if self.quantiles.draws else nullcontext()
        held = nullcontext() if self.held is None else HeldConstants(self.held)
        with _moved(self.leaves, direction, step), intercept_constants(replay), quantiles, held:
            found = self.probe.objectives(self.probe.call())
            return {name: found[name].item() for name in self.values}

    def slopes(self, direction: Direction, step: float) -> dict[str, Slope]:
        ahead, behind = self.at(direction, step), self.at(direction, -step)
        slopes = {}
        for name, value in self.values.items():
            shares = [float((self.gradients[name][leaf] * x).sum()) for leaf, x in direction.items()]
            measured = (ahead[name] - behind[name]) / (2 * step)
            size = max(sum(map(abs, shares)), abs(measured))
            # A kink within the step shows as a gap between the two one-sided slopes, and that gap bounds its effect.
            kink = min(abs(ahead[name] - 2 * value + behind[name]) / step, 0.01 * size)
            rounding = ROUNDING * max(abs(value), 1.0) / step
            slopes[name] = Slope(sum(shares), measured, RELATIVE_TOLERANCE * size + kink + rounding)
        return slopes

    def culprit(self, objective: str, direction: Direction, step: float) -> tuple[str, Slope]:
        """Bisect for the leaf that accounts for most of the error."""
        names, slope = list(direction), self.slopes(direction, step)[objective]
        while len(names) > 1:
            halves = names[: len(names) // 2], names[len(names) // 2 :]
            tried = [(half, self.slopes({name: direction[name] for name in half}, step)[objective]) for half in halves]
            names, slope = max(tried, key=lambda pair: pair[1].excess)
        return names[0], slope


def _noise(leaves: Mapping[str, Tensor], generator: torch.Generator) -> dict[str, Tensor]:
    return {
        name: torch.randn(x.shape, generator=generator, dtype=torch.float64, device="cpu").to(x.device)
        for name, x in leaves.items()
    }


def compare_slopes(
    probe: Probe,
    leaves: Mapping[str, Tensor],
    objectives: Sequence[str],
    *,
    must_move: bool = False,
    hold_all: bool = False,
) -> None:
    """Fail unless autograd gives the measured directional derivative of each objective. ``probe`` must be in float64.

    ``hold_all`` takes every ``detach`` and ``no_grad`` to be meant, as code without ``stop_gradient`` needs.
    """
    if not leaves or not objectives:
        return
    generator = torch.Generator().manual_seed(probe.seed + 1)
    suspects = list(objectives)
    for attempt, step in enumerate(STEPS, 1):
        # Fresh networks sit exactly on kinks (zero biases, equal members) and hide errors behind zero layers.
        with _moved(leaves, _noise(leaves, generator), JITTER):
            point = _Point(probe, leaves, suspects, hold_all)
            wrong: dict[str, Direction] = {}
            for _ in range(DIRECTIONS):
                # Each tensor moves equally far, so that a wrong scalar is not lost beside a large matrix.
                direction = {name: x / x.norm().clamp_min(1e-300) for name, x in _noise(leaves, generator).items()}
                for name, slope in point.slopes(direction, step).items():
                    if must_move and slope.autograd == slope.measured == 0:
                        raise failure(
                            f"{name} does not change with the named parameters, so there is nothing to check.",
                            "every row is clipped or masked, or the objective has a weight of 0.",
                        )
                    if slope.excess > 1:
                        wrong[name] = direction
            suspects = list(wrong)
            if not suspects:
                return
            if attempt == len(STEPS):
                raise _diagnosis(point, suspects[0], wrong[suspects[0]], step)


def _diagnosis(point: _Point, objective: str, direction: Direction, step: float) -> AssertionError:
    again, first = point.at({}, 0.0)[objective], point.values[objective]
    if abs(again - first) > 1e-12 * abs(first):
        return failure(
            f"{objective} is not repeatable: it gave {first:.9g}, then {again:.9g}, from the same state and seed.",
            "random numbers from NumPy, Python or a private generator, or state outside buffers.",
        )
    leaf, slope = point.culprit(objective, direction, step)
    return failure(
        f"The gradient of {objective} for {leaf} is wrong: along a random direction autograd gives "
        f"{slope.autograd:.6g}, and finite differences give {slope.measured:.6g}.",
        "a stray detach or no_grad (a constant on purpose ends in rlloss.functional.stop_gradient), a wrong custom "
        "backward or gradient hook, or a cast to float32 on the way.",
    )


def check_differences(probe: Probe) -> None:
    declared = probe.module.trains() if isinstance(probe.module, Loss) else probe.objectives(probe.baseline.outputs)
    objectives = [name for name in declared if name in probe.baseline.outputs]
    need(probe.is_ours or not probe.is_estimator, "it may give its targets without a gradient")
    with blaming("In float64, which finite differences need", "a tensor that does not follow its inputs' dtype."):
        probe = probe.fork(double=True)
        hold_estimates(probe.module)
        leaves = dict(probe.parameters)
        if probe.is_estimator:
            flags = Roles(probe.module, probe.batch).after(*FLAGS)
            for key in probe.module.in_keys:
                x = fetch(probe.batch, key)
                if isinstance(x, Tensor) and x.is_floating_point() and key not in flags:
                    probe.batch[key] = leaves[f"the entry {key!r}"] = x.clone().requires_grad_()
        need(leaves and objectives, "it has no parameters")
        if probe.is_ours:
            return compare_slopes(probe, leaves, objectives)
        # Under vmap a frozen network cannot be held, so each objective moves only what it trains.
        for name, trained in moving(probe).items():
            compare_slopes(probe, {key: p for key, p in leaves.items() if key in trained}, [name], hold_all=True)
