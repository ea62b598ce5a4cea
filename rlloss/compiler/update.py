"""The traced half of ``Update``."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer

from rlloss._torch import steps_plainly, tracer
from rlloss.compiler.gradients import join, leaves_of
from rlloss.compiler.graph import Groups, Options
from rlloss.compiler.optimizers import TracedSteps, count_on_device
from rlloss.compiler.reach import Opaque
from rlloss.compiler.traced import TOO_EARLY, Traced
from rlloss.functional.ranks import active_group
from rlloss.plumbing.entries import put, unstack
from rlloss.plumbing.faults import raise_arrived


class Outcome(NamedTuple):
    """What the forward and backward passes of an update give, beside each parameter's ``.grad``.

    Attributes:
        results: The detached objectives and metrics.
        code: The fault flag's.
        causes: What each code stands for.
        skipped: Whether the step is passed over without an error, if the settings allow that.
        overflowed: Whether that is because float16's scale is too large.
    """

    results: dict[str, Tensor]
    code: Tensor
    causes: Sequence[str]
    skipped: Tensor | None = None
    overflowed: Tensor | None = None

    @property
    def halted(self) -> Tensor:
        return self.code != 0 if self.skipped is None else (self.code != 0) | self.skipped


class Stages(Protocol):
    """The eager half."""

    loss: Any
    calls: int
    optimizers: list[Optimizer]

    def _settings(self) -> list[float]: ...

    def _structure(self) -> Any: ...

    def _roots(self) -> list[Any]: ...

    def _eager(self, batch: TensorDictBase) -> tuple[dict[str, Tensor], bool]: ...

    def _differentiate(
        self, batch: TensorDictBase, limits: Sequence[Any], claim: Callable[[Tensor], None]
    ) -> Outcome: ...

    def _adapt(self, outcome: Outcome) -> None: ...

    def _after_steps(self, tau: Any) -> None: ...

    def _step(self, outcome: Outcome, tau: float, batch: TensorDictBase) -> bool: ...

    def _report(self, outcome: Outcome, batch: TensorDictBase) -> None: ...


@contextmanager
def _borrowed(parameters: list[Tensor]) -> Iterator[dict[Tensor, Tensor | None]]:
    """A block that may overwrite the ``.grad`` of these and of the tensors that it adds."""
    kept = {p: p.grad for p in parameters}
    try:
        yield kept
    finally:
        for p, gradient in kept.items():
            p.grad = gradient


class TracedUpdate(Opaque):
    """Runs ``update`` as a graph. The optimisers step inside it if all can, and otherwise after it."""

    _is_undisturbed = False
    # Inside `undisturbed`, the latest gradients, which the parameters get only at its end.
    _unassigned: Groups | None = None

    def __init__(self, update: Stages, *, compile: bool, cudagraphs: bool, insists: bool = True) -> None:
        name = f"the update of {type(update.loss).__name__}"
        options = Options(name, compile, cudagraphs, follows_graphs=True, lent=("code", "joined"), insists=insists)
        self.update, self.traced = update, Traced(self._eager, self._recorded, self._roots, options)
        self._optimizers: list[tuple[Optimizer, bool]] = []
        self._inside: list[TracedSteps] = []
        # The settings that are numbers, as they were last seen, and the tensor from which a graph reads them.
        self._seen: list[float] = []
        self._held = torch.zeros(0)

    def _parameters(self) -> list[Tensor]:
        return [p for optimizer in self.update.optimizers for group in optimizer.param_groups for p in group["params"]]

    def _roots(self) -> list[Any]:
        return [*self.update._roots(), *self.update.optimizers]

    def _eager(self, batch: TensorDictBase) -> Groups:
        self._unassigned = None
        results, has_stepped = self.update._eager(batch)
        for steps in self._inside:
            count_on_device(steps.optimizer)
        # An optimiser makes its state in its first step, and a recording needs that.
        return {"results": results} if has_stepped else {"results": results, TOO_EARLY: {}}

    def _recorded(self, batch: TensorDictBase) -> Groups:
        tau, *held = self._held
        limits = [x if limit < math.inf else limit for x, limit in zip(held, self._seen[1:], strict=True)]
        before, parameters = dict(batch.items(True, True)), self._parameters()
        with _borrowed(parameters) as kept:

            def claim(objective: Tensor) -> None:
                for leaf in (leaf for leaf in leaves_of(objective) if leaf not in kept):
                    kept[leaf], leaf.grad = leaf.grad, None

            outcome = self.update._differentiate(batch, limits, claim)
            gradients = {p: p.grad for p in kept if p.grad is not None}
            owned = {p: gradients.pop(p) for p in dict.fromkeys(parameters) if p in gradients}
            # All that is compiled comes before the steps, or it would be a second piece.
            results, (joined, apart) = _packed(outcome.results), join(owned)
            tracer.recorder.halted = halted = outcome.halted
            if self._inside:
                with torch.no_grad():
                    for steps in self._inside:
                        steps.step(owned)
                self.update._after_steps(tau)
        tracer.recorder.gate(halted)
        self.update._adapt(outcome)
        idle = tuple(p for p in parameters if not any(p is q for each in joined for q in each.parameters))
        return {
            **results,
            "entries": {key: x for key, x in batch.items(True, True) if x is not before.get(key)},
            "code": {_Notes(outcome.causes, idle, outcome.skipped is not None): outcome.code},
            "joined": joined,
            "apart": apart,
            "foreign": gradients,
        }

    def _refresh(self) -> tuple[Any, ...]:
        """Put the present settings where a graph reads them. Returns those that shape it."""
        update = self.update
        if (optimizers := [(each, steps_plainly(each)) for each in update.optimizers]) != self._optimizers:
            holds_all = all(TracedSteps.can_hold(each) for each in update.optimizers)
            self._optimizers, self._inside = optimizers, [TracedSteps(each) for each in update.optimizers if holds_all]
            self.traced.layouts.clear()
        settings, device = update._settings(), update.optimizers[0].param_groups[0]["params"][0].device
        if len(self._seen) != len(settings) or self._held.device != device:
            self._held = torch.tensor(settings, dtype=torch.float32 if device.type == "mps" else torch.float64).to(
                device
            )
            self.traced.layouts.clear()
        elif self._seen != settings:
            self._held.copy_(torch.tensor(settings, dtype=self._held.dtype, device="cpu"), non_blocking=True)
        self._seen = settings
        groups = [steps.refresh() for steps in self._inside]
        return update.loss, update._structure(), *map(math.isinf, settings), active_group(), *groups

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """A block of calls with nothing else between them, which share one check of the guards."""
        self._refresh()
        # An optimiser that steps after the graph may run any code.
        self._is_undisturbed = bool(self._inside)
        try:
            with self.traced.undisturbed() if self._inside else nullcontext():
                yield
        finally:
            if self._unassigned is not None:
                _assign_gradients(self._unassigned)
            self._is_undisturbed, self._unassigned = False, None

    def many(self, stack: TensorDictBase) -> tuple[tuple[str, ...], Tensor] | None:
        """Update on each batch of ``stack`` in one loop over the kernels, or do nothing if no graph allows that.

        Returns the names of the results, and a row of them for each update.
        """
        raise_arrived()
        context = self._refresh()
        is_plain = self._inside and all(steps.is_fixed for steps in self._inside)
        if not is_plain or (found := self.traced.graph_for_each(stack, context)) is None:
            return None
        graph, tensors = found
        if graph.gives("foreign") or not graph.gives("stacked"):
            return None
        update, before = self.update, self.update.calls
        groups = graph.run_each(
            tensors, ("stacked", "entries"), "code", lambda: setattr(update, "calls", update.calls + 1)
        )
        _assign_gradients(groups)
        (results,), ((notes, code),) = groups["stacked"].items(), groups["code"].items()
        if code.item():
            update._report(Outcome({}, code, notes.causes), unstack(stack)[update.calls - before])
        for key, x in groups.get("entries", {}).items() if not stack.is_locked else ():
            put(stack, key, x)
        return results

    def __call__(self, batch: TensorDictBase) -> dict[str, Tensor]:
        raise_arrived()
        groups = self.traced(batch, self._refresh())
        if "code" not in groups:
            return groups["results"]
        if "entries" in groups and not batch.is_locked:
            for key, x in groups["entries"].items():
                put(batch, key, x)
        if self._is_undisturbed:
            self._unassigned = groups
        else:
            _assign_gradients(groups)
        for p, gradient in groups.get("foreign", {}).items():  # Nobody has cleared these, so they add up.
            p.grad = gradient if p.grad is None else p.grad.add_(gradient)
        results, ((notes, code),) = _unpacked(groups), groups["code"].items()
        if self._inside and code.is_cpu and not code.item():
            return results
        skipped = results["skipped"] != 0 if notes.skips and not self._inside else None
        outcome = Outcome(results, code, notes.causes, skipped)
        if self._inside:
            self.update._report(outcome, batch)
        else:
            self.update._step(outcome, self._seen[0], batch)
        return results


def _packed(results: dict[str, Tensor]) -> Groups:
    """Scalars leave a graph as one vector, which takes one copy."""
    if len({(x.shape, x.dtype, x.device) for x in results.values()}) > 1:
        return {"results": results}
    return {"stacked": {tuple(results): torch.stack(list(results.values()))}}


def _unpacked(groups: Groups) -> dict[str, Tensor]:
    for names, stacked in groups.get("stacked", {}).items():
        return dict(zip(names, stacked.unbind(), strict=True))
    return groups["results"]


def _assign_gradients(groups: Groups) -> None:
    (notes,) = groups["code"]
    for p in notes.idle:
        p.grad = None
    for joined, vector in groups.get("joined", {}).items():
        joined.assign(vector)
    for p, gradient in groups.get("apart", {}).items():
        p.grad = gradient


class _Notes:
    """For a graph's caller: the flag's causes, the parameters outside the joined gradient, and whether it may skip."""

    def __init__(self, causes: Sequence[str], idle: tuple[Tensor, ...], skips: bool) -> None:
        self.causes, self.idle, self.skips = causes, idle, skips
