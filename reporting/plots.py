"""The report's plots of training and of routing."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from reporting.fonts import for_plots
from reporting.routing_analysis import correlation
from runtime.files import atomic_write

matplotlib.rcParams["text.parse_math"] = False  # names stay text
matplotlib.rcParams["pdf.fonttype"] = 42  # publishers refuse the default, Type 3
matplotlib.rcParams["axes.spines.top"] = False
matplotlib.rcParams["axes.spines.right"] = False

LEGEND: dict[str, Any] = {"frameon": False, "fontsize": 8, "columnspacing": 1}
POINTS = 60  # in a smoothed curve
Log = Sequence[dict[str, Any]]


def canvas(title: str, rows: int, columns: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(3.6 * columns, 7), 3.2 * rows + 0.5), layout="constrained")
    figure.suptitle(for_plots(title))
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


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


def training(logs: Mapping[str, Sequence[Log]], title: str, path: Path) -> None:
    """`logs` holds each experiment's logs, one for each seed."""
    figure, grid = canvas(f"{title} Training, with a line for each seed", 1, 3)
    loss, validation, accuracy = grid[0]
    lines = []
    for number, seeds in enumerate(logs.values()):
        style = {"color": f"C{number}", "linewidth": 1}
        for log in seeds:
            (curve,) = loss.plot(*smooth(log, "detection"), **style)
            watched = [line["watch"] for line in log if "watch" in line]
            epochs = [watch["epoch"] for watch in watched]
            validation.plot(epochs, [watch["val_loss"] for watch in watched], marker=".", **style)
            first_view = [next(iter(watch["mAP"].values()), None) for watch in watched]
            accuracy.plot(epochs, first_view, marker=".", **style)
        lines.append(curve)

    loss.set(xlabel="step", title="detection loss in training")
    for axes, name in ((validation, "validation loss"), (accuracy, "validation mAP")):
        axes.set(xlabel="epoch", title=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(lines, map(for_plots, logs), loc="outside lower center", ncols=4, **LEGEND)
    save(figure, path)


def seeds(values: Mapping[str, Sequence[float | None]], title: str, path: Path) -> None:
    """Draw a dot for each seed, as the paper's Figure 3 does."""
    figure, grid = canvas(title, 1, 1)
    axes = grid[0, 0]
    for place, by_seed in enumerate(values.values()):
        known = [value for value in by_seed if value is not None]
        if known:
            nudges = 0.06 * (np.arange(len(known)) - (len(known) - 1) / 2)
            axes.scatter(place + nudges, known, color=f"C{place}", zorder=3)
            axes.hlines(np.mean(known), place - 0.25, place + 0.25, color="black")
    axes.set_xticks(range(len(values)), [for_plots(name).replace(", ", "\n") for name in values])
    axes.set(ylabel="mAP", xlim=(-0.5, len(values) - 0.5))
    save(figure, path)


def routing_over_training(
    logs: Mapping[str, tuple[Log, Sequence[str]]], title: str, path: Path
) -> None:
    """`logs` holds each experiment's log and the names of its pathways."""
    title = f"{title} CPA during training, first seed"
    figure, grid = canvas(title, 2, len(logs), sharey="row", sharex=True)
    colours: dict[str, str] = {}
    legend = {}
    for column, (name, (log, pathways)) in enumerate(logs.items()):
        weights, spread = grid[:, column]
        views = sorted({view for line in log for view in line.get("routing", ())})
        for view, dashes in zip(views, ("-", "--", ":"), strict=False):
            steps, values = smooth(log, "routing", view)
            for pathway, curve in zip(pathways, values.T, strict=True):
                colour = colours.setdefault(pathway, f"C{len(colours)}")
                label = pathway if view == "main" else f"{pathway}, {view}"
                legend[label] = weights.plot(steps, curve, dashes, color=colour)[0]
        weights.set(title=name, ylim=(-0.03, 1.03))
        spread.plot(*smooth(log, "aligned_spread"), color="black")
        spread.set(xlabel="step")

    grid[0, 0].set_ylabel("mean gate weight")
    grid[1, 0].set(ylabel="spread of aligned vectors", ylim=(0, None))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, **LEGEND)
    save(figure, path)


def routing_by_count(analysis: dict[str, Any], title: str, path: Path) -> None:
    views = sorted(set(analysis["view"]))
    figure, grid = canvas(title, len(views), 2, sharey=True)
    for view, (scores, weights) in zip(views, grid, strict=True):
        scatter_by_count(scores, analysis, "complexity", view)
        scores.set(title="complexity score")
        scatter_by_count(weights, analysis, "weights", view)
        weights.set(title="gate weight")
    save(figure, path)


def scatter_by_count(axes: Any, analysis: dict[str, Any], key: str, view: str) -> None:
    in_view = np.array(analysis["view"]) == view
    objects = np.array(analysis["objects"])[in_view]
    values = np.array(analysis["as trained"][key])[in_view]
    for number, pathway in enumerate(analysis["pathways"]):
        r = correlation(analysis, "as trained", key, number, view)
        label = f"{pathway}: r is undefined" if r is None else f"{pathway}: r = {r:+.2f}"
        nudge = 0.12 * (number - 1)  # so that the pathways do not hide each other
        axes.scatter(objects + nudge, values[:, number], s=8, alpha=0.6, label=label)
    image = "image" if view == "main" else f"{view} image"
    axes.set(xlabel=f"objects in the {image}", ylim=(-0.05, 1.05), yticks=[0, 0.5, 1])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend_below(axes, columns=2)
