"""The names of ``rlloss.recipes``, which it loads on first use."""

from rlloss.recipes.exporting import export_run
from rlloss.recipes.loading import evaluate_run, load_policy
from rlloss.training import GymBatch, Pixels, RunError, evaluate

__all__ = ["GymBatch", "Pixels", "RunError", "evaluate", "evaluate_run", "export_run", "load_policy"]
