"""Whole training runs, and the ``rlloss`` command.

The recipe ``foo-bar`` is the module ``rlloss.recipes.foo_bar``, with a ``Config`` and ``train(config)``.
"""

from rlloss.recipes.config import RunError
from rlloss.recipes.environments import GymBatch, Pixels
from rlloss.recipes.evaluation import evaluate
from rlloss.recipes.saved import evaluate_run, load_policy

__all__ = ["GymBatch", "Pixels", "RunError", "evaluate", "evaluate_run", "load_policy"]
