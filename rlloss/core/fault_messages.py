"""Once an update is refused, look for the term, the key and the row. This waits for the device, and changes nothing."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.batch.context import Context
from rlloss.batch.episodes import EpisodeKeys, features, read_terminated
from rlloss.core.loss import Loss
from rlloss.core.reduction import Masked, is_objective, reduce_term
from rlloss.core.rollback import trial
from rlloss.core.torchrl_parts import terms_of
from rlloss.core.validation import nonfinite
from rlloss.functional.statistics import both, select
from rlloss.plumbing.faults import ELSEWHERE, BatchError, cause_of, locate, raising_at_once
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import accepted, as_path
from rlloss.plumbing.modes import training_modes

NOT_FINITE = "The loss or its gradient is not finite."


def _where(ctx: Context, bad: Tensor) -> str | None:
    if not bad.ndim or bad.shape[: len(ctx.shape)] != ctx.shape:
        return "" if bad.any() else None
    rows = ctx.restore(features(ctx, select(bad, ctx.mask_for(bad), False)).any(-1))
    return None if not rows.any() else f" in {locate(rows)}" if rows.ndim else ""


def spoilt_entries(loss: Any, ctx: Context) -> list[str]:
    """A sentence for each entry with NaN or infinity on a row that counts, first among those that are declared."""
    keys = next((m.tensor_keys for m in walk(loss) if {"truncated", "reward"} <= set(accepted(m))), EpisodeKeys())
    terminated = None
    with suppress(KeyError):
        terminated = read_terminated(ctx, keys)
    found = {}
    for key, x in ctx.batch.items(True, True):
        if isinstance(x, Tensor) and x.is_floating_point():
            bad = nonfinite(ctx, key, terminated, getattr(keys, "reward", "reward"))
            if (where := _where(ctx, bad)) is not None:
                found[as_path(key)] = f"{key!r} holds {x[bad][0].item()}{where}."
    read = [as_path(key) for key in (*loss.in_keys, loss.tensor_keys.priority_weight)]
    return [words for path, words in found.items() if any(path[: len(x)] == x for x in read)] or list(found.values())


def _spoilt_terms(loss: Loss, ctx: Context) -> list[str]:
    terms = {name: term for name, term in terms_of(loss, ctx).items() if is_objective(name)}
    found = []
    for name, term in terms.items():
        x, mask = term if isinstance(term, Masked) else (term, None)
        if (where := _where(ctx, both(~x.isfinite(), mask))) is not None:  # type: ignore[arg-type]
            found.append(f"{name} is not finite{where}.")
    parameters = {name: p for name, p in loss.named_parameters() if p.requires_grad}
    for name, term in () if found else terms.items():
        if (objective := reduce_term(ctx, name, term, loss.priority_weight(ctx))).requires_grad:
            gradients = torch.autograd.grad(objective, [*parameters.values()], retain_graph=True, allow_unused=True)
            spoilt = [n for n, g in zip(parameters, gradients, strict=True) if g is not None and not _is_finite(g)]
            found += [f"The gradient of {name} is not finite for {spoilt[0]}."] if spoilt else []
    return found


def _is_finite(x: Tensor) -> bool:
    return bool(x.to_dense().float().norm().isfinite())


def explain(loss: Loss, batch: TensorDictBase, causes: Sequence[str], code: int) -> str:
    """The message for the flag's ``code``, from repeating the call of ``loss`` on ``batch``."""
    cause, terms, entries = cause_of(causes, code), [], []
    if code != ELSEWHERE:
        try:
            with raising_at_once(), trial(loss), training_modes():
                ctx = loss.context(batch)
                ctx.reduction = "mean"
                with suppress(RuntimeError), torch.enable_grad():  # A network may itself refuse NaN.
                    terms = _spoilt_terms(loss, ctx)
                entries = spoilt_entries(loss, ctx)
        except BatchError as error:
            return f"{error} The update changed nothing."
        except ValueError:  # So may a distribution.
            entries = spoilt_entries(loss, ctx)
    if cause != NOT_FINITE:
        return f"{cause} The update changed nothing."
    weights = [
        name for name, x in loss.state_dict().items() if isinstance(x, Tensor) and not x.is_meta and x.isnan().any()
    ]
    if entries:
        advice = "Correct the data, or leave the row out with ('collector', 'mask')."
    elif weights:
        advice = f"{weights[0]} held NaN before this update. Go back to a checkpoint."
    elif terms:
        advice = "The batch is finite, so look for a division by zero, a square root or logarithm of 0, or an overflow."
    else:
        advice = "The cause lies in this call's random draws, in a graph that the batch carries, or on another rank."
    return " ".join([*(terms or [cause]), *entries, "The update changed nothing.", advice])
