"""TorchRL's own losses, and others with a ``forward`` of their own, as parts of a ``Compose``."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from rlloss.batch.context import Context
from rlloss.batch.successors import standard_next
from rlloss.core.broadcasts import checked_terms
from rlloss.core.loss import Loss
from rlloss.core.reduction import TD_ERROR, Terms
from rlloss.functional.ranks import is_joint
from rlloss.plumbing.entries import MASK, fetch, mask_keys_for, scratch
from rlloss.plumbing.keys import under_next
from rlloss.plumbing.torchrl_internals import joint_means, silence_target_reminder


def adopt(loss: Any) -> None:
    """Create the state that a TorchRL loss adds on first use, so that a fresh one loads a used one's checkpoint."""
    if loss.default_value_estimator is not None:
        _ = loss.value_estimator
    if hasattr(type(loss), "target_entropy"):
        _ = loss.target_entropy
    silence_target_reminder(loss)  # The Compose moves these targets.


def terms(loss: Any, ctx: Context) -> dict[str, Tensor]:
    """Call ``loss`` on a copy of the batch, under the outermost loss's mask and reduction."""
    batch = scratch(ctx.batch)
    names = loss.tensor_keys
    is_ours = isinstance(loss, Loss)
    if (
        not is_ours
        and hasattr(names, "terminated")
        and hasattr(names, "reward")
        and ctx.get(under_next(names.reward)) is not None
    ):
        batch.set("next", standard_next(ctx, names))
    priority = getattr(names, "priority", None)
    if priority is not None:
        batch.pop(priority, None)
    for key in mask_keys_for(loss.loss_mask_key):
        batch.pop(key, None)
    settings: dict[str, Any] = {}
    mask = ctx.mask if ctx.agent_mask is None else ctx.agent_mask
    if mask is None and loss.loss_mask_key != "auto":
        settings["loss_mask_key"] = None
    elif mask is not None:
        settings["loss_mask_key"] = "auto"
        batch.set(MASK, mask).pop("shifted_valid", None)
    if hasattr(loss, "reduction"):
        settings["reduction"] = "mean" if ctx.reduction == "mean" else "none"
    if ctx.reduction != "mean":
        settings["use_prioritized_weights"] = False  # The rows come back unreduced, and are weighted with the rest.
    settings = {name: value for name, value in settings.items() if getattr(loss, name) != value}
    before = {name: getattr(loss, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(loss, name, value)
        with joint_means(loss) if is_joint() and not is_ours else nullcontext():
            output = loss(batch)
    finally:
        for name, value in before.items():
            setattr(loss, name, value)

    found = {name: x for name, x in output.items() if isinstance(x, Tensor)}
    for name, x in found.items():
        if x.ndim and x.shape[: len(ctx.shape)] != ctx.shape:
            if not name.startswith("loss"):
                found[name] = x.float().mean()
            elif x.shape[1:] == ctx.shape:
                found[name] = x.movedim(0, -1)  # An ensemble's members come first there.
    if priority is not None and (error := fetch(batch, priority)) is not None:
        found[TD_ERROR] = error
    return found


def terms_of(part: Any, ctx: Context) -> Terms:
    """The terms of any part. One with a ``forward`` of its own is called, and shares no pass with the others."""
    if isinstance(part, Loss) and type(part).forward is Loss.forward:
        return checked_terms(part, ctx)
    return terms(part, ctx)
