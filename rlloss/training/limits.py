"""The range of a setting, declared on its field, and the memory that settings need together."""

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeAlias


@dataclass(frozen=True)
class Limits:
    """The range of a setting, or of each of its numbers, as in ``share: Annotated[float, Limits(most=1)] = 0.5``.

    Attributes:
        least: The lowest value. By default it is above 0, unless ``may_be_zero`` or ``signed`` lists the setting.
        most: The highest; by default any finite one.
    """

    least: float | None = None
    most: float = sys.float_info.max

    def problem(self, number: float) -> str | None:
        """What ``number`` must be, if it is outside."""
        if self.least is None and not number > 0:
            return "above 0"
        if self.least is not None and not number >= self.least:
            return f"{self.least} or more" if self.least > -sys.float_info.max else "finite"
        if number > self.most:
            return "finite" if self.most == sys.float_info.max else f"at most {self.most:,}"
        return None


Share: TypeAlias = Annotated[float, Limits(most=1)]
#: A largest value that may be infinite, which turns it off.
Ceiling: TypeAlias = Annotated[float, Limits(most=math.inf)]
Width: TypeAlias = Annotated[int, Limits(most=32_768)]
Widths: TypeAlias = Annotated[tuple[int, ...], Limits(most=32_768)]
#: Of networks, layers, channels or processes.
Count: TypeAlias = Annotated[int, Limits(most=1024)]
Rows: TypeAlias = Annotated[int, Limits(most=2**24)]
Capacity: TypeAlias = Annotated[int, Limits(most=10**10)]
Copies: TypeAlias = Annotated[int, Limits(most=65_536)]


def training_bytes(hidden: Sequence[int], rows: int = 0, members: int = 1) -> int:
    """The least that ``members`` MLPs take in training: weights, gradients, Adam's moments, and activations."""
    return 4 * members * (4 * sum(a * b for a, b in itertools.pairwise(hidden)) + rows * sum(hidden))
