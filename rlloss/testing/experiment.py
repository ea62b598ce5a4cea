"""A float64 copy of a loss and a clean batch, on which the laws change one thing at a time and watch."""

import warnings
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.functional.shapes import as_flag
from rlloss.plumbing.constant_draws import ConstantDraws
from rlloss.plumbing.entries import fetch, map_leaves
from rlloss.plumbing.freezing import walk
from rlloss.testing.edits import shake
from rlloss.testing.entries import Roles, differs, pattern
from rlloss.testing.keys import mask_keys
from rlloss.testing.probe import Probe, cloned, differentiate
from rlloss.testing.report import NotApplicable, need
from rlloss.testing.trace import Edits, Op, Place, Trace, Value

T = TypeVar("T")


def _unmasked(probe: Probe) -> TensorDictBase:
    """The batch with a row that counts in place of each masked one, which may hold anything."""
    batch, masks = probe.batch, [key for key in mask_keys(probe.module) if fetch(probe.batch, key) is not None]
    counts = torch.ones(batch.numel(), dtype=torch.bool)
    for key in masks:
        counts &= as_flag(batch[key]).reshape(len(counts), -1).all(-1).cpu()
    need(counts.any(), "every row is masked")
    index = torch.where(counts, torch.arange(len(counts)), counts.nonzero()[0])

    def clean(_: Any, x: Tensor) -> Tensor:
        x = x.flatten(0, batch.ndim - 1)[index.to(x.device)].reshape(x.shape)
        return x.nan_to_num(0.0, 0.0, 0.0) if x.is_floating_point() else x

    return map_leaves(clean, batch.exclude(*masks))


class Experiment:
    """Calls that differ only in what a law changes. Batch normalisation is off, since it joins the rows."""

    def __init__(self, probe: Probe, *, double: bool = True, batch: TensorDictBase | None = None) -> None:
        """With a ``batch``, the probe is taken as it is."""
        need(probe.batch.ndim and probe.batch.shape.numel(), "the batch has no rows")
        self.probe = probe.fork(double=double, batch=_unmasked(probe)) if batch is None else probe
        self.batch = self.probe.batch if batch is None else batch
        self.roles = Roles(self.probe.module, self.batch)
        self.parameters = self.probe.parameters
        self.shared: dict[Any, Any] = {}
        for layer in walk(self.probe.module):
            if hasattr(layer, "running_mean"):
                layer.training = False
        if batch is None:
            shake(self.probe, 0.05)
        self.run()  # A first call may fill caches, and so have other operations than the rest.

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        self.probe.rewind()
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (NotApplicable, KeyboardInterrupt):
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0][:120]
            raise NotApplicable(f"on the law's own input, the call raised {type(error).__name__}: {cause}") from error

    def run(self, batch: TensorDictBase | None = None, *, steady: bool = False) -> dict[str, Tensor]:
        """The objectives. With ``steady``, the draws do not depend on the batch's shape or order."""
        batch, draws = cloned(self.batch if batch is None else batch), ConstantDraws()
        with self._attempt(), draws if steady else nullcontext():
            outputs = self.probe.evaluate(batch)
        need(draws.complete, "its random draws cannot be made the same for two batches")
        return self.probe.objectives(outputs)

    def trace(
        self,
        batch: TensorDictBase | None = None,
        results: Edits | None = None,
        arguments: Edits | None = None,
        only: Collection[Place] | None = None,
    ) -> Trace:
        batch = cloned(self.batch if batch is None else batch)
        with self._attempt(), Trace(results, arguments, only) as trace:
            trace.objectives = self.probe.objectives(self.probe.evaluate(batch))
        return trace

    @cached_property
    def base(self) -> Trace:
        return self.trace()

    def gradient(self, objective: Tensor) -> Tensor:
        """For all parameters, as one vector."""
        found = [x.flatten() for x in differentiate(objective, self.parameters).values()]
        return torch.cat(found) if found else objective.new_zeros(0)

    def terms_moved_by(self, op: Op, trace: Trace, batch: TensorDictBase | None = None) -> list[str]:
        """The objectives that depend on the result of ``op`` in ``trace``."""
        found = self.trace(batch, {op.place: lambda x: x + (0.1 * pattern(x) + 0.2).to(x.dtype)}, only=()).objectives
        return [name for name, x in trace.objectives.items() if differs(x, found[name], 1e-6)]

    def once(self, make: Callable[["Experiment"], T]) -> T:
        return _once(self, make)


def _once(owner: Any, make: Callable[[Any], T]) -> T:
    if make not in owner.shared:
        try:
            owner.shared[make] = make(owner)
        except NotApplicable as reason:
            owner.shared[make] = reason
    if isinstance(found := owner.shared[make], NotApplicable):
        raise found
    return found


def watching(law: Callable[[Experiment], None]) -> Callable[[Probe], None]:
    """Give ``law`` the experiment that all such laws share."""

    @wraps(law)
    def check(probe: Probe) -> None:
        law(_once(probe, Experiment))

    return check


def either(*ways: Callable[[Any], None]) -> Callable[[Any], None]:
    """A law that is checked in each of these ways that applies."""

    def check(subject: Any) -> None:
        reasons = []
        for way in ways:
            try:
                way(subject)
            except NotApplicable as reason:
                reasons.append(str(reason))
        need(len(reasons) < len(ways), reasons[0] if reasons else "")

    return check


class Meeting(NamedTuple):
    """An operation at which something that depends on an entry first meets something that does not."""

    place: Place
    side: int

    def op(self, trace: Trace) -> Op:
        need(self.place in trace.ops, "its operations depend on the batch's values")
        return trace.ops[self.place]

    def dependent(self, trace: Trace) -> Value:
        return self.op(trace).inputs[self.side]

    def other(self, trace: Trace) -> Value:
        return self.op(trace).inputs[1 - self.side]


def meetings(first: Trace, second: Trace, names: Container[str]) -> list[Meeting]:
    """The operations of these names on two tensors, of which exactly one differs between the traces."""
    found = []
    for place, op in first.ops.items():
        twin = second.ops.get(place)
        if op.name in names and twin is not None and len(op.inputs) == len(twin.inputs) == 2:
            moved = [bool(differs(a.data, b.data).any()) for a, b in zip(op.inputs, twin.inputs, strict=True)]
            if sum(moved) == 1 and all(x.data.is_floating_point() for x in op.inputs):
                found.append(Meeting(place, moved.index(True)))
    return found
