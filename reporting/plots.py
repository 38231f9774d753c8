"""The report's plots of training and of routing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from reporting.experiments import split_and_view
from reporting.fonts import for_plots
from reporting.lineup import Study
from reporting.routing_analysis import correlation
from runtime.files import atomic_write

matplotlib.rcParams["text.parse_math"] = False  # names stay text
matplotlib.rcParams["pdf.fonttype"] = 42  # publishers refuse the default, Type 3
matplotlib.rcParams["axes.spines.top"] = False
matplotlib.rcParams["axes.spines.right"] = False

LEGEND: dict[str, Any] = {"frameon": False, "fontsize": 8, "columnspacing": 1}
POINTS = 60  # in a smoothed curve
Log = Sequence[dict[str, Any]]


def canvas(title: str, rows: int, columns: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(3.6 * columns, 7), 3.2 * rows + 0.5), layout="constrained")
    figure.suptitle(for_plots(title))
    return figure, figure.subplots(rows, columns, squeeze=False)


def legend_below(axes: Any, columns: int = 3) -> None:
    """Put the legend outside the axes, where it hides no curve."""
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=columns, **LEGEND)


def save(figure: Figure, path: Path) -> None:
    """Write a PNG for the page, and beside it a PDF for a paper."""
    for kind in ("png", "pdf"):
        with atomic_write(path.with_suffix(f".{kind}")) as scratch:
            figure.savefig(scratch, format=kind, dpi=100)


def smooth(log: Log, key: str, view: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return steps and values, each averaged over one stretch of the run."""
    steps, values = [], []
    for line in log:
        value = line.get(key, {}).get(view) if view else line.get(key)
        if value is not None:
            steps.append(line["step"])
            values.append(value)
    if not steps:
        return np.empty(0), np.empty(0)
    points = min(POINTS, len(steps))
    middles = [part[len(part) // 2] for part in np.array_split(steps, points)]
    means = [part.mean(0) for part in np.array_split(np.array(values, dtype=float), points)]
    return np.array(middles), np.array(means)


def training(study: Study, path: Path) -> None:
    figure, grid = canvas(f"{study.label} Training, with a line for each seed", 1, 3)
    loss, validation, accuracy = grid[0]
    legend = {}
    for number, experiment in enumerate(study.shown):
        style = {"color": f"C{number}", "linewidth": 1}
        for run in experiment.runs:
            log = run.read_log()
            (legend[study.names[experiment]],) = loss.plot(*smooth(log, "detection"), **style)
            watched = [line["watch"] for line in log if "watch" in line]
            epochs = [watch["epoch"] for watch in watched]
            validation.plot(epochs, [watch["val_loss"] for watch in watched], ".-", **style)
            accuracy.plot(
                epochs, [watch["mAP"].get(study.view) for watch in watched], ".-", **style
            )

    loss.set(xlabel="step", title="detection loss in training")
    for axes, name in ((validation, "validation loss"), (accuracy, "validation mAP")):
        axes.set(xlabel="epoch", title=name)
        axes.locator_params("x", integer=True)
    names = map(for_plots, legend)
    figure.legend(legend.values(), names, loc="outside lower center", ncols=4, **LEGEND)
    save(figure, path)


def seeds(study: Study, path: Path) -> None:
    """Draw a dot for each seed, as the paper's Figure 3 does."""
    figure, grid = canvas(f"{study.label} {split_and_view(study.held_out, study.view)} mAP", 1, 1)
    axes = grid[0, 0]
    for place, experiment in enumerate(study.shown):
        values = np.array(experiment.values(study.held_out, study.view), dtype=float)
        nudges = 0.06 * (np.arange(len(values)) - (len(values) - 1) / 2)
        axes.scatter(values, place + nudges, zorder=3)
        axes.vlines(values.mean(), place - 0.25, place + 0.25, color="black")
    names = [for_plots(study.names[each]) for each in study.shown]
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="mAP", ylim=(len(names) - 0.5, -0.5))
    save(figure, path)


def routing(log: Log, analysis: dict[str, Any], title: str, path: Path) -> None:
    """The first row follows training. Each view then has a row against the number of objects."""
    views = sorted(set(analysis["view"]))
    figure, grid = canvas(title, 1 + len(views), 2)
    weights, spread = grid[0]
    for view, dashes, row in zip(views, ("-", "--", ":"), grid[1:], strict=False):
        steps, values = smooth(log, "routing", view)
        for number, curve in enumerate(values.T):
            label = analysis["pathways"][number] + ("" if view == "main" else f", {view}")
            weights.plot(steps, curve, dashes, color=f"C{number}", label=label)
        scatter_by_count(row[0], analysis, "complexity", view, "complexity score")
        scatter_by_count(row[1], analysis, "weights", view, "gate weight")
    weights.set(xlabel="step", ylabel="mean gate weight", ylim=(-0.03, 1.03))
    legend_below(weights, columns=2)
    spread.plot(*smooth(log, "aligned_spread"), color="black")
    spread.set(xlabel="step", ylabel="spread of aligned vectors", ylim=(0, None))
    save(figure, path)


def scatter_by_count(axes: Any, analysis: dict[str, Any], key: str, view: str, name: str) -> None:
    in_view = np.array(analysis["view"]) == view
    objects = np.array(analysis["objects"])[in_view]
    values = np.array(analysis["as trained"][key])[in_view]
    for number, pathway in enumerate(analysis["pathways"]):
        r = correlation(analysis, "as trained", key, number, view)
        label = f"{pathway}: r is undefined" if r is None else f"{pathway}: r = {r:+.2f}"
        nudge = 0.12 * (number - 1)  # so that the pathways do not hide each other
        axes.scatter(objects + nudge, values[:, number], s=8, alpha=0.6, label=label)
    image = "image" if view == "main" else f"{view} image"
    axes.set(xlabel=f"objects in the {image}", ylabel=name, ylim=(-0.05, 1.05))
    axes.locator_params("x", integer=True)
    legend_below(axes, columns=2)
