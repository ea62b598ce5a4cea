"""Updates that are more than a gradient."""

from typing import TYPE_CHECKING, Any

from rlloss.algorithms.dreamer.laprop import LaProp
from rlloss.algorithms.trust_region.kfac import KFAC
from rlloss.algorithms.trust_region.trpo import TRPO
from rlloss.networks.projection import unit_rows

if TYPE_CHECKING:
    from rlloss.algorithms.trust_region.trainer_stepper import TrustRegionStepper

__all__ = ["KFAC", "TRPO", "LaProp", "TrustRegionStepper", "unit_rows"]


def __getattr__(name: str) -> Any:
    # Its base class loads TorchRL's trainers and collectors, and their deprecation warnings.
    if name == "TrustRegionStepper":
        from rlloss.algorithms.trust_region.trainer_stepper import TrustRegionStepper

        return TrustRegionStepper
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
