"""Slow copies of networks."""

import copy
from typing import Any, Self, cast

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlloss.plumbing.calls import call
from rlloss.plumbing.coefficients import check_range
from rlloss.plumbing.keys import Key
from rlloss.plumbing.torch_internals import foreach_lerp_, own_buffers, own_modules, own_parameters, tracing


class Target(TensorDictModuleBase):
    """A copy of ``module`` that gets no gradient, stays in evaluation mode and knows its ``source``.

    Call it like the source. ``loss.update_targets(tau)`` moves every target below a loss.

    >>> layer = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(layer.weight)
    >>> target = Target(layer)
    >>> _ = nn.init.ones_(layer.weight)
    >>> target.update(tau=0.25)
    >>> target(torch.ones(1))
    tensor([0.2500])
    """

    source: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            hint = " Join several critics with rlloss.Ensemble." if isinstance(module, list | tuple) else ""
            raise TypeError(f"Target takes an nn.Module, not a {type(module).__name__}.{hint}")
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                raise ValueError(
                    f"Target cannot copy {name!r}, which is lazy and has no value yet. Run the network once first."
                )
        self.module = copy.deepcopy(module).requires_grad_(False)
        self.module.zero_grad()
        # Not a submodule: the source belongs to whoever trains it.
        self.__dict__["source"] = module
        # Slots outlive the tensors in them, which .to() and load_state_dict(assign=True) replace.
        slots = {}
        for ours, theirs in zip(self.module.modules(), module.modules(), strict=True):
            for own, followed in ((kind(ours), kind(theirs)) for kind in (own_parameters, own_buffers)):
                slots.update({id(x): (own, followed, name) for name, x in own.items() if x is not None})
        self._slots = list(slots.values())
        self.eval()

    @property
    def in_keys(self) -> list[Key]:
        return getattr(self.module, "in_keys", [])

    @property
    def out_keys(self) -> list[Key]:
        return getattr(self.module, "out_keys", [])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not isinstance(args[0], Tensor):
            return call(self.module, args[0])
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def __getattr__(self, name: str) -> Any:
        module = own_modules(self).get("module") if not name.startswith("_") else None
        if module is None:
            return super().__getattr__(name)
        return module if name == "module" else getattr(module, name)

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter and buffer of the copy, with the source's."""
        return [(own[name], followed[name]) for own, followed, name in self._slots]

    def update(self, tau: float) -> None:
        """``target <- (1 - tau) * target + tau * source``."""
        follow(self.pairs(), tau)


def follow(pairs: list[tuple[Tensor, Tensor]], tau: float | Tensor) -> None:
    """Average the floating-point targets towards their sources in one fused call, and copy the others."""
    if not tracing():
        tau = check_range("tau", float(tau), 0, 1)
    targets, sources = [], []
    with torch.no_grad():
        for target, source in pairs:
            if not target.is_floating_point() or (not isinstance(tau, Tensor) and tau == 1):
                target.copy_(source)
            elif isinstance(tau, Tensor):
                target.add_(tau.to(target.dtype) * (source - target))
            else:
                targets.append(target)
                sources.append(source)
        if targets:
            foreach_lerp_(targets, sources, cast(float, tau))
