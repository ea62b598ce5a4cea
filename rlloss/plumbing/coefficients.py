"""Hyperparameters that change without recompiling, and state that keeps its precision."""

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rlloss._torch import tracing
from rlloss.plumbing.devices import capturing, device_of
from rlloss.plumbing.substitution import original

# The modules that a CUDA graph has recorded, each with the coefficients that it left out for being zero.
_captured: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def note_capture(module: nn.Module) -> None:
    """While a CUDA graph records a call of ``module``: refuse what it would bake in, now and from now on."""
    if not capturing():
        return
    for name, x in (*nn.Module.named_parameters(module), *module.named_buffers()):
        if x.is_cpu and x.ndim == 0 and x.is_floating_point():
            raise RuntimeError(
                f"{name!r} is on the CPU, so the CUDA graph would keep its present value for good. Call .to(device) on "
                f"the {type(module).__name__} before capturing it."
            )
    for owner in module.modules():
        _captured.setdefault(owner, set())


def check_not_captured(module: nn.Module, change: str) -> None:
    if not torch.compiler.is_compiling() and module in _captured:
        raise RuntimeError(
            f"A CUDA graph has recorded this {type(module).__name__}, and would not see {change}. Make the change "
            "before capturing, or on a copy.deepcopy that you capture anew."
        )


def check_range(name: str, value: float, low: float = 0.0, high: float = math.inf) -> float:
    number = float(value)
    if not (low <= number <= high and math.isfinite(number)):
        raise ValueError(f"{name} must be a finite number in [{low:g}, {high:g}], not {value}.")
    return number


def check_positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value}.")
    return float(value)


def check_count(name: str, value: int) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


class Tunable(nn.Module):
    """A module with coefficients: float64 scalar buffers that are set by assignment, as in ``gae.gamma = 0.9``.

    Assignment writes in place, so a compiled or captured graph sees the new value. A coefficient is checkpointed,
    and follows the module to another device but not to another dtype.
    """

    if TYPE_CHECKING:
        __getattr__: None  # type: ignore[assignment, misc]  # With nn.Module's, a misspelt attribute would pass.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._exact: set[str] = set()
        self._ranges: dict[str, tuple[float, float]] = {}
        self._nonzero: dict[str, bool] = {}

    def register_exact(self, name: str, value: Tensor) -> None:
        """Add a buffer that casts of the module leave alone."""
        self._buffers[name] = value
        self._exact.add(name)

    def register_coefficient(self, name: str, value: float, low: float = 0.0, high: float = math.inf) -> None:
        """Add a coefficient, on the device of the networks registered so far."""
        self.register_exact(name, _exact_on(torch.zeros((), dtype=torch.float64), device_of(self)))
        self._ranges[name] = (low, high)
        self._assign(name, value)

    def coefficient_names(self) -> list[str]:
        """The names of this module's own coefficients."""
        return list(self._ranges)

    def is_nonzero(self, name: str) -> bool:
        """Whether a coefficient is in use, known without waiting for the device."""
        if not (self._nonzero[name] or self._buffers[name].is_cpu) and capturing():  # type: ignore[union-attr]
            _captured.setdefault(original(self), set()).add(name)
        return self._nonzero[name]

    def coefficient(self, name: str) -> Tensor | float:
        """A coefficient as a plain number where reading it is free and no graph could bake it in."""
        value: Any = self._buffers[name]
        return value.item() if not tracing() and type(value) is Tensor and value.is_cpu else value

    def _assign(self, name: str, value: float) -> None:
        number = check_range(name, value, *self._ranges[name])
        self._switch(name, number != 0)
        self._buffers[name].fill_(number)  # type: ignore[union-attr]

    def _switch(self, name: str, nonzero: bool) -> None:
        if nonzero and name in _captured.get(self, ()):
            check_not_captured(self, f"{name} leave zero, which adds a computation")
        self._nonzero[name] = nonzero

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_ranges", ()):
            self._assign(name, value)
            return
        before = self.__dict__.get(name, value)
        is_setting = name != "training" and isinstance(before, int | float | str | None)
        if is_setting and (type(before) is not type(value) or before != value):
            check_not_captured(self, f"a new {name.lstrip('_')}")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before: dict[str, Any] = {name: self._buffers[name] for name in self._exact}
        nn.Module._apply(self, fn, recurse)
        for name, exact in before.items():
            cast: Any = self._buffers[name]
            if cast.dtype != exact.dtype and not exact.is_meta:
                self._buffers[name] = _exact_on(exact, cast.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self._ranges:
            if prefix + name in state_dict and not state_dict[prefix + name].is_meta:
                self._switch(name, bool(state_dict[prefix + name]))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _exact_on(x: Tensor, device: torch.device | None) -> Tensor:
    # Apple's GPUs have no float64.
    return x.float().to(device) if device is not None and device.type == "mps" else x.to(device)
