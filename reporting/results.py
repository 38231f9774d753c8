"""The report's tables. A row is a dict from headings to cells."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from reporting import paper
from reporting.experiments import Experiment, Mean, candidates_of
from reporting.lineup import Study
from reporting.routing_analysis import TEXTS, correlation
from reporting.tables import Table

Row = dict[str, Any]
Detectors = dict[str, dict[str, Any]]  # the figures of `evaluate.py --out`, by the file's stem
SCORED = ("mAP", "mAP50", "mAP75")


def cited(study: Study, name: str, split: str, what: str, figures: dict[str, Any]) -> Row:
    """Return the paper's figure as a cell, but only beside figures that are for MAVREC too."""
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


def scored(study: Study, detectors: Detectors) -> Table:
    """Other detectors follow the runs. detr-val.json and detr-test.json share a row."""
    rows = []
    for experiment in study.experiments:
        row: Row = {"": study.names[experiment], "seeds": len(experiment.seeds)}
        for split in study.splits:
            for key in SCORED:
                row[f"{split} {key}"] = experiment.mean(split, study.view, key, "scored")
        rows.append(row)

    theirs: dict[str, Row] = {}
    for stem, result in detectors.items():
        its_split = split_scored_on(study, result)
        if its_split:
            name = re.sub(r"[-_. ](val|test)$", "", stem)
            row = theirs.setdefault(name, {"": name})
            for key in SCORED:
                row[f"{its_split} {key}"] = result["scored"][key]
    table = Table.of([*rows, *theirs.values()])
    table.for_paper = table.header[2:]
    return table


def other_detectors(detectors: Detectors) -> Table:
    rows = []
    for stem, result in detectors.items():
        rows.append([stem, *(result["scored"][key] for key in SCORED)])
    return Table(["", *SCORED], rows, for_paper=SCORED)


def split_scored_on(study: Study, result: dict[str, Any]) -> str | None:
    """Return the study's split that has this result's true boxes and classes, if any has."""
    for split, hashes in study.truth.items():
        if (result["truth"], result["labels"]) in hashes:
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


def selection(study: Study) -> Table:
    rows = []
    for experiment in study.experiments:
        scores = experiment.values(study.held_out, study.view)
        for seed, result, score in zip(experiment.seeds, experiment.results, scores, strict=True):
            row: Row = {"": study.names[experiment], "seed": seed}
            row["val mAP by epoch"] = candidates_of(result)
            row["selected"] = result["epoch"]
            row[f"{study.held_out} mAP"] = score
            if study.held_out == "test":
                on_val = result["candidates"][str(result["epoch"])]
                row["val minus test"] = None if None in (on_val, score) else on_val - score
            common = result.get("common", {"candidates": {}})
            has_common_classes = any(value is not None for value in common["candidates"].values())
            row["selected without rare classes"] = common["epoch"] if has_common_classes else None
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
    """Seeds are not averaged, since each may favour another pathway. Views are not pooled, since
    they differ in their object counts, which can reverse the sign of r."""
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
