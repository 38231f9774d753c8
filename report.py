"""The paper's tables and figures from finished runs: report.md, and each table as LaTeX and CSV.

python report.py runs/demo
python evaluate.py --predictions detr.json --annotations aerial_test.json --out runs/detr-test.json
python report.py runs      # now with DETR among the `scored` figures
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import tyro
from tyro.conf import Positional

from data import load_run_data
from readers.coco_file import read_coco
from readers.export import as_coco, shared_ids
from readers.fingerprint import truth_of
from readers.frames import by_view
from reporting import routing_analysis, significance
from reporting.experiments import Experiment
from reporting.lineup import Study
from reporting.page import Page
from reporting.results import Detectors
from reporting.tables import escaped
from runtime.cli import Problem, one_line_errors, say
from runtime.files import read_json, read_text, write_json, write_text
from runtime.parallel import use_device
from runtime.run_folder import Run
from select_checkpoint import analyse_routing, group_by_experiment

HEADING = "# CrossVL report"


@dataclass
class Options:
    """Write RUNS_DIR/report.md, with its pictures and its LaTeX and CSV tables in
    RUNS_DIR/report."""

    runs_dir: Positional[Path]  # a folder that holds runs, or files from evaluate.py --out
    against: str | None = None  # compare every experiment with this one, and not with its nearest
    device: str = "auto"  # used only if a run with CPA has no stored routing analysis


def find_studies(runs_dir: Path, left_out: list[str]) -> list[Study]:
    """Group the finished runs into one study for each data set."""
    runs_by_data: dict[str, list[Run]] = {}
    for log in sorted(runs_dir.glob("*/log.jsonl")):
        run = Run(log.parent)
        if run.result():
            data = json.dumps(run.config()["data"], sort_keys=True)
            runs_by_data.setdefault(data, []).append(run)
        else:
            left_out.append(f"{run.folder.name}: not finished")

    studies = []
    for runs in runs_by_data.values():
        studies.append(Study([Experiment(group) for group in group_by_experiment(runs)]))
    return studies


def find_truth(study: Study) -> None:
    """Hash the true boxes of each split, both as we read them and as data.py exports them. Runs of
    format 1 stored no hash of the classes, so the data is read again."""
    first = study.experiments[0]
    for split in study.splits:
        stored = first.results[0][split].get(study.view, {})
        truths = [stored]
        with suppress(Problem):  # the data may be gone
            dataset = load_run_data(first.runs[0], [split])
            frames = by_view(dataset.splits[split]).get(study.view)
            if frames:
                exported, _ = read_coco(Path(), as_coco(frames, shared_ids(dataset)))
                truths += [truth_of(frames), truth_of(exported.frames)]
        for truth in truths:
            study.split_of.setdefault((truth.get("truth"), truth.get("labels")), split)


def find_other_detectors(runs_dir: Path, page: Page) -> Detectors:
    """Read the files that `evaluate.py --out` or examples/detr.py wrote beside the runs."""
    detectors = {}
    for path in sorted(runs_dir.glob("*.json")):
        with page.or_left_out():
            result = read_json(path)
            if not isinstance(result, dict) or "truth" not in result:
                continue
            if "labels" not in result:
                cause = "it does not say which classes it was scored on; run evaluate.py again"
                raise Problem(f"{path.name}: {cause}")
            detectors[path.stem] = result
    return detectors


def add_study(
    page: Page, study: Study, against: str | None, detectors: Detectors, device: torch.device
) -> None:
    """The tables need only the runs' results. The rest is left out if the data is gone."""
    runs = [run for experiment in study.experiments for run in experiment.runs]
    oldest = min(runs, key=lambda run: run.config()["rules"])  # newer ones record their class ids
    dataset = cache(partial(load_run_data, oldest))

    def analysis_of(run: Run) -> dict[str, Any]:
        file = run.selected() / routing_analysis.FILE
        return read_json(file) if file.is_file() else analyse_routing(run, dataset(), device)

    comparisons = []
    for experiment in study.experiments:
        other = study.find(against) or study.neighbour_of(experiment)
        if other and other is not experiment:
            comparisons.append(significance.compare(experiment, other, study))
    if comparisons:
        with page.or_left_out("the bootstrap: "):
            significance.add_bootstrap(comparisons, study, dataset())
    if detectors:
        find_truth(study)
    page.add_heading(study)
    page.add_tables(study, comparisons, detectors)
    with page.or_left_out("some figures: "):
        page.add_training(study)
        page.add_routing(study, analysis_of)
        page.add_detections(study, dataset())


def check_is_ours(runs_dir: Path) -> None:
    page, folder = runs_dir / "report.md", runs_dir / "report"
    if page.is_file() and not read_text(page, "replace").startswith(HEADING):
        raise Problem(f"{page}: report.py did not write it, and would replace it; move it away")
    if any(folder.glob("*")) and not (folder / ".written.json").is_file() and not page.is_file():
        raise Problem(f"{folder}: report.py did not write it, and would fill it; move it away")


@contextmanager
def replacing_last_report(folder: Path) -> Iterator[None]:
    """Delete the files that the last report wrote, so that no outdated table is left."""
    listing = folder / ".written.json"
    if listing.is_file():
        for name in read_json(listing):
            (folder / Path(name).name).unlink(missing_ok=True)
    not_ours = set(folder.glob("*"))
    try:
        yield
    finally:
        ours = set(folder.glob("*")) - not_ours
        write_json(listing, sorted(path.name for path in ours))


@one_line_errors()
def main() -> None:
    options = tyro.cli(Options)
    runs_dir, against = options.runs_dir, options.against
    check_is_ours(runs_dir)
    page = Page(runs_dir / "report")
    studies = find_studies(runs_dir, page.left_out)
    detectors = find_other_detectors(runs_dir, page)
    if not studies and not detectors:
        cause = "no finished run lies directly inside it, and no file from evaluate.py --out"
        raise Problem(f"{runs_dir}: {cause}; give the folder that holds the runs")
    if against and not any(study.find(against) for study in studies):
        names = "; ".join(name for study in studies for name in study.names.values()) or "none"
        raise Problem(f"--against {against}: no experiment or run has that name; there are {names}")

    page.paragraphs += [HEADING, "Figures are in percent, as mean ± sample deviation over seeds."]
    with use_device(options.device) as device, replacing_last_report(page.folder):
        for number, study in enumerate(studies, start=1):
            page.prefix, page.label = f"{number}-" if len(studies) > 1 else "", study.label
            add_study(page, study, against, detectors, device)
        page.add_detectors_alone(detectors, studies)
    if page.left_out:
        page.paragraphs += ["## Left out", *(f"- {escaped(line)}" for line in page.left_out)]

    write_text(runs_dir / "report.md", "\n\n".join(page.paragraphs) + "\n")
    for line in page.left_out:
        say(f"left out {line}")
    print(runs_dir / "report.md")


if __name__ == "__main__":
    main()
