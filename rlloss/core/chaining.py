"""Where the states themselves show that a row does not continue the one before."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlloss.core.episodes import features, per_entry
from rlloss.core.rows import Rows
from rlloss.core.states import occurs_in, signature, state_pairs
from rlloss.plumbing.entries import dim_names
from rlloss.plumbing.faults import can_read, refuse_if
from rlloss.plumbing.keys import Key

Pairs = dict[Key, tuple[Tensor, Tensor]]


class _Thread(threading.local):
    trusts_order = False


_thread = _Thread()


@contextmanager
def trusting_order() -> Iterator[None]:
    """A block in which only the marks say where rows part, for checks that move a batch's states on purpose."""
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


def _check_time_is_in_the_batch(rows: Rows, pairs: Pairs, cuts: Tensor) -> None:
    """What would be read as agents is time if the states follow on along it, and not along the rows."""
    dim, count = len(rows.shape), cuts.shape[len(rows.shape)]
    for key, pair in pairs.items():
        if count < 2 or pair[0].shape[dim : dim + 1] != (count,):
            continue
        now, after = (x.reshape(*rows.shape, count, -1) for x in pair)
        chains = (after[..., :-1, :] == now[..., 1:, :]).all(-1)
        steps = (chains & (now[..., :-1, :] != now[..., 1:, :]).any(-1)).sum()
        along_rows = (after[..., :-1, :, :] == now[..., 1:, :, :]).all(-1).sum()
        refuse_if(
            steps > (~chains).sum() + along_rows,
            f"{key!r} has shape {list(pair[0].shape)} and steps through time along dimension {dim}, which the "
            f"batch_size {list(rows.shape)} leaves out, so its steps would count as agents. Set the batch_size to "
            f"{[*rows.shape, count]}.",
        )


def _is_shuffled(rows: Rows, keys: Any, pairs: Pairs, ends: Tensor, apart: Tensor) -> Tensor:
    """A mark of order survives a shuffle. The rows then change trajectory all the time, or lead to rows elsewhere."""
    shuffled = torch.zeros((), dtype=torch.bool, device=apart.device)
    if (ids := rows.get(keys.traj_ids)) is not None:
        changes = (features(rows, ids).diff(dim=-2) != 0).any(-1) & ~ends
        shuffled = 2 * changes.sum() > changes.numel()
    for pair in pairs.values():
        if pair[0].dtype in (torch.float32, torch.float64):
            # Whole numbers, as in a grid or a one-hot vector, meet by chance.
            now, after = (signature(features(rows, x).flatten(0, -2).frac().abs()) for x in pair)
            elsewhere = (occurs_in(after, now) & (after != now) & (after != 0)).reshape(rows.shape)[..., :-1]
            shuffled = shuffled | (2 * (elsewhere & apart).sum() > (~apart).sum()) & (elsewhere & apart).any()
    return shuffled


def unchained(rows: Rows, keys: Any, cuts: Tensor, done: Tensor | None = None, *, strict: bool = True) -> Tensor | None:
    """The rows that the following one does not continue although ``cuts`` has no cut there, ``[*batch]``.

    If most rows chain, these are the others. If not, a mark of order is trusted, as for noisy or made-up states.
    Without one the batch is refused if ``strict``, and otherwise cut wherever it does not chain.
    """
    pairs = {key: pair for key, pair in state_pairs(rows.batch).items() if pair[0].device == cuts.device}
    if not pairs or not cuts.numel() or _thread.trusts_order:
        return None
    if strict and cuts.ndim > len(rows.shape) + 1:
        _check_time_is_in_the_batch(rows, pairs, cuts)
    joined = ~features(rows, cuts)[..., :-1, :].all(-1)
    if not joined.numel() or (can_read(joined) and _all_chain(rows, pairs, joined)):
        return None
    sure = anywhere = torch.zeros_like(joined)
    proven = doubted = torch.zeros((), dtype=torch.bool, device=joined.device)
    for key, (now, after) in pairs.items():
        apart = _apart(rows, now, after, cuts) & joined
        if key in rows.memory:  # A pass over whole sequences writes zeros in place of the states between their ends.
            apart = apart & (features(rows, after)[..., :-1, :] != 0).any(-1)
        moves = (features(rows, now)[..., :-1, :] != features(rows, now)[..., 1:, :]).any(-1)
        breaks = apart.sum()
        mostly = (2 * breaks < joined.sum()) | (breaks == 0)
        # One entry that moves and chains proves the order, whatever noise another holds. A constant one proves nothing.
        proven = proven | ((joined & ~apart & moves).sum() > 3 * breaks)
        sure, anywhere, doubted = sure | (apart & mostly), anywhere | apart, doubted | ~mostly
    doubted = doubted & ~proven
    if is_marked(rows, keys):
        ends = ~joined if done is None else features(rows, done)[..., :-1, :].any(-1)
        doubted = doubted & _is_shuffled(rows, keys, pairs, ends, anywhere)
    elif strict:
        rows.refuse(
            pad(anywhere & doubted, (1, 0)),
            f"In most rows {' or '.join(map(repr, pairs))} is not the previous row's next one, so a return would join "
            "unrelated rows. Keep the rows in time order, with time last in the batch_size, or sample them from a "
            "TensorDictReplayBuffer. If they are in order, and noisy or made up, name that dimension 'time' or add "
            f"{keys.traj_ids!r}.",
        )
    return pad(torch.where(doubted, anywhere, sure), (0, 1))
