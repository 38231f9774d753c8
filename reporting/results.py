"""A study -> the report's tables. A row is a dict from headings to cells."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reporting import paper
from reporting.experiments import Experiment, Mean
from reporting.lineup import Study
from reporting.routing_analysis import TEXTS, correlation
from reporting.tables import Table

Row = dict[str, Any]


def cited(study: Study, name: str, split: str, what: str, figures: dict[str, Any]) -> Row:
    """The paper's figure, which means something only beside MAVREC's."""
    if not study.mavrec:
        return {}
    on_val, on_test = figures.get(name, (None, None))
    return {f"the paper's {split} {what}": on_test if split == "test" else on_val}


def accuracy(study: Study, experiments: Sequence[Experiment]) -> Table:
    rows = []
    for experiment in experiments:
        name = study.names[experiment]
        row: Row = {"": name, "seeds": len(experiment.seeds)}
        for split in study.splits:
            for key in ("mAP", "mAP50", "mAP75", "mAP_S", "mAP_M"):
                row[f"{split} {key}"] = experiment.mean(split, study.view, key)
            row |= cited(study, name, split, "mAP", paper.MAP)
        for split in study.splits:
            row[f"{split} mAP, common classes"] = experiment.mean(split, study.view, "mAP_common")
        rows.append(row)
    table = Table.of(rows)
    table.for_paper = [f"{split} {key}" for split in study.splits for key in ("mAP", "mAP50")]
    return table


def scored(study: Study, other_detectors: dict[Path, dict[str, Any]]) -> Table:
    """With other detectors' figures. detr-val.json and detr-test.json share a row."""
    keys = ("mAP", "mAP50", "mAP75")
    rows = []
    for experiment in study.experiments:
        row: Row = {"": study.names[experiment], "seeds": len(experiment.seeds)}
        for split in study.splits:
            for key in keys:
                row[f"{split} {key}"] = experiment.mean(split, study.view, key, "scored")
        rows.append(row)

    theirs: dict[str, Row] = {}
    for path, result in other_detectors.items():
        its_split = split_scored_on(study, result)
        if its_split:
            name = re.sub(r"[-_. ](val|test)$", "", path.stem)
            row = theirs.setdefault(name, {"": name})
            for key in keys:
                row[f"{its_split} {key}"] = result["scored"][key]
    table = Table.of([*rows, *theirs.values()])
    table.for_paper = table.header[2:]
    return table


def split_scored_on(study: Study, result: dict[str, Any]) -> str | None:
    """The split on whose frames a predictions file was scored, if the study's tables show them."""
    for split, hashes in study.truth.items():
        if (result["truth"], result.get("labels")) in hashes:
            return split
    return None


def gaps(study: Study) -> Table:
    if all(experiment.gap("val").n == 0 for experiment in study.experiments):  # one view only
        return Table.of([])
    rows = []
    for experiment in study.experiments:
        name = study.names[experiment]
        row: Row = {"": name}
        for split in study.splits:
            row[f"{split} ground"] = experiment.mean(split, "ground")
            row[f"{split} aerial"] = experiment.mean(split, "aerial")
            row[f"{split} gap"] = experiment.gap(split)
            row |= cited(study, name, split, "gap", paper.GAP)
        rows.append(row)
    return Table.of(rows)


def stability(study: Study) -> Table:
    seeds = sorted({seed for experiment in study.experiments for seed in experiment.seeds})
    curriculum = [each for each in study.main if each.method == "curriculum"]
    rows = []
    for experiment in study.experiments:
        row: Row = {"": study.names[experiment]}
        scores = experiment.values(study.held_out, study.view)
        by_seed = dict(zip(experiment.seeds, scores, strict=True))
        for seed in seeds:
            row[f"seed {seed}"] = by_seed.get(seed)
        row[f"{study.held_out} mAP"] = mean = Mean.of(scores)
        known = [score for score in scores if score is not None]
        row["min"], row["max"] = min(known, default=None), max(known, default=None)
        if curriculum:  # the supplement's Table 9 gives the ratio of deviations, as `variance`
            theirs = curriculum[0].mean(study.held_out, study.view).std
            ratio = theirs / mean.std if theirs and mean.std else None
            row["curriculum's deviation over its"] = ratio
            row["variance ratio"] = ratio and ratio**2

        drops = []
        on_val = experiment.values("val", study.view)
        on_test = experiment.values("test", study.view)
        for val, test in zip(on_val, on_test, strict=True):
            if test is not None:
                drops.append(val - test)
        row["val less test"] = Mean.of(drops)
        rows.append(row)
    return Table.of(rows)


def schedules(study: Study) -> Table:
    """The supplement's Table 14: `both`, with nothing changed but T1 and T2."""
    rows = []
    for experiment in study.experiments:
        if experiment.method == "both" and study.changes[experiment].keys() <= {"t1", "t2"}:
            t1, t2 = experiment.settings["t1"], experiment.settings["t2"]
            row: Row = {"": study.names[experiment], "T1": t1, "T2": t2}
            row["seeds"] = len(experiment.seeds)
            for split in study.splits:
                row[f"{split} mAP"] = experiment.mean(split, study.view)
            theirs = paper.SCHEDULES.get((t1, t2), (None, None))
            row["the paper's val mAP, on MAVREC"], row["the paper's test mAP, on MAVREC"] = theirs
            rows.append(row)
    return Table.of(sorted(rows, key=lambda row: row["T1"]) if len(rows) > 1 else [])


def selection(study: Study) -> Table:
    def by_epoch(choice: dict[str, Any]) -> str | None:
        known = {epoch: value for epoch, value in choice["candidates"].items() if value is not None}
        return ", ".join(f"{epoch}: {value:.2f}" for epoch, value in known.items()) or None

    rows = []
    for experiment in study.experiments:
        scores = experiment.values(study.held_out, study.view)
        for seed, result, score in zip(experiment.seeds, experiment.results, scores, strict=True):
            row: Row = {"": study.names[experiment], "seed": seed}
            row["val mAP by epoch"] = by_epoch(result)
            row["selected"] = result["epoch"]
            row[f"{study.held_out} mAP"] = score
            common = result.get("common", {"candidates": {}})
            row["common classes' val mAP"] = by_epoch(common)
            row["would select"] = common["epoch"] if by_epoch(common) else None
            rows.append(row)
    return Table.of(rows)


def per_class(study: Study) -> Table:
    rows: dict[str, Row] = {}
    for experiment in study.shown:
        seeds = experiment.values(study.held_out, study.view, "per_class")
        for class_name in seeds[0] or {}:
            row = rows.setdefault(class_name, {"": class_name})
            for split in study.splits:
                boxes = experiment.results[0][split].get(study.view, {}).get("boxes", {})
                row[f"{split} boxes"] = boxes.get(class_name, row.get(f"{split} boxes"))
            row[study.names[experiment]] = Mean.of([seed[class_name] for seed in seeds])
    return Table.of(list(rows.values()))


def vision_only() -> Table:
    rows = [[name, *figures] for name, figures in paper.VISION_ONLY.items()]
    return Table(["", "the paper's val mAP", "the paper's test mAP"], rows)


def routing(analyses: dict[str, dict[int, dict[str, Any]]]) -> Table:
    """Seeds stay apart: which pathway wins is a matter of the seed, and a mean would hide it.
    So do views: they differ in their object counts, which can reverse the sign of a pooled r."""
    rows = []
    for name, by_seed in analyses.items():
        for seed, analysis in by_seed.items():
            for view in sorted(set(analysis["view"])):
                where = {"": name, "seed": seed} | ({} if view == "main" else {"view": view})
                for pathway in range(len(analysis["pathways"])):
                    rows.append(where | pathway_figures(analysis, pathway, view))
    return Table.of(rows)


def pathway_figures(analysis: dict[str, Any], pathway: int, view: str) -> Row:
    trained = analysis["as trained"]
    weights = np.array(trained["weights"])[np.array(analysis["view"]) == view, pathway]
    row: Row = {"pathway": analysis["pathways"][pathway], "gate weight": weights.mean().item()}
    for text, heading in TEXTS.items():
        row[f"score r, {heading}"] = correlation(analysis, text, "complexity", pathway, view)
        row[f"gate r, {heading}"] = correlation(analysis, text, "weights", pathway, view)
    row["aligned spread"] = f"{trained['aligned_spread']:.2g}"
    return row
