"""Checks of anyone's loss or estimator, and Hypothesis strategies for the batches to run them on."""

from rlloss.testing.adapters import as_estimator, as_loss
from rlloss.testing.catalog import CONVENTIONS, LAWS
from rlloss.testing.checks import check_estimator, check_gradients, check_loss
from rlloss.testing.equivalence import check_equivalent
from rlloss.testing.learner import Learner
from rlloss.testing.learning import check_learning
from rlloss.testing.problems import Problem
from rlloss.testing.report import Report
from rlloss.testing.routes import gradient_map
from rlloss.testing.strategies import trajectories, transitions
from rlloss.testing.token_strategies import completions, preferences

__all__ = [
    "CONVENTIONS",
    "LAWS",
    "Learner",
    "Problem",
    "Report",
    "as_estimator",
    "as_loss",
    "check_equivalent",
    "check_estimator",
    "check_gradients",
    "check_learning",
    "check_loss",
    "completions",
    "gradient_map",
    "preferences",
    "trajectories",
    "transitions",
]
