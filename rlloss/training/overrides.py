"""Set a loss's weights and coefficients by name."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from rlloss.core.parts import Weights
from rlloss.plumbing.coefficients import Tunable
from rlloss.training.config import RunError


def _coefficients(losses: Iterable[nn.Module]) -> dict[str, tuple[Tunable, str]]:
    """A weight goes by its part's name, and a coefficient by the path to it."""
    found = {}
    for path, owner in (pair for loss in losses for pair in loss.named_modules(remove_duplicate=False)):
        steps = path.split(".")[: -1 if isinstance(owner, Weights) else None]
        for name in owner.coefficient_names() if isinstance(owner, Tunable) else ():
            found[".".join(step for step in (*steps, name) if step not in ("", "parts"))] = owner, name
    return found


def _abbreviates(short: str, full: str) -> bool:
    steps = (step.removeprefix("harmonized_") if step not in short else step for step in full.split("."))
    return short.rpartition(".")[2] == full.rpartition(".")[2] and all(step in steps for step in short.split("."))


def set_coefficients(losses: Iterable[nn.Module], settings: Sequence[str]) -> None:
    """Apply each ``name=number``. A name may leave out steps of its path, as long as it stays unambiguous."""
    known = _coefficients(losses) if settings else {}
    for setting in settings:
        name, _, number = setting.partition("=")
        meant = [name] if name in known else [full for full in known if _abbreviates(name, full)]
        if len({known[full] for full in meant}) != 1:
            problem = "is ambiguous. It fits" if meant else "names nothing. The names are"
            raise RunError(f"--set {name} {problem}: {', '.join(meant or known)}.")
        owner: Any
        owner, own_name = known[meant[0]]
        try:
            if isinstance(owner, Weights):
                owner[own_name] = float(number)
            else:
                setattr(owner, own_name, float(number))
        except ValueError as error:
            raise RunError(f"--set {setting} must be NAME=NUMBER, within the coefficient's range: {error}") from error
