"""A gradient report as a picture."""

from typing import Any

import numpy as np

from rlloss.core.gradient_report import GradientReport
from rlloss.plots.figures import new_figure


def _draw_norms(axes: Any, report: GradientReport) -> None:
    names, networks = list(report.norms), list(next(iter(report.norms.values())))
    norms = np.array([list(row.values()) for row in report.norms.values()])
    shown = np.isfinite(norms) & (norms > 0)
    low, high = (norms[shown].min() / 10, norms[shown].max() * 2) if shown.any() else (0.1, 1.0)
    for row, columns in enumerate(map(np.flatnonzero, shown)):
        height = 0.7 / max(2, len(columns))
        places = row + height * (np.arange(len(columns)) - (len(columns) - 1) / 2)
        axes.barh(places, norms[row, columns], height, color=[f"C{column}" for column in columns])
        if not len(columns):
            words = "no gradient" if np.isfinite(norms[row]).all() else "not finite"
            axes.text(0.02, row, words, color="C3", va="center", transform=axes.get_yaxis_transform())
    axes.set(xscale="log", xlim=(low, high), ylim=(len(names) - 0.5, -0.5), xlabel="gradient norm")
    axes.tick_params("x", which="minor", labelbottom=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    marks = [axes.plot([], [], "s", color=f"C{column}")[0] for column in range(len(networks))]
    legend = axes.figure.legend(marks, networks, loc="outside upper left", ncols=min(4, len(networks)), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _draw_cosines(axes: Any, report: GradientReport) -> None:
    names = list(report.norms)
    cosines = np.array([[report.cosines[a, b] for b in names] for a in names])
    axes.imshow(cosines, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
    for (row, column), cosine in np.ndenumerate(cosines):
        axes.text(column, row, f"{cosine:.2f}", ha="center", va="center", color="w" if abs(cosine) > 0.6 else "k")
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right", parse_math=False)
    axes.set(yticks=[], title="cosine")


def plot_gradients(report: GradientReport) -> Any:
    """Draw a :func:`~rlloss.gradient_report`: a bar for each objective on each network, and the cosines.

    Returns the Matplotlib figure.
    """
    if not isinstance(report, GradientReport):
        raise TypeError(f"plot_gradients takes what rlloss.gradient_report returns, not a {type(report).__name__}.")
    count = len(report.norms)
    figure = new_figure(6.0 + 0.6 * count, 1.8 + 0.45 * count)
    norms, cosines = figure.subplots(1, 2, width_ratios=[4, 0.5 + 0.6 * count])
    _draw_norms(norms, report)
    _draw_cosines(cosines, report)
    return figure
