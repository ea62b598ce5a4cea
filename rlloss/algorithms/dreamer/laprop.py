"""The optimiser of the current DreamerV3."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from rlloss._torch import (
    computed_once,
    foreach_add_,
    foreach_div,
    foreach_div_,
    foreach_lerp_,
    foreach_mul,
    foreach_norm,
    foreach_sqrt,
    foreach_sub_,
)
from rlloss.compiler.optimizers import STEP_RULES, StepRule
from rlloss.plumbing.coefficients import check_range
from rlloss.plumbing.devices import capturing


class _Group(dict[str, Any]):
    """A parameter group whose learning rate a CUDA graph reads from the device, however it is set."""

    rate: torch.Tensor | None = None
    captured = False

    def rate_on(self, device: torch.device) -> Any:
        self.captured |= capturing()
        if isinstance(self["lr"], torch.Tensor) and self["lr"].is_cpu and self.captured:
            raise RuntimeError(
                "A CUDA graph cannot read a learning rate on the CPU. Give LaProp a number, or lr.to(device)."
            )
        if device.type != "cuda" or isinstance(self["lr"], torch.Tensor):
            return self["lr"]
        if self.rate is None:
            if capturing():
                raise RuntimeError("LaProp must take one ordinary step before a CUDA graph records it.")
            self.rate = torch.full((), float(self["lr"]), device=device)
        return self.rate

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr" and self.rate is not None:
            self.rate.fill_(value := float(value))
        elif name == "lr" and self.captured and value is not self["lr"]:
            value = self["lr"].fill_(value)
        elif self.captured and name in ("betas", "eps", "clip", "warmup") and value != self[name]:
            raise RuntimeError(f"A CUDA graph has recorded this LaProp, and would not see a new {name}.")
        super().__setitem__(name, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class LaProp(torch.optim.Optimizer):
    """LaProp, which unlike Adam normalises a gradient before the momentum, with adaptive gradient clipping::

        g <- g * min(1, clip * max(|p|, 0.001) / |g|)        for each tensor
        v <- beta2 * v + (1 - beta2) * g^2
        m <- beta1 * m + (1 - beta1) * g / (sqrt(v / (1 - beta2^t)) + eps)
        p <- p - lr * min(1, t / warmup) * m / (1 - beta1^t)

    It leaves the gradients as they are, and never waits for the device. A CUDA graph of its step follows a new ``lr``.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The decay of ``m`` and of ``v``.
        eps: Added to the square root of ``v``.
        clip: The largest norm of a tensor's gradient, relative to the tensor's own. ``None`` does not clip.
        warmup: The number of steps over which the learning rate rises to ``lr``.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.tensor([50.0])
    >>> LaProp([weight], lr=0.1, warmup=0).step()
    >>> round(weight.item(), 4)
    0.9
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 4e-5,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-20,
        clip: float | None = 0.3,
        warmup: int = 1000,
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("clip", clip or 0), ("warmup", warmup)):
            check_range(name, value)
        for beta in betas:
            check_range("Each beta", beta, 0, 1 - 1e-9)
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "clip": clip, "warmup": warmup})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(_Group(param_group))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.param_groups = [_Group(group) for group in self.param_groups]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            result = None if closure is None else closure()
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                self._move(group, parameters)
        return result

    def _move(self, group: Any, parameters: list[Any]) -> None:
        for p in parameters:
            if not self.state[p]:
                step = torch.zeros((), device=p.device)
                self.state[p].update(step=step, momentum=torch.zeros_like(p), square=torch.zeros_like(p))
            self.state[p]["step"] = self.state[p]["step"].to(p.device)  # load_state_dict leaves it where it was.
        steps, momenta, squares = ([self.state[p][name] for p in parameters] for name in ("step", "momentum", "square"))
        gradients: Any = [p.grad for p in parameters]
        if group["clip"] is not None:
            sizes, norms = (torch.stack(foreach_norm(tensors)) for tensors in (parameters, gradients))
            shrink = (group["clip"] * sizes.clamp_min(1e-3) / norms).nan_to_num(1.0).clamp_max(1)
            gradients = foreach_mul(gradients, shrink.unbind())
        foreach_add_(steps, 1)
        t = torch.stack(steps)
        beta1, beta2 = group["betas"]
        foreach_lerp_(squares, foreach_mul(gradients, gradients), 1 - beta2)
        roots = foreach_sqrt(squares)
        foreach_div_(roots, (1 - beta2**t).sqrt().unbind())
        foreach_add_(roots, group["eps"])
        foreach_lerp_(momenta, foreach_div(gradients, roots), 1 - beta1)
        rates = group.rate_on(t.device) * (t / max(group["warmup"], 1)).clamp_max(1) / (1 - beta1**t)
        foreach_sub_(parameters, foreach_mul(momenta, rates.unbind()))


def _traced_step(
    group: Any, numbers: list[Tensor], parameters: list[Tensor], gradients: list[Tensor], states: list[Any]
) -> None:
    lr, beta1, beta2, eps, clip, warmup = numbers
    t, dtype = torch.stack([state["step"] for state in states]).to(lr.dtype) + 1, parameters[0].dtype
    rates, scales = lr * (t / warmup.clamp_min(1)).clamp_max(1) / (1 - beta1**t), (1 - beta2**t).rsqrt()
    factors = computed_once(torch.cat([torch.stack([1 - beta1, 1 - beta2, eps, clip]), rates, scales]), dtype)
    first, second, eps, clip = factors[:4]
    for p, gradient, state, rate, scale in zip(parameters, gradients, states, *factors[4:].chunk(2), strict=True):
        if group["clip"] is not None:
            gradient = gradient * (clip * p.norm().clamp_min(1e-3) / gradient.norm()).nan_to_num(1.0).clamp_max(1)
        momentum, square = state["momentum"], state["square"]
        state["step"].add_(1)
        square.add_(second * (gradient * gradient - square))
        momentum.add_(first * (gradient / (square.sqrt() * scale + eps) - momentum))
        p.sub_(rate * momentum)


STEP_RULES[LaProp] = StepRule(("lr", "betas", "eps", "clip", "warmup"), _traced_step)
