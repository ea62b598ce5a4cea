"""Find what a graph would not repeat, apart from operators: random numbers, the clock, and Python state."""

import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rlloss.compiler.guards import Guards, Watches
from rlloss.compiler.reach import TooLarge, watches_for
from rlloss.compiler.reads import Reads
from rlloss.compiler.recorder import TraceError

T = TypeVar("T")


def foreign_random_state() -> Any:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), bytes(words), position  # type: ignore[arg-type]


def check_repeatable(reads: Reads, draws: Any) -> None:
    """``draws`` is the :func:`foreign_random_state` from before the call that ``reads`` has noted."""
    if draws != foreign_random_state():
        raise TraceError(
            "The call draws from Python's or NumPy's generator, which a graph would not repeat. Use torch's."
        )
    if reads.unrepeatable is not None:
        raise TraceError(
            f"{reads.unrepeatable} asks for the time, a file or a random number, which a graph would not do "
            "again. Pass such a value in the batch or in a buffer."
        )


def check_unchanged(change: str | None) -> None:
    if change is not None:
        raise TraceError(
            f"Each call changes {change}, which a graph would not repeat. Keep such state in a buffer, and change "
            "it in place."
        )


class Rehearsal:
    """Watches two eager calls. A recording would find the same, but only by advancing a counter or a generator.

    Attributes:
        is_over: Whether a recording may follow.
        problem: Why it may not.
    """

    def __init__(self, roots: list[Any]) -> None:
        self._roots, self.is_over = roots, False
        self._watches: Watches | None = None
        self.problem: Exception | None = None

    def watch(self, call: Callable[[], T]) -> T:
        guards = None if self._watches is None else Guards(self._watches)
        reads, draws = Reads(), foreign_random_state()
        with reads.noting():
            result = call()
        try:
            check_repeatable(reads, draws)
            if guards is None:
                self._watches = watches_for(self._roots, reads, ())
            else:
                check_unchanged(guards.change())
                self.is_over = True
        except (TraceError, TooLarge) as problem:
            self.problem = problem
        return result
