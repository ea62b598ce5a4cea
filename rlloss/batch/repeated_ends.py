"""``rollout(break_when_all_done=True)`` fills a finished environment's rows with its last, and writes no mask."""

from tensordict import TensorDictBase
from torch import Tensor

from rlloss.batch.episodes import features
from rlloss.batch.rows import Rows
from rlloss.batch.states import state_pairs
from rlloss.functional.shapes import as_flag
from rlloss.plumbing.entries import dim_names
from rlloss.plumbing.faults import can_read, refuse_if


def check_no_end_repeats(rows: Rows) -> None:
    """Refuse an unmasked batch in which each sequence holds one episode, and then only copies of its last row."""
    if rows.mask is not None or len(rows.shape) < 2 or rows.shape[-1] < 3 or "time" not in dim_names(rows.batch):
        return
    if not isinstance(rows.get("next"), TensorDictBase) or not isinstance(done := rows.get(("next", "done")), Tensor):
        return
    done = features(rows, as_flag(done)).all(-1)
    after_end = done[..., :-1]
    # An episode of one step in each sequence could be a bandit's.
    suspect = (after_end[..., 1:] & ~after_end[..., :-1]).any() & (done[..., 1:] | ~after_end).all()
    if (can_read(suspect) and not suspect) or not (pairs := state_pairs(rows.batch)):
        return
    for x in (features(rows, x) for pair in pairs.values() for x in pair if x.device == done.device):
        suspect = suspect & ((x[..., 1:, :] == x[..., :-1, :]).all(-1) | ~after_end).all()
    refuse_if(
        suspect,
        "After each episode's end the batch repeats its last row, as rollout(break_when_all_done=True) does, and those "
        "copies would count. With done = batch['next', 'done'].squeeze(-1), leave them out by "
        "batch['collector', 'mask'] = done.cumsum(-1) == done.",
    )
