"""Run some checks, and word what they found."""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase

from rlloss.batch.chaining import trusting_order
from rlloss.plumbing.names import nearest
from rlloss.testing.adapters import Trains
from rlloss.testing.catalog import CONVENTIONS, LAWS, Checks
from rlloss.testing.entries import taken
from rlloss.testing.probe import Probe, isolated
from rlloss.testing.report import NotApplicable, Report

Names = str | Iterable[str]


def _names(given: Names) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in (name for name in names if name not in LAWS + CONVENTIONS):
        raise ValueError(
            f"There is no check named {name!r}.{nearest(name, LAWS + CONVENTIONS)} The checks are "
            f"{list(LAWS + CONVENTIONS)}."
        )
    return names


def _smaller(batch: TensorDictBase) -> Iterator[tuple[str, TensorDictBase]]:
    """Beginnings of the batch, from the smallest up, with the index that gives each."""
    sizes = [1] * batch.ndim
    for dim in reversed(range(batch.ndim)):
        while sizes[dim] < batch.shape[dim]:
            part = batch
            for each, size in enumerate(sizes):
                part = taken(part, torch.arange(size), each)
            yield f"batch[{', '.join(f':{size}' for size in sizes)}]", part
            sizes[dim] = min(batch.shape[dim], sizes[dim] + max(1, sizes[dim] // 2))


def _smallest(probe: Probe, check: Callable[[Probe], None], error: AssertionError) -> str:
    """The shortest beginning of the batch on which ``check`` fails for the same cause."""
    cause = str(error).rpartition("Usual cause")[2]
    for index, batch in _smaller(probe.batch):
        with suppress(Exception):  # The loss may not take a batch this small.
            part = probe.fork(batch=batch)
            if not part.total(part.baseline.outputs).isfinite() and probe.total(probe.baseline.outputs).isfinite():
                continue
            try:
                check(part)
            except AssertionError as found:
                if str(found).rpartition("Usual cause")[2] == cause:
                    return index
    return "the whole batch"


def run(
    module: Any,
    batch: TensorDictBase,
    checks: Checks,
    *,
    only: Names | None = None,
    skip: Names = (),
    seed: int = 0,
    trains: Trains | None = None,
) -> Report:
    __tracebackhide__ = True
    report, failures = Report(), dict[str, AssertionError]()
    left_out = dict.fromkeys(_names(skip), "skipped")
    with isolated():
        probe = Probe(module, batch, seed, trains=trains)
        probe.run()  # An error on the batch as given is no breach of a law, and comes through as it is.
    if not probe.is_ours:
        left_out = dict.fromkeys(CONVENTIONS, "conventions are for rlloss's own classes") | left_out
    with isolated(), trusting_order():
        _ = probe.baseline
        for name in checks if only is None else _names(only):
            try:
                if name in left_out or name not in checks:
                    raise NotApplicable(
                        left_out.get(name, f"it is not for {'estimators' if probe.is_estimator else 'losses'}")
                    )
                checks[name](probe)
                report.held.append(name)
            except NotApplicable as reason:
                report.not_applied[name] = str(reason)
            except AssertionError as error:
                failures[name] = error
                probe = probe.fork()
                if name == "finite":
                    left_out |= dict.fromkeys(LAWS, "the loss is not finite")
        if not failures:
            return report
        first = next(iter(failures))
        smallest = _smallest(probe, checks[first], failures[first])
    lines = [f"[{name}] {textwrap.indent(str(error), '    ').lstrip()}" for name, error in failures.items()]
    lines[0] += f"\n    Smallest batch: {smallest}."
    cause = next((error.__cause__ for error in failures.values() if error.__cause__), None)
    raise AssertionError("\n".join([f"{probe.name} fails {', '.join(failures)}:", *lines])) from cause
