"""A setting that is assigned to a whole loss reaches the one component that reads it, or is refused."""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn
from torchrl.objectives import ValueEstimators

from rlloss._torch import own_modules
from rlloss.core.estimator import Estimator
from rlloss.core.parts import Weights
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.keys import Renamable
from rlloss.plumbing.names import nearest
from rlloss.plumbing.torchrl_internals import is_loss_module

# The lambda that each of TorchRL's names stands for, and the estimators that the others name.
_LAMBDAS = {ValueEstimators.TD0: 0.0, ValueEstimators.TD1: 1.0, ValueEstimators.TDLambda: 0.95}
_CLASSES = {ValueEstimators.GAE: "GAE", ValueEstimators.VTrace: "VTrace"}


@cache
def _names_read_by(kind: type) -> set[str]:
    """The attributes that the user's own methods of a class mention."""
    members = [x for base in kind.__mro__ if not _is_library(base) for x in vars(base).values()]
    functions = [inspect.unwrap(x.fget if isinstance(x, property) else x) for x in members]  # type: ignore[arg-type]
    codes = [function.__code__ for function in functions if hasattr(function, "__code__")]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}


def _is_library(kind: type) -> bool:
    return kind.__module__.startswith(("rlloss.", "torch", "tensordict.", "builtins", "abc", "typing"))


def _components(module: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The parts, estimators and other components below ``module``, each with the expression that reaches it."""
    for step, child in own_modules(module).items():
        for key, x in own_modules(child).items() if step == "parts" else [(step, child)]:
            place = f"{path}[{key!r}]" if step == "parts" else f"{path}.{key}"
            if x is None or type(x).__module__.startswith("rlloss.networks.") or isinstance(x, Weights):
                continue
            if isinstance(x, Renamable | Tunable):
                yield place, x
            if is_loss_module(x) and not isinstance(x, Renamable):
                yield place, x
                yield from [(f"{place}.value_estimator", x.value_estimator)] if x.default_value_estimator else []
            else:
                yield from _components(x, place)


def _holders(loss: nn.Module, name: str) -> dict[Any, str]:
    found: dict[Any, str] = {}
    for path, x in _components(loss, "loss"):
        if name in vars(x) or name in x._buffers or name in x._modules:
            found.setdefault(x, f"{path}.{name}")
    return found


def hand_on(loss: Any, name: str, value: Any) -> bool:
    """Give a new attribute of ``loss`` to the component that reads it. Returns whether it was such a setting."""
    if name.startswith("_") or name in _names_read_by(loss.__class__):
        return False
    holders = _holders(loss, name)
    if holders and all(getattr(holder, name) is value for holder in holders):
        return False
    if len(holders) == 1 and isinstance(holder := next(iter(holders)), Tunable):
        setattr(holder, name, value)
        return True
    built_in = next(base for base in type(loss).__mro__ if _is_library(base))
    if holders or name in inspect.signature(built_in.__init__).parameters:  # type: ignore[misc]
        instead = " and ".join(holders.values()) or "a part's coefficient or loss.weights[PART], or build a new loss"
        raise AttributeError(f"Setting {name} on a {type(loss).__name__} would change nothing. Set {instead}.")
    if built_in is type(loss) and isinstance(value, int | float):
        known = [x for _, part in [("", loss), *_components(loss, "")] for x in vars(part).get("_ranges", ())]
        if advice := nearest(name, known, 0.8):
            raise AttributeError(f"A {type(loss).__name__} has no setting {name!r}.{advice}")
    return False


def set_estimator(loss: Any, kind: Any, settings: dict[str, Any]) -> bool:
    """TorchRL's ``make_value_estimator``. Returns false for a loss of the user's that reads ``value_estimator``."""
    if "value_estimator" in _names_read_by(loss.__class__):
        return False
    places = [("loss", loss), *_components(loss, "loss")]
    holders = {x: path for path, x in places if isinstance(own_modules(x).get("estimator"), Estimator)}
    estimators = {x.estimator for x in holders}
    name = type(loss).__name__
    if len(estimators) != 1 or any(is_loss_module(x) and not isinstance(x, Renamable) for _, x in places):
        instead = " or ".join(f"{path}.estimator" for path in holders.values()) or "the estimator that runs before it"
        raise TypeError(f"make_value_estimator needs one estimator, and a {name} has not just one. Set {instead}.")
    if isinstance(kind, Estimator) and not settings:
        for holder in holders:
            holder.estimator = kind
        return True
    (estimator,) = estimators
    known = estimator.coefficient_names()
    if kind in _LAMBDAS and (kind is not ValueEstimators.TD0 or "lmbda" in known):
        settings = {"lmbda": _LAMBDAS[kind], **settings}
    is_other = kind is not None and kind not in _LAMBDAS and _CLASSES.get(kind) != type(estimator).__name__
    if is_other or not set(settings) <= set(known):
        raise TypeError(
            f"make_value_estimator can set {known} of this {name}'s {type(estimator).__name__}, or take an "
            f"rlloss.Estimator in its place. It got {kind} and {list(settings)}."
        )
    for setting in settings:
        if len(others := _holders(loss, setting)) > 1:
            raise TypeError(f"A {name} has {setting} in several places. Set {' and '.join(others.values())}.")
    for setting, value in settings.items():
        setattr(estimator, setting, value)
    return True
