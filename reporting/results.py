"""The report's tables. A row is a dict from headings to cells."""

import re
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from reporting import paper
from reporting.experiments import FIGURES, Experiment, Mean, candidates_of
from reporting.lineup import Study
from reporting.routing_analysis import TEXTS, correlation
from reporting.tables import Row

Detectors = dict[str, dict[str, Any]]  # the figures of `evaluate.py --out`, by the file's stem
SCORED = ("mAP", "mAP50", "mAP75")


def means(study: Study, experiment: Experiment, keys: Sequence[str], kind: str) -> Row:
    row: Row = {"": study.names[experiment], "seeds": len(experiment.seeds)}
    for split in study.splits:
        for key in keys:
            row[f"{split} {key}"] = experiment.mean(split, study.view, key, kind)
    return row


def with_cited(row: Row, study: Study, what: str, figures: dict[str, Any]) -> Row:
    """Add the paper's figures, but only beside figures that are for MAVREC too."""
    if study.mavrec:
        on_val, on_test = figures.get(row[""], (None, None))
        row |= {f"the paper's val {what}": on_val, f"the paper's test {what}": on_test}
    return row


def accuracy(study: Study, experiment: Experiment) -> Row:
    row = means(study, experiment, [*FIGURES[:5], "mAP_common"], "paper")
    return with_cited(row, study, "mAP", paper.MAP)


def gap(study: Study, experiment: Experiment) -> Row:
    row: Row = {"": study.names[experiment]}
    for split in study.splits:
        row[f"{split} ground"] = experiment.mean(split, "ground")
        row[f"{split} aerial"] = experiment.mean(split, "aerial")
        row[f"{split} gap"] = experiment.gap(split)
    return with_cited(row, study, "gap", paper.GAP)


def scored(study: Study, detectors: Detectors) -> list[Row]:
    """Other detectors follow the runs. detr-val.json and detr-test.json share a row."""
    theirs: dict[str, Row] = {}
    for stem, result in detectors.items():
        split = study.split_of.get((result["truth"], result["labels"]))
        if split:
            name = re.sub(r"[-_. ](val|test)$", "", stem)
            name = f"{stem}.json" if f"{split} mAP" in theirs.get(name, {}) else name
            row = theirs.setdefault(name, {"": name})
            row |= {f"{split} {key}": result["scored"][key] for key in SCORED}
    return [means(study, each, SCORED, "scored") for each in study.experiments] + [*theirs.values()]


def scored_on(study: Study, truth: tuple[str, str]) -> list[Row]:
    """The runs' figures on these true boxes, which may be another view's."""
    rows = []
    for (each, name), split in product(study.names.items(), study.splits):
        for view, figures in each.results[0][split].items():
            if (figures.get("truth"), figures.get("labels")) == truth:
                rows.append({"": name} | {k: each.mean(split, view, k, "scored") for k in SCORED})
    return rows


def selection(study: Study) -> list[Row]:
    rows = []
    for experiment in study.experiments:
        scores = experiment.values(study.held_out, study.view)
        for seed, result, score in zip(experiment.seeds, experiment.results, scores, strict=True):
            row: Row = {"": study.names[experiment], "seed": seed}
            row["val mAP by epoch"] = candidates_of(result)
            row["selected"] = result["epoch"]
            row[f"{study.held_out} mAP"] = score
            common = result.get("common", {"candidates": {}})
            has_common_classes = any(value is not None for value in common["candidates"].values())
            row["selected by mAP_common"] = common["epoch"] if has_common_classes else None
            rows.append(row)
    return rows


def per_class(study: Study) -> list[Row]:
    rows: dict[str, Row] = {}
    for experiment in study.shown:
        seeds = experiment.values(study.held_out, study.view, "per_class")
        for name in seeds[0] or {}:
            row = rows.setdefault(name, {"": name})
            for split in study.splits:
                boxes = experiment.results[0][split].get(study.view, {}).get("boxes", {})
                row[f"{split} boxes"] = boxes.get(name, row.get(f"{split} boxes"))
            row[study.names[experiment]] = Mean.of([seed[name] for seed in seeds])
    return list(rows.values())


def routing(name: str, seed: int, analysis: dict[str, Any]) -> list[Row]:
    """Seeds are not averaged, since each may favour another pathway. Views are not pooled, since
    they differ in their object counts, which can reverse the sign of r."""
    rows = []
    trained = analysis["as trained"]
    for view in sorted(set(analysis["view"])):
        weights = np.array(trained["weights"])[np.array(analysis["view"]) == view].mean(0)
        for number, pathway in enumerate(analysis["pathways"]):
            row: Row = {"": name, "seed": seed} | ({} if view == "main" else {"view": view})
            row |= {"pathway": pathway, "gate weight": weights[number]}
            for text, heading in TEXTS.items():
                row[f"score r, {heading}"] = correlation(analysis, text, "complexity", number, view)
                row[f"gate r, {heading}"] = correlation(analysis, text, "weights", number, view)
            rows.append(row | {"aligned spread": f"{trained['aligned_spread']:.2g}"})
    return rows
