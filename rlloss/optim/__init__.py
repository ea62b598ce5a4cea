"""Updates that are more than a gradient."""

from typing import TYPE_CHECKING, Any

from rlloss.optim.kfac import KFAC
from rlloss.optim.laprop import LaProp
from rlloss.optim.trpo import TRPO

if TYPE_CHECKING:
    from rlloss.optim.stepper import TrustRegionStepper

__all__ = ["KFAC", "TRPO", "LaProp", "TrustRegionStepper"]


def __getattr__(name: str) -> Any:
    # Its base class loads TorchRL's trainers and collectors, and their deprecation warnings.
    if name == "TrustRegionStepper":
        from rlloss.optim.stepper import TrustRegionStepper

        return TrustRegionStepper
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
