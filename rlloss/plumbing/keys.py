"""Keys that can be renamed, and errors that say so."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from tensordict import TensorDictBase, unravel_key

from rlloss.plumbing.coefficients import check_not_captured
from rlloss.plumbing.names import nearest

Key: TypeAlias = str | tuple[str, ...]
Keys: TypeAlias = Mapping[str, Any]

_Names = TypeVar("_Names", covariant=True)


class MissingKeyError(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the message's repr.


def as_path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(key)


def under_next(key: Key) -> tuple[str, ...]:
    return ("next", key) if isinstance(key, str) else ("next", *key)


def unique(keys: Iterable[Key]) -> list[Key]:
    return list(dict.fromkeys(unravel_key(key) for key in keys))


def missing_key(key: Key, td: TensorDictBase, advice: str = "") -> MissingKeyError:
    """The error for a batch that lacks ``key``. It lists the keys that are there."""
    present = sorted(td.keys(True, True), key=str)
    advice = advice or "If it is there under another name, pass that name to set_keys."
    return MissingKeyError(f"The batch has no key {key!r}. Its keys are {present}. {advice}")


def rename(holder: Any, names: Keys) -> None:
    """Set the ``tensor_keys`` of ``holder``, and refuse a name that it lacks. ``None`` restores a default."""
    check_accepted(type(holder).__name__, names, accepted(holder))
    for name, key in names.items():
        if key is None:
            key = getattr(holder._AcceptedKeys(), name)
        elif not isinstance(key, str | tuple):
            raise TypeError(f"The key for {name!r} must be a string or a tuple of strings, not {key!r}.")
        key = None if key is None else unravel_key(key)
        if key != getattr(holder.tensor_keys, name):
            check_not_captured(holder, f"a new key for {name!r}")
        setattr(holder.tensor_keys, name, key)


def accepted(module: object) -> list[str]:
    """The names that ``module`` itself can rename."""
    keys = getattr(type(module), "_AcceptedKeys", None)
    return [] if keys is None else list(getattr(keys, "__dataclass_fields__", ()))


def check_accepted(owner: str, names: Iterable[str], known: Iterable[str]) -> None:
    unknown = sorted(set(names) - set(known))
    if unknown:
        name, known = unknown[0], sorted(set(known))
        raise ValueError(f"{owner} has no key named {name!r}.{nearest(name, known)} It accepts {known}.")


def _extended(inherited: Any, own: type) -> type:
    """A dataclass with the keys of both. ``own`` need neither be a dataclass nor have annotations."""
    names = [name for base in reversed(own.__mro__) for name in vars(base) if not name.startswith("_")]
    fields = [(name, Any, getattr(own, name)) for name in dict.fromkeys(names)]
    merged = dataclasses.make_dataclass(own.__name__, fields, bases=(inherited,) if inherited else ())
    merged.__module__, merged.__qualname__ = own.__module__, own.__qualname__
    return merged


class _Declares(Protocol[_Names]):
    @property
    def _AcceptedKeys(self) -> type[_Names]: ...


class Renamable:
    """A module whose ``tensor_keys`` follow its ``_AcceptedKeys`` dataclass."""

    if TYPE_CHECKING:

        @property
        def tensor_keys(self: _Declares[_Names]) -> _Names: ...

    def __init_subclass__(cls: Any, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls).get("_AcceptedKeys")
        inherited = next(
            (vars(base)["_AcceptedKeys"] for base in cls.__mro__[1:] if "_AcceptedKeys" in vars(base)), None
        )
        if own is not None and not ("__dataclass_fields__" in vars(own) and issubclass(own, inherited or object)):
            cls._AcceptedKeys = _extended(inherited, own)
        cls.default_keys = getattr(cls, "_AcceptedKeys", None)

    def _start_keys(self: Any, keys: Keys | None) -> None:
        served = isinstance(getattr(type(self), "tensor_keys", None), property)  # By one of TorchRL's base classes.
        vars(self)["_tensor_keys" if served else "tensor_keys"] = self._AcceptedKeys()
        self.set_keys(**(keys or {}))

    def set_keys(self, **keys: Key | None) -> None:
        """Rename entries, as in ``set_keys(reward=("agents", "reward"))``. ``None`` restores a default."""
        rename(self, keys)
