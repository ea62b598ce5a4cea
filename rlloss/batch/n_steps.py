"""Rows that span several steps, as TorchRL's ``MultiStep`` and ``MultiStepTransform`` write them."""

from typing import Any

import torch
from torch import Tensor

from rlloss.batch.episodes import features, read_terminated, stored_terminated
from rlloss.batch.rows import Rows
from rlloss.batch.states import occurs_in, signature, state_pairs
from rlloss.functional.statistics import select


def _check_flags_moved(rows: Rows, keys: Any, steps: Tensor) -> None:
    """A row that ends on the very step at which another terminates, and does not itself, has lost its flag."""
    pairs = list(state_pairs(rows.batch).values())
    if not pairs:
        return
    steps = features(rows, steps)[..., 0].long()
    now, after = (signature(torch.cat([features(rows, x).float() for x in side], -1)) for side in zip(*pairs))  # noqa: B905
    ended, stored = (features(rows, read(rows, keys, None)).all(-1) for read in (read_terminated, stored_terminated))
    ends = select(ended, rows.mask, False)
    if isinstance(index := rows.get(keys.index), Tensor):
        after = after + (features(rows, index)[..., 0].long() + steps) * 1_000_003
    else:  # A state in which other rows start is not known to be terminal.
        ends = ends & ~occurs_in(after.flatten(), now.flatten()).view_as(ends)
    lost = occurs_in(after.flatten(), after.masked_fill(~ends, -1).flatten()).view_as(ends) & ~ended & (steps > 1)
    rows.refuse(
        lost & ~(stored & (steps > 1)).any(),
        f"Rows that span several steps ({keys.steps_to_next_obs!r}) end in a terminal state without saying so, and "
        "would bootstrap past their episode's end. MultiStep and MultiStepTransform leave the flags behind: give them "
        "done_keys=['done'].",
    )


def discount(rows: Rows, keys: Any, gamma: Tensor, like: Tensor) -> Tensor:
    """``gamma`` to the power of each row's number of steps, shaped as ``like``."""
    steps = rows[keys.steps_to_next_obs]
    if rows.shape and steps.numel():
        _check_flags_moved(rows, keys, steps)
    if (stored := rows.get("gamma")) is not None and stored.numel() == steps.numel():
        slack = max(1e-5, torch.finfo(stored.dtype).eps) if stored.is_floating_point() else 0.0
        rows.refuse(
            (stored.reshape(steps.shape) - gamma ** steps.to(gamma.dtype)).abs() > slack,
            "The batch's 'gamma' shows that its n-step rewards were summed with another discount than the estimator's "
            "gamma. Give both the same one, or drop that entry if they are meant to differ.",
        )
    return gamma ** rows.as_column(keys.steps_to_next_obs, steps, like).to(gamma.dtype)
