"""evaluate.py --explain: one Markdown page on what a detector gets wrong."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from readers.frames import MAX_BOXES
from reporting import comparison, error_plots
from reporting.errors import Matches, percent_of, rounded_down
from reporting.experiments import cut_off_causes
from reporting.tables import Row, as_markdown, escaped
from runtime.cli import Problem, first_few
from runtime.files import read_text, write_text

PAGE = "errors.md"
HEADING = "# What it gets wrong:"
PICTURES = ("precision-recall", "confusion", "worst-frames")
FILES = [name + suffix for name in PICTURES for suffix in (".png", ".pdf")]
WORST_FRAMES = 4
ERRORS = {  # hotcoco's key -> ours, and what it means
    "Cls": ("classification", "the box fits an object, but has the wrong class"),
    "Loc": ("localization", "the class is right, but the IoU is only 0.1 to 0.5"),
    "Both": ("both", "the class is wrong, and the IoU is only 0.1 to 0.5"),
    "Dupe": ("duplicate", "a box with a higher score already found the object"),
    "Bkg": ("background", "the box overlaps no object"),
    "Miss": ("missed", "no box is on or near the object"),
}


def check_folder(folder: Path) -> None:
    """Refuse a folder in which anything but an earlier error page would be replaced."""
    folder = folder.resolve()
    if folder.is_file():
        raise Problem(f"{folder}: it is a file; give --explain a folder")
    there = [name for name in (PAGE, *FILES) if (folder / name).exists()]
    if there and not (PAGE in there and read_text(folder / PAGE, "replace").startswith(HEADING)):
        raise Problem(f"{folder}: {there[0]} is a file of your own; give --explain another folder")


def error_table(tide: dict[str, Any]) -> list[Row]:
    rows = []
    for key, (name, meaning) in ERRORS.items():
        row = {"error": f"{name}: {meaning}", "count": tide["counts"][key]}
        rows.append(row | {"mAP50 gained by fixing it": 100 * max(0.0, tide["delta_ap"][key])})
    return rows


def class_table(matches: Matches, curves: np.ndarray, threshold: float) -> list[Row]:
    kept = matches.detected[matches.detected["score"] >= threshold]
    rows = []
    for label, name in enumerate(matches.classes):
        is_correct = kept["correct"][kept["label"] == label]
        true = int((matches.true["label"] == label).sum())
        row: Row = {"class": name, "true boxes": true, "detected": len(is_correct)}
        row["precision"] = percent_of(is_correct.sum(), len(is_correct))
        row["recall"] = percent_of(is_correct.sum(), true)
        row["AP50"] = 100 * curves[label].mean() if true else None
        rows.append(row)
    return [row for row in rows if row["true boxes"] or row["detected"]] or rows


def ranges(what: str, values: np.ndarray, starts: list[int]) -> dict[str, np.ndarray]:
    """Each range's name -> which of the values lie in it."""
    groups = {}
    for start, end in pairwise(starts):
        groups[f"{what}: {start} to under {end}"] = (values >= start) & (values < end)
    groups[f"{what}: {starts[-1]} or more"] = values >= starts[-1]
    return groups


def recall_table(views: Sequence[Matches], threshold: float) -> list[Row]:
    """Each view has its own columns. A range with no box in any view is left out."""
    rows: dict[str, Row] = {}
    shown = {"all"}
    for matches in views:
        true = matches.true
        view = f"{matches.frames[0].view} " if len(views) > 1 else ""
        objects = np.bincount(true["frame"])[true["frame"]]
        groups = {"all": np.ones(len(true), dtype=bool)}
        groups |= ranges("side in px", np.sqrt(true["area"].clip(0)), [0, 16, 32, 96])
        groups |= ranges("objects in the image", objects, [1, 5, 10, 20, 50, 100])
        for name, in_group in groups.items():
            is_found = true["found_at"][in_group] >= threshold
            row = rows.setdefault(name, {"": name})
            row[f"{view}boxes"] = len(is_found)
            row[f"{view}recall"] = percent_of(is_found.sum(), len(is_found))
            if len(is_found):
                shown.add(name)
    return [row for name, row in rows.items() if name in shown]


def cut_off_outputs(matches: Matches) -> list[str]:
    names: dict[bool, list[str]] = {True: [], False: []}  # by whether the model was looping
    for frame, found in zip(matches.frames, matches.detections, strict=True):
        if found.metadata.get("cut_off"):
            names[bool(found.metadata.get("looping"))].append(frame.name)
    paragraphs = []
    for looping, its_names in names.items():
        for cause in cut_off_causes(len(its_names), len(its_names) * looping):
            paragraphs.append(f"{cause}: {escaped(first_few(its_names, 10))}")
    return ["## Outputs that were cut off", *paragraphs] if paragraphs else []


def worst_frames(matches: Matches, threshold: float, path: Path) -> list[str]:
    detected, true, count = matches.detected, matches.true, len(matches.frames)
    is_wrong = ~detected["correct"] & (detected["score"] >= threshold)
    wrong = np.bincount(detected["frame"][is_wrong], minlength=count)
    unfound = np.bincount(true["frame"][true["found_at"] < threshold], minlength=count)
    most = min(WORST_FRAMES, np.count_nonzero(wrong + unfound))
    worst = np.argsort(-wrong - unfound, kind="stable")[:most].tolist()
    if not worst:
        return ["No frame has an error."]
    rows = []
    for number in worst:
        name = matches.frames[number].name or str(matches.frames[number].id)
        rows.append({"frame": name, "not found": int(unfound[number]), "wrong": int(wrong[number])})
    with suppress(Problem):  # their images are not at hand
        comparison.save({"detected": matches}, worst, threshold, path)
        return [as_markdown(rows), f"![The worst frames]({path.name})"]
    return [as_markdown(rows), "To see them, give `--data` the folder that holds the images."]


def write_page(
    folder: Path, title: str, views: Sequence[Matches], threshold: float | None = None
) -> dict[str, Any]:
    """Write the page for the first of `views`, and return the keys that `--json` adds."""
    heading = f"{HEADING} {escaped(title)}"
    write_text(folder / PAGE, heading)  # first, since it marks the pictures as ours
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
    precision_recall, confusion, worst = (folder / f"{name}.png" for name in PICTURES)

    matches = views[0]
    evaluation = matches.evaluation()
    tide = evaluation.tide_errors()
    curves = evaluation.eval["precision"][0, :, :, 0, 0].T  # [classes, recalls]
    page = [
        heading,
        f"There are {len(matches.frames):,} images, {len(matches.true):,} true boxes and "
        f"{len(matches.detected):,} detections. mAP50 is {100 * tide['ap_base']:.2f}. "
        "Figures are in percent, at an IoU of 0.5, with boxes ranked by confidence.",
        "## Errors",
        "These are TIDE's six kinds (Bolya et al., 2020), at any score. The gains do not add up.",
        as_markdown(error_table(tide)),
    ]
    best = matches.best_threshold()
    if threshold is None:
        threshold = best or 0.0
    if best is not None and len(matches.true):
        error_plots.precision_recall(matches, curves, title, precision_recall)
        page += [
            "## The threshold",
            f"On these images the best F1 is {matches.at(best)['f1']:.2f}, at a threshold of "
            f"**{rounded_down(best)}**. The tables below use {rounded_down(threshold)}.",
            f"![Precision and recall]({precision_recall.name})",
        ]
    matrix = evaluation.confusion_matrix(max_det=MAX_BOXES, min_score=threshold)["matrix"]
    error_plots.confusion(matches, matrix, title, confusion)
    page += [
        "## By class",
        as_markdown(class_table(matches, curves, threshold)),
        f"![The confusion matrix]({confusion.name})",
        "## Recall by box size and by number of objects",
        as_markdown(recall_table(views, threshold)),
        *cut_off_outputs(matches),
        "## The worst frames",
        *worst_frames(matches, threshold, worst),
    ]
    write_text(folder / PAGE, "\n\n".join(page) + "\n")
    counts = {name: tide["counts"][key] for key, (name, _) in ERRORS.items()}
    return {"errors": counts, "best_threshold": best}
