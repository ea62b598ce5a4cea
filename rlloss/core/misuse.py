"""Set-ups that would run without an error, and not do what they say."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from rlloss.core.reduction import is_objective
from rlloss.plumbing.coefficients import Tunable


def is_built_in(loss: nn.Module) -> bool:
    """A subclass of the user's may read whatever it likes."""
    return type(loss).__module__.startswith("rlloss.")


def _paths_to(name: str, module: nn.Module, path: str) -> list[str]:
    found = [f"{path}.{name}"] if isinstance(module, Tunable) and name in module.coefficient_names() else []
    for step, child in nn.Module.named_children(module):
        if step == "parts":
            found += [x for key, part in child.named_children() for x in _paths_to(name, part, f"{path}[{key!r}]")]
        else:
            found += _paths_to(name, child, f"{path}.{step}")
    return found


def warn_of_unread(loss: nn.Module, name: str) -> None:
    """Warn if the new attribute ``name`` is a setting that ``loss`` has handed on to its parts."""
    paths = _paths_to(name, loss, "loss")
    if paths or name in inspect.signature(type(loss).__init__).parameters:
        instead = " and ".join(paths) or "a part's coefficient or loss.weights[PART], or build a new loss"
        warnings.warn(f"Setting {name} on a {type(loss).__name__} changes nothing. Set {instead}.", stacklevel=3)


def check_served(loss: Any, parameters: Iterable[Tensor]) -> None:
    """Check that each objective that ``loss`` declares would train one of the optimisers' ``parameters``."""
    try:
        routes = loss.trains()
    except NotImplementedError:
        return
    served, idle = set(parameters), []
    for name, modules in routes.items():
        if not is_objective(name):
            raise ValueError(f"trains() names {name!r}, a metric. An objective's name must start with 'loss_'.")
        reached = [p for module in modules for p in module.parameters() if p.requires_grad]
        if reached and served.isdisjoint(reached):
            idle.append(name)
    if idle:
        warnings.warn(
            f"The optimiser holds no parameter of {', '.join(idle)}, which will train nothing. Give it "
            "loss.trained_parameters(), or update a Compose of only the parts that you mean.",
            stacklevel=3,
        )
