"""One study's part of report.md, section by section."""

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
from reporting.significance import Comparison
from reporting.tables import Table, escape_markdown
from runtime.cli import Problem
from runtime.files import write_text
from runtime.run_folder import Run

MOST_PLOTTED = 4  # experiments whose routing or boxes are drawn
NOT_COMPARABLE = (
    "Columns marked *the paper's* are cited from Liu and Luo (CVPR 2026), and are no pass mark for "
    "ours. Our default image size, our greedy and constrained decoding, our exact loss and our "
    "evaluation code all differ from theirs. MAVREC's test boxes are declared at 600×337, so its "
    "small and medium classes need not be validation's."
)
NEIGHBOURS = (
    "Each experiment is set against its nearest neighbour: of those listed before it, the first "
    "that differs from it in the fewest settings. `report.py --against NAME` chooses another."
)
INTERVALS = (
    "The first 95% interval and p are Welch's t-test over seeds: would other seeds agree? The "
    "second is a paired bootstrap of these very runs over frames, or over whole clips where there "
    "are clips: would other footage agree?"
)
ROUTING = (
    "On validation, in each view: each pathway's mean gate weight, and Pearson's r between "
    "the object count and its complexity score or gate weight. At a dash, r is undefined. The text "
    "statistics have read the true boxes, so *controlling for the text* fixes them at their mean."
)

Logs = dict[Experiment, list[plots.Log]]  # one for each seed


@contextmanager
def or_left_out(left_out: list[str], what: str = "") -> Iterator[None]:
    """A part that cannot be made is named at the end of the report, and the rest is written."""
    try:
        yield
    except (Problem, OSError) as problem:
        left_out.append(f"{what}{problem}")


class Page:
    """Its pictures and tables go into `folder`, with `prefix` before their names."""

    def __init__(self, study: Study, folder: Path, prefix: str) -> None:
        self.study = study
        self.folder = folder
        self.prefix = prefix
        self.paragraphs: list[str] = []

    def table(self, name: str, title: str, caption: str, table: Table) -> None:
        if not table.rows:
            return
        self.paragraphs += [f"### {title}", caption, table.markdown()]
        labelled = replace(table, header=[self.study.label or "experiment", *table.header[1:]])
        write_text(self.folder / f"{self.prefix}{name}.tex", labelled.latex())
        write_text(self.folder / f"{self.prefix}{name}.csv", labelled.csv())

    def picture(self, name: str, caption: str) -> Path:
        """Returns where to save it."""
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
            escape_markdown(f"Settings, unless a name says otherwise: {listed}.")
        )
        for experiment in study.experiments:
            for leak in experiment.leaks():
                self.paragraphs.append(escape_markdown(f"{study.names[experiment]}, on {leak}."))

        hashes = {run.config()["code_hash"] for each in study.experiments for run in each.runs}
        if len(hashes) > 1:
            self.paragraphs.append(
                "These runs were not all trained by the same code. Untagged ones are averaged only "
                'if they were, or if you put the same `"code_hash"` into each config.json.'
            )

    def add_tables(
        self,
        other_detectors: dict[Path, dict[str, Any]],
        comparisons: list[Comparison],
        against: Experiment | None,
    ) -> None:
        study = self.study
        view = "On all images" if study.view == "main" else f"On the {study.view} view"

        caption = f"{view}, with every box given the same score. "
        caption += "Common classes are those with at least 10 boxes."
        self.table("main", "Main results", caption, results.accuracy(study, study.main))
        others = results.accuracy(study, study.others)
        self.table("ablations", "Other experiments", f"{view}.", others)
        if study.mavrec:
            title = "Vision-only detectors, as the paper cites them"
            self.table("vision-only", title, NOT_COMPARABLE, results.vision_only())
        table = significance.as_table(comparisons, study)
        rule = f"Each is set against {study.names[against]}." if against else ""
        caption = f"{escape_markdown(rule) or NEIGHBOURS} {INTERVALS}"
        self.table("significance", "Is a difference real?", caption, table)
        verdicts = [escape_markdown(significance.verdict(each, study)) for each in comparisons]
        if verdicts:
            self.paragraphs.append("\n".join(f"- {verdict}" for verdict in verdicts))

        caption = "mAP in each view, and ground less aerial."
        self.table("gap", "The ground–aerial gap", caption, results.gaps(study))
        caption = f"{view}: each seed, and the drop from validation to test."
        self.table("stability", "Stability", caption, results.stability(study))
        by_seed = {}
        for experiment in study.shown:
            by_seed[study.names[experiment]] = experiment.values(study.held_out, study.view)
        path = self.picture("seeds", "A dot for each seed, and a line at their mean.")
        plots.seeds(
            by_seed, f"{study.label} {split_and_view(study.held_out, study.view)} mAP", path
        )
        caption = f"{view}. The paper's figures are for seed 123 alone."
        self.table("schedules", "The curriculum's schedule", caption, results.schedules(study))
        caption = "Validation chooses the epoch, and only that one is tested. Beside it is "
        caption += "what the mAP of common classes, which no single box can swing, would choose."
        self.table("selection", "Selection", caption, results.selection(study))
        caption = f"{view} of {study.held_out}, with every box given the same score."
        self.table("classes", "AP by class", caption, results.per_class(study))
        caption = f"{view}. Compare other detectors here."
        scored = results.scored(study, other_detectors)
        self.table("scored", "Ranked by confidence", caption, scored)

    def add_training(self, logs: Logs) -> None:
        study = self.study
        curves = {}
        for experiment in study.shown:
            if any(logs[experiment]):
                curves[study.names[experiment]] = logs[experiment]
        if curves:
            self.paragraphs.append("### Training")
            path = self.picture("training", "Losses, validation mAP, and the curriculum's pairs.")
            plots.training(curves, study.label, path)

    def add_routing(
        self, logs: Logs, analysis_of: Callable[[Run], dict[str, Any]], left_out: list[str]
    ) -> None:
        study = self.study
        analyses = {}
        curves: dict[str, tuple[plots.Log, Sequence[str]]] = {}
        for experiment in dict.fromkeys([*study.shown, *study.experiments]):
            name, first_log = study.names[experiment], logs[experiment][0]
            if not any("routing" in line for line in first_log):
                continue
            with or_left_out(left_out, f"the routing of {name}: "):
                seeds = [analysis_of(run) for run in experiment.runs]
                if len(curves) < MOST_PLOTTED:
                    curves[name] = first_log, seeds[0]["pathways"]
                if any("other_code" in analysis for analysis in seeds):
                    name += ", measured with today's cpa.py"
                analyses[name] = dict(zip(experiment.seeds, seeds, strict=True))

        if curves:
            caption = "A spread near 0 means that the aligner has collapsed."
            path = self.picture("routing-over-training", caption)
            plots.routing_over_training(curves, study.label, path)
        self.table("routing", "Routing", ROUTING, results.routing(analyses))
        for number, name in enumerate(list(analyses)[:MOST_PLOTTED], start=1):
            seed = min(analyses[name])
            caption = f"Each pathway and view: {escape_markdown(name)}."
            path = self.picture(f"routing-{number}", caption)
            plots.routing_by_count(analyses[name][seed], f"{study.label} {name}, seed {seed}", path)

    def add_detections(self, dataset: Dataset, comparisons: list[Comparison]) -> None:
        """The frames are chosen by the ground truth alone, never by which method looks better."""
        study = self.study
        frames = by_view(dataset.splits[study.held_out]).get(study.view, [])
        busiest = sorted(range(len(frames)), key=lambda number: -len(frames[number].boxes))[:2]
        if not busiest:
            return
        compared = [each for each in study.main if each.method in ("baseline", "both")]
        for each in comparisons:
            if each.experiment.settings.get("tag"):
                compared += [each.other, each.experiment]
        models = {}
        for experiment in list(dict.fromkeys(compared))[:MOST_PLOTTED] or study.experiments[:2]:
            found = stored_predictions(
                experiment.checkpoints[0], dataset, study.held_out, study.view
            )
            shown = [frames[number] for number in busiest], [found[number] for number in busiest]
            title = f"{study.label} {study.names[experiment]}, seed {experiment.seeds[0]}".strip()
            models[title] = Matches(*shown, dataset.classes)

        rows = [comparison.panels(models, row, threshold=0) for row in range(len(busiest))]
        self.paragraphs.append("### Detections")
        caption = f"The {study.held_out} frames with the most objects."
        comparison.save(rows, self.picture("detections", caption))
