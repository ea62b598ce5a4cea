"""Several updates from one stack of batches."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeGuard

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor

from rlloss.functional.shapes import widen
from rlloss.plumbing.entries import unstack

Batches: TypeAlias = TensorDictBase | Sequence[TensorDictBase]


def is_stack(batches: Batches) -> TypeGuard[TensorDictBase]:
    if isinstance(batches, TensorDictBase) and (batches.ndim < 2 or not len(batches)):
        raise ValueError(
            f"many takes batches as [updates, *batch], at least one, and these have the size {list(batches.shape)}. "
            "Reshape them, or call the update itself."
        )
    return isinstance(batches, TensorDictBase)


def list_batches(batches: Batches) -> list[TensorDictBase]:
    each: list[Any] = unstack(batches) if is_stack(batches) else list(batches)
    if not each or not all(map(is_tensor_collection, each)):
        raise ValueError(f"many takes a TensorDict, or a list with at least one, not this {type(batches).__name__}.")
    return each


def update_on_each(
    update: Callable[[TensorDictBase], dict[str, Tensor]], each: list[TensorDictBase], batches: Batches
) -> dict[str, Tensor]:
    """The mean of each result over the calls that give it and are not skipped. ``each`` lists the ``batches``."""
    given, outputs = dict(each[0].items(True, True)), []
    for position, batch in enumerate(each):
        try:
            outputs.append(update(batch))
        except Exception as error:
            note_position(error, position, len(each))
            raise
    if isinstance(batches, TensorDictBase) and not batches.is_locked:
        _write_back(batches, each, given)
    return _means(outputs)


def note_position(error: Exception, position: int, count: int) -> None:
    error.add_note(f"That was at batch {position} of {count}. The updates before it have been made.")


def _write_back(batches: TensorDictBase, each: list[TensorDictBase], given: dict[object, Tensor]) -> None:
    """Such as ``td_error``. A batch whose part was resting keeps what it had, or gets zeros."""
    fresh = {key: x for batch in each for key, x in batch.items(True, True) if key not in given}
    fresh |= {key: x for key, x in each[0].items(True, True) if x is not given.get(key)}
    for key, like in fresh.items():
        found = [batch.get(key, None) for batch in each]
        batches.set(key, torch.stack([torch.zeros_like(like) if x is None else x for x in found]))


def column_means(names: Sequence[str], table: Tensor) -> dict[str, Tensor]:
    """The same means, for results with a row for each call."""
    if "skipped" in names or not table.is_floating_point():
        return _means([dict(zip(names, row, strict=True)) for row in table])
    return dict(zip(names, widen(table).mean(0).unbind(), strict=True))


def _means(outputs: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    values: dict[str, list[Tensor]] = defaultdict(list)
    skips: dict[str, list[Tensor]] = defaultdict(list)
    for output in outputs:
        for name, x in output.items():
            values[name].append(x)
            skips[name] += [output["skipped"]] if "skipped" in output and name != "skipped" else []
    means = {}
    for name, xs in values.items():
        x = widen(torch.stack(xs))
        x = x if x.is_floating_point() else x.float()
        if len(skips[name]) == len(xs):
            counts = torch.stack(skips[name]) == 0
            means[name] = torch.where(counts, x, 0).sum() / counts.sum()
        else:
            means[name] = x.mean(0)
    return means
