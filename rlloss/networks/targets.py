"""Target networks: slow copies of networks."""

import copy
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from torchrl.modules import BatchRenorm1d

from rlloss._torch import foreach_lerp_, own_buffers, own_modules, own_parameters, tracer, tracing
from rlloss.plumbing import fused_steps
from rlloss.plumbing.calls import call
from rlloss.plumbing.coefficients import check_count, check_range
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.faults import can_read
from rlloss.plumbing.keys import Key
from rlloss.plumbing.names import suggesting

HALF = (torch.float16, torch.bfloat16)
# For a target in half precision, the float32 average that it is rounded from: a small step would round to nothing.
_averages: Any = WeakIdKeyDictionary()


Pair: TypeAlias = tuple[Tensor, Tensor]


class Copied(NamedTuple):
    """A target's tensor that follows its source as an exact copy. Any other pair is averaged."""

    target: Tensor
    source: Tensor


def pair_of(target: Tensor, source: Tensor, averaged: bool = True) -> Pair:
    return (target, source) if averaged and target.is_floating_point() else Copied(target, source)


def _copy_of(module: nn.Module) -> nn.Module:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"Target cannot copy {name!r}, which is lazy. Run the network once first.")
    twin = copy.deepcopy(module).requires_grad_(False).eval()
    twin.zero_grad()
    return twin


def _link(ours: Any, theirs: nn.Module, pairs: dict[int, Pair]) -> bool:
    """Add the pairs of two modules, and copy anew each child that differs. Returns false if they themselves do."""
    if type(ours) is not type(theirs):
        return False
    own, statistics, found = own_parameters(ours), own_buffers(ours), []
    for slots, followed in ((own, own_parameters(theirs)), (statistics, own_buffers(theirs))):
        if slots or followed:
            # Batch norm's statistics belong to the averaged weights. Those of an input belong to the data.
            averaged = bool(own) or isinstance(ours, BatchRenorm1d) or type(ours).__module__.startswith("torch.")
            if slots.keys() != followed.keys():
                return False
            for name, x in slots.items():
                source = followed[name]
                if (None if x is None else x.shape) != (None if source is None else source.shape):
                    return False
                if x is not None:
                    found.append((id(x), pair_of(x, source, averaged)))
    pairs.update(found)
    children, sources = own_modules(ours), own_modules(theirs)
    if children or sources:
        _link_children(children, sources, pairs)
    return True


def _link_children(children: dict[str, Any], sources: dict[str, Any], pairs: dict[int, Pair]) -> None:
    if list(children) != list(sources):
        before = dict(children)
        children.clear()
        children.update({name: None if source is None else before.get(name) for name, source in sources.items()})
    for name, source in sources.items():
        if source is not None and not _link(children[name], source, pairs):
            children[name] = _copy_of(source)
            _link(children[name], source, pairs)


class Target(TensorDictModuleBase):
    """A copy of ``module`` that gets no gradient, stays in evaluation mode and knows its ``source``.

    Call it like the source. ``loss.update_targets(tau)`` moves every target below a loss: weights and batch norm's
    statistics are averaged, and other buffers, such as a normaliser's, are copied. So is a layer of a new shape.

    Args:
        module: The source.
        tau: The step size of this target's soft (Polyak) update, in place of the ``tau`` of ``update_targets`` or
            ``Update``. With 0 it is a fixed reference, and with 1 a hard copy.
        every: It moves on the first of so many such steps. The count is in the state dict.

    >>> layer = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(layer.weight)
    >>> target = Target(layer)
    >>> _ = nn.init.ones_(layer.weight)
    >>> target.update(tau=0.25)
    >>> target(torch.ones(1))
    tensor([0.2500])
    """

    source: nn.Module
    tau: float | None = None
    _every = 1

    @suggesting
    def __init__(self, module: nn.Module, tau: float | None = None, every: int = 1) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            hint = " Join several critics with rlloss.Ensemble." if isinstance(module, list | tuple) else ""
            raise TypeError(f"Target takes an nn.Module, not a {type(module).__name__}.{hint}")
        self.module = _copy_of(module)
        # Not a submodule: the source belongs to whoever trains it.
        self.__dict__["source"] = module
        self.tau, self._every = None if tau is None else check_range("tau", tau, 0, 1), check_count("every", every)
        if every > 1:
            self.register_buffer("steps", torch.zeros((), dtype=torch.int64, device=device_of(module)))
        self.eval()

    @property
    def every(self) -> int:
        return self._every

    @property
    def has_own_pace(self) -> bool:
        return self.tau is not None or self._every > 1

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

    def pairs(self) -> list[Pair]:
        """Each parameter and buffer of the copy, with the source's."""
        pairs: dict[int, Pair] = {}
        _link_children(own_modules(self), {"module": vars(self)["source"]}, pairs)
        return list(pairs.values())

    def update(self, tau: float) -> None:
        """``target <- (1 - tau) * target + tau * source``."""
        follow(self.pairs(), tau)

    def _step(self, tau: float | Tensor) -> None:
        """One step of a loss's targets, at this one's pace."""
        tau = tau if self.tau is None else check_range("tau", self.tau, 0, 1)
        if self.tau == 0:
            return
        if self._every == 1:
            return follow(self.pairs(), tau)
        steps = own_buffers(self)["steps"]
        is_due = steps % self._every == 0
        steps.add_(1)
        if can_read(is_due):
            return follow(self.pairs() if is_due else [], tau)
        pairs = self.pairs()
        moving = list({id(x): x for target, _ in pairs for x in (target, average_of(target))}.values())
        before = [x.clone() for x in moving]
        follow(pairs, tau)
        for x, old in zip(moving, before, strict=True):
            x.copy_(torch.where(is_due.to(x.device), x, old))


def average_of(target: Tensor) -> Tensor:
    """The tensor in which ``target`` is averaged: itself, unless it is in half precision."""
    if target.dtype not in HALF:
        return target
    if (average := _averages.get(target)) is None or average.device != target.device:
        average = _averages[target] = target.detach().float()
    return average


def resume_average(target: Tensor) -> Tensor:
    """:func:`average_of`, restarted from ``target`` wherever something else, such as a checkpoint, has set that."""
    average, limits = average_of(target), torch.finfo(target.dtype)
    is_rounding = (average - target).abs() <= limits.eps * (average.abs() + limits.tiny)
    return average.copy_(torch.where(is_rounding, average, target))


def follow(pairs: list[Pair], tau: float | Tensor) -> None:
    """Move each target towards its source, those that are averaged in one fused call."""
    if not tracing():
        tau = check_range("tau", float(tau), 0, 1)
    targets, sources = [], []
    with torch.no_grad():
        for pair in pairs:
            target, source = pair
            if type(pair) is Copied or (not isinstance(tau, Tensor) and tau == 1):
                target.copy_(source)
            elif target.dtype in HALF:
                average = resume_average(target)
                target.copy_(average.add_((source - average) * tau))
            else:
                targets.append(target)
                sources.append(source)
        if not targets:
            return
        if not isinstance(tau, Tensor):
            foreach_lerp_(targets, sources, tau)
        elif fused_steps.suits([*targets, *sources]) and [x.shape for x in targets] == [x.shape for x in sources]:
            fused_steps.follow_(targets, sources, tau, tracer.recorder.halted)
        else:
            for target, source in zip(targets, sources, strict=True):
                target.add_(tau.to(target.dtype) * (source - target))
