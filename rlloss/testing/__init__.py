"""Checks of a loss's gradients and contract. ``rlloss.testing.strategies`` makes batches for Hypothesis."""

from rlloss.testing.checks import check_estimator, check_gradients, check_loss
from rlloss.testing.routes import gradient_map

__all__ = ["check_estimator", "check_gradients", "check_loss", "gradient_map"]
