"""Named columns, and several of them side by side."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlloss.logs.errors import LogError, reading

#: A file's columns by name. Each is read only when it is called.
Columns: TypeAlias = dict[str, Callable[[], Any]]
#: The name and the width of each column in a vector.
Layout: TypeAlias = tuple[tuple[str, int], ...]

#: The name of a column that marks the rows which the following one does not continue, whatever the flags say.
BREAKS = "/breaks"
#: The roles that sort the rows. Only the first is a clock, whose gaps end episodes.
TIMES = ("time", "order")


class Block(NamedTuple):
    """The columns of one role, as ``[rows, width]``."""

    values: np.ndarray
    layout: Layout

    def __str__(self) -> str:
        return " and ".join(repr(name) for name, _ in self.layout)

    def refuse(self, bad: np.ndarray, expected: str) -> None:
        """Raise an error that names the first cell in which ``bad`` holds, if there is one."""
        if bad.any():
            raise LogError(f"{self.first(bad)} ({bad.any(1).sum()} of {len(bad)} rows), and {expected}")

    def first(self, bad: np.ndarray) -> str:
        row, place = np.unravel_index(bad.argmax(), bad.shape)
        name = [name for name, width in self.layout for _ in range(width)][place]
        return f"{name!r} holds {self.values[row, place]:g} in row {row}"


def element_names(layout: Layout) -> list[str]:
    return [name if width == 1 else f"{name}[{i}]" for name, width in layout for i in range(width)]


def _array(role: str, name: str, columns: Columns) -> np.ndarray:
    """One column as ``[rows, width]``, in its final dtype so that only one is ever held twice."""
    with reading(f"The column {name!r}"):
        x = np.asarray(columns[name]())
    if x.ndim == 0 or x.size == 0:
        raise LogError(f"{name!r} has no rows: its shape is {list(x.shape)}.")
    if role == "episodes":
        return np.unique(x.astype(str) if x.dtype == object else x, return_inverse=True)[1].reshape(len(x), -1)
    if role in TIMES and x.dtype.kind in "mM":
        x = (x - x.flat[0]) / np.timedelta64(1, "s")
    if x.dtype.kind not in "biuf":
        raise LogError(f"{name!r} holds {x.dtype} values, and real numbers were expected.")
    whole = role in ("actions", *TIMES) and x.dtype.kind != "f"
    with np.errstate(over="ignore"):  # An overflow becomes infinity, which is reported with its row.
        dtype = np.int64 if whole else np.float64 if role in TIMES else np.float32
        return np.require(x.reshape(len(x), -1), dtype, ["C", "W"])


def read_blocks(columns: Columns, roles: Mapping[str, Sequence[str]]) -> dict[str, Block]:
    blocks = {}
    for role, names in roles.items():
        parts = [_array(role, name, columns) for name in names]
        for name, x in zip(names, parts, strict=True):
            if len(x) != len(parts[0]):
                raise LogError(f"{name!r} has {len(x)} rows and {names[0]!r} has {len(parts[0])}.")
        mixed = len({x.dtype for x in parts}) > 1
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, 1, dtype=np.float32 if mixed else None)
        blocks[role] = Block(values, tuple((name, x.shape[1]) for name, x in zip(names, parts, strict=True)))
    return blocks
