"""The sections of report.md."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from readers.frames import Dataset, by_view
from reporting import comparison, plots, results, significance
from reporting.errors import Matches
from reporting.experiments import Experiment, model_name, split_and_view, stored_predictions
from reporting.lineup import Study
from reporting.results import Detectors
from reporting.significance import Comparison
from reporting.tables import Table, escape_markdown
from runtime.cli import Problem
from runtime.files import write_text
from runtime.run_folder import Run

MOST_PLOTTED = 4  # experiments whose routing or boxes are drawn
NOT_COMPARABLE = (
    "Columns marked *the paper's* are cited from Liu and Luo (CVPR 2026), and ours need not match "
    "them: the default image size, the decoding, the exact loss and the evaluation code all "
    "differ. MAVREC's test boxes are given for images of 600×337, so *small* and *medium* may mean "
    "other objects there than on validation."
)
NEIGHBOURS = (
    "Each experiment is compared with its nearest neighbour, which is the first one listed before "
    "it that differs in the fewest settings. `report.py --against NAME` chooses another."
)
INTERVALS = (
    "The first 95% interval and p come from Welch's t-test over seeds, and need two seeds on each "
    "side. The second comes from a paired bootstrap over frames, or over whole clips if there are "
    "any, and shows whether these same runs would rank alike on other images."
)
ROUTING = (
    "This gives each pathway's mean gate weight on validation, and Pearson's r between the number "
    "of objects and the pathway's complexity score or gate weight. A dash means that the value is "
    "constant, so r is undefined. CPA's text statistics come from a decoder that has read the true "
    "boxes, so *controlling for the text* replaces them with their mean."
)
ALONE = (
    "These `scored` figures are for the same true boxes and classes. No run of train.py in this "
    "folder was scored on those. To get a run's own splits, use `data.py --export` with the run's "
    "`--model` and `--classes`."
)


@contextmanager
def or_left_out(left_out: list[str], what: str = "") -> Iterator[None]:
    """A part that cannot be made is named at the end of the report, and the rest is written."""
    try:
        yield
    except (Problem, OSError) as problem:
        left_out.append(f"{what}{problem}")


def save_table(table: Table, label: str, path: Path) -> None:
    """The label, such as [demo], goes into the first heading, so that a copied table keeps it."""
    table = replace(table, header=[label or "experiment", *table.header[1:]])
    write_text(path.with_suffix(".tex"), table.latex())
    write_text(path.with_suffix(".csv"), table.csv())


def detectors_alone(detectors: Detectors, studies: Sequence[Study], folder: Path) -> list[str]:
    """Return a table for each set of true boxes on which only other detectors were scored."""
    by_truth: dict[tuple[str, str], Detectors] = {}
    for name, result in detectors.items():
        if not any(results.split_scored_on(study, result) for study in studies):
            by_truth.setdefault((result["truth"], result["labels"]), {})[name] = result

    paragraphs = []
    for number, group in enumerate(by_truth.values(), start=1):
        first = next(iter(group.values()))
        where = split_and_view(first.get("split", ""), first.get("view", "main"))
        table = results.other_detectors(group)
        save_table(table, first.get("label", ""), folder / f"detectors-{number}")
        title = f"## Other detectors, on {first['images']:,} {where}".rstrip() + " images"
        paragraphs += [title, ALONE, table.markdown()]
    return paragraphs


class StudyPage:
    """The part for one data set. Its files go into `folder`, and their names start with
    `prefix`."""

    def __init__(self, study: Study, folder: Path, prefix: str, left_out: list[str]) -> None:
        self.study = study
        self.folder = folder
        self.prefix = prefix
        self.left_out = left_out
        self.view = "the data's only view" if study.view == "main" else f"the {study.view} view"
        self.paragraphs: list[str] = []

    def table(self, name: str, title: str, caption: str, table: Table) -> None:
        if table.rows:
            self.paragraphs += [f"### {title}", caption, table.markdown()]
            save_table(table, self.study.label, self.folder / f"{self.prefix}{name}")

    def picture(self, name: str, caption: str) -> Path:
        """Add a picture to the page, and return the path at which to save it."""
        self.paragraphs += [caption, f"![{name}]({self.folder.name}/{self.prefix}{name}.png)"]
        return self.folder / f"{self.prefix}{name}.png"

    def add_heading(self) -> None:
        study = self.study
        settings = study.experiments[0].settings
        source = ", ".join(Path(folder).name for folder in settings["data"])
        title = f"{study.label} {source or 'drawn scenes, not MAVREC'}".strip()
        shared = study.shared | {"model": model_name(study.shared["model"])}
        listed = ", ".join(f"{key}={value}" for key, value in shared.items())
        self.paragraphs.append("## " + escape_markdown(title))
        self.paragraphs.append(
            escape_markdown(f"Unless its name says otherwise, a run has {listed}.")
        )
        for experiment in study.experiments:
            for leak in experiment.leaks():
                self.paragraphs.append(escape_markdown(f"{study.names[experiment]}, on {leak}."))

        hashes = {run.config()["code_hash"] for each in study.experiments for run in each.runs}
        if len(hashes) > 1:
            self.paragraphs.append(
                "These runs were not all trained by the same code. Runs without a tag are averaged "
                "only if the `code_hash` in their config.json is the same."
            )

    def add_main_tables(self) -> None:
        study = self.study
        caption = f"These figures are for {self.view}, with every box given the same score. "
        caption += "Common classes are those with at least 10 boxes."
        self.table("main", "Main results", caption, results.accuracy(study, study.main))
        caption = "Each name gives the settings in which the experiment differs from those above."
        if study.mavrec:
            caption += " The paper's figures for other values of t1 and t2 are for seed 123 alone."
        self.table("ablations", "Other experiments", caption, results.accuracy(study, study.others))
        if study.mavrec:
            title = "Vision-only detectors, as the paper cites them"
            self.table("vision-only", title, NOT_COMPARABLE, results.vision_only())

    def add_comparisons(self, comparisons: list[Comparison], against: Experiment | None) -> None:
        study = self.study
        rule = NEIGHBOURS
        if against:
            rule = escape_markdown(f"Each experiment is compared with {study.names[against]}.")
        table = significance.as_table(comparisons, study)
        self.table("significance", "Is a difference real?", f"{rule} {INTERVALS}", table)
        verdicts = [escape_markdown(significance.verdict(each, study)) for each in comparisons]
        if verdicts:
            self.paragraphs.append("\n".join(f"- {verdict}" for verdict in verdicts))

    def add_details(self, detectors: Detectors) -> None:
        study = self.study
        caption = "The gap is the mAP of the ground view minus that of the aerial view."
        self.table("gap", "The ground–aerial gap", caption, results.gaps(study))

        caption = "Validation mAP selects one epoch of each run, and only that epoch is tested. "
        caption += "Rare classes are those with under 10 validation boxes."
        self.table("selection", "Each seed", caption, results.selection(study))
        by_seed = {}
        for experiment in study.shown:
            by_seed[study.names[experiment]] = experiment.values(study.held_out, study.view)
        title = f"{study.label} {split_and_view(study.held_out, study.view)} mAP"
        path = self.picture("seeds", "Each dot is a seed, and the line is their mean.")
        plots.seeds(by_seed, title, path)

        caption = f"This is the {study.held_out} AP on {self.view}, with equal scores."
        self.table("classes", "AP by class", caption, results.per_class(study))
        caption = f"These `scored` figures, for {self.view}, are the ones to compare with other "
        caption += "detectors."
        self.table("scored", "Ranked by confidence", caption, results.scored(study, detectors))

    def add_training(self) -> None:
        logs = {}
        for experiment in self.study.shown:
            seeds = [run.read_log() for run in experiment.runs]
            if seeds[0]:
                logs[self.study.names[experiment]] = seeds
        if logs:
            self.paragraphs.append("### Training")
            caption = "Validation during training uses only the few images that `--watch` sets."
            plots.training(logs, self.study.label, self.picture("training", caption))

    def add_routing(self, analysis_of: Callable[[Run], dict[str, Any]]) -> None:
        study = self.study
        analyses = {}
        curves: dict[str, tuple[plots.Log, Sequence[str]]] = {}
        for experiment in dict.fromkeys([*study.shown, *study.experiments]):
            name, first_log = study.names[experiment], experiment.runs[0].read_log()
            if not any("routing" in line for line in first_log):
                continue
            with or_left_out(self.left_out, f"the routing of {name}: "):
                seeds = [analysis_of(run) for run in experiment.runs]
                if len(curves) < MOST_PLOTTED:
                    curves[name] = first_log, seeds[0]["pathways"]
                if any("other_code" in analysis for analysis in seeds):
                    name += ", measured with today's cpa.py"
                analyses[name] = dict(zip(experiment.seeds, seeds, strict=True))

        self.table("routing", "Routing", ROUTING, results.routing(analyses))
        if curves:
            caption = "A spread near 0 means that the aligner gives every image the same vector."
            path = self.picture("routing-over-training", caption)
            plots.routing_over_training(curves, study.label, path)
        for number, name in enumerate(list(analyses)[:MOST_PLOTTED], start=1):
            seed = min(analyses[name])
            path = self.picture(f"routing-{number}", "Each dot is a validation image.")
            plots.routing_by_count(analyses[name][seed], f"{study.label} {name}, seed {seed}", path)

    def add_detections(self, dataset: Dataset) -> None:
        """The frames are chosen by the ground truth alone, never by which method looks better."""
        study, split = self.study, self.study.held_out
        frames = by_view(dataset.splits[split]).get(study.view, [])
        busiest = sorted(range(len(frames)), key=lambda number: -len(frames[number].boxes))[:2]
        if not busiest:
            return
        forked = [each.method for each in study.shown if each not in study.main]
        compared = [each for each in study.shown if each.method in ("baseline", "both", *forked)]
        models = {}
        for experiment in (compared or study.shown)[:MOST_PLOTTED]:
            found = stored_predictions(experiment.checkpoints[0], dataset, split, study.view)
            shown = [frames[number] for number in busiest], [found[number] for number in busiest]
            title = f"{study.label} {study.names[experiment]}, seed {experiment.seeds[0]}".strip()
            models[title] = Matches(*shown, dataset.classes)

        rows = [comparison.panels(models, row, threshold=0) for row in range(len(busiest))]
        self.paragraphs.append("### Detections")
        caption = f"These are the {split} frames with the most objects."
        comparison.save(rows, self.picture("detections", caption))
