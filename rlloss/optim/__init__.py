"""Updates that are more than a gradient."""

from rlloss.optim.kfac import KFAC
from rlloss.optim.stepper import TrustRegionStepper
from rlloss.optim.trpo import TRPO

__all__ = ["KFAC", "TRPO", "TrustRegionStepper"]
