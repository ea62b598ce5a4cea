"""Refuse a loss whose rows affect each other in a way that micro-batches would lose."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.modules import BatchRenorm1d

from rlloss._torch import BatchNorm
from rlloss.batch.pieces import Split
from rlloss.core.loss import Loss
from rlloss.core.micro_batches.passes import in_passes
from rlloss.core.reduction import TD_ERROR, Masked, is_objective, priority
from rlloss.core.rollback import Statistics
from rlloss.core.torchrl_parts import terms_of
from rlloss.functional.ranks import alone
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import both, select
from rlloss.plumbing.constant_draws import ConstantDraws
from rlloss.plumbing.devices import gpus_of
from rlloss.plumbing.entries import MASK_KEYS, map_leaves, stored_mask
from rlloss.plumbing.faults import unchecked
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.modes import training_modes
from rlloss.plumbing.torchrl_internals import networks_of

_BATCH_NORMS = (BatchNorm, BatchRenorm1d)
FEWEST_ROWS = 4


def check_count_and_layers(loss: Loss, batch: TensorDictBase, count: int) -> tuple[Any, ...]:
    """What is known without a call. Returns the modes and switches on which :func:`check_rows_apart` depends."""
    if not batch.ndim or len(batch) < count:
        raise ValueError(f"micro_batches is {count}, and a batch of size {list(batch.shape)} has too few rows for it.")
    modules = [x for module in walk(loss) for x in (module, *(y for n in networks_of(module) for y in walk(n)))]
    for layer in modules:
        if isinstance(layer, _BATCH_NORMS) and (layer.training or layer.running_mean is None):
            raise ValueError(
                f"{type(loss).__name__} cannot be split into micro-batches: {type(layer).__name__} takes its "
                "statistics from all rows. Put it in evaluation mode, use LayerNorm, or leave micro_batches at 1."
            )
    return batch.ndim, *((type(x), x.training, *vars(x).get("_nonzero", {}).values()) for x in modules)


def _rows_of(loss: Loss, batch: TensorDictBase) -> dict[str, Tensor]:
    """Each term for each row, unless it is a scalar."""
    with training_modes(loss.deterministic_sampling_mode):
        ctx, found = loss.context(batch), {}
        for name, term in terms_of(loss, ctx).items():
            x, mask = term if isinstance(term, Masked) else (term, None)
            if name == TD_ERROR:
                found[name] = ctx.restore(priority(ctx, x))
            else:
                found[name] = ctx.restore(select(x, both(ctx.mask_for(x), mask))) if x.ndim else x
    return found


def _differs(whole: Tensor, split: Tensor, tolerance: float) -> bool:
    if whole.shape != split.shape:
        return True
    whole, split = (widen(x).nan_to_num(0.0, 0.0, 0.0).cpu() for x in (whole, split))
    # A term that is the small difference of large numbers, as a KL is at first, is mostly rounding.
    return bool(whole.numel() and (whole - split).abs().max() > tolerance * (whole.abs().max() + 0.01))


def _sample(batch: TensorDictBase, count: int) -> TensorDictBase:
    """As many rows as a piece has, or a few. They start at one that counts."""
    size, mask = max(FEWEST_ROWS, len(batch) // count), None
    if all(batch.get(key, batch).shape.numel() == batch.numel() for key in MASK_KEYS):
        mask = stored_mask(batch)
    first = 0 if mask is None else int(mask.reshape(len(batch), -1).any(-1).int().argmax())
    first = max(0, min(first, len(batch) - size))
    return map_leaves(lambda _, x: x.detach(), batch[first : first + size])


def check_rows_apart(
    loss: Loss, batch: TensorDictBase, count: int, forward: Callable[[], AbstractContextManager]
) -> set[str]:
    """Compare the terms of a few rows, computed at once and in two pieces. It changes nothing, and waits.

    Returns the metrics that differ.
    """
    rows, statistics, draws = _sample(batch, count), Statistics(loss), ConstantDraws()

    @contextmanager
    def trial() -> Iterator[None]:
        try:
            with torch.random.fork_rng(gpus_of(loss)), torch.no_grad(), alone(), unchecked(), draws:
                yield
        finally:
            statistics.restore()

    def run(pieces: int) -> tuple[list[dict[str, Tensor]], list[Tensor], bool]:
        with trial(), forward():
            is_half = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
            found = in_passes(Split(loss, rows, pieces), statistics, lambda piece: _rows_of(loss, piece), dict)[0]
            return found, [x.clone() for x in statistics.tensors()], is_half

    ((whole,), state, is_half), (pieces, split_state, _) = run(1), run(2)
    is_half = is_half or any(p.dtype in (torch.float16, torch.bfloat16) for p in loss.parameters())
    tolerance = 0.1 if is_half else 1e-3 if not gpus_of(loss) else 1e-2  # A GPU may multiply in TF32.
    start = f"{type(loss).__name__} cannot be split into micro-batches:"
    metrics = set()
    for name, x in whole.items() if draws.complete else ():
        found = [piece[name] for piece in pieces]
        if not any(_differs(x, each, tolerance) for each in ([torch.cat(found)] if x.ndim else found)):
            continue
        if not is_objective(name) and name != TD_ERROR:
            metrics.add(name)
        elif x.ndim:
            raise ValueError(
                f"{start} a row's {name!r} depends on the other rows, as with a contrast, a normalisation or attention "
                "across them. Use ctx.mean for a mean over the batch, or leave micro_batches at 1."
            )
        else:
            raise ValueError(
                f"{start} {name!r} is reduced over only the rows at hand. Give a number per row, or use ctx.mean."
            )
    if draws.complete and any(_differs(*pair, tolerance) for pair in zip(state, split_state, strict=True)):
        raise ValueError(
            f"{start} a call moves a buffer by only the rows at hand. Use ctx.mean or RunningMoments for it, or leave "
            "micro_batches at 1."
        )
    return metrics
