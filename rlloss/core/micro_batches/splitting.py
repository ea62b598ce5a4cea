"""Refuse a loss whose rows affect each other in a way that micro-batches would lose."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.modules import BatchRenorm1d

from rlloss._torch import BatchNorm
from rlloss.batch.chaining import trusting_order
from rlloss.batch.pieces import Split
from rlloss.core.loss import Loss
from rlloss.core.micro_batches.passes import in_passes
from rlloss.core.reduction import TD_ERROR, Masked, is_objective, priority
from rlloss.core.rollback import Statistics
from rlloss.core.target_updaters import is_torchrls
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
_BUFFER = "buffer "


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
        if is_torchrls(layer) and getattr(layer, "normalize_advantage", False):
            raise ValueError(
                f"{type(loss).__name__} cannot be split into micro-batches: TorchRL's normalize_advantage sees only "
                "the rows at hand. Standardise the advantages before, or use rlloss.PPOLoss."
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


def _differs(a: Tensor, b: Tensor, tolerance: float, floor: float) -> bool:
    if a.shape != b.shape:
        return True
    a, b = (widen(x).nan_to_num(0.0, 0.0, 0.0).cpu() for x in (a, b))
    return bool(a.numel() and (a - b).abs().max() > tolerance * (a.abs().max() + floor))


def _sample(batch: TensorDictBase, count: int) -> TensorDictBase | None:
    """As many rows as a piece has, or a few, with one that counts in each half. ``None`` if there are no two."""
    size, mask = min(len(batch), max(FEWEST_ROWS, len(batch) // count)), None
    if all(batch.get(key, batch).shape.numel() == batch.numel() for key in MASK_KEYS):
        mask = stored_mask(batch)
    counts = torch.ones(len(batch), dtype=torch.bool) if mask is None else mask.reshape(len(batch), -1).any(-1).cpu()
    chosen = counts.nonzero()[:size, 0]
    return map_leaves(lambda _, x: x.detach(), batch[chosen.tolist()]) if len(chosen) > 1 else None


class _Trial:
    """Calls on a few rows, which all start from the same state and draws, and leave both as they were."""

    def __init__(self, loss: Loss, forward: Callable[[], AbstractContextManager]) -> None:
        self.loss, self.forward, self.statistics = loss, forward, Statistics(loss)
        self.needs_gradients = False

    def __call__(self, split: Split, draws: Any, totals: dict[int, Tensor] | None = None) -> list[dict[str, Tensor]]:
        """Each piece's terms. The last has the statistics too."""
        try:
            with (
                torch.random.fork_rng(gpus_of(self.loss)),
                torch.set_grad_enabled(self.needs_gradients),
                alone(),
                unchecked(),
                trusting_order(),
                draws,
                self.forward(),
            ):
                found = in_passes(split, self.statistics, partial(_rows_of, self.loss), _detached, totals)[0]
                found[-1] |= {f"{_BUFFER}{i}": x.clone() for i, x in enumerate(self.statistics.tensors())}
                return found
        except RuntimeError:
            if self.needs_gradients:
                raise
            self.needs_gradients = True  # As a gradient penalty does. Others are spared the memory.
        finally:
            self.statistics.restore()
        return self(split, draws, totals)


def _detached(terms: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.detach() for name, x in terms.items()}


def _changed_by_the_split(trial: _Trial, rows: TensorDictBase) -> dict[str, Tensor]:
    """The terms that differ between a call on all ``rows`` and calls on their halves."""
    loss, draws = trial.loss, ConstantDraws()
    (whole,), pieces = trial(Split(loss, rows, 1), draws), trial(Split(loss, rows, 2), draws)
    with trial.forward():
        is_half = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    is_half = is_half or any(p.dtype in (torch.float16, torch.bfloat16) for p in loss.parameters())
    tolerance = 0.1 if is_half else 1e-2 if gpus_of(loss) else 1e-3  # A GPU may multiply in TF32.
    changed = {}
    for name, x in whole.items() if draws.complete else ():
        found = [piece[name] for piece in pieces if name in piece]
        # The floor is for the small difference of large numbers, such as a first KL, which is mostly rounding.
        if any(
            _differs(x, each, tolerance, 0.01) for each in ([torch.cat(found)] if x.ndim and len(found) > 1 else found)
        ):
            changed[name] = x
    return changed


class _WithOthers(Split):
    """All rows as one piece, with copies of the first half in place of the second. The whole batch stays as it is."""

    def rows(self, span: slice) -> TensorDictBase:
        half = len(self.batch) // 2
        # Flags decide shapes, and with other shapes the rounding would differ.
        return map_leaves(lambda _, x: x if x.dtype == torch.bool else torch.cat([x[:-half], x[:half]]), self.batch)


def _changed_by_other_rows(trial: _Trial, rows: TensorDictBase) -> dict[str, Tensor]:
    """The terms that move when other rows do, with the batch's reductions held. Equal shapes make this exact."""
    totals: dict[int, Tensor] = {}
    (before,) = trial(Split(trial.loss, rows, 1), _EvenDraws(), totals)
    try:
        (after,) = trial(_WithOthers(trial.loss, rows, 1), _EvenDraws(), totals)
    except (ValueError, RuntimeError):  # The copies need not fit their flags.
        return {}
    kept = len(rows) - len(rows) // 2
    dim = {name: slice(kept) if x.ndim and not name.startswith(_BUFFER) else ... for name, x in before.items()}
    return {name: x for name, x in before.items() if _differs(x[dim[name]], after[name][dim[name]], 1e-5, 1e-30)}


class _EvenDraws(ConstantDraws):
    """A shuffle must move the rows, or what it pairs them with would stay unseen."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = super().__torch_dispatch__(func, types, args, kwargs)
        return out.flip(0) if func.overloadpacket is torch.ops.aten.randperm else out


def check_rows_apart(
    loss: Loss, batch: TensorDictBase, count: int, forward: Callable[[], AbstractContextManager]
) -> set[str] | None:
    """Try a few rows at once, in two pieces and beside other rows. It changes nothing, and waits.

    Returns the metrics that a piece cannot give, or ``None`` if the batch has too few rows that count to tell.
    """
    if (rows := _sample(batch, count)) is None:
        return None
    trial, start = _Trial(loss, forward), f"{type(loss).__name__} cannot be split into micro-batches:"
    changed = _changed_by_the_split(trial, rows) | _changed_by_other_rows(trial, rows)
    for name, x in changed.items():
        if name.startswith(_BUFFER):
            raise ValueError(
                f"{start} a call moves a buffer by only the rows at hand. Use ctx.mean or RunningMoments for it, or "
                "leave micro_batches at 1."
            )
        if (is_objective(name) or name == TD_ERROR) and x.ndim:
            raise ValueError(
                f"{start} a row's {name!r} depends on the other rows, as with a contrast, a normalisation or attention "
                "across them. Use ctx.mean for a mean over the batch, or leave micro_batches at 1."
            )
        if is_objective(name):
            raise ValueError(
                f"{start} {name!r} is reduced or normalised over only the rows at hand. Give a number per row, use "
                "ctx.mean, or leave micro_batches at 1."
            )
    return set(changed)
