"""The paper's tables and figures from finished runs: report.md with its pictures, and each table as LaTeX and CSV.

python report.py runs/demo
python evaluate.py --predictions detr.json --annotations aerial_test.json --out runs/detr-test.json
python report.py runs      # now with DETR among the `scored` figures
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import supervision as sv
import torch
from tyro.conf import Positional

import formats
import paper
import pictures
import plots
import routing
from cli import Problem, one_line_errors, parse, say
from dataset import Data, by_view
from evaluate import load_run_data
from files import appearing, read_json, write_json
from parallel import processes
from results import FIGURES, Experiment, Study, routing_table
from run_folder import Run
from tables import Table, escape_markdown

NOT_COMPARABLE = (
    "Columns marked *the paper's* are cited from Liu and Luo (CVPR 2026), and are no pass mark for ours. Our default "
    "image size, our greedy and constrained decoding, our exact loss and our evaluation code all differ from theirs. "
    "MAVREC's test boxes are declared at 600×337, so its small and medium classes need not be validation's."
)


def write_text(path: Path, text: str) -> None:
    with appearing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


class Page:
    """One study's part of report.md. Its files go into `folder`, with `prefix` before their names."""

    def __init__(self, folder: Path, prefix: str, label: str) -> None:
        self.folder, self.prefix, self.label, self.parts = folder, prefix, label, list[str]()

    def table(self, name: str, title: str, caption: str, table: Table) -> None:
        if table.rows:
            self.parts += [f"### {title}", caption, table.markdown()]
            labelled = Table([self.label or "experiment", *table.header[1:]], table.rows)
            write_text(self.folder / f"{self.prefix}{name}.tex", labelled.latex())
            write_text(self.folder / f"{self.prefix}{name}.csv", labelled.csv())

    def picture(self, name: str, caption: str) -> Path:
        self.parts += [caption, f"![{name}]({self.folder.name}/{self.prefix}{name}.png)"]
        return self.folder / f"{self.prefix}{name}.png"


def add_tables(page: Page, study: Study, outside: dict[Path, dict[str, Any]]) -> None:
    view = f"On the {study.view} view"
    page.table(
        "main", "Main results", f"{view}, with every box given the same score.", study.accuracy(study.main, FIGURES)
    )
    page.table("ablations", "Other experiments", f"{view}.", study.accuracy(study.others, FIGURES))
    if study.mavrec:
        rows = [[name, *figures] for name, figures in paper.VISION_ONLY.items()]
        cited = Table(["", "the paper's val mAP", "the paper's test mAP"], rows)
        page.table("vision-only", "Vision-only detectors, as the paper cites them", NOT_COMPARABLE, cited)
    caption = "Welch's t-test over seeds. An interval that holds 0 is a gain that seed noise could explain."
    page.table("significance", "Against the baseline", caption, study.against_baseline())
    if any(result["gap"]["val"] is not None for each in study.experiments for result in each.results):
        page.table("gap", "The ground–aerial gap", "mAP in each view, and ground less aerial.", study.gaps())
    page.table("stability", "Stability", f"{view}: each seed, and the drop from validation to test.", study.stability())
    page.table(
        "selection", "Selection", "Validation chooses the epoch, and only that one is tested.", study.selection()
    )
    page.table("classes", "AP by class", f"{view}, on {study.last}.", study.per_class())
    page.table("scored", "Ranked by confidence", f"{view}. Compare other detectors here.", study.scored(outside))


def stored_detections(experiment: Experiment, study: Study, data: Data) -> dict[int | str, sv.Detections]:
    """The first seed's predictions on the study's held-out view, by image id."""
    checkpoint = experiment.runs[0].checkpoint(experiment.results[0]["epoch"])
    rows = read_json(checkpoint / "scores" / f"{study.last}-{study.view}.predictions.json")
    ids = data.category_ids[study.last, study.view]
    labels = formats.look_up(rows, "category_id", {ids[name]: n for n, name in enumerate(data.classes) if name in ids})
    found, images = (
        sv.Detections(formats.corners(rows), class_id=labels),
        np.array([row["image_id"] for row in rows], object),
    )
    return {frame.id: found[images == frame.id] for frame in busiest(study, data)}  # type: ignore[misc]


def busiest(study: Study, data: Data) -> list[Any]:
    """Chosen by the ground truth alone, and never by which method looks better."""
    frames = [frame for frame in by_view(data.splits[study.last])[study.view] if len(frame.boxes)]
    return sorted(frames, key=lambda frame: -len(frame.boxes))[:2]


def add_figures(page: Page, study: Study, device: torch.device) -> None:
    logs = {each.name: [run.read_log() for run in each.runs] for each in study.experiments}
    curves = {each.name: logs[each.name] for each in study.main or study.experiments if any(logs[each.name])}
    if not curves:
        return
    page.parts.append("### Training")
    plots.training(curves, study.label, page.picture("training", "Losses, and the curriculum's pairs."))

    data = cache(lambda: load_run_data(study.experiments[0].runs[0]))
    routed = [each for each in study.experiments if any("routing" in line for line in logs[each.name][0])]
    if routed:
        path = page.picture("routing-over-training", "A spread near 0 means that the aligner has collapsed.")
        plots.routing_over_training({each.name: logs[each.name][0] for each in routed[:4]}, study.label, path)
        measured = {each.name: [routing.measure(run, data, device) for run in each.runs] for each in routed}
        caption = (
            "On validation, both views together: the mean gate weights, and the largest size of Pearson's r between "
            "the object count and any pathway's complexity score or gate weight. A dash is a value that does not vary. "
            "The text statistics have read the true boxes, so *text held* fixes them at their mean."
        )
        page.table("routing", "Routing", caption, routing_table(measured, {each.name: each.seeds for each in routed}))
        for number, each in enumerate(routed[:4], start=1):
            path = page.picture(f"routing-{number}", f"Each pathway and view: {escape_markdown(each.name)}.")
            plots.routing_by_count(measured[each.name][0], f"{study.label} {each.name}, seed {each.seeds[0]}", path)

    compared = [each for each in study.main if each.method in ("baseline", "both")] or study.experiments[:2]
    found = {f"{each.name}, seed {each.seeds[0]}": stored_detections(each, study, data()) for each in compared}
    rows = [
        plots.zoomed_comparison(frame, {name: each[frame.id] for name, each in found.items()}, study.label)
        for frame in busiest(study, data())
    ]
    if rows:
        page.parts.append("### Detections")
        caption = f"The {study.last} frames with the most objects. Green is correct, red is wrong, and white is missed."
        pictures.save(pictures.grid(rows), page.picture("detections", caption))


@dataclass
class Options:
    """Write RUNS_DIR/report.md, and its pictures and tables into RUNS_DIR/report."""

    runs_dir: Positional[Path]  # a folder of runs, and of other detectors' figures from evaluate.py's --out
    device: str = "auto"  # for the routing analysis


@one_line_errors()
def main() -> None:
    options = parse(Options)
    runs_dir = options.runs_dir
    runs = [Run(log.parent) for log in sorted(runs_dir.glob("*/log.jsonl"))]
    left_out = [f"{run.folder.name}: not finished" for run in runs if not run.result()]
    by_data: dict[str, list[Run]] = {}
    for run in filter(Run.result, runs):
        by_data.setdefault(json.dumps(run.config()["data"]), []).append(run)
    if not by_data:
        raise Problem(f"{runs_dir}: it holds no finished run")
    studies = [Study(group) for group in by_data.values()]
    outside = {}
    for path in sorted(runs_dir.glob("*.json")):
        try:
            if isinstance(result := read_json(path), dict) and "truth" in result:
                outside[path] = result
        except Problem as problem:
            left_out.append(str(problem))
    for path in (path for path, result in outside.items() if not any(study.split_of(result) for study in studies)):
        left_out.append(f"{path.name}: it was not scored on the ground truth of any table here")

    # A table that this report lacks must not linger from the last one. A list says which files were ours.
    written = runs_dir / "report" / ".written.json"
    for name in read_json(written) if written.is_file() else []:
        (written.parent / Path(name).name).unlink(missing_ok=True)
    others = set(written.parent.glob("*"))

    parts = ["# CrossVL report", "Figures are in percent, as mean ± sample deviation over seeds."]
    with processes(options.device) as where:
        for number, study in enumerate(studies, start=1):
            page = Page(runs_dir / "report", f"{number}-" if len(studies) > 1 else "", study.label)
            add_tables(page, study, outside)
            try:
                add_figures(page, study, where)
            except (Problem, OSError) as problem:  # the tables need only the results, and the figures need the data
                left_out.append(f"some figures: {problem}")
            settings = study.experiments[0].config["settings"]
            source = ", ".join(Path(folder).name for folder in settings["data"]) or "drawn scenes, not MAVREC"
            shared = ", ".join(
                f"{key}={value}" for key, value in (study.shared | {"model": Path(settings["model"]).name}).items()
            )
            parts += [
                f"## {escape_markdown(f'{study.label} {source}'.strip())}",
                escape_markdown(f"Settings: {shared}."),
            ]
            if len({json.dumps(run.config()["code"]) for each in study.experiments for run in each.runs}) > 1:
                parts.append(
                    "These runs were not all trained by the same code; each config.json has its files' hashes."
                )
            parts += page.parts
    if left_out:
        parts += ["## Left out", "\n".join(f"- {escape_markdown(line)}" for line in left_out)]
    write_json(written, sorted(path.name for path in set(written.parent.glob("*")) - others))
    write_text(runs_dir / "report.md", "\n\n".join(parts) + "\n")
    for line in left_out:
        say(f"left out {line}")
    print(runs_dir / "report.md")


if __name__ == "__main__":
    main()
