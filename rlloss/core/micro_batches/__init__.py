"""The whole batch's gradient, from one piece of it at a time.

Most losses are means over the same rows. Their pieces' sums add up and are divided at the end, in one pass
(``streaming.py``). Any other reduction over the batch is first measured, in passes of its own (``passes.py``).
``splitting.py`` refuses a loss that neither can give.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor

from rlloss._torch import tracing
from rlloss.batch.pieces import Split
from rlloss.core.backward import Backward
from rlloss.core.loss import Loss
from rlloss.core.micro_batches.passes import in_passes
from rlloss.core.micro_batches.splitting import check_count_and_layers, check_rows_apart
from rlloss.core.micro_batches.streaming import streamed
from rlloss.core.reduction import total
from rlloss.core.rollback import Statistics
from rlloss.core.schedule import resting_names
from rlloss.plumbing.entries import map_leaves

# An effect between rows may be zero at the start, as behind a layer that starts at zero.
CHECKED_CALLS = (0, 1, 15, 127)


class MicroBatches:
    """Checks, in a few early calls for each state of a loss, that it can be split."""

    def __init__(self) -> None:
        self._calls: Counter[Any] = Counter()
        #: The metrics that a piece cannot give for the whole batch.
        self._of_pieces: set[str] = set()

    def __call__(
        self, loss: Loss, batch: TensorDictBase, count: int, forward: Callable[[], Any], backward: Backward
    ) -> dict[str, Tensor]:
        if not is_tensor_collection(batch):
            raise TypeError(f"The batch must be a TensorDict, not a {type(batch).__name__}.")
        state = check_count_and_layers(loss, batch, count), resting_names()
        if not tracing():
            found = check_rows_apart(loss, batch, count, forward) if self._calls[state] in CHECKED_CALLS else set()
            self._calls[state] += found is not None
            self._of_pieces |= found or set()
        output = _accumulate(loss, batch, count, forward, backward)
        return {f"{name}/mean_of_pieces" if name in self._of_pieces else name: x for name, x in output.items()}


def _accumulate(
    loss: Loss, batch: TensorDictBase, count: int, forward: Callable[[], AbstractContextManager], backward: Backward
) -> dict[str, Tensor]:
    """Give ``backward`` the gradient of ``loss(batch)`` in ``count`` pieces, and return that call's output."""
    sources: dict[Tensor, Tensor] = {}

    def detached(_: Any, x: Tensor) -> Tensor:
        """A graph that the batch carries can be walked only once."""
        if x.requires_grad:
            sources[leaf := x.detach().requires_grad_()] = x
        return leaf if x.requires_grad else x

    def call(piece: TensorDictBase) -> dict[str, Tensor]:
        with forward():
            return dict(loss(piece).items())

    def differentiate(output: dict[str, Tensor]) -> dict[str, Tensor]:
        backward.add(total(output))
        return {name: x.detach() for name, x in output.items()}

    split, statistics = Split(loss, map_leaves(detached, batch), count), Statistics(loss)
    if (found := streamed(split, statistics, forward, backward)) is None:
        backward.restart()
        outputs, pieces = in_passes(split, statistics, call, differentiate)
        means = {name: torch.stack([each[name] for each in outputs]) for name in outputs[0]}
        found = {name: x.mean(0) if x.is_floating_point() else x[0] for name, x in means.items()}, pieces
        backward.factor = 1 / count
    backward.pass_on(sources)
    output, pieces = found
    for key in () if batch.is_locked else pieces[0].written():
        batch.set(key, torch.cat([piece.batch[key] for piece in pieces]))
    return output
