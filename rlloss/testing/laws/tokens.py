"""What holds for batches of token sequences, and for rewards that are compared within groups."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad

from rlloss.functional.shapes import as_flag, pad_right
from rlloss.plumbing.entries import fetch, map_leaves
from rlloss.testing.entries import changed, differs, pattern
from rlloss.testing.experiment import Experiment, watching
from rlloss.testing.probe import failure
from rlloss.testing.report import need

Path = tuple[str, ...]


def sequences_in(batch: TensorDictBase, otherwise: str = "the batch has no input_ids") -> list[Path]:
    """Where the batch holds ``input_ids``: at its root, or under names such as ``chosen``."""
    paths = [(key,) if isinstance(key, str) else key for key in batch.keys(True, True)]
    found = [path[:-1] for path in paths if path[-1] == "input_ids" and batch[path].ndim == 2 and batch.ndim == 1]
    need(found, otherwise)
    return found


def _each_token(batch: TensorDictBase, change: Any) -> TensorDictBase:
    """With ``change(name, entry, real)`` for each entry that has a number for each token, or for all but the first."""
    paths = [path for path in sequences_in(batch) if fetch(batch, (*path, "attention_mask")) is not None]
    need(paths, "the batch has no attention_mask")

    def edit(key: Any, x: Tensor) -> Tensor:
        *path, name = (key,) if isinstance(key, str) else key
        if tuple(path) not in paths or x.ndim < 2:
            return x
        real = as_flag(batch[(*path, "attention_mask")])
        return change(name, x, real[:, -x.shape[1] :]) if real.shape[1] - x.shape[1] in (0, 1) and x.shape[1] > 1 else x

    return map_leaves(edit, batch)


def _longer(name: str, x: Tensor, real: Tensor) -> Tensor:
    filler = x[~real][0].item() if name == "input_ids" and not real.all() else 0
    return pad(x, (*(0, 0) * (x.ndim - 2), 0, 3), value=filler)


def _spoilt(_: str, x: Tensor, real: Tensor) -> Tensor:
    return torch.where(pad_right(real, x.ndim), x, x + pattern(x)) if x.is_floating_point() else x


def _padded_on(left: bool) -> Any:
    def move(_: str, x: Tensor, real: Tensor) -> Tensor:
        order = (real if left else ~real).to(torch.uint8).argsort(dim=1, stable=True)
        return x.take_along_dim(pad_right(order, x.ndim), 1)

    return move


@watching
def check_padding(e: Experiment) -> None:
    changes = {
        "With more padding on the right": (
            _longer,
            "a mean over all positions, in place of those that the mask counts.",
        ),
        "With other numbers stored on the padding": (_spoilt, "a mean, standard deviation or sum without the mask."),
    }
    masks = [
        [fetch(e.batch, (*path, f"{x}_mask")) for x in ("attention", "completion")] for path in sequences_in(e.batch)
    ]
    # Other code may rely on right padding, or on prompts that all end in one column.
    has_left = any(real is not None and not real[:, 0].all() for real, _ in masks)
    is_ragged = all(own is None or len(own.long().argmax(1).unique()) > 1 for _, own in masks)
    lengths = {x.shape[1] for x in e.batch.values(True, True) if isinstance(x, Tensor) and x.ndim > 1}
    if e.probe.is_ours or (has_left and is_ragged and len(lengths) == 1):
        cause = "a model that is not given the attention mask, or positions that count the padding."
        changes |= {f"With all padding on the {x}": (_padded_on(x == "left"), cause) for x in ("left", "right")}
    before = e.run(steady=True)
    for when, (change, cause) in changes.items():
        after = e.run(_each_token(e.batch, change), steady=True)
        for name in (name for name in before if differs(before[name], after[name], 1e-6)):
            raise failure(f"{when}, {name} is {after[name]:.6g} instead of {before[name]:.6g}.", cause)


def _check_logits(term: str, gradient: Tensor, ids: Tensor, counted: Tensor) -> None:
    """``gradient`` is that of the logits, ``[N, T, vocabulary]``; those at t predict the token at t + 1."""
    moved, predicts = gradient.abs().amax(-1) > 1e-14, pad(counted[:, 1:], (0, 1))
    if (stray := moved & ~predicts).any():
        row, column = stray.nonzero()[0].tolist()
        raise failure(
            f"{term} trains the logits at position {column} of sequence {row}, which predict no token that counts.",
            "logits that are not shifted against the tokens and their mask, or a mask that lets in the prompt or "
            "the padding.",
        )
    first = predicts & (predicts.cumsum(1) == 1)
    if moved.any(1).sum() > 2 and not (moved & first).any():
        raise failure(f"{term} never trains the first token of a completion.", "a mask that is shifted once too often.")
    # The gradient of one token's log-probability is largest at that token.
    label, following = gradient.abs().argmax(-1)[moved], ids.roll(-1, 1)[moved]
    if (label == ids[moved]).all() and (label != following).sum() > 2:
        raise failure(f"{term} reads each token from the logits at its own position.", "a missing shift by one.")


@watching
def check_next_token(e: Experiment) -> None:
    applies, paths = False, sequences_in(e.batch)
    normalized = [op.inputs[0] for op in e.base.named("log_softmax", "softmax", "logsumexp", "cross_entropy")]
    layers = {x.op for value in normalized if (x := value.origin(_AFTER_LOGITS)).op and x.op.name == "linear"}
    for op in (op for op in layers if op.out.edge is not None and op.out.data.ndim == 3):
        inputs = [x.data for x in op.out.ancestors() if x.op is None and not x.data.is_floating_point()]
        for path in paths:
            ids = e.batch[(*path, "input_ids")]
            masks = [fetch(e.batch, (*path, name)) for name in ("completion_mask", "attention_mask")]
            counted = next((as_flag(x) for x in masks if x is not None), torch.ones_like(ids, dtype=torch.bool))
            missing = ids.shape[1] - op.out.data.shape[1]
            is_read = any(x.shape == ids.shape and x.equal(ids) for x in inputs)
            is_whole = missing == 0 or (missing == 1 and op.inputs[0].made_by({"getitem"}, ()) is None)
            if is_read and is_whole and len(op.out.data) == len(ids) and counted.shape == ids.shape:
                for name, objective in e.base.objectives.items():
                    gradient = pad(e.base.gradient(op.out, objective), (0, 0, 0, missing))
                    applies = applies or bool(gradient.any())
                    _check_logits(name, gradient, ids, counted)
    need(applies, "it trains no [N, T, vocabulary] logits of its own")


_AFTER_LOGITS = {"getitem", "div", "mul", "view", "reshape", "flatten", "contiguous", "transpose", "permute"}
_AFTER_LOGITS |= {"double", "to", "clone"}


@watching
def check_groups(e: Experiment) -> None:
    groups, rewards = e.roles.now("group"), e.roles.now("reward")
    need(groups and rewards, "the batch has no reward and group")
    batch = changed(e.batch, rewards, pattern)
    before = e.run(batch)

    def moved(other: TensorDictBase) -> list[str]:
        after = e.run(other)
        return [name for name, x in before.items() if differs(e.gradient(x), e.gradient(after[name]), 1e-6).any()]

    need(moved(changed(batch, rewards, torch.neg)), "the reward does not change its gradient")
    group = batch[groups[0]].reshape(batch.shape)
    first = group == group.flatten()[0]
    for name in moved(changed(batch, rewards, lambda x: x + 5.0 * pad_right(first, x.ndim))):
        raise failure(
            f"With all rewards of one group higher by 5, the gradient of {name} changes.",
            "a mean or standard deviation over the batch, or over the wrong dimension, in place of the group's.",
        )
