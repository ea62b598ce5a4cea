"""How other tools lay out their arrays, brought to one row per step."""

import numpy as np

from rlloss.logs.columns import BREAKS, Block, Columns
from rlloss.logs.errors import LogError, reading


def _read(columns: Columns, name: str) -> np.ndarray:
    with reading(f"The column {name!r}"):
        return np.ravel(columns[name]()) if name in columns else np.zeros(0)


def _marks(name: str, ends: np.ndarray, rows: int) -> Block:
    return Block(np.isin(np.arange(1, rows + 1), ends)[:, None], ((name, 1),))


def _rising(ends: np.ndarray) -> bool:
    return ends.dtype.kind in "iuf" and bool((np.diff(ends.astype(float), prepend=0) > 0).all())


def _imitation(blocks: dict[str, Block], splits: np.ndarray) -> None:
    """Each episode has one more observation than actions, and one flag."""
    rows, (seen, layout) = len(blocks["actions"].values), blocks["observations"]
    ends = np.append(splits, rows).astype(int)
    if len(seen) != rows + len(ends) or not _rising(ends):
        return
    now = np.arange(rows) + np.searchsorted(ends, np.arange(rows), "right")
    blocks["observations"], blocks["next_observations"] = Block(seen[now], layout), Block(seen[now + 1], layout)
    blocks[BREAKS] = _marks("indices", ends, rows)
    if "terminals" in blocks and len(flags := blocks["terminals"].values) == len(ends):
        blocks["terminals"] = _marks("terminal", ends[flags[:, 0] != 0], rows)


def adapt(columns: Columns, blocks: dict[str, Block]) -> None:
    """Add to ``blocks`` what the file's lists of episode ends say, and refuse rows that are not single steps."""
    if (longest := _read(columns, "steps_to_next_obs").max(initial=1)) > 1:
        raise LogError(
            f"'steps_to_next_obs' shows that rows span up to {longest:g} steps, and single steps are needed. Save "
            "the data from before MultiStep."
        )
    if "indices" in columns:
        _imitation(blocks, _read(columns, "indices"))
    # REVIVE lists where each episode ends. A replay buffer's "index" has an entry for every row.
    ends, rows = _read(columns, "index"), len(blocks["actions"].values)
    if 0 < len(ends) < rows and BREAKS not in blocks:
        if not _rising(ends) or ends[-1] != rows:
            raise LogError(f"'index' should list where each episode ends, rising to {rows}, and it ends at {ends[-1]}.")
        blocks[BREAKS] = _marks("index", ends, rows)
