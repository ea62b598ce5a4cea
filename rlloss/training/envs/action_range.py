"""Which range a network's continuous actions lie in, so that no environment takes them for another."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from rlloss.training.config import RunError
from rlloss.training.envs.spaces import Spaces
from rlloss.training.envs.units import EnvironmentPolicy

# Plain numbers in an attribute, which a copy or a pickle of the network keeps.
_NOTE = "_rlloss_action_range"


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Those with weights, which any wrapper shares. A loaded policy converts its actions, so it counts as one."""
    if isinstance(module, EnvironmentPolicy):
        yield module
        return
    if next(module.parameters(recurse=False), None) is not None:
        yield module
    for child in module.children():
        yield from _parts(child)


def _range_of(part: nn.Module) -> Spaces | None:
    if isinstance(part, EnvironmentPolicy):
        return part.spaces.unscaled() if part.spaces.low else None
    low, high, units = vars(part).get(_NOTE, ((), (), ()))
    return Spaces((), low, high, units=units) if low else None


def action_range(policy: Any) -> Spaces | None:
    """The ``low``, ``high`` and ``units`` of the policy's actions, if a run has trained it or it was loaded."""
    parts = list(_parts(policy)) if isinstance(policy, nn.Module) else []
    # The last layer decides: an encoder may come from any other run.
    return next(filter(None, map(_range_of, reversed(parts))), None)


def note_action_range(module: nn.Module, spaces: Spaces) -> None:
    """Say that the networks in ``module`` act in ``spaces``, except those known to give actions in another range."""
    for part in _parts(module) if spaces.low else ():
        known = _range_of(part)
        if known is None or not _conflict(known, spaces):
            vars(part)[_NOTE] = (spaces.low, spaces.high, spaces.units)


def _conflict(given: Spaces, taken: Spaces) -> bool:
    return bool(given.units or taken.units) and (given.low, given.high) != (taken.low, taken.high)


def check_action_range(given: Spaces | None, taken: Spaces | None) -> None:
    """Refuse to let a policy act in an environment that would read its actions in another unit."""
    if given is not None and taken is not None and _conflict(given, taken):
        raise RunError(
            f"The policy's actions lie between {given.low} and {given.high}, and the environment takes them between "
            f"{taken.low} and {taken.high}. Collect in run.make_env(...), with a loaded policy's attribute `policy`, "
            "or keep the environment's units everywhere with --no-scale-actions."
        )
