"""Which parameters each objective is connected to."""

from collections.abc import Iterable, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from rlloss.core.compose import Compose
from rlloss.core.loss import Loss
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.substitution import CUT_EDGES
from rlloss.testing.adapters import ANY, BorrowedLoss, FunctionLoss, Group, members_of
from rlloss.testing.edits import shake
from rlloss.testing.probe import Probe, differentiate, failure, isolated, named_parameters
from rlloss.testing.report import need


class GradientMap(dict[str, set[str]]):
    """The names of the groups that each objective reaches. It is a plain dictionary that prints as a table."""

    def __init__(self, reached: Mapping[str, set[str]], groups: Iterable[str] = ()) -> None:
        super().__init__(reached)
        self._groups = list(groups)

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        lines = [["".ljust(width), *self._groups]]
        for objective, reached in self.items():
            marks = [("x" if group in reached else ".").center(len(group)) for group in self._groups]
            lines.append([objective.ljust(width), *marks])
        return "\n".join("  ".join(line).rstrip() for line in lines)


def leaves_of(x: Tensor) -> set[Tensor]:
    """The tensors that a backward pass from ``x`` would write a gradient to."""
    if x.grad_fn is None:
        return {x} if x.requires_grad else set()
    seen: set[Any] = {x.grad_fn}
    pending = list(seen)
    while pending:
        current = pending.pop()
        for position, (node, _) in enumerate(current.next_functions):
            if node is not None and node not in seen and position not in current.metadata.get(CUT_EDGES, ()):
                seen.add(node)
                pending.append(node)
    return {node.variable for node in seen if hasattr(node, "variable") and CUT_EDGES not in vars(node.variable)}


def moving(probe: Probe) -> dict[str, set[str]]:
    """The names of the parameters for which each objective's gradient is not zero.

    A graph connects more: one batched pass over trained and detached weights joins all of them to every result.
    """
    probe = probe.fork(double=probe.is_double)
    shake(probe, 0.05)
    gradients = {name: differentiate(x, probe.parameters) for name, x in probe.objectives(probe.call()).items()}
    return {name: {key for key, x in found.items() if x.any()} for name, found in gradients.items()}


def tensors_of(group: Any) -> list[Tensor]:
    return [p for x in members_of(group) for p in ([x] if isinstance(x, Tensor) else named_parameters(x).values())]


def copies_of(probe: Probe, group: Group) -> set[Tensor]:
    """The probe's counterparts of the parameters in ``group``. One outside the loss was not copied."""
    counterparts: dict[Tensor, set[Tensor]] = {}
    copied = dict(nn.Module.named_parameters(probe.module, remove_duplicate=False))
    for name, parameter in nn.Module.named_parameters(probe.original, remove_duplicate=False):
        counterparts.setdefault(parameter, set()).add(copied[name])
    if isinstance(probe.original, BorrowedLoss):
        group = [probe.original.stand_in(x) for x in members_of(group)]
    return {twin for x in tensors_of(group) for twin in counterparts.get(x, (x,))}


def gradient_map(loss: "LossModule | FunctionLoss", batch: TensorDictBase, groups: Mapping[str, Group]) -> GradientMap:
    """For each objective of any ``LossModule``, the names of the ``groups`` that its gradient reaches.

    An objective reaches a group if the autograd graph connects it to one of the group's parameters, even where the
    gradient happens to be zero. The loss, the batch and the random state are left as they were.

    Args:
        loss: One of ours, one of yours or one of TorchRL's.
        batch: A batch that the loss accepts.
        groups: Modules, parameters or lists of them, by name. Where a TorchRL loss trains a copy of a network, name
            the copy, such as ``loss.qvalue_network_params``.

    >>> import rlloss, torch
    >>> from tensordict import TensorDict
    >>> from torchrl.modules import ValueOperator
    >>> value, other = ValueOperator(nn.Linear(3, 1)), nn.Linear(3, 1)
    >>> batch = TensorDict(observation=torch.ones(4, 3), value_target=torch.ones(4, 1), batch_size=[4])
    >>> gradient_map(rlloss.ValueLoss(value), batch, {"value": value, "other": other})
                value  other
    loss_value    x      .
    """
    with isolated():
        probe = Probe(loss, batch)
        members = {name: copies_of(probe, group) for name, group in groups.items()}
        reached = {name: leaves_of(x) for name, x in probe.objectives(probe.call()).items()}
    return GradientMap(
        {name: {group for group in members if members[group] & found} for name, found in reached.items()}, groups
    )


def _from_stock_part(loss: Any, objective: str) -> bool:
    return isinstance(loss, Compose) and any(
        f"{objective}_".startswith(f"loss_{name}_")
        and any(isinstance(module, LossModule) and not isinstance(module, Loss) for module in walk(loss[name]))
        for name in loss
    )


def _check_given_routes(probe: Probe) -> None:
    need(probe.trains, "pass trains= to say what each objective trains")
    objectives, names = probe.objectives(probe.call()), {p: name for name, p in probe.parameters.items()}
    trains = {name: [copies_of(probe, x) for x in group] for name, group in (probe.trains or {}).items()}
    # A function's gradient may end in a network that no optimiser of this loss steps, where it does no harm.
    is_function = isinstance(probe.module, BorrowedLoss)
    stepped = {p for group in trains.values() for own in group for p in own} if is_function else set(names)
    for objective, group in trains.items():
        if objective != ANY and objective not in objectives:
            raise ValueError(f"trains names {objective!r}, but the objectives are {list(objectives)}.")
        reached = {p for name, x in objectives.items() if objective in (name, ANY) for p in leaves_of(x)}
        subject = objective if objective != ANY else " + ".join(objectives)
        for own in (own for own in group if own and reached.isdisjoint(own)):
            missed = next((name for p, name in names.items() if p in own), "a network that trains names")
            copied = "" if is_function else " TorchRL may train a copy: name that, as loss.qvalue_network_params."
            raise failure(
                f"{subject} never reaches {missed}.",
                f"a detach, no_grad, .item() or sample() instead of rsample() on the way.{copied}",
            )
        leaks = (reached & stepped).difference(*group)
        moved = (
            {key for name, keys in moving(probe).items() if objective in (name, ANY) for key in keys} if leaks else ()
        )
        for name in (name for p, name in names.items() if p in leaks and name in moved):
            raise failure(
                f"{subject} leaks gradient into {name}, which trains does not name for it.",
                "a target, weight or temperature that is not detached, or a critic that is not frozen. Check "
                "objectives that have a backward pass and an optimiser of their own one at a time.",
            )


def check_routes(probe: Probe) -> None:
    loss = probe.module
    if probe.trains is not None or not isinstance(loss, Loss):
        return _check_given_routes(probe)
    declared, objectives = loss.trains(), probe.objectives(probe.call())
    names = {p: name for name, p in probe.parameters.items()}
    paths = {module: name for name, module in loss.named_modules()}
    for objective in declared.keys() - objectives.keys():
        raise failure(
            f"trains() declares {objective}, but the objectives are {list(objectives)}.",
            "a misspelt name, or one that does not start with 'loss_', which makes it a metric.",
        )
    for objective, value in objectives.items():
        if objective not in declared:
            if _from_stock_part(loss, objective):
                continue
            raise failure(f"{objective} is not declared in trains().", "an objective added to terms() alone.")
        reached = leaves_of(value)
        leaks = reached - set(tensors_of(declared[objective]))
        if not leaks <= names.keys():  # A leaf that each call makes anew, as a gradient penalty does, is no leak.
            leaks &= leaves_of(probe.objectives(probe.call())[objective])
        if leaks:
            first = next((name for p, name in names.items() if p in leaks), "a tensor that the loss does not hold")
            raise failure(
                f"{objective} leaks gradient into {first}, which trains() does not declare for it.",
                "a network called without rlloss.frozen, or a target or weight that does not end in stop_gradient.",
            )
        for module in declared[objective]:
            # A module without parameters, such as an identity encoder, has nothing to miss.
            if (own := tensors_of(module)) and reached.isdisjoint(own):
                raise failure(
                    f"{objective} never reaches {paths.get(module, type(module).__name__)}, which trains() declares.",
                    "a detach, no_grad, frozen or sample() instead of rsample() on the way, a stored entry read "
                    "instead of the network's output, or requires_grad turned off.",
                )


def check_finite(probe: Probe, batch: TensorDictBase | None = None, when: str = "") -> None:
    for objective, value in probe.objectives(probe.call(batch)).items():
        if not value.isfinite():
            raise failure(
                f"{objective} is {value.item()}{when}.",
                "a log, square root or division at 0, an overflow, or NaN in the batch, which rlloss.validate finds.",
            )
        for name, gradient in differentiate(value, probe.parameters).items():
            if not gradient.isfinite().all():
                raise failure(
                    f"{objective} is finite{when}, but its gradient for {name} is not.",
                    "a NaN behind a select: torch.where hides a NaN or infinity from the value but not from the "
                    "gradient, so make its input safe first. A square root or norm at 0 does the same.",
                )
