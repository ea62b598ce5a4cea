"""The checks that users call."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from rlloss.core.loss import Loss
from rlloss.testing import routes
from rlloss.testing.adapters import AdaptedEstimator, FunctionLoss, Group, as_estimator, read_trains
from rlloss.testing.catalog import ESTIMATOR_CHECKS, GRADIENT_LAWS, LOSS_CHECKS, Checks
from rlloss.testing.differences import compare_slopes, hold_estimates
from rlloss.testing.probe import Probe, failure, named_parameters
from rlloss.testing.report import Report
from rlloss.testing.running import Names, run

MOST_WEIGHTS = 30_000_000


def _size(loss: LossModule) -> int:
    return sum(p.numel() for p in named_parameters(loss).values() if not is_lazy(p))


def is_loss(x: Any) -> bool:
    return isinstance(x, LossModule | FunctionLoss)


def is_estimator(x: Any) -> bool:
    return isinstance(x, ValueEstimatorBase | AdaptedEstimator)


def _check_loss_type(loss: Any) -> None:
    if not is_loss(loss):
        advice = "Use check_estimator." if is_estimator(loss) else "Wrap a function in as_loss(function, trains=[...])."
        raise TypeError(f"loss must be a LossModule, not a {type(loss).__name__}. {advice}")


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

    return {**GRADIENT_LAWS, "routes": reached, "finite_differences": differences}


def check_gradients(
    loss: "LossModule | FunctionLoss",
    batch: TensorDictBase,
    *,
    objective: str | None = None,
    parameters: "Group | None" = None,
    skip: Names = (),
    seed: int = 0,
) -> Report:
    """Raise an ``AssertionError``, naming the objective and the parameter, unless the gradients are right.

    The checks are ``"routes"`` (each objective reaches the modules that ``trains()`` declares and no others),
    ``"finite"``, and ``"finite_differences"`` in float64 along random directions. Those hold the random draws and the
    results of ``stop_gradient`` fixed and nothing else, so a stray ``detach`` or ``no_grad`` fails. The loss, the
    batch and the random state are left as they were.

    Args:
        loss: The loss. Parts that are TorchRL's losses declare no routes, and are only checked for being finite.
        batch: A batch that the loss accepts.
        objective: With ``parameters``, checks this one objective instead, which is how a TorchRL loss is checked.
        parameters: The module, parameters or list of them to move. Leave out those behind the objective's target.
        skip: The names of checks to leave out.
        seed: For the loss's random draws and the directions.
    """
    __tracebackhide__ = True
    _check_loss_type(loss)
    if (objective is None) != (parameters is None) or (objective is None and not isinstance(loss, Loss | FunctionLoss)):
        raise TypeError(
            "Pass objective and parameters together, as in objective='loss_actor', parameters=actor. "
            "A loss without trains(), such as one of TorchRL's, needs them."
        )
    checks = GRADIENT_LAWS if objective is None else _named_checks(objective, routes.tensors_of(parameters))
    return run(loss, batch, checks, skip=skip, seed=seed)


def check_loss(
    loss: "LossModule | FunctionLoss",
    batch: TensorDictBase,
    *,
    trains: "Mapping[str, Group] | None" = None,
    only: Names | None = None,
    skip: Names = (),
    seed: int = 0,
) -> Report:
    """Raise an ``AssertionError`` that names each law that a loss breaks, the term, and the usual cause.

    Otherwise, return a :class:`Report` of the checks that held, and of why the others did not apply. ``LAWS`` are asked
    of any loss, and ``CONVENTIONS`` of an ``rlloss.Loss`` too. The loss, the batch and the random state are left as
    they were.

    Args:
        loss: Any ``LossModule``, or a function in :func:`as_loss`.
        batch: A small batch that the loss accepts, with a few different rows. The laws make their own versions of it.
        trains: For a loss without ``trains()``, such as one of TorchRL's, the modules that some objectives train.
        only: The name of the check to run, or several.
        skip: The names of checks to leave out.
        seed: For the loss's random draws and the directions.

    >>> import rlloss, torch
    >>> from tensordict import TensorDict
    >>> from torchrl.modules import ValueOperator
    >>> batch = TensorDict(observation=torch.randn(4, 3), value_target=torch.randn(4, 1), batch_size=[4])
    >>> check_loss(rlloss.ValueLoss(ValueOperator(torch.nn.Linear(3, 1))), batch, only=["value_target", "ratios"])
    Held: value_target.
    <BLANKLINE>
    Did not apply  Because
    ...
    """
    __tracebackhide__ = True
    _check_loss_type(loss)
    if trains is not None and isinstance(loss, FunctionLoss):
        raise TypeError("Give a function's trains to as_loss.")
    if only is None and isinstance(loss, LossModule) and (size := _size(loss)) > MOST_WEIGHTS:
        raise ValueError(
            f"The checks keep many copies of a loss, and this one has {size:,} weights, over their limit of "
            f"{MOST_WEIGHTS:,}. Build it on small networks of the same architecture, or pick a few checks with only=."
        )
    given = None if trains is None else read_trains(trains)
    return run(loss, batch, LOSS_CHECKS, only=only, skip=skip, seed=seed, trains=given)


def check_estimator(
    estimator: "ValueEstimatorBase | AdaptedEstimator",
    batch: TensorDictBase,
    *,
    only: Names | None = None,
    skip: Names = (),
    seed: int = 0,
) -> Report:
    """As :func:`check_loss`, for one of our estimators, one of TorchRL's, or a function in :func:`as_estimator`.

    The laws of returns run on a trajectory made from the batch's rows, so the batch needs no episode end.
    """
    __tracebackhide__ = True
    if not is_estimator(estimator):
        raise TypeError(f"estimator is a {type(estimator).__name__}. Wrap a function in as_estimator(function).")
    return run(as_estimator(estimator), batch, ESTIMATOR_CHECKS, only=only, skip=skip, seed=seed)
