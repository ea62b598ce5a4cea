"""Learning curves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlloss.plots.figures import new_figure


def plot_learning_curves(runs: Mapping[str, str | Path], *, metric: str = "return") -> Any:
    """A Matplotlib figure of one logged metric against frames, with a line for each run.

    Args:
        runs: The runs' folders, by the label that each gets.
        metric: The metric's name. ``"return"`` is the mean return of the training episodes, exploration included.
    """
    figure = new_figure()
    axes = figure.subplots()
    for label, folder in runs.items():
        path = Path(folder) / "metrics" / "scalars" / f"{metric}.csv"
        if not path.is_file():
            raise FileNotFoundError(f"The run in {folder} has logged no {metric!r}: there is no {path}.")
        axes.plot(*np.loadtxt(path, delimiter=",", ndmin=2).T, label=label)
    axes.set(xlabel="frames", ylabel=metric)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
