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
from rlloss.plumbing.entries import fetch, scratch
from rlloss.plumbing.freezing import walk
from rlloss.testing.edits import editing, value_keys, writers
from rlloss.testing.entries import Roles, disturbed, pattern
from rlloss.testing.experiment import Experiment, either, meetings, watching
from rlloss.testing.keys import keys_by_name
from rlloss.testing.laws.likelihoods import MASKING, likelihoods
from rlloss.testing.laws.noise import check_noisy_bounds, check_uniform_bounds
from rlloss.testing.laws.stored import match
from rlloss.testing.laws.targets import Targets
from rlloss.testing.probe import Probe, cloned, failure, mismatch
from rlloss.testing.report import NotApplicable, need
from rlloss.testing.routes import leaves_of
from rlloss.testing.trace import VIEWS, Edits, Op

OPTIMISM = "max in place of min, or the reverse for a cost. What is optimistic on purpose skips this law."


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


def _is_cost(probe: Probe) -> bool:
    """Whether what the critics predict is to be avoided, so that the highest of them is the cautious one."""
    roles = Roles(probe.module, probe.batch)
    keys = roles.rewards if probe.is_estimator else probe.batch.keys(True, True)
    return any("cost" in str(key) for key in keys)


def _check_ensembles(probe: Probe) -> None:
    need(probe.batch.numel() and writers(probe.module, value_keys(probe.module)), "it has no ensemble of critics")
    results = []
    for first, others in ((-0.5, -0.5), (0.0, 0.0), (0.5, 0.5), (0.5, -0.5), (-0.5, 0.5)):
        with torch.no_grad(), _critics_saying(probe.module, first, others):
            probe.rewind()
            found = (
                {"the target": probe.module.value_estimate(cloned(probe.batch))} if probe.is_estimator else probe.call()
            )
        results.append(
            {name: x.nan_to_num() for name, x in found.items() if is_objective(name) or name.endswith("target")}
        )
    # A multiplier gains from what the networks' objectives lose.
    duals = [name for name, x in probe.objectives(probe.call()).items() if all(p.ndim < 2 for p in leaves_of(x))]
    applies = False
    for name in (name for name in results[0] if name not in duals):
        low, zero, high, *mixed = (each[name] for each in results)
        if not mismatch(low, high) or not (mismatch(mixed[0], high) or mismatch(mixed[1], low)):
            continue  # One critic alone decides.
        applies = True
        is_linear = is_objective(name) and not mismatch((low + high) / 2, zero)
        if is_linear and low.sum() < high.sum():  # It minimises what they predict, or takes it for a baseline.
            hopeful, side = (low if _is_cost(probe) else None), "lowest"
        else:
            hopeful, side = (high if is_linear or not _is_cost(probe) else None), "highest"
        if hopeful is not None and not any(mismatch(hopeful, x) for x in mixed):
            raise failure(f"When critics disagree, {name} follows the {side} of them, the most optimistic.", OPTIMISM)
        if probe.is_estimator and any(mismatch(x, x.clamp(low.minimum(high), low.maximum(high))) for x in mixed):
            raise failure(
                "When critics disagree, the target lies beyond what either of them alone would give.",
                "the smallest member in one place, and the largest in another.",
            )
    need(applies, "it has no ensemble of critics")


def _chooses_a_network(op: Op) -> bool:
    joined = op.inputs[0].made_by({"stack", "cat"}) if len(op.inputs) == 1 and op.dims() else None
    members = op.inputs if joined is None else joined.inputs
    layers = {x.made_by({"linear"}, VIEWS | {"gather"}) for x in members}
    if None in layers or len({id(layer.inputs[1].tensor) for layer in layers if layer}) < 2:
        return False
    return joined is None or op.inputs[0].data.shape[op.dims()[0]] == len(members)  # type: ignore[index]


def _chooses_from_a_stack(op: Op, e: Experiment) -> bool:
    """Whether it runs along the members of an ensemble under ``vmap``, whose own operations are not seen."""
    shape = op.inputs[0].data.shape
    if len(op.inputs) != 1 or op.dims() != [0] or shape[1 : 1 + e.batch.ndim] != e.batch.shape:
        return False
    is_unseen = op.inputs[0].origin(VIEWS | {"gather", "sub"}).op is None
    return is_unseen and any(p.ndim > 2 for p in e.parameters.values())


def _check_weights(e: Experiment, highest: list[Op]) -> None:
    """No action is made likelier for the highest critic's value. A lowest one may be a baseline, and is not judged."""
    trained = likelihoods(e.base) | dict.fromkeys(e.base.named("log_softmax"), 1)
    trained = {op: sign for op, sign in trained.items() if op.out.edge is not None}
    if not (highest and trained) or _is_cost(e.probe):
        return
    found = e.trace(None, {op.place: lambda x: x + 0.01 * pattern(x) for op in highest})
    for op, sign in trained.items():
        choice = next((x for x in highest if x.out.data.numel() == op.out.data.numel() > 3), None)
        if choice is not None and op.place in found.ops:
            pull = sign * (e.base.gradient(op.out) - found.gradient(found.ops[op.place].out)).flatten()
            if pull.norm() > 1e-9 and pull @ pattern(pull) > 0.5 * pull.norm() * pattern(pull).norm():
                term = e.base.term_of(op.out)
                raise failure(f"{term} weighs an action by the highest critic, at {choice.line}.", OPTIMISM)


def _check_choices(e: Experiment) -> None:
    choices = e.base.named("max", "amax", "maximum", "min", "amin", "minimum")
    choices = [op for op in choices if _chooses_a_network(op) or _chooses_from_a_stack(op, e)]
    need(choices, "it has no ensemble of critics")
    # As if the critics disagreed more.
    wider: Edits = {op.place: partial(torch.add, other=0.1 if "max" in op.name else -0.1) for op in choices}
    line = next((op.line for op in choices if "max" in op.name), choices[0].line)
    climbing = [op for op in choices if op.out.edge is not None]
    # With all values far lower or higher too, where an error would change its sign.
    shifted = [
        e.trace(None, {op.place: partial(torch.add, other=by) for op in climbing}) for by in (-30, 30) if climbing
    ]
    for name in e.base.objectives if climbing else ():
        gains = [
            sum(
                x.gradient(x.ops[op.place].out, x.objectives[name]).sum() * (1 if "max" in op.name else -1)
                for op in climbing
            )
            for x in (e.base, *shifted)
        ]
        if max(gains) < -1e-9:
            raise failure(f"When critics disagree, {name} follows the most optimistic, at {line}.", OPTIMISM)
    _check_weights(e, [op for op in choices if "max" in op.name])
    with suppress(NotApplicable):
        t = e.once(Targets)
        found = e.trace(t.batch, wider)
        for target in t.found if not any("cost" in str(key) for key in e.roles.rewards) else ():
            if (target.read(found) > target.read(t.base) + 1e-9).any():
                raise failure(f"{target} follows the highest critic, at {line}, when they disagree.", OPTIMISM)


check_pessimism = either(_check_ensembles, watching(_check_choices))
check_estimator_pessimism = _check_ensembles


@watching
def check_value_target(e: Experiment) -> None:
    target = next((found for key in e.roles.now("value_target") if (found := match(e, key)) is not None), None)
    for key in e.roles.now("value_target") if target is None else ():
        for meeting in meetings(e.base, e.trace(disturbed(e.batch, [key])), {"add"}):
            prediction, op = meeting.other(e.base), meeting.op(e.base)
            is_stored = meeting.dependent(e.base).origin(MASKING).op is None
            if is_stored and prediction.edge is not None and e.base.gradient(op.out).any():
                what = f"{e.base.term_of(op.out)} adds value_target to a prediction, at {op.line}."
                raise failure(what, "a flipped sign in the error.")
    need(target, "no prediction is compared with a stored value_target")
    assert target is not None
    earlier = [
        key for key in e.roles.now("value", "old_value", "token_value") if e.batch[key].shape == target.own.shape
    ]
    # A clipped prediction may be the first to meet the target, and it equals the plain one once these do.
    values = {key: (match(e, key) or target).own for key in earlier}
    batch = scratch(e.batch, values)
    value = (match(e, target.key, batch) or target).own if values else target.own
    fitted = e.trace(scratch(batch, {target.key: value}))
    pull = fitted.gradient(target.meeting.other(fitted))[target.counts].abs().max()

    def objectives(error: float, stale: float = 0.0) -> dict[str, Tensor]:
        with torch.no_grad():
            return e.run(scratch(batch, {key: x + stale for key, x in values.items()} | {target.key: value + error}))

    exact, below, above = map(objectives, (0.0, -0.1, 0.1))
    nearby, behind, far = (objectives(0.0, 1e-3), objectives(9, 9), objectives(9)) if values else (exact,) * 3
    for name in (name for name in exact if below[name] != exact[name] != above[name]):
        # A policy's objective may be linear in the same error, so only the curvature counts.
        if below[name] + above[name] < 2 * exact[name] - 1e-12 or pull > 1e-9 or abs(nearby[name] - exact[name]) > 1e-9:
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


def _check_known_bounds(probe: Probe) -> None:
    """An action that the module makes up for a critic stays within the bounds that it was given."""
    keys = keys_by_name(probe.module)["action"]
    limits = [(x.low, x.high) for x in _bounded(probe) if isinstance(getattr(x, "low", None), Tensor)]
    critics = [x for x in writers(probe.module, value_keys(probe.module)) if keys & set(x.in_keys)]
    need(limits and critics and probe.batch.numel(), "it makes up no action with known bounds for a critic")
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


check_bounds = either(_check_known_bounds, watching(check_noisy_bounds), watching(check_uniform_bounds))
