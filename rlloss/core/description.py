"""A loss on one screen."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from rlloss.core.estimator import Estimator
from rlloss.core.networks_in import children_of, learning_networks, network_paths, paths_below, routes_of
from rlloss.core.parts import Weights
from rlloss.core.reduction import objectives
from rlloss.core.target_updaters import is_torchrls
from rlloss.networks.targets import Target
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.tables import Text
from rlloss.plumbing.torchrl_internals import is_loss_module


def _coefficients(module: Any) -> list[str]:
    names = module.coefficient_names() if isinstance(module, Tunable) and not isinstance(module, Weights) else []
    names = names or (
        [x for x in ("gamma", "lmbda") if hasattr(module, x)] if hasattr(module, "value_estimate") else []
    )
    return [f"{name}={float(getattr(module, name)):g}" for name in names]


def _components(module: nn.Module) -> list[Any]:
    """What a term holds, without its inner losses."""
    if is_torchrls(module):
        return [module.value_estimator] if getattr(module, "default_value_estimator", None) else []
    inner = {x for y in paths_below(module) if y is not module and is_loss_module(y) for x in paths_below(y)}
    return [x for x in paths_below(module) if x is not module and x not in inner]


def _part_rows(module: Any, path: str = "", weight: float | None = None) -> Iterator[list[str]]:
    components = _components(module)
    estimators = [x for x in components if isinstance(x, Estimator) or is_torchrls(module)]
    numbers = [number for x in (module, *components) if x not in estimators for number in _coefficients(x)]
    yield [
        path or "(all)",
        ("TorchRL's " if is_torchrls(module) else "") + type(module).__name__,
        "" if weight is None else f"{weight:g}",
        ", ".join(numbers),
        ", ".join(f"{type(x).__name__}({', '.join(_coefficients(x))})" for x in estimators),
    ]
    weights = getattr(module, "weights", None)
    for place, child in () if is_torchrls(module) else children_of(module, path):
        if is_loss_module(child):
            name = place.rpartition(".")[2]
            has_weight = isinstance(weights, Weights) and name in weights.keys()  # noqa: SIM118
            yield from _part_rows(child, place, weights[name] if has_weight else None)  # type: ignore[index]


def _route_rows(loss: Any) -> Iterator[list[str]]:
    networks, routes = learning_networks(loss), routes_of(loss)
    for objective in objectives(loss.out_keys):
        reached = {p for module in routes.get(objective, ()) for p in module.parameters()}
        sizes = {name: sum(p.numel() for p in group) for name, group in networks.items() if reached.issuperset(group)}
        words = ", ".join(f"{name} ({size:,})" for name, size in sizes.items())
        yield [objective, words or ("nothing" if objective in routes else "not declared")]


def _target_words(target: Target, paths: dict[nn.Module, str]) -> str:
    pace = [f"tau={target.tau:g}"] if target.tau is not None else []
    pace += [f"every={target.every}"] if target.every > 1 else []
    return paths.get(target.source, type(target.source).__name__) + (f" ({', '.join(pace)})" if pace else "")


def describe(loss: Any) -> Text:
    paths = network_paths(loss)
    targets = [_target_words(x, paths) for x in paths if isinstance(x, Target)]
    return Text.of(
        [["Part", "Loss", "Weight", "Coefficients", "Estimator"], *_part_rows(loss)],
        [["Objective", "Trains (parameters)"], *_route_rows(loss)],
        *([f"Targets of: {', '.join(targets)}"] if targets else []),
        f"Reads: {', '.join(map(repr, loss.in_keys))}",
    )
