"""Reach into an operator's arguments. PyTorch's pytrees do too, and would take half the time of a recording."""

from collections.abc import Callable
from typing import Any


def find(kind: Any, x: Any) -> list[Any]:
    """The instances of ``kind`` in ``x``, inside lists, tuples and dictionaries too."""
    if isinstance(x, (list, tuple, dict)):
        return [leaf for item in (x.values() if isinstance(x, dict) else x) for leaf in find(kind, item)]
    return [x] if isinstance(x, kind) else []


def replace(kind: Any, fn: Callable[[Any], Any], x: Any) -> Any:
    """A copy of ``x`` with ``fn`` applied to those."""
    if isinstance(x, dict):
        return {name: replace(kind, fn, item) for name, item in x.items()}
    if isinstance(x, (list, tuple)):
        return (list if isinstance(x, list) else tuple)([replace(kind, fn, item) for item in x])
    return fn(x) if isinstance(x, kind) else x
