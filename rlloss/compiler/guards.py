"""Notice, in microseconds, a change in the Python state that a recording rests on."""

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device, range)
_MISSING = object()
_address, _learns = torch._C.TensorBase.data_ptr, operator.attrgetter("requires_grad")


class Entries(NamedTuple):
    """A dictionary, of which ``names`` matter, or all but the ``ignored`` ones. ``label`` takes a name."""

    label: str
    live: dict[Any, Any]
    names: Collection[Any] | None = None
    ignored: Collection[Any] = ()

    def read(self) -> dict[Any, Any]:
        if self.names is not None:
            return {name: dict.get(self.live, name, _MISSING) for name in self.names}
        return {name: x for name, x in dict.items(self.live) if name not in self.ignored}


class Watches:
    """The places that a recording rests on.

    Attributes:
        dictionaries: Those whose version tells of any assignment.
        sequences: Lists, sets and the like, each with its label.
        values: Whatever else has to be read again to be compared, each with its label.
        hooks: The same, for what can only change when a hook is registered.
    """

    def __init__(self) -> None:
        self.dictionaries: list[Entries] = []
        self.sequences: list[tuple[str, Collection[Any]]] = []
        self.values: list[tuple[str, Callable[[], Any]]] = []
        self.hooks: list[tuple[str, Callable[[], Any]]] = []


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, PLAIN) and bool(a == b)


class Guards:
    """What the ``watches`` hold now, and where the ``tensors`` are. The ``moments`` among them never learn."""

    def __init__(self, watches: Watches, tensors: Sequence[Tensor] = (), moments: Sequence[Tensor] = ()) -> None:
        self.watches, self._tensors = watches, list(tensors)
        fixed = set(moments)
        self._learners = [x for x in tensors if x.is_floating_point() and x not in fixed]
        self._dictionaries = [each.live for each in watches.dictionaries]
        self._sequences = [x for _, x in watches.sequences]
        self._readers = [read for _, read in watches.values]
        self._versions, self._items = self._dictionary_versions(), self._item_marks()
        self._entries = [each.read() for each in watches.dictionaries]
        self._held = [tuple(x) for x in self._sequences]
        self._values, self._hooks = [read() for read in self._readers], [read() for _, read in watches.hooks]
        self._last_hook, self._places = RemovableHandle.next_id, self._tensor_marks()

    def _dictionary_versions(self) -> list[int]:
        return list(map(torch._C._dynamo.guards.dict_version, self._dictionaries))

    def _item_marks(self) -> list[int]:
        return [*map(len, self._sequences), *map(id, itertools.chain.from_iterable(self._sequences))]

    def _tensor_marks(self) -> list[int]:
        return [*map(_address, self._tensors), *map(_learns, self._learners)]

    def _changed_entry(self, versions: list[int]) -> str | None:
        for position in itertools.compress(itertools.count(), map(operator.ne, versions, self._versions)):
            watch, before = self.watches.dictionaries[position], self._entries[position]
            now = watch.read()
            for name in {**before, **now}:
                if not is_same(before.get(name, _MISSING), now.get(name, _MISSING)):
                    return watch.label.replace("{}", name if isinstance(name, str) else "...")
            if list(before) != list(now):
                return watch.label.replace("{}", "...")
        return None

    def change(self) -> str | None:
        """What is no longer as it was, or ``None``."""
        if (versions := self._dictionary_versions()) != self._versions:
            if (label := self._changed_entry(versions)) is not None:
                return label
            self._versions = versions
        if (items := self._item_marks()) != self._items:
            for (label, now), before in zip(self.watches.sequences, self._held, strict=True):
                if not is_same(before, tuple(now)):
                    return label
            self._items, self._held = items, [tuple(x) for x in self._sequences]
        for (label, read), before in zip(self.watches.values, self._values, strict=True):
            if not is_same(before, read()):
                return label
        if self._last_hook != RemovableHandle.next_id:
            for (label, read), before in zip(self.watches.hooks, self._hooks, strict=True):
                if not is_same(before, read()):
                    return label
            self._last_hook = RemovableHandle.next_id
        return None if self._tensor_marks() == self._places else "A tensor's memory or requires_grad"
