"""Named parts with a weight each."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from rlloss._torch import own_modules
from rlloss.core.reduction import Masked
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.names import nearest


class _AnyNames(nn.Module):
    """Lets a part be named "training", which is also where a module keeps its mode."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)


class Parts(_AnyNames, nn.ModuleDict):
    """Modules by name."""

    def __init__(self, parts: Mapping[str, nn.Module], noun: str) -> None:
        super().__init__()
        for name, part in parts.items():
            if not isinstance(name, str) or not name or name.startswith("loss") or "." in name or "/" in name:
                raise ValueError(f"{name!r} cannot name a {noun}: use a word without '.' or '/', not starting 'loss'.")
            own_modules(self)[name] = part  # add_module would refuse a name such as "values".

    def weighted(self, weights: Mapping[str, float] | None) -> "Weights":
        """A weight for each part, on the parts' device; the default is 1."""
        result = Weights(dict.fromkeys(self, 1.0)).to(device_of(self))
        for name, weight in (weights or {}).items():
            result[name] = weight
        return result


class Weights(_AnyNames, Tunable):
    """The parts' weights, read and set like a dictionary of numbers."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        super().__init__()
        for name, weight in weights.items():
            self.register_coefficient(name, weight, -math.inf)

    def _check(self, name: str) -> str:
        if name not in self._ranges:
            raise KeyError(
                f"There is no part named {name!r}.{nearest(name, self._ranges)} The parts are {list(self._ranges)}."
            )
        return name

    def __getitem__(self, name: str) -> float:
        return float(self.coefficient(self._check(name)))

    def __setitem__(self, name: str, weight: float) -> None:
        self._assign(self._check(name), weight)

    def __iter__(self) -> Iterator[str]:
        return iter(self._ranges)

    def __len__(self) -> int:
        return len(self._ranges)

    def keys(self) -> list[str]:
        return list(self)

    def items(self) -> list[tuple[str, float]]:
        return [(name, self[name]) for name in self]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={weight:g}" for name, weight in self.items())

    def scale(self, name: str, term: Tensor | Masked) -> Tensor | Masked:
        if isinstance(term, Masked):
            return Masked(self.scale(name, term.value), term.mask)  # type: ignore[arg-type]
        weight = self.coefficient(name)
        if not isinstance(weight, Tensor):
            return term if weight == 1 else term * weight
        return term * (weight if term.ndim else weight.to(term.dtype))
