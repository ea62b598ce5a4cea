"""Pictures of runs and policies. Drawing needs the ``plot`` extra."""

from rlloss.plots.curves import plot_learning_curves

__all__ = ["plot_learning_curves"]
