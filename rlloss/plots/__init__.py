"""Pictures of runs and policies. Drawing needs the ``plot`` extra."""

from rlloss.plots.actions import action_distribution, plot_action_distribution
from rlloss.plots.curves import plot_learning_curves
from rlloss.plots.dreams import plot_dream
from rlloss.plots.gradients import plot_gradients
from rlloss.plots.predictions import plot_predictions

__all__ = [
    "action_distribution",
    "plot_action_distribution",
    "plot_dream",
    "plot_gradients",
    "plot_learning_curves",
    "plot_predictions",
]
