"""The fault flag: how a check of values refuses a batch on any device, without a host-device synchronisation.

A check is a boolean tensor and its cause. Where reading it is free, it raises at once. Elsewhere the checks of one call
are joined into one number, which follows the device, the graph and the ranks, and is read when it has arrived.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from rlloss._torch import tracing, under_transform, under_vmap
from rlloss.functional.ranks import active_group, alone, is_joint, reduce_ranks
from rlloss.plumbing.devices import capturing

#: From a flag's code to its message.
Wording: TypeAlias = Callable[[int], str]
#: The code on a rank whose own batch passed.
ELSEWHERE = -1
# Ranks must raise in the same call. Waiting for the call before the last still leaves the device work to do.
RANKS_LAG = 2


class BatchError(ValueError):
    """A batch would give a wrong number. The message names the cause and the way out."""

    #: The words of the check that failed, if it raised at once.
    cause: str | None = None


class NotFinite(str):
    """A cause that ``Update(nonfinite="skip")`` passes over."""


class _Report(NamedTuple):
    code: Tensor
    arrival: Any
    wording: Wording
    joint: bool


class _Thread(threading.local):
    flag: "Flag | None" = None
    at_once = False

    def __init__(self) -> None:
        self.reports: deque[_Report] = deque()


_thread = _Thread()
# A CUDA graph of the user's runs no Python. It notes its fault on the device, as a position in this list.
_captured_causes: list[str] = []
_captured_codes: dict[torch.device, Tensor] = {}


def can_read(x: Tensor) -> bool:
    """Whether Python may branch on ``x``: that waits for no device, stays in no graph, and holds for all rows."""
    return not tracing() and type(x) is Tensor and x.is_cpu and not is_joint() and not under_transform()


def locate(bad: Tensor) -> str:
    """Where the rows ``bad`` are, as a clause. It reads values."""
    rows = bad.nonzero()
    return f"row {rows[0].tolist()} ({len(rows)} of {bad.numel()} rows)"


def _worded(bad: Tensor, cause: str) -> str:
    return f"{cause} See {locate(bad)}." if bad.ndim else cause


def refuse_if(bad: Tensor, cause: str) -> None:
    """Refuse the call in progress if any of ``bad`` is true: one flag for the batch, or one for each row."""
    if _thread.at_once or can_read(bad):
        if bad.any():
            error = BatchError(_worded(bad, cause))
            error.cause = cause
            raise error
    elif _thread.flag is not None:
        _thread.flag.checks.append((bad, cause))
    else:
        flag = Flag("rlloss")
        flag.checks.append((bad, cause))
        with alone():
            flag.settle(bad.device)


def cause_of(causes: Sequence[str], code: int) -> str:
    return "Another rank refused its batch, and its error names the cause." if code == ELSEWHERE else causes[code - 1]


class Flag:
    """A block that gathers the checks of one call of ``owner``. One inside another leaves them to the outer one."""

    def __init__(self, owner: str) -> None:
        self.owner, self.is_outermost = owner, _thread.flag is None and not _thread.at_once
        self.checks: list[tuple[Tensor, str]] = []

    def __enter__(self) -> Self:
        if self.is_outermost:
            if not tracing():
                raise_arrived()
            _thread.flag = self
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.is_outermost:
            _thread.flag = None

    @property
    def causes(self) -> list[str]:
        return [cause for _, cause in self.checks]

    def code(self, device: torch.device) -> Tensor:
        """The number of the first check that failed, counting from 1, or ``ELSEWHERE``, or 0."""
        code = torch.zeros((), dtype=torch.int32, device=device)
        for number in range(len(self.checks), 0, -1):
            code = code.masked_fill(self.checks[number - 1][0].any().to(device), number)
        if active_group() is not None:
            code = code.masked_fill((code == 0) & (reduce_ranks(code, "max") > 0), ELSEWHERE)
        return code

    def word(self, code: int) -> str:
        return cause_of((), code) if code == ELSEWHERE else _worded(*self.checks[code - 1])

    def settle(self, device: torch.device) -> Tensor | None:
        """Raise if that needs no wait. Otherwise return whether the call is refused, on the device."""
        if not self.is_outermost or not (self.checks or active_group() is not None):
            return None
        code = self.code(device)
        if torch.compiler.is_compiling():
            return _compiled_report(code, self.owner, "\n".join(self.causes)) != 0
        if code.is_meta or under_vmap() or tracing():
            return code != 0
        report(code, self.owner, self.causes, self.word)
        return None if code.is_cpu else code != 0

    def spoil(self, results: dict[Any, Tensor]) -> dict[Any, Tensor]:
        """:meth:`settle`, with ``results`` as NaN without a gradient if the error can only come later."""
        refused = self.settle(next(iter(results.values())).device) if results else None
        if refused is None:
            return results
        return {name: x.masked_fill(refused, torch.nan) if x.is_floating_point() else x for name, x in results.items()}


@torch.library.custom_op("rlloss::report_fault", mutates_args=())
def _compiled_report(code: Tensor, owner: str, causes: str) -> Tensor:
    raise_arrived()
    report(code, owner, causes.split("\n"), partial(cause_of, causes.split("\n")))
    return code.clone()


_compiled_report.register_fake(lambda code, owner, causes: torch.empty_like(code))


def report(code: Tensor, owner: str, causes: Sequence[str], wording: Wording) -> None:
    """Raise for a flag's ``code``: now on the CPU, and otherwise once its copy has arrived."""
    if code.is_cpu:
        if number := int(code):
            raise BatchError(wording(number))
    elif not capturing():
        if code.device not in _captured_codes:
            with torch.inference_mode(False):
                _captured_codes[code.device] = torch.zeros_like(code)
        copy, backend = code.to("cpu", non_blocking=True), torch.get_device_module(code.device)
        arrival = backend.Event()
        arrival.record(*([backend.current_stream(code.device)] if hasattr(backend, "current_stream") else []))
        _thread.reports.append(_Report(copy, arrival, partial(_late, owner, wording), active_group() is not None))
    elif (kept := _captured_codes.get(code.device)) is None:
        raise RuntimeError(f"{owner} must run once in the ordinary way before a CUDA graph records it.")
    else:
        kept.copy_(torch.where(code == 0, kept, code + len(_captured_causes) + 2))
        _captured_causes.extend([cause_of((), ELSEWHERE), "", *causes])


def _late(owner: str, wording: Wording, code: int) -> str:
    return f"An earlier call of {owner} refused its batch. {wording(code)}"


def _raise_for(oldest: _Report) -> None:
    oldest.arrival.synchronize()
    if number := int(oldest.code):
        raise BatchError(oldest.wording(number))


def raise_arrived() -> None:
    """Raise for the oldest refused call whose flag has reached the host."""
    reports = _thread.reports
    while reports and not capturing():
        if not (len(reports) >= RANKS_LAG if reports[0].joint else reports[0].arrival.query()):
            return
        _raise_for(reports.popleft())


def check_faults() -> None:
    """Wait for the device, and raise a :class:`BatchError` if a call has refused its batch and not yet said so.

    On the CPU a call raises by itself. On an accelerator a later call does, so use this after the last one, and beside
    a CUDA graph of your own, which runs no Python. Under several ranks, call it on all.
    """
    while _thread.reports:
        _raise_for(_thread.reports.popleft())
    for code in _captured_codes.values() if _captured_causes else ():
        if number := int(code):
            code.zero_()
            raise BatchError(f"A CUDA graph refused a batch. {_captured_causes[number - 1]}")


@contextmanager
def raising_at_once() -> Iterator[None]:
    """A block in which this rank repeats a refused call alone, waiting for each check, to word the message."""
    outer, _thread.at_once = _thread.at_once, True
    try:
        with alone():
            yield
    finally:
        _thread.at_once = outer


@contextmanager
def unchecked() -> Iterator[None]:
    """A block for a trial call, whose checks do not count against the call in progress."""
    outer, _thread.flag = _thread.flag, Flag("")
    try:
        yield
    finally:
        _thread.flag = outer
