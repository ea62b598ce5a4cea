"""Undo what an eager update has changed, once its batch is refused."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn, optim

from rlloss._torch import (
    TorchDispatchMode,
    foreach_copy_,
    own_buffers,
    silence_capturable_warning,
    steps_plainly,
    version_of,
)
from rlloss.compiler.optimizers import STEP_RULES, count_on_device
from rlloss.compiler.recorder import written_by
from rlloss.plumbing.devices import gpus_of
from rlloss.plumbing.draws import PrivateDraws
from rlloss.plumbing.freezing import keeping_statistics, running_buffers
from rlloss.plumbing.selections import Selection

# Their whole state can live on the device, and starts from zeros.
_FROM_ZEROS = (optim.RMSprop, optim.Adadelta, optim.Adamax, optim.RAdam)


@cache
def _is_users(module: str) -> bool:
    return module.partition(".")[0] not in ("torch", "torchrl", "tensordict", "rlloss")


_stateful = Selection(lambda module: bool(own_buffers(module)) or _is_users(type(module).__module__), buffers=True)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(x, requires_grad=False) for x in tensors]
    if tensors:
        with torch.no_grad():
            foreach_copy_(copies, tensors)
    return copies


class Statistics:
    """The state that a forward pass may move: running buffers, and the tensors and numbers of a user's modules."""

    def __init__(self, loss: nn.Module) -> None:
        self._slots: list[tuple[dict[str, Any], str, Any]] = []
        for module in _stateful(loss):
            if module.training and own_buffers(module):
                self._slots += [(own_buffers(module), name, x) for name, x in running_buffers(module)]
            if _is_users(type(module).__module__):
                state = vars(module)
                self._slots += [(state, name, x) for name, x in state.items() if type(x) in (Tensor, float, int)]
        tensors = [x for _, _, x in self._slots if isinstance(x, Tensor)]
        self._before = dict(zip(tensors, _copies(tensors), strict=True)) if tensors else {}
        self._versions = {x: version_of(x) for x in tensors if not x.is_inference()}

    def tensors(self) -> list[Tensor]:
        return [x for slots, name, _ in self._slots if isinstance(x := slots.get(name), Tensor) and not x.is_meta]

    @torch.no_grad()
    def reset(self) -> None:
        """As :meth:`restore`, without reading a value."""
        self.put_back()
        for x, version in self._versions.items():
            if version_of(x) != version:
                x.copy_(self._before[x])

    def put_back(self) -> None:
        """Undo each assignment."""
        for slots, name, x in self._slots:
            if slots.get(name) is not x:
                slots[name] = x

    @torch.no_grad()
    def restore(self) -> None:
        """Undo each change in place too."""
        self.put_back()
        for x, before in self._before.items():
            if not x.is_meta and not x.equal(before):
                x.copy_(before)

    @torch.no_grad()
    def gate(self, refused: Tensor) -> None:
        """Have the device restore its tensors if the batch is ``refused``."""
        for slots, name, x in self._slots:
            now: Any = slots.get(name)
            if type(x) is type(now) and isinstance(x, Tensor) and (now.shape, now.device) == (x.shape, refused.device):
                now.copy_(torch.where(refused, self._before[x].to(now.device), now))


@contextmanager
def trial(loss: nn.Module) -> Iterator[None]:
    """A block for a further call of ``loss``, which must move no statistic and cost no random draw."""
    statistics = Statistics(loss)
    try:
        with PrivateDraws(gpus_of(loss)), keeping_statistics(loss):
            yield
    finally:
        statistics.put_back()


def can_gate(optimizer: optim.Optimizer) -> bool:
    """Whether the device alone can undo a step of ``optimizer``."""
    is_known = type(optimizer) in STEP_RULES or type(optimizer) in _FROM_ZEROS
    on_gpu = all(p.is_cuda for group in optimizer.param_groups for p in group["params"])
    return is_known and on_gpu and steps_plainly(optimizer)


class _Writes(TorchDispatchMode):
    """Keeps a copy of each tensor before it is changed in place."""

    def __init__(self) -> None:
        super().__init__()
        self.before: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.inplace_view not in func.tags:
            self.before += [(x, x.clone()) for x in written_by(func, args, kwargs or {})]
        return func(*args, **(kwargs or {}))


@contextmanager
def gated_writes(refused: Tensor) -> Iterator[None]:
    """A block whose changes in place, to any tensor on the device, that device undoes if the batch is ``refused``."""
    with _Writes() as writes:
        yield
    with torch.no_grad():
        for x, old in reversed(writes.before):
            if x.device == refused.device:
                x.copy_(torch.where(refused, old, x))


def _state(optimizers: Iterable[optim.Optimizer]) -> list[Tensor]:
    return [x for each in optimizers for state in each.state.values() for x in state.values() if isinstance(x, Tensor)]


@contextmanager
def gated(refused: Tensor, optimizers: list[optim.Optimizer], others: list[Tensor]) -> Iterator[None]:
    """A block whose steps, and whose changes to ``others``, the device undoes if the batch is ``refused``."""
    switched = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if group.get("capturable") is False and not group.get("fused"):  # It would count its steps on the CPU.
                group["capturable"] = True
                switched.append(group)
        silence_capturable_warning(optimizer)
        count_on_device(optimizer)
    stepped = [p for each in optimizers for group in each.param_groups for p in group["params"] if p.grad is not None]
    tensors = [*stepped, *_state(optimizers), *others]
    before = dict(zip(tensors, _copies(tensors), strict=True))
    try:
        yield
    finally:
        for group in switched:
            group["capturable"] = False
    with torch.no_grad():
        for x in _state(optimizers):
            if x not in before:
                x.masked_fill_(refused, 0)
        for x, old in before.items():
            x.copy_(torch.where(refused.to(x.device), old, x))
