"""The pictures of evaluate.py --explain."""

from pathlib import Path

import numpy as np
from PIL import Image

from readers.images import decode_frame, inspect
from reporting import hits, pictures
from reporting.comparison import with_boxes
from reporting.errors import CORRECT, Scored
from reporting.fonts import for_plots
from reporting.plots import canvas, save

MOST_CURVES = 10  # classes in a plot, the commonest
MOST_ROWS = 30  # and in the confusion matrix
WIDTH = 480  # of a frame


def commonest(scored: Scored, count: int) -> list[int]:
    labels = np.concatenate([scored.truths["label"], scored.guesses["label"]])
    present, boxes = np.unique(labels, return_counts=True)
    return sorted(present[np.argsort(-boxes, kind="stable")[:count]].tolist())


def precision_recall(scored: Scored, title: str, path: Path) -> None:
    figure, grid = canvas(title, 1, 2)
    by_class, by_threshold = grid[0]
    curves = scored.curves()
    shown = [label for label in commonest(scored, MOST_CURVES) if label in curves]
    lines = [by_class.plot(hits.RECALLS, curves[label])[0] for label in shown]
    names = [for_plots(scored.classes[label][:30]) for label in shown]
    by_class.legend(lines, names, frameon=False, fontsize=8, loc="lower left")
    by_class.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.03))

    thresholds, *values = scored.f1_curve()
    for name, value in zip(("precision", "recall", "F1"), values, strict=True):
        by_threshold.plot(thresholds, value, marker="." if len(value) < 30 else "", label=name)
    by_threshold.axvline(scored.best_threshold() or 0, color="grey", linestyle=":", label="best F1")
    by_threshold.set(xlabel="threshold", ylim=(0, 1.03))
    by_threshold.legend(frameon=False, fontsize=8, loc="lower left")
    save(figure, path)


def reliability(scored: Scored, title: str, path: Path) -> None:
    figure, grid = canvas(title, 1, 2)
    tracking, spread = grid[0]
    guesses = scored.guesses
    tenths = np.array_split(guesses, min(10, len(guesses)))
    scores = [tenth["score"].mean() for tenth in tenths]
    means = [tenth["iou"].mean() for tenth in tenths]
    quartiles = np.array([np.percentile(tenth["iou"], [25, 75]) for tenth in tenths])
    tracking.plot([0, 1], [0, 1], color="grey", linestyle=":")
    tracking.fill_between(scores, *quartiles.T, alpha=0.25, label="middle half")
    tracking.plot(scores, means, "o-", markersize=4, label="mean")
    tracking.set(xlabel="score", ylabel="IoU with the truth")
    tracking.legend(frameon=False, fontsize=8, loc="lower right")

    is_correct = guesses["kind"] == CORRECT
    groups = [guesses["score"][~is_correct], guesses["score"][is_correct]]
    spread.hist(groups, 20, stacked=True, color=["C3", "C2"], label=["wrong", "correct"])
    spread.set(xlabel="score", ylabel="detections")
    spread.legend(frameon=False, fontsize=8)
    save(figure, path)


def confusion(scored: Scored, threshold: float, title: str, path: Path) -> None:
    shown = [*commonest(scored, MOST_ROWS), len(scored.classes)]
    names = [for_plots([*scored.classes, "(nothing)"][label][:30]) for label in shown]
    matrix = scored.confusion(threshold)[np.ix_(shown, shown)]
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


def truth_and_detections(scored: Scored, number: int, threshold: float) -> list[Image.Image]:
    frame = scored.frames[number]
    if not frame.digest:  # it came with a predictions file
        inspect(frame)
    scale = WIDTH / max(frame.size)
    image = decode_frame(frame).resize(tuple(np.ceil(np.multiply(frame.size, scale)).astype(int)))

    truths = scored.truths[scored.truths["frame"] == number]
    guesses = scored.guesses[scored.guesses["frame"] == number]
    guesses = guesses[guesses["score"] >= threshold]
    sides = [
        (frame.boxes[frame.wanted], truths, truths["found_at"] >= threshold, "yellow", "truth"),
        (guesses["box"], guesses, guesses["kind"] == CORRECT, "red", "detected"),
    ]
    row = []
    for boxes, records, is_right, wrong_colour, title in sides:
        colours = ["lime" if right else wrong_colour for right in is_right]
        names = [scored.classes[label] for label in records["label"]]
        few = len(names) <= pictures.MOST_LABELS
        title = f"{title}: {frame.name[-45:]}"
        row.append(with_boxes(image, boxes * scale, colours, title, names if few else []))
    return row
