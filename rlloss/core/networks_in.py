"""The networks that a loss holds, by their paths in it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from rlloss._torch import own_modules, own_parameters
from rlloss.core.estimator import Estimator
from rlloss.core.parts import Parts
from rlloss.core.target_updaters import is_torchrls
from rlloss.networks.targets import Target
from rlloss.plumbing.torchrl_internals import is_loss_module, learning_groups


def children_of(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """A part of a composition goes by its own name."""
    for name, child in own_modules(module).items():
        for key, x in own_modules(child).items() if isinstance(child, Parts) else [(name, child)]:
            if x is not None:
                yield f"{path}.{key}".lstrip("."), x


def paths_below(module: nn.Module, path: str = "") -> dict[nn.Module, str]:
    """The shortest path to each module. A target's copy is not entered."""
    paths, pending = {module: path}, [module]
    for parent in pending:
        for place, child in () if isinstance(parent, Target) else children_of(parent, paths[parent]):
            if child not in paths:
                paths[child] = place
                pending.append(child)
    return paths


def routes_of(loss: Any) -> dict[str, list[nn.Module]]:
    with suppress(NotImplementedError, AttributeError):
        return {name: list(route) for name, route in loss.trains().items()}
    return {}


def network_paths(loss: nn.Module) -> dict[nn.Module, str]:
    """The path of each module below ``loss``. One that is trained goes by the first term that trains it."""
    paths = paths_below(loss)
    terms = [
        x
        for x in loss.modules()
        if x in paths and is_loss_module(x) and not any(map(is_loss_module, list(paths_below(x))[1:]))
    ]
    for term in reversed(terms):
        below = paths_below(term, paths[term])
        paths |= {x: below[x] for route in routes_of(term).values() for x in route if x in below and x is not term}
    return paths


def learning_networks(loss: nn.Module) -> dict[str, list[Tensor]]:
    """The parameters that learn, for each declared route and then for each outermost network with others."""
    paths, found = network_paths(loss), dict[str, list[Tensor]]()
    routed = [x for route in routes_of(loss).values() for x in route]
    for position, module in enumerate(dict.fromkeys(routed)):
        # A route may name the loss itself, or a network that it does not hold.
        name = paths.get(module) or type(module).__name__ + ("" if module is loss else str(position))
        found[name] = list(module.parameters())
    covered = {p for group in found.values() for p in group}
    for module, path in paths.items():
        if is_torchrls(module):
            groups = {f"{path}.{name}": group for name, group in learning_groups(module).items()}
        elif is_loss_module(module) or isinstance(module, Estimator):
            groups = {f"{path}.{name}": [p] for name, p in own_parameters(module).items() if p is not None}
        else:
            groups = {path: list(module.parameters())}
        for name, group in groups.items():
            if rest := [p for p in group if p not in covered]:
                found[name.lstrip(".")] = rest
                covered.update(rest)
    learning = {name: [p for p in group if p.requires_grad] for name, group in found.items()}
    return {name: group for name, group in learning.items() if group}
