"""The checks that rows count as they should: padding, what follows a termination, reductions and episode ends."""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlloss.core.loss import Loss
from rlloss.core.reduction import Masked
from rlloss.functional.shapes import as_flag, pad_right
from rlloss.functional.statistics import both, count
from rlloss.plumbing.constant_draws import ConstantDraws
from rlloss.plumbing.entries import fetch, scratch
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, under_next
from rlloss.testing.entries import Roles, time_dim
from rlloss.testing.keys import keys_by_name, mask_keys
from rlloss.testing.probe import Probe, Result, blaming, cloned, failure, mismatch, require_same
from rlloss.testing.report import need
from rlloss.testing.routes import check_finite


def _device(batch: TensorDictBase) -> torch.device:
    return next(x.device for x in batch.values(True, True) if isinstance(x, Tensor))


def padded(batch: TensorDictBase, masks: list[Key], fill: float) -> TensorDictBase:
    """``batch`` with two more time steps and one more of every other dimension, masked and holding ``fill``."""
    shape = [size + 1 + (dim == time_dim(batch)) for dim, size in enumerate(batch.shape)]
    batch = scratch(batch)
    if fetch(batch, masks[0]) is None:
        batch.set(masks[0], torch.ones(batch.shape, dtype=torch.bool, device=_device(batch)))

    result = TensorDict({}, shape, names=batch._maybe_names())
    for key, x in batch.items(True, True):
        if isinstance(x, Tensor):
            filler = 0 if key in masks else fill if x.is_floating_point() else 99 * math.isnan(fill)
            grown = x.new_full((*shape, *x.shape[batch.ndim :]), filler)
            grown[tuple(map(slice, batch.shape))] = x
            result.set(key, grown)
    return result


def run_steadily(probe: Probe, batch: TensorDictBase) -> Result | None:
    """A call without batch statistics and with constant draws, both of which depend on a batch's size.

    ``None`` if the draws could not be made constant.
    """
    norms = [m for m in walk(probe.module) if hasattr(m, "running_mean") and m.training]
    try:
        for norm in norms:
            norm.eval()
        probe.rewind()
        with ConstantDraws() as draws:
            outputs = probe.evaluate(cloned(batch))
        return probe.result(outputs) if draws.complete else None
    finally:
        for norm in norms:
            norm.train()


def check_mask(probe: Probe) -> None:
    masks = mask_keys(probe.module)
    need(masks and probe.batch.ndim, "it reads no mask")
    zeros, spoilt = padded(probe.batch, masks, 0.0), padded(probe.batch, masks, math.nan)
    when = "With NaN instead of zeros in masked padding"
    cause = "multiplying by the mask (0 * NaN is NaN), or a batch read past ctx, which replaces masked rows."
    with blaming(when, cause):
        require_same(probe.run(zeros), probe.run(spoilt), when, cause)

    plain, found = run_steadily(probe, probe.batch), run_steadily(probe, spoilt)
    if plain is None or found is None:
        return
    for name, x in found.outputs.items():
        if x.shape[: spoilt.ndim] == spoilt.shape and x.shape != plain.outputs.get(name, x).shape:
            found.outputs[name] = x[tuple(map(slice, probe.batch.shape))]
    cause = (
        "an ignored mask: a plain mean(), std() or max() over the batch instead of ctx.mean or a per-row term, "
        "statistics updated without ctx.mask, or [B] against [B, 1] broadcast to [B, B]."
    )
    require_same(plain, found, "With masked padding added", cause)


def flag_keys(probe: Probe, name: str) -> list[Key]:
    return Roles(probe.module, probe.batch).after(name)


def _with_ending(probe: Probe, step: int) -> TensorDictBase:
    """The batch, with every episode terminating at ``step`` too."""
    batch = cloned(probe.batch)
    where = (*[slice(None)] * time_dim(batch), step)
    for name, value in (("truncated", 0), ("terminated", 1), ("done", 1)):
        for key in flag_keys(probe, name):
            batch[key][where] = value
    return batch


def reads_final_observation(module: nn.Module) -> bool:
    return any(getattr(part, "reads_final_observation", False) is True for part in walk(module))


def check_terminal(probe: Probe, fill: float = math.nan) -> None:
    flags = flag_keys(probe, "terminated")
    need(flags and probe.batch.ndim, "the batch has no ('next', 'terminated')")
    clean = _with_ending(probe, -1)
    ended = as_flag(clean[flags[0]]).reshape(*clean.shape, -1).all(-1)
    named = keys_by_name(probe.module)
    # What arrives with the last step still counts. Only the state that follows it, and its value, do not.
    arrives = ("reward", "continuation", "done", "terminated", "truncated")
    counted = {key for name in arrives for key in (name, *named[name])}
    spoilt = scratch(clean)
    for key, x in clean["next"].items(True, True):
        is_state = fetch(clean, key) is not None or key in ("observation", *named["observation"], *named["value"])
        if isinstance(x, Tensor) and x.is_floating_point() and is_state and key not in counted:
            spoilt.set(under_next(key), torch.where(pad_right(ended, x.ndim), fill, x))
    when = "With NaN as the next observation of terminated rows"
    cause = (
        "multiplying by (1 - terminated), or a select after the network instead of before it. Take targets from an "
        "estimator; a term that learns from the next observation uses ctx.following, and its class sets "
        "reads_final_observation = True."
    )
    with blaming(when, cause):
        if reads_final_observation(probe.module):
            check_finite(probe, spoilt, " with NaN as the next observation of terminated rows")
        else:
            require_same(probe.run(clean), probe.run(spoilt), when, cause)


def _rows_counted(probe: Probe, batch: TensorDictBase, name: str) -> Any:
    """How many rows the mean of an objective is over, which a ``Masked`` term makes fewer."""
    if not isinstance(probe.module, Loss):
        return batch.shape.numel()
    probe.rewind()
    ctx = probe.module.context(batch)
    term = probe.module.terms(ctx).get(name)
    if not isinstance(term, Masked):
        return ctx.shape.numel() if ctx.mask is None else ctx.mask.sum()
    return count(term.value, both(ctx.mask, term.mask)) * ctx.shape.numel() / term.value.numel()


def check_reduction(probe: Probe) -> None:
    loss, found = probe.module, {}
    batch = probe.batch.exclude(*keys_by_name(loss)["priority_weight"])
    cause = "a term that reduces over the batch by itself, or a forward() that does not follow self.reduction."
    before = loss.reduction
    try:
        for reduction in ("mean", "sum", "none"):
            loss.reduction = reduction
            with blaming(f"With reduction={reduction!r}", cause):
                try:
                    found[reduction] = {name: x.detach() for name, x in probe.call(batch).items()}
                except ValueError as error:
                    if reduction != "mean" and "reduction=" in str(error):
                        return  # A clear refusal is what a term from ctx.mean owes.
                    raise
        for name in probe.objectives(found["mean"]):
            mean, total, rows = (found[reduction][name] for reduction in ("mean", "sum", "none"))
            if rows.shape[: batch.ndim] != batch.shape:
                problem = f"has shape {list(rows.shape)}, and the batch {list(batch.shape)}"
                raise failure(f"With reduction='none', {name} {problem}.", cause)
            counted = float(_rows_counted(probe, batch, name)) * rows.numel() / batch.shape.numel()
            size = float(rows.abs().sum()) + 1e-30
            for reduction, x, divisor in (("sum", total, 1), ("mean", mean, counted or 1)):
                if wrong := mismatch(rows.sum() / divisor, x, size / divisor):
                    raise failure(f"The reductions disagree: with {reduction!r}, {name} {wrong}.", cause)
    finally:
        loss.reduction = before


def check_episodes(probe: Probe) -> None:
    rewards, batch = flag_keys(probe, "reward"), probe.batch
    runs_on = any(getattr(part, "episodic", True) is False for part in walk(probe.module))
    need(not runs_on, "its returns run on across episodes")
    need(batch.ndim and batch.shape[time_dim(batch)] > 1, "the batch has only one step")
    need(flag_keys(probe, "terminated"), "the batch has no ('next', 'terminated')")
    dim = time_dim(batch)
    step = (batch.shape[dim] - 1) // 2
    targets = []
    for bonus in (0, 100):
        changed = _with_ending(probe, step)
        for key in rewards:
            changed[key].narrow(dim, step + 1, batch.shape[dim] - step - 1).add_(bonus)
        probe.rewind()
        targets.append(probe.module.value_estimate(changed).detach().narrow(dim, 0, step + 1))
    if problem := mismatch(targets[0], targets[1]):
        raise failure(
            f"A reward crosses the end of an episode: with other rewards in the next one, a target {problem}.",
            "a recursion that is not cut by done, or where Estimator.cuts says, or a flag from another row.",
        )
