"""Where the states themselves show that a row does not continue the one before."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlloss.batch.episodes import features, per_entry
from rlloss.batch.mismatches import check_same_scale
from rlloss.batch.rows import Rows
from rlloss.batch.states import occurs_in, signature, state_pairs
from rlloss.functional.shapes import pad_right
from rlloss.plumbing.entries import dim_names
from rlloss.plumbing.faults import can_read, refuse_if
from rlloss.plumbing.keys import Key, as_path

Pairs = dict[Key, tuple[Tensor, Tensor]]


class _Thread(threading.local):
    trusts_order = False


_thread = _Thread()


@contextmanager
def trusting_order() -> Iterator[None]:
    """A block in which only the marks say where sequences break, for checks that move a batch's states on purpose."""
    outer, _thread.trusts_order = _thread.trusts_order, True
    try:
        yield
    finally:
        _thread.trusts_order = outer


def is_marked(rows: Rows, keys: Any) -> bool:
    """Whether the batch says anything of its order."""
    return "time" in dim_names(rows.batch) or any(rows.get(mark) is not None for mark in (keys.traj_ids, keys.index))


def _apart(rows: Rows, now: Tensor, after: Tensor, cuts: Tensor) -> Tensor:
    """Whether each row's next state is not the following row's, beyond rounding and apart from agents that end."""
    before, following = features(rows, after)[..., :-1, :], features(rows, now)[..., 1:, :]
    if now.is_floating_point() and after.is_floating_point():
        # An encoder rounds otherwise at another position, by an amount that follows each feature's size.
        precision = max(2 * torch.finfo(now.dtype).eps, 2 * torch.finfo(after.dtype).eps, 2e-6)
        size = following.nan_to_num(0.0, 0.0, 0.0).abs().flatten(0, -2).amax(0)
        differs = (before - following).abs() > precision * size
    else:
        differs = before != following
    if cuts.ndim > len(rows.shape) + 1:
        differs = differs & ~features(rows, per_entry(rows, cuts, now).expand_as(now))[..., :-1, :]
    return differs.any(-1)


def _all_chain(rows: Rows, pairs: Pairs, joined: Tensor) -> bool:
    """The usual case, in one exact pass."""
    for pair in pairs.values():
        now, after = (features(rows, x if x.dtype != torch.bfloat16 else x.float()).numpy() for x in pair)
        differs = after[..., :-1, :] != now[..., 1:, :]
        differs[~joined.numpy()] = False
        if differs.any():
            return False
    return True


def _steps_along(now: Tensor, after: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """How many states lead on to another along ``dim``, and how many do not lead to the next. Features are last."""
    count = now.shape[dim] - 1
    chains = (after.narrow(dim, 0, count) == now.narrow(dim, 1, count)).all(-1)
    moves = (now.narrow(dim, 0, count) != now.narrow(dim, 1, count)).any(-1)
    return (chains & moves).sum(), (~chains).sum()


def _check_where_time_is(rows: Rows, pairs: Pairs, cuts: Tensor, dims: Iterable[int]) -> None:
    """Refuse states that follow on along one of ``dims``, and not along the dimension that counts as time."""
    rank = len(rows.shape)
    for dim in dims:
        shape = cuts.shape[: max(rank, dim + 1)]
        for key, pair in pairs.items() if shape[dim] > 1 else ():
            if pair[0].shape[: len(shape)] != shape:
                continue
            now, after = (x.reshape(*shape, -1) for x in pair)
            steps, breaks = _steps_along(now, after, dim)
            advice = f"Set the batch_size to {list(shape)}" if dim == rank else "Name that dimension 'time'"
            refuse_if(
                steps > breaks + _steps_along(now, after, rank - 1)[0],
                f"{key!r} has shape {list(pair[0].shape)} and steps through time along dimension {dim}, while time is "
                f"taken to be the last dimension of the batch_size, {list(rows.shape)}. {advice}.",
            )


def _is_shuffled(rows: Rows, keys: Any, pairs: Pairs, ends: Tensor, apart: Tensor) -> Tensor:
    """A mark of order survives a shuffle. The rows then keep changing trajectory, or lead to rows elsewhere."""
    shuffled = torch.zeros((), dtype=torch.bool, device=apart.device)
    if (ids := rows.get(keys.traj_ids)) is not None:
        ids = features(rows, ids)[..., 0]
        changes = ((ids.diff() != 0) & ~ends).sum()
        returns = changes > (ids.sort().values.diff() != 0).sum()
        shuffled = changes * torch.where(returns, 8, 2) > ends.numel()
    for pair in pairs.values():
        if pair[0].dtype in (torch.float32, torch.float64):
            # Whole numbers, as in a grid or a one-hot vector, meet by chance.
            now, after = (signature(features(rows, x).flatten(0, -2).frac().abs()) for x in pair)
            elsewhere = (occurs_in(after, now) & (after != now) & (after != 0)).reshape(rows.shape)[..., :-1] & apart
            shuffled = shuffled | (2 * elsewhere.sum() > (~apart).sum())
    return shuffled


class _Witness(NamedTuple):
    """What one entry says of each pair of rows that no mark separates."""

    apart: Tensor
    #: It chains, and to another value.
    advances: Tensor
    #: It goes up by 1 in each row, as a step count does, which no noise would leave so.
    counts: Tensor
    #: It is the same before and after each row, as a goal is.
    rests: Tensor
    #: It holds fractions, which do not meet by chance.
    is_fine: Tensor


def _witness(
    rows: Rows, key: Key, pair: tuple[Tensor, Tensor], cuts: Tensor, joined: Tensor, is_read: bool
) -> _Witness:
    apart, (now, after) = _apart(rows, *pair, cuts) & joined, (features(rows, x) for x in pair)
    if key in rows.memory:  # A pass over whole sequences writes zeros in place of the states between their ends.
        apart = apart & (after[..., :-1, :] != 0).any(-1)
    rests = (after == now).all()
    if not is_read:  # Such as exploration noise that is held for some steps. A new goal would change the values.
        apart = apart & ~rests
    advances = joined & ~apart & (now[..., :-1, :] != now[..., 1:, :]).any(-1)
    never = joined.new_zeros(())
    is_whole = not now.is_floating_point() and now.dtype not in (torch.bool, torch.uint8)
    counts = ((after - now == 1).all(-1)[..., :-1] | ~joined).all() if is_whole else never
    is_fine = (now.frac() != 0).any() if now.is_floating_point() else never
    return _Witness(apart, advances, counts, rests, is_fine)


def unchained(
    rows: Rows,
    keys: Any,
    cuts: Tensor,
    done: Tensor | None = None,
    *,
    strict: bool = True,
    reads: Callable[[], Sequence[Key]] | None = None,
) -> Tensor | None:
    """The rows that the following one does not continue although ``cuts`` has no cut there, ``[*batch]``.

    If most rows chain, these are the others. If not, a mark of order is trusted, as for noisy or made-up states.
    Without one the batch is refused if ``strict``, and otherwise cut wherever it does not chain. ``reads`` gives the
    entries that the values depend on, if they are known.
    """
    pairs = {key: pair for key, pair in state_pairs(rows.batch).items() if pair[0].device == cuts.device}
    if not pairs or not cuts.numel() or _thread.trusts_order:
        return None
    rank, joined = len(rows.shape), ~features(rows, cuts)[..., :-1, :].all(-1)
    is_clean = can_read(joined) and _all_chain(rows, pairs, joined)
    if strict:
        others = range(0 if "time" in dim_names(rows.batch) or (is_clean and joined.any()) else rank - 1)
        _check_where_time_is(rows, pairs, cuts, [*others, *([rank] if cuts.ndim > rank + 1 else [])])
    if is_clean or not joined.numel():
        return None

    for key, pair in pairs.items() if strict else ():
        check_same_scale(key, features(rows, pair[0]), features(rows, pair[1]), joined)
    read = [()] if reads is None else [as_path(key) for key in reads()]
    is_read = {key: any(as_path(key)[: len(path)] == path for path in read) for key in pairs}
    every = [_witness(rows, key, pair, cuts, joined, is_read[key]) for key, pair in pairs.items()]
    seen = _Witness(*(torch.stack(x) for x in zip(*every, strict=True)))

    def among(chosen: Tensor, x: Tensor) -> Tensor:
        return (x & pad_right(chosen, x.ndim)).any(0)

    breaks, anywhere = seen.apart.flatten(1).sum(1), seen.apart.any(0)
    mostly = (2 * breaks < joined.sum()) | (breaks == 0)
    # One entry that moves and chains proves the order, whatever noise another holds. A constant one proves nothing.
    proves = seen.advances.flatten(1).sum(1) > 3 * breaks
    miscounted, doubts = among(seen.counts, seen.apart), among(mostly, seen.apart)
    # Rollouts seldom meet at consecutive counts, so more breaks than the count's own are noise.
    is_noise = (seen.counts & proves).any() & ((doubts & ~miscounted).sum() > miscounted.sum() + 1)
    vouched = among(proves & seen.is_fine, seen.advances) | is_noise
    sure = miscounted | among(mostly & seen.rests, seen.apart) | (doubts & ~vouched)

    doubted = ~mostly.all() & ~proves.any()
    if is_marked(rows, keys):
        ends = ~joined if done is None else features(rows, done)[..., :-1, :].any(-1)
        doubted = doubted & ((seen.counts & ~mostly).any() | _is_shuffled(rows, keys, pairs, ends, anywhere))
    elif strict:
        rows.refuse(
            pad(anywhere & doubted, (1, 0)),
            f"In most rows {' or '.join(map(repr, pairs))} is not the previous row's next one, so a return would join "
            "unrelated rows. Keep the rows in time order, with time last in the batch_size, or sample them from a "
            "TensorDictReplayBuffer. If they are in order, and noisy or made up, name that dimension 'time' or add "
            f"{keys.traj_ids!r}.",
        )
    return pad(torch.where(doubted, anywhere, sure), (0, 1))
