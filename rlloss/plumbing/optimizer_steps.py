"""An optimiser's eager step. On small networks the Python around fused Adam's kernel takes longer than the kernel."""

from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from rlloss._torch import foreach_add_, fused_adam_, fused_adamw_, is_profiled, steps_plainly

_STATE = ("exp_avg", "exp_avg_sq", "step")
# What a scheduler and a gradient scaler leave on an optimiser.
_ADDITIONS = frozenset(["step", "grad_scale", "found_inf"])


def _arguments(optimizer: Optimizer, group: dict[str, Any]) -> list[Any] | None:
    """The weights, gradients, moments and counts, if one call of the kernel is all that the group's step does."""
    numbers = group["lr"], *group["betas"]
    if not group["fused"] or group["amsgrad"] or group["differentiable"] or any(type(x) is not float for x in numbers):
        return None
    rows = []
    for p in group["params"]:
        if (gradient := p.grad) is not None:
            is_plain = type(p) is nn.Parameter and p.is_cpu and p.dtype is torch.float32 and not gradient.is_sparse
            if not (is_plain and (state := optimizer.state.get(p))):
                return None
            rows.append((p, gradient, *map(state.__getitem__, _STATE)))
    return list(zip(*rows, strict=True))


def step(optimizer: Optimizer) -> None:
    """``optimizer.step()``, or the very kernel calls that it would make if nothing else could tell."""
    is_alone = type(optimizer) in (Adam, AdamW) and _ADDITIONS.isdisjoint(vars(optimizer)) and steps_plainly(optimizer)
    if not is_alone or torch.compiler.is_compiling() or is_profiled():
        return optimizer.step()
    calls: list[Any] = [(group, _arguments(optimizer, group)) for group in optimizer.param_groups]
    if any(arguments is None for _, arguments in calls):
        return optimizer.step()
    with torch.no_grad():
        for group, (weights, gradients, means, squares, counts) in (call for call in calls if call[1]):
            (beta1, beta2), kernel = group["betas"], fused_adamw_ if group["decoupled_weight_decay"] else fused_adam_
            settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
            foreach_add_(counts, 1)
            kernel(weights, gradients, means, squares, [], counts, amsgrad=False, beta1=beta1, beta2=beta2, **settings)
