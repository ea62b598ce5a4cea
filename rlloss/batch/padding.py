"""What masked rows hold while the networks run.

Networks that take each row alone get a copy of a valid row, so that padding may hold anything. One that may look along
time needs its masked rows, such as a prompt or a burn-in, and only what no network could take is replaced.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.batch.states import state_pairs
from rlloss.functional.shapes import pad_right
from rlloss.plumbing.devices import moved
from rlloss.plumbing.entries import map_leaves
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, accepted, as_path
from rlloss.plumbing.torchrl_internals import declared_in_keys, networks_of

_LIBRARIES = ("torch.nn.", "torchrl.", "tensordict.", "rlloss.")
_OVER_TIME = ("RNN", "LSTM", "GRU", "Attention", "Transformer", "Conv1d", "Pool1d")
# By their default names: what only the terms read, and what tells trajectories apart.
_SCORED = ("action", "action_log_prob", "advantage", "value_target", "state_value", "reward", "priority_weight")
_MARKS = ("traj_ids", "index")
# How many times the largest valid number a masked one may be: before a row that counts, and after the last.
_BEFORE, _AFTER = 1e6, 1e2


class SequenceReader(NamedTuple):
    """What is known of networks that may look along time."""

    inputs: Collection[Key]
    scored: Collection[Key]
    marks: Collection[Key]
    #: The size of the largest embedding, or 0.
    vocabulary: int


def _is_known(module: nn.Module) -> bool:
    holds_function = callable(vars(module).get("module")) or callable(vars(module).get("func"))
    return type(module).__module__.startswith(_LIBRARIES) and not holds_function


def sequence_reader(owner: nn.Module) -> SequenceReader | None:
    """``None`` if all that ``owner`` holds takes each row alone."""
    modules = walk(owner)
    modules += [x for module in modules for network in networks_of(module) for x in walk(network)]
    kinds = " ".join(type(module).__name__ for module in modules)
    # Padding would enter a batch norm's statistics, so beside one only a known layer over time keeps it.
    is_rowwise = "BatchNorm" in kinds or "BatchRenorm" in kinds or all(map(_is_known, modules))
    if is_rowwise and not any(word in kinds for word in _OVER_TIME):
        return None
    named = [(name, getattr(m.tensor_keys, name)) for m in modules for name in accepted(m)]
    scored = {key for name, key in named if name in (*_SCORED, "sample_log_prob", "value") and key is not None}
    return SequenceReader(
        {key for module in modules for key in declared_in_keys(module)},
        {*_SCORED, *scored},
        {*_MARKS, ("collector", "traj_ids"), *(key for name, key in named if name in _MARKS)},
        max([0, *(module.num_embeddings for module in modules if isinstance(module, nn.Embedding))]),
    )


def _kept(reader: SequenceReader, key: Key, x: Tensor, mask: Tensor, awaited: Tensor) -> Tensor:
    """The rows in which ``x`` stays as it is. ``awaited`` are those at or before a sequence's last valid row."""
    path = as_path(key)
    path = path[1:] if path[0] == "next" and len(path) > 1 else path
    name = path[0] if len(path) == 1 else path
    is_input = name in reader.inputs or path[0] in reader.inputs
    # A mask that forbids the donor's action would make its log-probability infinite.
    if path[-1] == "action_mask" or (name in reader.scored and not is_input) or not x.numel():
        return mask
    rows = torch.ones_like(mask) if is_input else awaited
    if x.dtype in (torch.bool, torch.uint8) or name in reader.marks:
        return rows
    size = x.detach().abs().reshape(*mask.shape, -1).amax(-1)
    largest = size.masked_fill(~mask, 0).amax()
    if x.is_floating_point():
        size = size.float() / (largest.float() + 1)
        usable = (size < _AFTER) | (awaited & (size < _BEFORE))
    else:
        usable = (x >= 0).reshape(*mask.shape, -1).all(-1)
        if reader.vocabulary or not is_input:
            usable = usable & ((size <= largest) | (size < reader.vocabulary))
    return mask | (rows & usable)


def fill_masked(
    td: TensorDictBase, mask: Tensor, mask_keys: tuple[Any, ...], reader: SequenceReader | None
) -> TensorDictBase:
    """Overwrite masked rows with a valid one. Zeros would not do: they are no legal one-hot or Beta action."""
    some, donor = mask.reshape(-1).max(0, keepdim=True)
    awaited = mask if reader is None or not mask.ndim else mask.flip(-1).cumsum(-1).flip(-1) > 0

    def fill(key: Key, x: Tensor) -> Tensor:
        if key in mask_keys:
            return x
        x = x if x.device == mask.device else moved(key, x, mask.device)
        row = x.reshape(mask.numel(), *x.shape[mask.ndim :]).index_select(0, donor)[0].detach()
        # With no valid row, any finite filler does; True keeps an action mask from forbidding everything.
        row = torch.where(some[0], row, torch.full_like(row, x.dtype == torch.bool))
        kept = mask if reader is None else _kept(reader, key, x, mask, awaited)
        return torch.where(pad_right(kept, x.ndim), x, row)

    return map_leaves(fill, td)


def mend_agents(td: TensorDictBase, mask: Tensor) -> TensorDictBase:
    """Replace only what no network could take from a masked agent, since the others may still observe it."""

    def mend(key: Key, x: Tensor) -> Tensor:
        if x.shape[: mask.ndim] != mask.shape or x.device != mask.device:
            return x
        absent = ~pad_right(mask, x.ndim)
        if x.dtype == torch.bool:
            is_action_mask = x.ndim > mask.ndim and x.shape[-1] > 1
            return x | (absent & ~x.any(-1, keepdim=True)) if is_action_mask else x
        return torch.where(absent & (~x.isfinite() if x.is_floating_point() else x < 0), 0, x)

    return map_leaves(mend, td)


def after_padding(td: TensorDictBase, mask: Tensor, *, is_padding: bool) -> Tensor:
    """The valid rows that follow a masked one which did not lead to them. Without next states, ``is_padding`` tells."""
    pairs = [pair for pair in state_pairs(td).values() if pair[0].device == mask.device]
    follows = torch.full_like(mask[..., 1:], not (pairs or is_padding))
    for pair in pairs:
        now, after = (x.reshape(*mask.shape, -1) for x in pair)
        arrived = now[..., 1:, :]
        follows = follows | ((after[..., :-1, :] == arrived).all(-1) & (now[..., :-1, :] != arrived).any(-1))
    return torch.cat([torch.zeros_like(mask[..., :1]), mask[..., 1:] & ~mask[..., :-1] & ~follows], -1)
