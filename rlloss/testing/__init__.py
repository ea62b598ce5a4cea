"""Checks of a loss's gradients and contract, and Hypothesis strategies for the batches to run them on."""

from rlloss.testing.checks import check_estimator, check_gradients, check_loss
from rlloss.testing.routes import gradient_map
from rlloss.testing.strategies import trajectories, transitions

__all__ = ["check_estimator", "check_gradients", "check_loss", "gradient_map", "trajectories", "transitions"]
