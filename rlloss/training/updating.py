"""A run's updates: the callbacks and metrics around them, and when compiling them pays."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlloss.core.loss import Loss
from rlloss.core.many import Batches, is_stack, list_batches, update_on_each
from rlloss.core.update import Update

if TYPE_CHECKING:
    from rlloss.training.run import Run

# Compiling and an eager call both take time by the operator, so one count suits any loss. A clock would make the
# rounding, and so the whole run, depend on the machine's load.
UPDATES_WORTH_COMPILING, STEPS_WORTH_COMPILING = 8_000, 50_000
GROUP, GROUP_BYTES = 32, 16 << 20


def _bytes(batch: TensorDictBase) -> int:
    return sum(x.numel() * x.element_size() for x in batch.values(True, True) if isinstance(x, Tensor))


def in_groups(batches: Iterable[TensorDictBase]) -> Iterator[list[TensorDictBase]]:
    """``batches`` in lists for ``update.many``: 32 at a time, or as many as fit in 16 MiB."""
    group, size = list[TensorDictBase](), 0
    for batch in batches:
        size = size or max(1, min(GROUP, GROUP_BYTES // max(1, _bytes(batch))))
        group.append(batch)
        if len(group) == size:
            yield group
            group = []
    if group:
        yield group


class ObservedStep:
    """Any update of ``loss``, with the run's callbacks around it and its metrics recorded."""

    def __init__(self, run: "Run", loss: Loss, step: Callable[[TensorDictBase], TensorDictBase], prefix: str) -> None:
        self._run, self._loss, self._step, self._prefix = run, loss, step, prefix

    def _before(self, batch: TensorDictBase, calls: int = 1) -> None:
        self._run._actions.check_data(batch, resumes=self._run._resumes)

    def _record(self, out: Any, calls: int) -> None:
        self._run._metrics.record({self._prefix + name: x for name, x in out.items()} if self._prefix else out, calls)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        self._before(batch)
        for callback in self._run.callbacks:
            callback.before_update(self._run, self._loss, batch)
        out = self._step(batch)
        self._record(out, 1)
        for callback in self._run.callbacks:
            callback.after_update(self._run, self._loss, batch, out)
        return out


class RunUpdate(ObservedStep):
    """The same for an :class:`~rlloss.Update`, which it compiles if ``decides`` and enough calls remain."""

    def __init__(self, run: "Run", update: Update, prefix: str, *, decides: bool) -> None:
        super().__init__(run, update.loss, update, prefix)
        self._update, self._decides = update, decides
        # The frames and the calls when each of the first two turns with a call began. The first may be unusual.
        self._turns: list[tuple[int, int]] = []
        self._calls, self._judged_at = 0, -1

    def _pays(self) -> bool:
        frames, turns = self._run.frames, self._turns
        if len(turns) < 2 and (not turns or turns[-1][0] != frames):
            turns.append((frames, self._calls))
        if frames == turns[-1][0]:  # As in a loop of its own, whose length is not known.
            return self._calls - turns[-1][1] >= UPDATES_WORTH_COMPILING
        if frames == self._judged_at:
            return False
        self._judged_at = frames
        rate = (self._calls - turns[1][1]) / (frames - turns[1][0])
        return rate * (self._run._total - frames) >= UPDATES_WORTH_COMPILING

    def _before(self, batch: TensorDictBase, calls: int = 1) -> None:
        super()._before(batch)
        if self._decides and self._pays():
            self._decides = False
            self._update._try_compiling()
        self._calls += calls

    def many(self, batches: Batches) -> TensorDictBase:
        """As :meth:`rlloss.Update.many`. With callbacks, which run between the calls, it is no faster than those."""
        if self._run.callbacks:
            return TensorDict(update_on_each(lambda batch: dict(self(batch).items()), list_batches(batches), batches))
        each: Any = batches if is_stack(batches) else list_batches(batches)
        self._before(each if is_stack(each) else each[0], len(each))
        out = self._update.many(each)
        self._record(out, len(each))
        return out
