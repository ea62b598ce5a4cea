"""A thorough look at a batch's values, which waits for the device."""

from tensordict import TensorDictBase
from torch import Tensor

from rlloss.batch.chaining import unchained
from rlloss.batch.episodes import per_entry, read_done, read_terminated
from rlloss.batch.order import read_gaps
from rlloss.batch.rows import Rows
from rlloss.core.estimator import Estimator
from rlloss.functional.shapes import as_flag, pad_right
from rlloss.functional.statistics import select
from rlloss.plumbing.faults import BatchError, check_faults
from rlloss.plumbing.keys import Key, Keys, check_accepted, under_next


def nonfinite(rows: Rows, key: Key, terminated: Tensor | None, reward: Key = "reward") -> Tensor:
    """The elements at ``key`` that would spoil a loss, apart from those of masked rows."""
    x = rows[key]
    # A logit of minus infinity is how an action is forbidden.
    bad = ~x.isfinite() & ~(x.isneginf() & ("logits" in key))
    if terminated is not None and key[0] == "next" and key != under_next(reward):
        bad = bad & ~pad_right(per_entry(rows, terminated, x), x.ndim)
    return bad


def validate(
    batch: TensorDictBase, *, keys: Keys | None = None, mask_key: Key | None = "auto", ordered: bool = False
) -> None:
    """Raise a :class:`BatchError` that names the key and row of the first value that would spoil a loss.

    It looks for NaN and infinity, flags other than 0 and 1, and a ``done`` that contradicts ``terminated`` or
    ``truncated``. Masked rows and what follows a termination may hold anything. ``keys`` renames entries as for an
    estimator, and ``mask_key`` is a loss's ``loss_mask_key``. With ``ordered``, each observation must also be the
    previous row's next one, unless an episode's end or another mark comes between.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> validate(TensorDict(observation=torch.tensor([[0.0], [torch.nan]]), batch_size=[2]))
    Traceback (most recent call last):
    rlloss.plumbing.faults.BatchError: 'observation' holds nan in row [1] (1 of 2 rows), and a finite ...
    """
    check_accepted("validate", keys or {}, Estimator._AcceptedKeys.__dataclass_fields__)
    names = Estimator._AcceptedKeys(**(keys or {}))
    rows = Rows(batch, mask_key=mask_key)

    def refuse(key: Key, x: Tensor, bad: Tensor, expected: str) -> None:
        bad = rows.restore(select(bad, rows.mask_for(bad), False))
        if bad.any():
            position = tuple(bad.nonzero()[0].tolist())
            affected = int(bad.reshape(rows.shape.numel(), -1).any(-1).sum())
            raise BatchError(
                f"{key!r} holds {rows.restore(x).expand_as(bad)[position].item()} in row "
                f"{list(position[: len(rows.shape)])} ({affected} of {rows.shape.numel()} rows), and {expected} was "
                "expected. Correct the data, or leave the row out with ('collector', 'mask')."
            )

    flag_keys = [under_next(key) for key in (names.done, names.terminated, names.truncated)]
    flags = {key: rows.as_column(key, rows[key]) for key in flag_keys if rows.get(key) is not None}
    for key, x in flags.items():
        refuse(key, x, (x != 0) & (x != 1), "0 or 1")
    terminated = read_terminated(rows, names) if flags else None
    done = flags.get(flag_keys[0])
    if done is not None and all(x.shape == done.shape for x in flags.values()):
        causes = sum((as_flag(flags[key]) for key in flag_keys[1:] if key in flags), done.new_zeros(()).long()) > 0
        wrong = causes != as_flag(done) if len(flags) == 3 else causes & ~as_flag(done)
        if (steps := rows.get(names.steps_to_next_obs)) is not None:
            # An n-step row may carry the ending of its last step.
            wrong = wrong & (rows.as_column(names.steps_to_next_obs, steps, wrong) == 1)
        refuse(flag_keys[0], done, wrong, "'terminated or truncated'")

    for key in list(rows.batch.keys(True, True)):
        if isinstance(x := rows[key], Tensor) and x.is_floating_point():
            refuse(key, x, nonfinite(rows, key, terminated, names.reward), "a finite number")

    if ordered:
        done = read_done(rows, names)
        if (breaks := unchained(rows, names, done | read_gaps(rows, names, done), done)) is not None:
            rows.refuse(
                breaks.roll(1, -1),
                "An observation is not the previous row's next one, and nothing marks a break there. An estimator "
                f"would cut its return at that row; to say that this is meant, add {names.traj_ids!r}.",
            )
        check_faults()
