"""The sections of report.md."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from readers.frames import Dataset, by_view
from reporting import comparison, paper, plots, results, significance
from reporting.errors import Matches
from reporting.experiments import model_name, split_and_view, stored_predictions
from reporting.lineup import Study
from reporting.results import SCORED, Detectors
from reporting.tables import Row, as_csv, as_latex, as_markdown, escaped
from runtime.cli import Problem
from runtime.files import write_text
from runtime.run_folder import Run

MOST_PLOTTED = 4  # experiments whose routing is drawn
TITLES_AND_CAPTIONS = {
    "main": """Main results

Every box has the same score here. `mAP_common` is over the classes with at least 10 boxes.""",
    "ablations": """Other experiments

Each name gives the settings in which the experiment differs from those above.""",
    "vision-only": """Vision-only detectors, as the paper cites them

Columns marked *the paper's* are cited from Liu and Luo (CVPR 2026); those for other values of t1
and t2 are for seed 123 alone. Ours need not match them, since the image size, decoding, loss and
evaluation code differ. MAVREC's test boxes are given for images of 600×337, so *small* and
*medium* may mean other objects there than on validation.""",
    "significance": """Is a difference real?

Unless `--against` names one, each experiment is compared with its nearest neighbour: the first one
listed before it that differs in the fewest settings. The 95% interval and p are from Welch's t-test
over seeds. The paired bootstrap, over frames or whole clips, shows whether these same runs would
rank alike on other images.""",
    "gap": "The ground–aerial gap\n\nThe gap is the ground view's mAP minus the aerial view's.",
    "selection": "Each seed\n\nValidation mAP selects one epoch, and only that epoch is tested.",
    "classes": "AP by class\n\nThis is on test, if there is a test split, and with equal scores.",
    "scored": "Ranked by confidence\n\nCompare other detectors with these `scored` figures.",
    "routing": """Routing

This gives each pathway's mean gate weight on validation, and Pearson's r between the number of
objects and its complexity score or gate weight. A dash means that r is undefined. CPA's text
statistics come from a decoder that has read the true boxes, so *controlling for the text* replaces
them with their mean.""",
    "detectors": """Other detectors

These `scored` figures are for the same true boxes. To train and score on a run's own splits, use
`data.py --export` with the run's `--model` and `--classes`.""",
}


class Page:
    """Its files go into `folder`. `prefix` and `label` are those of the data set at hand."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.prefix = self.label = ""
        self.paragraphs: list[str] = []
        self.left_out: list[str] = []

    @contextmanager
    def or_left_out(self, what: str = "") -> Iterator[None]:
        """A part that cannot be made is named at the end of the report, and the rest is written."""
        try:
            yield
        except (Problem, OSError) as problem:
            self.left_out.append(f"{what}{problem}")

    def table(self, name: str, rows: list[Row], for_paper: Sequence[str] = ()) -> None:
        """The label, such as [demo], heads the first column, so that a copied table keeps it."""
        if rows:
            self.paragraphs += [f"### {TITLES_AND_CAPTIONS[name]}", as_markdown(rows)]
            path, label = self.folder / f"{self.prefix}{name}", self.label or "name"
            write_text(path.with_suffix(".tex"), as_latex(rows, label, for_paper))
            write_text(path.with_suffix(".csv"), as_csv(rows, label))

    def picture(self, name: str, caption: str) -> Path:
        """Add a picture to the page, and return the path at which to save it."""
        self.paragraphs += [caption, f"![{name}]({self.folder.name}/{self.prefix}{name}.png)"]
        return self.folder / f"{self.prefix}{name}.png"

    def add_heading(self, study: Study) -> None:
        source = ", ".join(Path(folder).name for folder in study.experiments[0].settings["data"])
        view = "" if study.view == "main" else f", {study.view} view"
        shared = study.shared | {"model": model_name(study.shared["model"])}
        listed = ", ".join(f"{key}={value}" for key, value in shared.items())
        lines = [f"## {study.label} {source or 'drawn scenes, not MAVREC'}{view}"]
        lines.append(f"Unless its name says otherwise, a run has {listed}.")
        for experiment, name in study.names.items():
            lines += [f"{name}, on {leak}." for leak in experiment.leaks()]
        self.paragraphs += map(escaped, lines)

    def add_tables(self, study: Study, comparisons: list[Row], detectors: Detectors) -> None:
        for_paper = [f"{split} {key}" for split in study.splits for key in ("mAP", "mAP50")]
        self.table("main", [results.accuracy(study, each) for each in study.main], for_paper)
        self.table("ablations", [results.accuracy(study, each) for each in study.others], for_paper)
        if study.mavrec:
            cited = paper.VISION_ONLY
            rows = [results.with_cited({"": name}, study, "mAP", cited) for name in cited]
            self.table("vision-only", rows)
        self.table("significance", comparisons)
        self.paragraphs += [f"- {escaped(significance.verdict(row, study))}" for row in comparisons]
        two_views = [each for each in study.experiments if each.gap("val").n]
        self.table("gap", [results.gap(study, each) for each in two_views])
        self.table("selection", results.selection(study))
        plots.seeds(study, self.picture("seeds", "Each dot is a seed, and the line is their mean."))
        self.table("classes", results.per_class(study))
        for_paper = [f"{split} {key}" for split in study.splits for key in SCORED]
        self.table("scored", results.scored(study, detectors), for_paper)

    def add_training(self, study: Study) -> None:
        if any(experiment.runs[0].read_log() for experiment in study.shown):
            caption = "### Training\n\nValidation here uses only the few `--watch` images."
            plots.training(study, self.picture("training", caption))

    def add_routing(self, study: Study, analysis_of: Callable[[Run], dict[str, Any]]) -> None:
        rows = []
        first_seeds: dict[str, tuple[plots.Log, dict[str, Any]]] = {}
        for experiment in dict.fromkeys([*study.shown, *study.experiments]):
            name, log = study.names[experiment], experiment.runs[0].read_log()
            if not any("routing" in line for line in log):
                continue
            with self.or_left_out(f"the routing of {name}: "):
                for seed, run in zip(experiment.seeds, experiment.runs, strict=True):
                    analysis = analysis_of(run)
                    remark = ", measured with today's cpa.py" if "other_code" in analysis else ""
                    rows += results.routing(name + remark, seed, analysis)
                    first_seeds.setdefault(f"{name}, seed {experiment.seeds[0]}", (log, analysis))
        self.table("routing", rows)
        for number, name in enumerate(list(first_seeds)[:MOST_PLOTTED], start=1):
            caption = "Each dot is a validation image. A spread near 0 means that the aligner gives"
            path = self.picture(f"routing-{number}", f"{caption} every image the same vector.")
            plots.routing(*first_seeds[name], f"{study.label} {name}", path)

    def add_detections(self, study: Study, dataset: Dataset) -> None:
        """The frames are chosen by the ground truth alone, never by which method looks better."""
        split = study.held_out
        frames = by_view(dataset.splits[split]).get(study.view, [])
        busiest = sorted(range(len(frames)), key=lambda number: -len(frames[number].boxes))[:2]
        if not busiest:
            return
        models = {}
        for experiment in [study.shown[0], *study.shown[1:][-2:]]:  # forks come last
            found = stored_predictions(experiment.checkpoints[0], dataset, split, study.view)
            title = f"{study.label} {study.names[experiment]}, seed {experiment.seeds[0]}"
            shown = [frames[number] for number in busiest], [found[number] for number in busiest]
            models[title] = Matches(*shown, dataset.classes)
        caption = f"### Detections\n\nThese are the {split} frames with the most objects."
        comparison.save(models, range(len(busiest)), 0, self.picture("detections", caption))

    def add_detectors_alone(self, detectors: Detectors, studies: Sequence[Study]) -> None:
        """Add a table for each other set of true boxes on which other detectors were scored."""
        by_truth: dict[tuple[str, str], Detectors] = {}
        for name, result in detectors.items():
            truth = result["truth"], result["labels"]
            if not any(truth in study.split_of for study in studies):
                by_truth.setdefault(truth, {})[name] = result
        for number, (truth, group) in enumerate(by_truth.items(), start=len(studies) + 1):
            rows = [row for study in studies for row in results.scored_on(study, truth)]
            for name, result in group.items():
                rows.append({"": name} | {key: result["scored"][key] for key in SCORED})
            where = split_and_view(result.get("split", ""), result.get("view", "main"))
            self.prefix, self.label = f"{number}-", result.get("label", "")
            self.paragraphs.append(escaped(f"## {self.label} {result['images']:,} {where} images"))
            self.table("detectors", rows, SCORED)
