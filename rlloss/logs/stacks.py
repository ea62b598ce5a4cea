"""Several environments in one log: side by side in its arrays, or taking turns in its rows."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from rlloss.logs.columns import Block, Columns, read_blocks
from rlloss.logs.errors import LogError, reading
from rlloss.logs.roles import FLAGS

#: The label of the rows that came from one environment of a stack.
ENVIRONMENTS = "each environment"


def _read(columns: Columns, name: str) -> np.ndarray:
    with reading(f"The column {name!r}"):
        return np.asarray(columns[name]())


def _scale(x: np.ndarray) -> np.ndarray:
    return np.nanstd(x[:: 1 + len(x) // 10_000], 0) + 1e-30


def _is_path(x: np.ndarray) -> bool:
    """Whether neighbours along the first axis are nearer than any two. Environments may be near, but in no order."""
    distances = np.array([np.linalg.norm(x - each, axis=-1).mean(1) for each in x])
    return bool(distances.sum() / (len(x) * (len(x) - 1)) > 1.5 * distances.diagonal(1).mean())


def _time_axis(blocks: dict[str, Block], shape: tuple[int, ...]) -> int:
    """The axis along which each observation leads to the following one."""
    seen = blocks["observations"]
    now, fits = seen.values.reshape(*shape, -1)[:64, :64], [False, False]
    if "next_observations" in blocks:
        after = blocks["next_observations"].values.reshape(*shape, -1)[:64, :64]
        fits = [same.all(-1).mean() > 0.5 for same in (now[1:] == after[:-1], now[:, 1:] == after[:, :-1])]
    if fits[0] == fits[1]:
        some = (now / _scale(seen.values))[..., :: 1 + now.shape[-1] // 32]
        fits = [_is_path(some), _is_path(some.swapaxes(0, 1))]
    if fits[0] == fits[1]:
        raise LogError(
            f"The arrays begin with the axes {list(shape)}, and {seen} does not show which is time. Save one row for "
            "each step, and name what tells the environments apart as 'episodes'."
        )
    return int(fits[1])


def _refuse_padding(blocks: dict[str, Block], steps: int) -> None:
    """Episodes of several lengths are stacked by filling them up, with zeros or with their last flag."""
    lasts = np.arange(steps - 1, len(blocks["actions"].values), steps)
    parts = [blocks[role].values for role in ("observations", "actions")]
    filled = [~np.any([x[lasts].any(1) for x in parts], 0)]
    filled += [np.logical_and(*(blocks[role].values[lasts - i, 0] for i in (0, 1))) for role in blocks.keys() & FLAGS]
    if np.any(filled):
        raise LogError(
            f"Trajectory {np.any(filled, 0).argmax()} of the stack ends in zeros or in a repeated flag, which looks "
            "like padding. Save only the steps that were taken, one row for each."
        )


def read_stacked(columns: Columns, roles: Mapping[str, Sequence[str]]) -> dict[str, Block]:
    """The roles' blocks. Arrays that begin with steps and environments give one environment after another."""
    scalars = [name for role in ("rewards", *FLAGS) for name in roles.get(role, ())]
    shape = _read(columns, scalars[0]).shape if scalars else ()
    if shape[2:] not in ((), (1,)) or len(shape := shape[:2]) < 2 or shape[1] < 2:
        return read_blocks(columns, roles)
    if any(_read(columns, name).shape[:2] != shape for name in (*scalars[1:], *roles.get("episodes", ()))):
        return read_blocks(columns, roles)
    if shape[0] > 1 and not roles.keys() & FLAGS and _read(columns, roles["observations"][0]).ndim < 3:
        return read_blocks(columns, roles)  # It could be one environment with several rewards.

    def rows(name: str) -> np.ndarray:
        x = _read(columns, name)
        if shape[0] == 1 and x.shape[1:] == shape[1:]:  # MATLAB stores its columns as rows.
            return x.T
        if x.shape[:2] != shape:
            raise LogError(
                f"{scalars[0]!r} has shape {list(shape)}, and one number per row was expected. For several "
                f"environments, {name!r} would begin with the same axes, and it has shape {list(x.shape)}."
            )
        return x.reshape(shape[0] * shape[1], -1)

    blocks = read_blocks({name: partial(rows, name) for name in columns}, roles)
    if shape[0] == 1:
        return blocks
    if _time_axis(blocks, shape) == 0:
        for role, (values, layout) in blocks.items():
            blocks[role] = Block(values.reshape(*shape, -1).swapaxes(0, 1).reshape(values.shape), layout)
        shape = shape[::-1]
    _refuse_padding(blocks, shape[1])
    labels, layout = blocks.get("episodes", (np.zeros((shape[0] * shape[1], 0), int), ()))
    labels = np.column_stack([np.arange(shape[0]).repeat(shape[1]), labels])
    return blocks | {"episodes": Block(labels, ((ENVIRONMENTS, 1), *layout))}


def refuse_turns(observations: Block) -> None:
    """Refuse rows that have nothing to do with their neighbours, and continue those a fixed number of rows above."""
    if len(observations.values) < 64:
        return
    x = observations.values[:, :: 1 + observations.values.shape[1] // 32]
    most, scale = min(len(x) // 8, 4096), _scale(x)
    random = np.random.default_rng(0)  # Evenly spaced rows could all be one environment's.
    rows = random.permutation(min(len(x) - 4 * most, 1 << 16))[:2048]

    def distance(others: np.ndarray) -> float:
        return np.linalg.norm((x[others] - x[rows[: len(others)]]) / scale, axis=1).mean()

    near = distance(rows + 1)
    if near <= 0.5 * distance(random.permutation(rows)):
        return
    count = 1 + int(np.argmin([distance(rows[:128] + lag) for lag in range(1, most + 1)]))
    # A cycle also comes back after a fixed number of rows, but does not move on from there.
    one, two, four = (distance(rows + steps * count) for steps in (1, 2, 4))
    if one < 0.5 * near and two > 1.1 * one and four > 1.3 * one:
        raise LogError(
            f"Each row of {observations} continues the one {count} rows above it, as when {count} environments or "
            "machines take turns. Name the columns for 'episodes' and 'order', or save arrays as [steps, "
            "environments, ...]. If each row does follow the one above it, say so with --columns order="
        )
