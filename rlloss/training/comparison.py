"""Runs grouped by their settings, with interquartile means and their confidence intervals."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlloss.plots.figures import new_figure
from rlloss.training.config import ADJUSTABLE, LEARNED_WITH, RunError
from rlloss.training.files import read_json
from rlloss.training.folders import MODEL

RESAMPLES = 2000
# How a run was carried out does not make it another experiment.
_SAME_EXPERIMENT = (ADJUSTABLE - {*LEARNED_WITH, "eval_steps"}) | {"seed", "save_log"}


class Interval(NamedTuple):
    """An interquartile mean, and its 95% percentile-bootstrap interval."""

    mean: Any
    low: Any
    high: Any


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean of the middle half along the first axis. A score on the border counts with the share that is inside."""
    edges = np.clip(np.arange(len(scores) + 1) / len(scores), 0.25, 0.75)
    return np.tensordot(2 * np.diff(edges), np.sort(scores, 0), 1)


def interval(scores: np.ndarray) -> Interval:
    """Over the runs along the first axis."""
    draws = np.random.default_rng(0).integers(len(scores), size=(len(scores), RESAMPLES))
    return Interval(interquartile_mean(scores), *np.percentile(interquartile_mean(scores[draws]), [2.5, 97.5], 0))


def _distinct(folders: list[Path], runs: dict[Path, dict[str, Any]]) -> list[Path]:
    """Without copies, and without repeats that a seed made identical. Of those, a finished one stays."""
    seen, kept = set[Any](), set()
    for folder in sorted(folders, key=lambda x: not (x / "summary.json").exists()):
        summary, curve = folder / "summary.json", folder / "metrics" / "scalars" / "return.csv"
        score = read_json(summary).get("eval_return_mean") if summary.exists() else None
        outcome = runs[folder]["config"]["seed"], score, curve.exists() and curve.read_bytes()
        if seen.isdisjoint(marks := {runs[folder].get("id", folder), outcome}):
            kept.add(folder)
        seen |= marks
    return [folder for folder in folders if folder in kept]


def _is_a_runs_model(folder: Path) -> bool:
    """A language model has a ``config.json`` of its own."""
    return folder.name in (MODEL, f"{MODEL}.partial") and (folder.parent / "checkpoint.pt").exists()


def group_runs(folders: Iterable[str | Path]) -> dict[str, list[Path]]:
    """The runs at or below these folders, by a label that names recipe, environment and the settings that differ."""
    runs: dict[Path, dict[str, Any]] = {}
    for folder in map(Path, folders):
        if not (found := sorted(path for path in folder.rglob("config.json") if not _is_a_runs_model(path.parent))):
            raise RunError(f"There is no run in {folder}.")
        runs |= {path.parent.resolve(): read_json(path) for path in found}
    groups: dict[str, list[Path]] = {}
    for folder, run in runs.items():
        config = run["config"]
        peers = [
            x["config"] for x in runs.values() if (x["recipe"], x["config"]["env"]) == (run["recipe"], config["env"])
        ]
        differing = [name for name in config if any(peer.get(name, config[name]) != config[name] for peer in peers)]
        details = [f"{name}={config[name]}" for name in differing if name not in _SAME_EXPERIMENT]
        groups.setdefault(" ".join(filter(None, [run["recipe"], config["env"], *details])), []).append(folder)
    return {label: _distinct(members, runs) for label, members in groups.items()}


def score_table(groups: dict[str, list[Path]]) -> str:
    """The final scores of each group, as a Markdown table."""
    rows = [["Runs", "Finished", "Interquartile mean", "95% interval", "Median"]]
    for label, folders in groups.items():
        summaries = [read_json(path) for folder in folders if (path := folder / "summary.json").exists()]
        scores = np.array([x["eval_return_mean"] for x in summaries if "eval_return_mean" in x])
        cells = ["", "", ""]
        if len(scores):
            mean, low, high = interval(scores)
            cells = [f"{mean:.5g}", f"{low:.5g} to {high:.5g}" if len(scores) > 1 else "", f"{np.median(scores):.5g}"]
        rows.append([label, f"{len(scores)} of {len(folders)}", *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def plot_groups(groups: dict[str, list[Path]], metric: str = "return") -> Any:
    """A figure with a panel per environment: each group's interquartile mean of ``metric``, in its 95% band."""
    panels: dict[str, dict[str, list[np.ndarray]]] = {}
    for label, folders in groups.items():
        paths = [path for folder in folders if (path := folder / "metrics" / "scalars" / f"{metric}.csv").is_file()]
        if curves := [np.loadtxt(path, delimiter=",", ndmin=2).T for path in paths if path.stat().st_size]:
            panels.setdefault(read_json(folders[0] / "config.json")["config"]["env"], {})[label] = curves
    if not panels:
        raise RunError(f"None of these runs has logged {metric!r}.")
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = new_figure(5.0 * columns, 3.4 * rows)
    for position, (env, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        for label, curves in lines.items():
            # Only where all the runs have data: the others would drop out of the mean unseen.
            frames = np.linspace(max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves), 100)
            mean, low, high = interval(np.stack([np.interp(frames, x, y) for x, y in curves]))
            name = label.replace(f" {env}", "", 1) if env else label
            (line,) = axes.plot(frames, mean, label=f"{name} ({len(curves)})")
            axes.fill_between(frames, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(title=env, xlabel="frames", ylabel=metric)
        axes.xaxis.set_major_formatter(lambda frames, _: f"{frames / 1000:g}k")
        axes.grid(alpha=0.3)
        axes.legend()
    return figure
