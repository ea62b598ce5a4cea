"""The checks that users call."""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from rlloss.batch.chaining import trusting_order
from rlloss.core.estimator import Estimator, check_estimator_type
from rlloss.core.loss import Loss
from rlloss.plumbing.entries import fetch
from rlloss.plumbing.keys import under_next
from rlloss.testing import estimator_laws, keys, loss_laws, ratio_laws, routes, rows, state, value_laws
from rlloss.testing.differences import compare_slopes, hold_estimates
from rlloss.testing.probe import ESTIMATE, Probe, blaming, failure, isolated

Checks = Mapping[str, Callable[[Probe], None]]


def _check_differences(probe: Probe) -> None:
    declared = probe.module.trains() if isinstance(probe.module, Loss) else [ESTIMATE]
    objectives = [name for name in declared if name in probe.baseline.outputs]
    with blaming("In float64, which finite differences need", "a tensor that does not follow its inputs' dtype."):
        probe = probe.fork(double=True)
        hold_estimates(probe.module)
        leaves = dict(probe.parameters)
        if probe.is_estimator:
            named = keys.keys_by_name(probe.module)
            flags = {under_next(key) for name in ("done", "terminated", "truncated") for key in named[name]}
            for key in probe.module.in_keys:
                x = fetch(probe.batch, key)
                if isinstance(x, Tensor) and x.is_floating_point() and key not in flags:
                    probe.batch[key] = leaves[f"the entry {key!r}"] = x.clone().requires_grad_()
        compare_slopes(probe, leaves, objectives)


GRADIENT_CHECKS: Checks = {
    "routes": routes.check_routes,
    "finite": routes.check_finite,
    "finite_differences": _check_differences,
}
SHARED_CHECKS: Checks = {
    "keys": keys.check_declared_keys,
    "renaming": keys.check_renaming,
    "batch": state.check_batch,
    "parameters": state.check_parameters,
    "mask": rows.check_mask,
    "terminal": rows.check_terminal,
    "action_mask": loss_laws.check_action_mask,
    "pessimism": value_laws.check_pessimism,
    "bounds": value_laws.check_bounds,
    "copies": state.check_copies,
    "float64": state.check_float64,
    "device": state.check_device,
}
LOSS_CHECKS: Checks = {
    **GRADIENT_CHECKS,
    "backward": state.check_backward,
    "reduction": rows.check_reduction,
    "metrics": state.check_metrics,
    "slope": loss_laws.check_slopes,
    "time_limit": loss_laws.check_time_limit,
    "targets": loss_laws.check_targets,
    "ratios": ratio_laws.check_loss_ratios,
    "value_target": value_laws.check_value_target,
    **SHARED_CHECKS,
}
ESTIMATOR_CHECKS: Checks = {
    "outputs": state.check_outputs,
    "finite": routes.check_finite,
    "finite_differences": _check_differences,
    "episodes": rows.check_episodes,
    "termination": estimator_laws.check_termination,
    "truncation": estimator_laws.check_truncation,
    "rewards": estimator_laws.check_rewards,
    "discount": estimator_laws.check_discount,
    "shift": estimator_laws.check_shift,
    "cuts": estimator_laws.check_cuts,
    "ratios": ratio_laws.check_estimator_ratios,
    **SHARED_CHECKS,
}


def _run(module: Any, batch: TensorDictBase, checks: Checks, skip: Iterable[str], seed: int) -> None:
    __tracebackhide__ = True
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := sorted(skipped - set(checks)):
        raise ValueError(f"There is no check named {unknown[0]!r}. The checks are {list(checks)}.")
    failures: dict[str, AssertionError] = {}
    with isolated():
        probe = Probe(module, batch, seed)
        probe.run()  # An error on the batch as given is no breach of the contract, and comes through as it is.
    with isolated(), trusting_order():
        _ = probe.baseline
        for name, check in checks.items():
            try:
                if name not in skipped:
                    check(probe)
            except AssertionError as error:
                failures[name] = error
                probe = probe.fork()
                if name == "finite":
                    skipped.add("finite_differences")  # There is no slope to measure.
    if failures:
        reports = [f"[{name}] {textwrap.indent(str(error), '    ').lstrip()}" for name, error in failures.items()]
        cause = next((error.__cause__ for error in failures.values() if error.__cause__), None)
        raise AssertionError("\n".join([f"{type(module).__name__} fails {', '.join(failures)}:", *reports])) from cause


def _check_loss_type(loss: Any) -> None:
    if not isinstance(loss, LossModule):
        advice = " Use check_estimator." if isinstance(loss, Estimator) else ""
        raise TypeError(f"loss must be a LossModule, not a {type(loss).__name__}.{advice}")


def _named_checks(objective: str, parameters: list[Tensor]) -> Checks:
    def reached(probe: Probe) -> None:
        objectives = probe.objectives(probe.call())
        if objective not in objectives:
            raise ValueError(f"There is no objective {objective!r}. The objectives are {list(objectives)}.")
        if routes.leaves_of(objectives[objective]).isdisjoint(routes.copies_of(probe, parameters)):
            raise failure(
                f"{objective} never reaches the named parameters.",
                "a TorchRL loss trains a copy of that network: name the copy, such as loss.qvalue_network_params.",
            )

    def differences(probe: Probe) -> None:
        probe = probe.fork(double=True)
        hold_estimates(probe.module)
        chosen = routes.copies_of(probe, parameters)
        leaves = {name: p for name, p in probe.parameters.items() if p in chosen}
        if not leaves:
            raise failure("The loss trains none of the named parameters.", "a network that is not its submodule.")
        compare_slopes(probe, leaves, [objective], must_move=True)

    return {**GRADIENT_CHECKS, "routes": reached, "finite_differences": differences}


def check_gradients(
    loss: LossModule,
    batch: TensorDictBase,
    *,
    objective: str | None = None,
    parameters: "routes.Group | None" = None,
    skip: Iterable[str] = (),
    seed: int = 0,
) -> None:
    """Raise an ``AssertionError``, naming the objective and the parameter, unless the gradients are right.

    The checks are ``"routes"`` (each objective reaches the modules that ``trains()`` declares and no others),
    ``"finite"``, and ``"finite_differences"`` in float64 along random directions. Those hold the random draws and the
    results of ``stop_gradient`` fixed and nothing else, so a stray ``detach`` or ``no_grad`` fails. The loss, the
    batch and the random state are left as they were.

    Args:
        loss: The loss. TorchRL's parts declare no routes, and are only checked for being finite.
        batch: A batch that the loss accepts.
        objective: With ``parameters``, checks this one objective instead, which is how a TorchRL loss is checked.
        parameters: The module, parameters or list of them to move. Leave out those behind the objective's target.
        skip: The names of checks to leave out.
        seed: For the loss's random draws and the directions.
    """
    __tracebackhide__ = True
    _check_loss_type(loss)
    if (objective is None) != (parameters is None) or (objective is None and not isinstance(loss, Loss)):
        raise TypeError(
            "Pass objective and parameters together, as in objective='loss_actor', parameters=actor. "
            "A loss without trains(), such as one of TorchRL's, needs them."
        )
    checks = GRADIENT_CHECKS if objective is None else _named_checks(objective, routes.tensors_of(parameters))
    _run(loss, batch, checks, skip, seed)


def check_loss(loss: LossModule, batch: TensorDictBase, *, skip: Iterable[str] = (), seed: int = 0) -> None:
    """Raise an ``AssertionError`` that lists each broken part of a loss's contract, and its usual cause.

    Beside those of :func:`check_gradients`, the checks are ``"backward"``, ``"reduction"``, ``"metrics"``, ``"slope"``,
    ``"time_limit"``, ``"targets"``, ``"ratios"``, ``"value_target"``, ``"keys"``, ``"renaming"``, ``"batch"``,
    ``"parameters"``, ``"mask"``, ``"terminal"``, ``"action_mask"``, ``"pessimism"``, ``"bounds"``, ``"copies"``,
    ``"float64"`` and ``"device"``. The loss, the batch and the random state are left as they were.

    Args:
        loss: Any ``LossModule``. One without ``trains()`` gets no check of routes or finite differences.
        batch: A small batch that the loss accepts. The checks make their own padded and spoilt versions of it.
        skip: The names of checks to leave out.
        seed: For the loss's random draws and the directions.

    >>> import rlloss, torch
    >>> from tensordict import TensorDict
    >>> from torchrl.modules import ValueOperator
    >>> batch = TensorDict(observation=torch.randn(4, 3), value_target=torch.randn(4, 1), batch_size=[4])
    >>> check_loss(rlloss.ValueLoss(ValueOperator(torch.nn.Linear(3, 1))), batch)
    """
    __tracebackhide__ = True
    _check_loss_type(loss)
    _run(loss, batch, LOSS_CHECKS, skip, seed)


def check_estimator(estimator: Estimator, batch: TensorDictBase, *, skip: Iterable[str] = (), seed: int = 0) -> None:
    """Raise an ``AssertionError`` that lists each broken part of an estimator's contract, and its usual cause.

    The checks are ``"outputs"``, ``"finite"``, ``"finite_differences"`` (for the parameters and the batch's entries),
    ``"episodes"``, and those of :func:`check_loss` from ``"keys"`` on. The laws ``"termination"``, ``"truncation"``,
    ``"rewards"``, ``"discount"``, ``"shift"``, ``"cuts"`` and ``"ratios"`` run on a trajectory made from the batch's
    rows, so the batch needs no episode end. The arguments are those of :func:`check_loss`.
    """
    __tracebackhide__ = True
    check_estimator_type(estimator)
    _run(estimator, batch, ESTIMATOR_CHECKS, skip, seed)
