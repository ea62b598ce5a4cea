"""Read and write a TensorDict's entries without its checks, which cost more than a small network does."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlloss.functional.shapes import as_flag
from rlloss.functional.statistics import both
from rlloss.plumbing.keys import Key, missing_key

MASK = ("collector", "mask")
#: The entries in which TorchRL marks the rows that count.
MASK_KEYS: tuple[Key, ...] = (MASK, "shifted_valid")


def new_batch(
    entries: dict[str, Any], shape: torch.Size, device: torch.device | None = None, names: Any = None
) -> TensorDict:
    """A TensorDict of entries that are known to fit."""
    if torch.compiler.is_compiling():
        return TensorDict._new_unsafe(entries, shape, device, names=names, nested=False)
    td = object.__new__(TensorDict)
    td.__dict__ = {"_device": device, "_tensordict": dict(entries), "_batch_size": shape, "_td_dim_names": names}
    return td


def entries_of(td: TensorDictBase) -> Mapping[str, Any]:
    """The entries at the root, for reading."""
    return td._tensordict if type(td) is TensorDict else dict(td.items())


def dim_names(td: TensorDictBase) -> list[str | None]:
    """The names of the batch dimensions, or an empty list if none has one."""
    return list(td._maybe_names() or ())


def map_leaves(
    fn: Callable[[Key, Tensor], Tensor] | None,
    td: TensorDictBase,
    path: tuple[str, ...] = (),
    shape: torch.Size | None = None,
) -> TensorDict:
    """A plain, unlocked TensorDict with ``fn(key, tensor)`` for each tensor of ``td``, or with the same tensors.

    ``shape`` is what ``fn`` makes of the first batch dimensions, if it changes them.
    """
    entries = dict(entries_of(td))
    for name, entry in list(entries.items()):
        if isinstance(entry, Tensor):
            if fn is not None:
                entries[name] = fn((*path, name) if path else name, entry)
        elif type(entry) is TensorDict or (is_tensor_collection(entry) and not is_non_tensor(entry)):
            entries[name] = map_leaves(fn, entry, (*path, name), shape)
    size = td.batch_size if shape is None else shape + td.batch_size[len(shape) :]
    return new_batch(entries, size, td.device, td._maybe_names())


def has_graph(td: TensorDict) -> bool:
    """Whether an entry of the plain ``td`` requires a gradient."""
    for x in td._tensordict.values():
        if x.requires_grad if isinstance(x, Tensor) else type(x) is TensorDict and has_graph(x):
            return True
    return False


def scratch(td: TensorDictBase, entries: Mapping[Key, Any] | None = None) -> TensorDict:
    """A copy of ``td`` that shares its tensors and may be written to, with ``entries`` set."""
    copy = map_leaves(None, td)
    for key, value in (entries or {}).items():
        put(copy, key, value)
    return copy


def _fits(value: Any, td: TensorDict) -> bool:
    if type(value) is TensorDict and not torch.compiler.is_compiling():
        is_unnamed = not (td._has_names() or value._has_names())
        return is_unnamed and value.batch_size == td.batch_size and td.device in (None, value.device)
    return isinstance(value, Tensor)


def put(td: TensorDictBase, key: Key, value: Any) -> None:
    if type(td) is TensorDict and isinstance(key, str) and not td._is_locked and _fits(value, td):
        td._tensordict[key] = value
    else:
        td.set(key, value)


def fetch(td: TensorDictBase, key: Key) -> Any:
    """The entry at ``key``, or ``None``."""
    entry = td
    for name in (key,) if isinstance(key, str) else key:
        if type(entry) is not TensorDict or not isinstance(name, str):
            return None if entry is None or isinstance(entry, Tensor) else td.get(key, None)
        entry = entry._tensordict.get(name)
    return entry


def discard(td: TensorDict, name: str) -> None:
    td._tensordict.pop(name, None)


def mask_keys_for(mask_key: Key | None) -> tuple[Key, ...]:
    """The entries that a ``loss_mask_key`` stands for."""
    return MASK_KEYS if mask_key == "auto" else () if mask_key is None else (mask_key,)


def stored_mask(td: TensorDictBase, mask_key: Key | None = "auto") -> Tensor | None:
    """The rows that count, ``[*batch]``, or ``None`` if all do."""
    mask = None
    for key in mask_keys_for(mask_key):
        if (flags := fetch(td, key)) is not None:
            mask = both(mask, as_flag(flags).reshape(td.shape))
        elif mask_key != "auto":
            raise missing_key(key, td)
    return mask


def split_rows(td: TensorDictBase, size: int) -> list[TensorDict]:
    """``td.split(size)``, several times as fast."""
    pieces = {name: x.split(size) if isinstance(x, Tensor) else split_rows(x, size) for name, x in td.items()}
    shapes = [torch.Size([min(size, len(td) - start), *td.shape[1:]]) for start in range(0, len(td), size)]
    return [new_batch({name: x[i] for name, x in pieces.items()}, shape, td.device) for i, shape in enumerate(shapes)]


def stack_rows(td: TensorDictBase, size: int) -> TensorDict:
    """``td.unflatten(0, (-1, size))``, several times as fast."""
    entries = {
        name: x.unflatten(0, (-1, size)) if isinstance(x, Tensor) else stack_rows(x, size) for name, x in td.items()
    }
    return new_batch(entries, torch.Size([len(td) // size, size, *td.shape[1:]]), td.device)


def unstack(td: TensorDictBase) -> list[TensorDict]:
    """``td.unbind(0)`` as plain, unlocked TensorDicts, several times as fast."""
    is_nested = lambda x: is_tensor_collection(x) and not is_non_tensor(x)  # noqa: E731
    pieces = {name: unstack(x) if is_nested(x) else x.unbind(0) for name, x in td.items()}
    shape, names = td.shape[1:], dim_names(td)[1:]
    names = names if any(names) else None  # type: ignore[assignment]
    entries = [{name: x[i] for name, x in pieces.items()} for i in range(len(td))]
    return [new_batch(each, shape, td.device, names) for each in entries]
