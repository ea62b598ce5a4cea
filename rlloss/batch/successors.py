"""What follows a row, in a form that is safe to pass through a network."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.batch.episodes import EpisodeKeys, finite_rows, per_entry, read_done, read_terminated
from rlloss.batch.missing_successors import leave_out_lost
from rlloss.batch.rows import Rows
from rlloss.batch.states import state_pairs
from rlloss.plumbing.calls import EARLIER
from rlloss.plumbing.entries import discard, fetch, map_leaves, put, scratch
from rlloss.plumbing.faults import BatchError
from rlloss.plumbing.keys import Key, under_next


def successors(
    rows: Rows, keys: Any, ended: Tensor | None, *, keep_finite: bool = False, reads: Sequence[Key] = ()
) -> TensorDictBase:
    """The ``"next"`` entries, safe to pass through a network.

    Where ``ended``, ``[*batch, *agents, 1]``, the row's own observation stands in for the next one: selecting a
    network's output afterwards would still leave NaN in its gradient. With ``keep_finite`` only a non-finite
    observation is replaced. So it is for a single agent that ends, which the others may still observe.
    Integer and boolean entries are replaced only if the network ``reads`` them: a final action mask may allow nothing.
    """
    reward = getattr(keys, "reward", "reward")
    if rows.has_transformer and keys.is_init in reads:
        raise BatchError(
            "A TransformerModule stores no state, so on the next observations it would lose each sequence's first one. "
            "Store the values and next values while acting, for an estimator without a network, or stack the history "
            "into the observation with CatFrames."
        )

    def replace(key: Key, x: Tensor) -> Tensor:
        if ended is None or key == reward or not (x.is_floating_point() or key in reads):
            return x
        gone = per_entry(rows, ended, x)
        if keep_finite or ended.ndim > len(rows.shape) + 1:
            gone = gone & ~per_entry(rows, finite_rows(x, min(x.ndim, ended.ndim - 1)).unsqueeze(-1), x)
        now = rows.get(key)
        usable = isinstance(now, Tensor) and now.shape == x.shape and now.dtype == x.dtype
        return torch.where(gone, now if usable else x.new_zeros(()), x)

    following = map_leaves(replace, rows["next"])
    if len(following.batch_size) != len(rows.shape):
        following.batch_size = rows.shape
    # A recurrent network must restart where the episode does, and TorchRL never sets this flag under "next".
    if (is_init := rows.get(keys.is_init)) is not None:
        put(following, keys.is_init, is_init)
        if any(fetch(following, key) is None for key in rows.memory):
            following.set(EARLIER, scratch(rows.batch, {keys.is_init: torch.zeros_like(is_init)}).exclude("next"))
    return following


def standard_next(rows: Rows, names: Any) -> TensorDictBase:
    """The ``"next"`` entries in the one form that TorchRL's own losses get right. ``names`` are such a loss's keys."""
    keys = EpisodeKeys(done=names.done, terminated=names.terminated)
    leave_out_lost(rows, keys, list(state_pairs(rows.batch)))
    terminated = read_terminated(rows, keys)
    following = successors(rows, keys, terminated, keep_finite=True)
    discard(following, EARLIER)
    reward = rows.column(under_next(names.reward))
    put(following, names.reward, reward)
    put(following, keys.done, read_done(rows, keys, reward))
    put(following, keys.terminated, rows.as_column(under_next(keys.terminated), terminated, reward))
    if (is_init := rows.get(under_next(keys.is_init))) is not None:
        put(following, keys.is_init, is_init)
    return following
