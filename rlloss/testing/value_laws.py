"""What holds for the use of critics, checked by putting known numbers in place of theirs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.reduction import is_objective
from rlloss.networks.ensembles import Ensemble
from rlloss.plumbing.entries import fetch
from rlloss.plumbing.freezing import walk
from rlloss.testing.edits import editing, value_keys, writers
from rlloss.testing.keys import keys_by_name
from rlloss.testing.probe import Probe, cloned, failure, mismatch


def _constant(first: float, others: float, x: Tensor) -> Tensor:
    return torch.full_like(x, others).index_fill(-1, x.new_zeros(1, dtype=torch.long), first) if x.ndim else x


@contextmanager
def _critics_saying(module: Any, first: float, others: float) -> Iterator[None]:
    """A block in which the first member of every ensemble gives one number, and all others another."""
    keys, joined = value_keys(module), value_keys(module, ["state_action_value"])
    members = [(i, x) for each in walk(module) if isinstance(each, Ensemble) for i, x in enumerate(each.members)]
    inner = {network: position for position, member in members for network in writers(member, keys)}
    with ExitStack() as edits:
        for network, position in inner.items():
            number = others if position else first
            edits.enter_context(editing([network], keys, partial(_constant, number, number)))
        batched = [network for network in writers(module, joined) if network not in inner]
        edits.enter_context(editing(batched, joined, partial(_constant, first, others)))
        yield


def check_pessimism(probe: Probe) -> None:
    if not probe.batch.numel() or not writers(probe.module, value_keys(probe.module)):
        return
    results = []
    for first, others in ((-0.5, -0.5), (0.5, 0.5), (0.5, -0.5), (-0.5, 0.5)):
        with torch.no_grad(), _critics_saying(probe.module, first, others):
            probe.rewind()
            found = (
                {"the target": probe.module.value_estimate(cloned(probe.batch))} if probe.is_estimator else probe.call()
            )
        results.append(
            {name: x.nan_to_num() for name, x in found.items() if is_objective(name) or name.endswith("target")}
        )
    for name in results[0]:
        low, high, *mixed = (each[name] for each in results)
        if mismatch(low, high) and not any(mismatch(high, x) for x in mixed):
            raise failure(
                f"When critics disagree, {name} follows the highest of them.",
                "the largest member in place of the smallest. What is optimistic on purpose skips this check.",
            )
        if probe.is_estimator and any(mismatch(x, x.clamp(low.minimum(high), low.maximum(high))) for x in mixed):
            raise failure(
                "When critics disagree, the target lies beyond what either of them alone would give.",
                "the smallest member in one place, and the largest in another.",
            )


def check_value_target(probe: Probe) -> None:
    named, keys = keys_by_name(probe.module), value_keys(probe.module, ["value"])
    targets = [key for key in named["value_target"] if fetch(probe.batch, key) is not None]
    if not targets or not probe.batch.numel() or not writers(probe.module, keys):
        return
    earlier = [key for key in (*keys, *named["old_value"]) if key is not None and fetch(probe.batch, key) is not None]
    probe, value = probe.fork(double=True), 0.7

    def objectives(target: float, old: float = value) -> dict[str, Tensor]:
        batch = cloned(probe.batch)
        for key, x in (dict.fromkeys(earlier, old) | dict.fromkeys(targets, target)).items():
            batch[key] = torch.full_like(batch[key], x)
        with torch.no_grad(), editing(writers(probe.module, keys), keys, partial(_constant, value, value)):
            return probe.objectives(probe.call(batch))

    with suppress(ValueError, RuntimeError):  # Another check reports a loss that has no float64.
        exact, below, above = (objectives(value + x) for x in (0.0, -0.1, 0.1))
        nearby, behind, far = objectives(value, value + 1e-3), objectives(value + 9, value + 9), objectives(value + 9)
        for name in (name for name in exact if below[name] != exact[name] != above[name]):
            if min(below[name], above[name]) < exact[name] or abs(nearby[name] - exact[name]) > 1e-9:
                raise failure(
                    f"{name} is not at its lowest where the value equals value_target.",
                    "a flipped sign in the error, or in the clipping around the stored value.",
                )
            if behind[name] < far[name] - 1e-6:
                raise failure(
                    f"The stored value can lower {name}, so clipping hides an error instead of limiting a step.",
                    "the smaller of the clipped and the plain error, in place of the larger.",
                )


def _bounded(probe: Probe) -> Iterator[Any]:
    """What may know the bounds: the terms, the estimators and the actors' distributions."""
    for part in walk(probe.module):
        if hasattr(part, "set_keys") or hasattr(part, "get_dist"):
            yield part
        if hasattr(part, "set_keys") and isinstance(actor := getattr(part, "actor", None), nn.Module):
            with suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError), torch.no_grad():
                yield Context(cloned(probe.batch)).dist(actor)


def check_bounds(probe: Probe) -> None:
    """An action that the module makes up for a critic stays within the bounds that it was given."""
    keys = keys_by_name(probe.module)["action"]
    limits = [(x.low, x.high) for x in _bounded(probe) if isinstance(getattr(x, "low", None), Tensor)]
    critics = [x for x in writers(probe.module, value_keys(probe.module)) if keys & set(x.in_keys)]
    if not limits or not critics or not probe.batch.numel():
        return
    low, high = min(float(x.min()) for x, _ in limits), max(float(x.max()) for _, x in limits)
    seen: list[Tensor] = []

    def note(network: Any, arguments: Any) -> None:
        seen.extend(arguments[0][key].detach().flatten() for key in keys & set(network.in_keys))

    batch = cloned(probe.batch)
    for key in (key for key in keys if isinstance(fetch(batch, key), Tensor)):
        batch[key] = batch[key].clamp(low, high)
    with ExitStack() as hooks, torch.no_grad():
        for critic in critics:
            hooks.callback(critic.register_forward_pre_hook(note).remove)
        probe.call(batch)
    for actions in seen:
        if (beyond := (actions - actions.clamp(low, high)).abs() > 1e-4 * (high - low)).any():
            raise failure(
                f"A critic is asked about the action {actions[beyond][0]:.4g}, outside [{low:g}, {high:g}].",
                "noise that is added without a clamp, or a uniform draw that is scaled wrongly.",
            )
