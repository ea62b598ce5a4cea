"""Parts of a loss that take part in only some calls of an update."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from rlloss._torch import own_modules
from rlloss.core.parts import Parts
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.names import nearest

TARGETS = "targets"


class _Thread(threading.local):
    #: Each composition with the name of a part that is left out, or with ``None`` if one further down is.
    resting: tuple[tuple[nn.Module, str | None], ...] = ()


_thread = _Thread()


def parts_by_path(loss: Any, prefix: str = "") -> dict[str, Any]:
    """The parts below ``loss``, those of an inner composition as ``"outer.inner"``."""
    found: dict[str, Any] = {}
    for name, part in loss.parts.items() if isinstance(own_modules(loss).get("parts"), Parts) else ():
        found |= {prefix + name: part, **parts_by_path(part, f"{prefix}{name}.")}
    return found


def check_every(loss: nn.Module, every: Mapping[str, int]) -> None:
    if not isinstance(every, Mapping):
        raise TypeError(f"every takes a dictionary, such as {{'actor': 2, 'targets': 2}}, not {every!r}.")
    parts = parts_by_path(loss)
    for name, period in every.items():
        check_count(f"every[{name!r}]", period)
        if name == TARGETS and name in parts:
            raise ValueError("In every, 'targets' means the target networks, and a part has that name. Rename it.")
        if name != TARGETS and name not in parts:
            known = [*parts, TARGETS]
            raise ValueError(f"every names {name!r}, which is no part.{nearest(name, known)} It may name {known}.")
    slow = [name for name, period in every.items() if period > 1]
    terms = [path for path, part in parts.items() if not parts_by_path(part)]
    if terms and all(any(f"{path}.".startswith(f"{name}.") for name in slow) for path in terms):
        raise ValueError("With this every, the second call would have no part to train. Let one take part in all.")


def resting_in(every: Mapping[str, int], calls: int) -> tuple[str, ...]:
    """What is left out of the call that follows ``calls`` others."""
    return tuple([name for name, period in every.items() if calls % period])


@contextmanager
def resting(loss: Any, paths: tuple[str, ...]) -> Iterator[None]:
    """A block in which this thread's calls of ``loss`` leave out these parts."""
    found: list[tuple[nn.Module, str | None]] = []
    for path in (path for path in paths if path != TARGETS):
        holder, (*outer, name) = loss, path.split(".")
        for step in outer:
            found.append((holder := holder.parts[step], None))
        found.append((holder, name))
    before, _thread.resting = _thread.resting, tuple(found)
    try:
        yield
    finally:
        _thread.resting = before


def is_resting(holder: nn.Module, name: str) -> bool:
    return not torch.compiler.is_compiling() and (holder, name) in _thread.resting


def is_partial(holder: Any, name: str) -> bool:
    """Whether a part below that one is left out."""
    if torch.compiler.is_compiling() or not _thread.resting:
        return False
    return any(each is holder.parts[name] for each, _ in _thread.resting)


def resting_names() -> tuple[str | None, ...]:
    return tuple([name for _, name in _thread.resting])
