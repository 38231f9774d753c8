"""evaluate.py --explain: one Markdown page on what a detector gets wrong."""

import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from readers.frames import Dataset, by_view
from reporting import error_plots, pictures
from reporting.errors import CORRECT, ERRORS, Scored
from reporting.experiments import stored_predictions
from reporting.tables import Table, escape_markdown
from runtime.cli import Problem, first_few
from runtime.files import read_text, refuse_to_overwrite, write_text
from runtime.run_folder import Run

PAGE = "errors.md"
HEADING = "# What it gets wrong:"
PICTURES = ("precision-recall.png", "reliability.png", "confusion.png", "worst-frames.png")
WORST_FRAMES = 4
SIZES = {"under 16": 0, "16 to 32": 16, "32 to 96": 32, "96 and over": 96}  # each one's least side
MEANINGS = (
    "on an object, with another class",
    "its class, at an IoU of 0.1 to 0.5",
    "another class, at an IoU of 0.1 to 0.5",
    "on an object that a better box found",
    "on nothing",
    "an object with no box on or near it",
)


def check_folder(folder: Path, inputs: Iterable[Path]) -> None:
    """It may replace an earlier page and its pictures, and nothing else."""
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise Problem(f"{folder}: it is a file; give --explain a folder")
    there = [name for name in (PAGE, *PICTURES) if (folder / name).exists()]
    if there and not (PAGE in there and read_text(folder / PAGE, "replace").startswith(HEADING)):
        raise Problem(f"{folder}: it has a {there[0]} of your own; give --explain another folder")
    inputs = list(inputs)
    for name in there:
        refuse_to_overwrite(folder / name, inputs)


def share(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None


def error_table(scored: Scored) -> Table:
    rows = []
    as_it_is, counts = scored.map50(), scored.counts()
    for kind, (name, meaning) in enumerate(zip(ERRORS, MEANINGS, strict=True), start=1):
        cost = max(0.0, scored.map50(kind) - as_it_is)
        rows.append([f"{name}: {meaning}", counts[name], cost])
    return Table(["error", "count", "mAP50 that it costs"], rows)


def class_table(scored: Scored, threshold: float) -> Table:
    matrix, curves = scored.confusion(threshold), scored.curves()
    rows = []
    for label, name in enumerate(scored.classes):
        found, true, detected = matrix[label, label], matrix[label].sum(), matrix[:, label].sum()
        if true or detected:
            at_50 = 100 * curves[label].mean() if label in curves else None
            shares = share(found, detected), share(found, true)
            rows.append([name, int(true), int(detected), *shares, at_50])
    return Table(["class", "true boxes", "detected", "precision", "recall", "AP50"], rows)


def recall_table(views: Iterable[Scored], threshold: float) -> Table:
    """A column for each view. Crowdedness is in quarters of the true boxes, of all views."""
    found, sides, neighbours, names = [], [], [], []
    for scored in views:
        frames = scored.truths["frame"]
        found.append(scored.truths["found_at"] >= threshold)
        sides.append(np.sqrt(scored.truths["area"].clip(0)))
        neighbours.append(np.bincount(frames)[frames])
        names.append(np.array([frame.view for frame in scored.frames])[frames])
    is_found, side, crowd, view = map(np.concatenate, (found, sides, neighbours, names))

    groups = {"all": np.ones_like(is_found)}
    for name, (least, most) in zip(SIZES, pairwise([*SIZES.values(), np.inf]), strict=True):
        groups[f"side {name} px"] = (side >= least) & (side < most)
    limits: Any = np.quantile(crowd, [0.25, 0.5, 0.75, 1], method="lower") if len(crowd) else []
    for below, most in pairwise(np.unique([0, *limits]).tolist()):
        objects = f"{below + 1} to {most}" if below + 1 < most else most
        groups[f"{objects} objects in the image"] = (crowd > below) & (crowd <= most)

    rows = []
    for name, in_group in groups.items():
        row: dict[str, Any] = {"": name}
        for its_view in np.unique(view).tolist():
            boxes = is_found[in_group & (view == its_view)]
            row[f"{its_view} boxes"] = len(boxes)
            row[f"{its_view} recall"] = share(boxes.sum(), len(boxes))
        if in_group.any():
            rows.append(row)
    return Table.of(rows)


def worst_frames(scored: Scored, threshold: float, path: Path) -> list[str]:
    guesses, truths, count = scored.guesses, scored.truths, len(scored.frames)
    is_wrong = (guesses["kind"] != CORRECT) & (guesses["score"] >= threshold)
    wrong = np.bincount(guesses["frame"][is_wrong], minlength=count)
    unfound = np.bincount(truths["frame"][truths["found_at"] < threshold], minlength=count)
    rows, drawn = [], []
    for number in np.argsort(-wrong - unfound, kind="stable")[:WORST_FRAMES].tolist():
        frame = scored.frames[number]
        if wrong[number] or unfound[number]:
            rows.append([frame.name or str(frame.id), int(unfound[number]), int(wrong[number])])
            with suppress(Problem):  # its image is not at hand
                drawn.append(error_plots.truth_and_detections(scored, number, threshold))
    if not rows:
        return ["No frame has an error."]
    paragraphs = [Table(["frame", "not found", "wrong"], rows).markdown()]
    if not drawn:
        return [*paragraphs, "To see them, give `--data` the folder that holds the images."]
    pictures.save(pictures.grid(drawn), path)
    legend = "Green is found or correct, yellow is not found, and red is wrong."
    return [*paragraphs, legend, f"![The worst frames]({path.name})"]


def write_page(folder: Path, title: str, scored: Scored, *other_views: Scored) -> dict[str, Any]:
    """Returns what `--json` adds."""
    title = " ".join(title.split())
    heading = f"{HEADING} {escape_markdown(title)}"
    write_text(folder / PAGE, heading)  # first, since it marks the pictures as ours
    curves, reliability, confusion, worst = (folder / name for name in PICTURES)
    for name in PICTURES:
        (folder / name).unlink(missing_ok=True)

    best = scored.best_threshold()
    threshold = best or 0.0
    counts = f"{len(scored.truths):,} true boxes and {len(scored.guesses):,} detections"
    page = [heading, f"{len(scored.frames):,} images, {counts}. mAP50 is {scored.map50():.2f}."]
    page[-1] += " Figures are in percent, at an IoU of 0.5, with boxes ranked by confidence."
    page += [
        "## Errors",
        "TIDE's six kinds (Bolya et al., 2020), at any score. Costs do not add up.",
    ]
    page.append(error_table(scored).markdown())

    if best is not None:
        f1 = 100 * scored.f1_curve()[3].max()
        shown = math.floor(best * 1000) / 1000  # so that it keeps the same boxes
        page += [
            "## The threshold",
            f"F1 is best, {f1:.2f}, at **{shown:g}**. The tables below use it.",
        ]
        page.append(f"![Precision and recall]({curves.name})")
        page += ["Where scores are the IoU to expect, they lie on the diagonal."]
        page.append(f"![Scores against IoU]({reliability.name})")
        error_plots.precision_recall(scored, title, curves)
        error_plots.reliability(scored, title, reliability)

    page += ["## By class", class_table(scored, threshold).markdown()]
    page.append(f"![The confusion matrix]({confusion.name})")
    error_plots.confusion(scored, threshold, title, confusion)
    page += ["## Recall by size, crowdedness and view"]
    page.append(recall_table([scored, *other_views], threshold).markdown())

    cut_off = [frame.name for frame, cut in zip(scored.frames, scored.cut_off, strict=True) if cut]
    page += ["## Outputs that were cut off", "None is marked so."]
    if cut_off:
        names = escape_markdown(" ".join(first_few(cut_off, 10).split()))
        page[-1] = f"{len(cut_off):,} reached the length limit, which `--tiles` eases: {names}"
    page += ["## The worst frames", *worst_frames(scored, threshold, worst)]
    write_text(folder / PAGE, "\n\n".join(page) + "\n")
    return {"errors": scored.counts(), "best_threshold": best}


def write_runs_page(run: Run, epoch: int, dataset: Dataset) -> None:
    """From the validation predictions that the epoch has stored."""
    views = []
    for view, frames in by_view(dataset.splits["val"]).items():
        detections = stored_predictions(run.checkpoint(epoch), dataset, "val", view)
        views.append(Scored(frames, detections, dataset.classes))
    title = f"{dataset.label} epoch {epoch}, val {views[0].frames[0].view}"
    write_page(run.folder / "errors", title, *views)
