"""The plots of evaluate.py --explain."""

from pathlib import Path

import numpy as np

from reporting.errors import Matches
from reporting.fonts import for_plots
from reporting.plots import canvas, legend_below, save

MOST_CURVES = 10  # classes in a plot, the commonest
MOST_ROWS = 30  # and in the confusion matrix


def commonest(labels: np.ndarray, count: int) -> list[int]:
    present, boxes = np.unique(labels, return_counts=True)
    return sorted(present[np.argsort(-boxes, kind="stable")[:count]].tolist())


def precision_recall(matches: Matches, curves: np.ndarray, title: str, path: Path) -> None:
    """`curves` is each class's precision at COCO's 101 recalls."""
    figure, grid = canvas(title, 1, 3)
    by_class, by_threshold, calibration = grid[0]
    for label in commonest(matches.true["label"], MOST_CURVES):
        name = " " + for_plots(matches.classes[label][:20])  # matplotlib drops a leading _
        by_class.plot(np.linspace(0, 1, 101), curves[label], label=name)
    by_class.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.03))
    legend_below(by_class)

    thresholds, *values = matches.f1_curve()
    for name, value in zip(("precision", "recall", "F1"), values, strict=True):
        by_threshold.plot(thresholds, value, marker="." if len(value) < 30 else "", label=name)
    by_threshold.axvline(matches.best_threshold(), color="grey", linestyle=":", label="best F1")
    by_threshold.set(xlabel="score threshold", ylim=(0, 1.03))
    legend_below(by_threshold)

    scores, correct = matches.detected["score"], matches.detected["correct"]
    tenth = np.searchsorted(np.quantile(scores, np.linspace(0.1, 1, 10)), scores)
    parts = [tenth == each for each in np.unique(tenth)]
    calibration.plot(*np.transpose([(scores[i].mean(), correct[i].mean()) for i in parts]), "o-")
    calibration.set(xlabel="score", ylabel="fraction of correct boxes", ylim=(-0.03, 1.03))
    save(figure, path)


def confusion(matches: Matches, matrix: np.ndarray, title: str, path: Path) -> None:
    """`matrix` is [true class, detected class], each with a last place for the background."""
    labels = np.concatenate([matches.true["label"], matches.detected["label"]])
    shown = [*commonest(labels, MOST_ROWS), len(matches.classes)]
    names = [for_plots([*matches.classes, "(background)"][label][:30]) for label in shown]
    matrix = matrix[np.ix_(shown, shown)]
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)

    figure, grid = canvas(title, 1, 1)
    figure.set_size_inches(3.5 + 0.45 * len(shown), 2 + 0.4 * len(shown))
    axes = grid[0, 0]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in np.argwhere(matrix).tolist():
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, matrix[row, column], ha="center", va="center", color=colour, size=8)
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(shown)), names)
    axes.set(xlabel="detected as", ylabel="true class")
    save(figure, path)
