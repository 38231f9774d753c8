"""Is a gain real? An interval over the seeds, and a bootstrap interval over the frames."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy import stats

from readers.clips import clips_of
from readers.frames import Dataset, by_view
from reporting import bootstrap
from reporting.experiments import Experiment, stored_predictions
from reporting.lineup import Study, differences
from reporting.tables import Table

Interval = tuple[float, float]


@dataclass
class Comparison:
    experiment: Experiment
    other: Experiment
    gain: float
    p: float | None = None
    over_seeds: Interval | None = None
    over_frames: Interval | None = None
    unit: str = "frames"


def compare(experiment: Experiment, other: Experiment, study: Study) -> Comparison:
    """Measure the gain, and test it over seeds with Welch's t-test."""
    ours = np.array(experiment.values(study.held_out, study.view), dtype=float)
    theirs = np.array(other.values(study.held_out, study.view), dtype=float)
    comparison = Comparison(experiment, other, float(ours.mean() - theirs.mean()))
    if min(len(ours), len(theirs)) > 1 and (ours.std() or theirs.std()):
        test = stats.ttest_ind(ours, theirs, equal_var=False)
        low, high = test.confidence_interval()
        comparison.p, comparison.over_seeds = float(test.pvalue), (float(low), float(high))
    return comparison


def compare_all(study: Study, against: Experiment | None) -> list[Comparison]:
    comparisons = []
    for experiment in study.experiments:
        other = against or study.neighbour_of(experiment)
        if other and other is not experiment:
            comparisons.append(compare(experiment, other, study))
    return comparisons


def add_bootstrap(comparisons: list[Comparison], study: Study, dataset: Dataset) -> None:
    split, view = study.held_out, study.view
    frames = by_view(dataset.splits[split]).get(view, [])
    clips = clips_of(frames)
    count = len(set(clips))
    if count < 2:
        return
    weights = bootstrap.draw_weights(clips)

    @cache
    def mean_maps(experiment: Experiment) -> np.ndarray:
        seeds = []
        for checkpoint in experiment.checkpoints:
            detections = stored_predictions(checkpoint, dataset, split, view)
            seeds.append(bootstrap.weighted_maps(frames, detections, len(dataset.classes), weights))
        return np.mean(seeds, axis=0)

    for comparison in comparisons:
        gains = mean_maps(comparison.experiment) - mean_maps(comparison.other)
        comparison.over_frames = bootstrap.interval(gains, count)
        comparison.unit = "frames" if count == len(frames) else "clips"


def as_table(comparisons: list[Comparison], study: Study) -> Table:
    rows = []
    for each in comparisons:
        row: dict[str, Any] = {
            "": study.names[each.experiment],
            "against": study.names[each.other],
            "differences": "; ".join(differences(each.experiment, each.other)),
            "seeds of each": f"{len(each.experiment.seeds)}, {len(each.other.seeds)}",
            f"{study.held_out} mAP gain": each.gain,
        }
        row["95% low"], row["95% high"] = each.over_seeds or (None, None)
        row["p"] = each.p
        row["bootstrap low"], row["bootstrap high"] = each.over_frames or (None, None)
        rows.append(row)
    return Table.of(rows)


def verdict(comparison: Comparison, study: Study) -> str:
    """Say what the two intervals support."""
    intervals = {"seeds": comparison.over_seeds, comparison.unit: comparison.over_frames}
    findings = {}
    for unit, interval in intervals.items():
        if interval is None:
            findings[unit] = "cannot be computed"
        else:
            findings[unit] = "includes 0" if interval[0] <= 0 <= interval[1] else "excludes 0"
    is_real = set(findings.values()) == {"excludes 0"}
    ours, theirs = study.names[comparison.experiment], study.names[comparison.other]
    gain = f"{ours} against {theirs}: {comparison.gain:+.2f} mAP"
    conclusion = "likely real" if is_real else "not shown to be real"
    clauses = [f"over {unit} {finding}" for unit, finding in findings.items()]
    return f"{gain} is {conclusion}. The interval {', and the one '.join(clauses)}."
