"""The nearest right name for a mistyped one."""

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to an error, or nothing if no name is close."""
    known = list(known)
    close = difflib.get_close_matches(str(name), known, 1, cutoff)
    close = close or [each for each in known if cutoff <= 0.6 and str(name) in each.replace(".", "_").split("_")]
    return f" Did you mean {close[0]!r}?" if close else ""


def add_nearest_argument(error: TypeError, function: Callable[..., Any]) -> None:
    """Extend Python's complaint about a keyword that ``function`` does not take."""
    found = re.fullmatch(r"(\S+)\(\) got an unexpected keyword argument '(\w+)'", str(error))
    if found and found[1] == function.__qualname__:
        known = [name for name in inspect.signature(function).parameters if name != "self"]
        error.args = (f"{error}.{nearest(found[2], known)} It takes {', '.join(known)}.",)


def suggesting(function: F) -> F:
    """``function``, which answers a mistyped keyword with the nearest one."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            add_nearest_argument(error, function)
            raise

    return cast(F, wrapper)
