"""Optimisers' steps as arithmetic on their own state, with each setting a tensor, so that a graph can hold them."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from rlloss._torch import computed_once, steps_plainly, tracer
from rlloss.plumbing import fused_steps

_version = torch._C._dynamo.guards.dict_version


class StepRule(NamedTuple):
    """How a traced update steps one kind of optimiser.

    Attributes:
        numbers: The names of the settings that may change between steps. A pair, such as ``betas``, counts as two.
        step: ``step(group, numbers, parameters, gradients, states)``, where ``numbers`` holds those as tensors. It may
            branch on whether one of them is zero in ``group``.
    """

    numbers: tuple[str, ...]
    step: Callable[[Mapping[str, Any], list[Tensor], list[Tensor], list[Tensor], list[Any]], None]


def _adam(
    group: Mapping[str, Any],
    numbers: list[Tensor],
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: list[Any],
) -> None:
    lr, beta1, beta2, eps, decay = numbers
    counts, dtype = torch.stack([state["step"] for state in states]).to(lr.dtype) + 1, parameters[0].dtype
    rates = computed_once(lr / -(counts * beta1.log()).expm1(), dtype)
    scales = computed_once((-(counts * beta2.log()).expm1()).rsqrt(), dtype)
    first, second, eps, decay, shrink = computed_once(
        torch.stack([1 - beta1, 1 - beta2, eps, decay, 1 - lr * decay]), dtype
    )
    for p, gradient, state, rate, scale in zip(parameters, gradients, states, rates, scales, strict=True):
        gradient = -gradient if group["maximize"] else gradient
        if group["weight_decay"] and group["decoupled_weight_decay"]:
            p.mul_(shrink)
        elif group["weight_decay"]:
            gradient = gradient + decay * p
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        state["step"].add_(1)
        mean.add_(first * (gradient - mean))
        square.add_(second * (gradient * gradient - square))
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
        p.sub_(rate * mean / (square.sqrt() * scale + eps))


def _fused_adam(
    group: Mapping[str, Any], numbers: Tensor, parameters: list[Tensor], gradients: list[Tensor], states: list[Any]
) -> bool:
    """The same step as one operator. Returns whether that can take it."""
    moments = [[state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")]
    sizes = [[x.numel() for x in each] for each in (parameters, gradients, *moments[:2])]
    if group["amsgrad"] or sizes != sizes[:1] * 4 or not fused_steps.suits([*parameters, *gradients, *chain(*moments)]):
        return False
    switches = group["maximize"], group["decoupled_weight_decay"]
    fused_steps.adam_(parameters, gradients, *moments, numbers, tracer.recorder.halted, *switches)
    return True


def _sgd(
    group: Mapping[str, Any],
    numbers: list[Tensor],
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: list[Any],
) -> None:
    lr, momentum, dampening, decay = (number.to(parameters[0].dtype) for number in numbers)
    for p, gradient, state in zip(parameters, gradients, states, strict=True):
        gradient = -gradient if group["maximize"] else gradient
        gradient = gradient + decay * p if group["weight_decay"] else gradient
        if group["momentum"]:
            velocity = state["momentum_buffer"].mul_(momentum).add_((1 - dampening) * gradient)
            gradient = gradient + momentum * velocity if group["nesterov"] else velocity
        p.sub_(lr * gradient)


_ADAM = StepRule(("lr", "betas", "eps", "weight_decay"), _adam)
#: By the optimiser's exact class, since a subclass may step otherwise.
STEP_RULES: dict[type, StepRule] = {
    Adam: _ADAM,
    AdamW: _ADAM,
    SGD: StepRule(("lr", "momentum", "dampening", "weight_decay"), _sgd),
}


def _flat(settings: list[Any], pairs: Any) -> list[Any]:
    return [x for each in settings for x in (each if isinstance(each, pairs) else (each,))]


class TracedSteps:
    """One optimiser's steps inside a graph."""

    # The versions of the groups' dictionaries, if those show any change of a setting, and the shape that they gave.
    _known: tuple[list[Any], Any] = [], None

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.rule = optimizer, STEP_RULES[type(optimizer)]
        # For each group, its numbers as they were last seen, and the tensor that holds them.
        self._held: dict[int, tuple[list[Any], Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_known"}

    @staticmethod
    def can_hold(optimizer: Optimizer) -> bool:
        is_real = all(p.is_floating_point() for group in optimizer.param_groups for p in group["params"])
        return type(optimizer) in STEP_RULES and is_real and steps_plainly(optimizer)

    @property
    def is_fixed(self) -> bool:
        """Whether the settings last seen are plain numbers, which no graph can change."""
        return bool(self._known[0])

    def _numbers(self, group: Mapping[str, Any]) -> list[Any]:
        settings = [group[name] for name in self.rule.numbers]
        return [x if isinstance(x, Tensor) else x or 0.0 for x in _flat(settings, tuple | list)]

    def refresh(self) -> Any:
        """Put the present settings where the graph reads them. Returns those that shape the graph."""
        groups, shape = self.optimizer.param_groups, []
        marks = [x for group in groups for x in (_version(group), len(group["params"]), group["params"][0].device)]
        if marks == self._known[0]:
            return self._known[1]
        for position, group in enumerate(groups):
            numbers, device = self._numbers(group), group["params"][0].device
            plain = [None if isinstance(x, Tensor) else x for x in numbers]
            if position not in self._held or self._held[position][1].device != device:
                self._held[position] = (
                    [],
                    torch.zeros(
                        len(numbers), dtype=torch.float32 if device.type == "mps" else torch.float64, device=device
                    ),
                )
            seen, held = self._held[position]
            if plain != seen or None in plain:
                for i, number in enumerate(numbers):
                    if plain[i] is None or not seen or plain[i] != seen[i]:
                        held[i].fill_(number.reshape(()) if isinstance(number, Tensor) else number)
                seen[:] = plain
            switches = [x for name, x in group.items() if isinstance(x, bool | None)]
            shape.append((len(group["params"]), *switches, *(x == 0 for x in plain[1:])))
        settings = [group[name] for group in groups for name in self.rule.numbers]
        in_place = any(not isinstance(x, int | float | None) for x in _flat(settings, tuple))
        self._known = [] if in_place else marks, tuple(shape)
        return self._known[1]

    def step(self, gradients: Mapping[Tensor, Tensor]) -> None:
        for position, group in enumerate(self.optimizer.param_groups):
            if parameters := [p for p in group["params"] if p in gradients]:
                states = [self.optimizer.state.get(p) for p in parameters]
                numbers, own = self._held[position][1], [gradients[p] for p in parameters]
                if not (self.rule is _ADAM and _fused_adam(group, numbers, parameters, own, states)):
                    self.rule.step(group, list(numbers), parameters, own, states)


def count_on_device(optimizer: Optimizer) -> None:
    """Adam counts its steps on the CPU unless it is fused, and a graph needs them beside the parameters."""
    for p, state in optimizer.state.items():
        if "step" in state and state["step"].device != p.device:
            state["step"] = state["step"].to(p.device, non_blocking=True)
