"""Is a gain real? An interval over the seeds, and a bootstrap interval over the frames."""

import numpy as np
from scipy import stats

from readers.clips import clips_of
from readers.frames import Dataset, by_view
from reporting import bootstrap
from reporting.experiments import Experiment, stored_predictions
from reporting.lineup import Study, differences
from reporting.tables import Row

INTERVALS = {"interval over seeds": "95%", "bootstrap interval": "bootstrap"}  # -> their heading


def compare(experiment: Experiment, other: Experiment, study: Study) -> Row:
    """Measure the gain, and test it over seeds with Welch's t-test."""
    ours = np.array(experiment.values(study.held_out, study.view), dtype=float)
    theirs = np.array(other.values(study.held_out, study.view), dtype=float)
    row: Row = {
        "": study.names[experiment],
        "against": study.names[other],
        "differences": "; ".join(differences(experiment, other)),
        "seeds of each": f"{len(ours)}, {len(theirs)}",
        f"{study.held_out} mAP gain": ours.mean() - theirs.mean(),
    }
    row |= dict.fromkeys(["95% low", "95% high", "p", "bootstrap low", "bootstrap high"])
    if min(len(ours), len(theirs)) > 1 and (ours.std() or theirs.std()):
        test = stats.ttest_ind(ours, theirs, equal_var=False)
        row["95% low"], row["95% high"] = test.confidence_interval()
        row["p"] = test.pvalue
    return row


def add_bootstrap(rows: list[Row], study: Study, dataset: Dataset) -> None:
    frames = by_view(dataset.splits[study.held_out]).get(study.view, [])
    clips = clips_of(frames)
    if len(set(clips)) < 2:
        return
    weights = bootstrap.draw_weights(clips)
    maps = {}
    for experiment, name in study.names.items():
        seeds = []
        for checkpoint in experiment.checkpoints:
            detections = stored_predictions(checkpoint, dataset, study.held_out, study.view)
            seeds.append(bootstrap.weighted_maps(frames, detections, len(dataset.classes), weights))
        maps[name] = np.mean(seeds, axis=0)
    for row in rows:
        gains = maps[row[""]] - maps[row["against"]]
        row["bootstrap low"], row["bootstrap high"] = bootstrap.interval(gains, len(set(clips)))


def verdict(row: Row, study: Study) -> str:
    """Say what the two intervals support."""
    clauses = []
    for name, heading in INTERVALS.items():
        low, high = row[f"{heading} low"], row[f"{heading} high"]
        if low is None:
            clauses.append(f"{name} cannot be computed")
        else:
            clauses.append(f"{name} {'includes' if low <= 0 <= high else 'excludes'} 0")
    is_real = all("excludes" in clause for clause in clauses)
    gain = f"{row['']} against {row['against']}: {row[f'{study.held_out} mAP gain']:+.2f} mAP"
    conclusion = "likely real" if is_real else "not shown to be real"
    return f"{gain} is {conclusion}. The {', and the '.join(clauses)}."
