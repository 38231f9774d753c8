"""The experiments on one data set: what each is called, and what it is compared with."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from config import defining_settings, non_default_settings
from reporting.experiments import Experiment

METHODS = ("baseline", "cpa", "curriculum", "both")
# An experiment is compared only with a baseline that shares these. It may vary any other flag.
CONTROLLED = {
    "model", "limit", "epochs", "global_batch", "image_size", "max_length", "lr", "scheduler",
    "warmup_steps", "weight_decay", "betas", "eps", "max_grad_norm", "precision", "keep", "nms",
    "watch",
}  # fmt: skip


def shared_settings(experiments: Sequence[Experiment]) -> dict[str, Any]:
    """The study's own non-default settings: the commonest controlled ones, and any in all runs."""
    of_each_run = []
    for experiment in experiments:
        of_each_run += [non_default_settings(experiment.settings)] * len(experiment.runs)
    controlled = []
    for settings in of_each_run:
        controlled.append({key: settings[key] for key in settings if key in CONTROLLED})

    shared = dict(max(controlled, key=controlled.count))
    for key, value in of_each_run[0].items():
        if all(settings.get(key) == value for settings in of_each_run):
            shared[key] = value
    return shared


def changes_from(shared: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    own = defining_settings(experiment.settings)
    changes = {}
    for key in non_default_settings(experiment.settings) | shared:
        if own.get(key) != shared.get(key):
            changes[key] = own.get(key)
    return changes


def name_of(experiment: Experiment, changes: dict[str, Any]) -> str:
    """`both`, or `both, t1=0.2, t2=0.5`."""
    zero_shot = experiment.settings["epochs"] == 0
    words = ["zero-shot" if zero_shot else experiment.method]
    for key, value in changes.items():
        if key == "model":
            value = Path(value).name
        if not (zero_shot and key == "epochs"):
            words.append(f"{key}={value}")
    return ", ".join(words)


def fork_name(experiment: Experiment) -> str:
    """Its folder's name or, if train.py chose that folder after an edit, the end of it."""
    for run in experiment.runs:
        after_an_edit = re.search(r"code=[0-9a-f]{8}$", run.folder.name)
        if after_an_edit:
            return after_an_edit[0]
    return experiment.runs[0].folder.name


def in_default_folder(experiment: Experiment) -> bool:
    return bool(re.fullmatch(rf"{experiment.method}-\d+(-\w+=.*)?", fork_name(experiment)))


class Study:
    """Experiments are named by how they differ from the shared settings. The main ones do not."""

    def __init__(self, experiments: Sequence[Experiment]) -> None:
        trained = [each for each in experiments if each.settings["epochs"]] or experiments
        self.shared = shared_settings(trained)
        self.changes: dict[Experiment, dict[str, Any]] = {}
        self.names: dict[Experiment, str] = {}
        for experiment in experiments:
            self.changes[experiment] = changes_from(self.shared, experiment)
            self.names[experiment] = name_of(experiment, self.changes[experiment])
        self.forks = self.untagged_forks()
        for fork in self.forks:
            self.names[fork] += f" ({fork_name(fork)})"

        def order(experiment: Experiment) -> tuple[bool, int, str]:
            method = METHODS.index(experiment.method)
            return bool(self.changes[experiment]), method, self.names[experiment]

        self.experiments = sorted(experiments, key=order)
        self.main = [each for each in self.experiments if not self.changes[each]]
        self.others = [each for each in self.experiments if self.changes[each]]
        tagged = [each for each in self.others if self.changes[each].keys() == {"tag"}]
        self.shown = self.main + tagged or self.experiments  # in the plots, and by class

        result = trained[0].results[0]
        self.splits = list(result["gap"])
        self.held_out = self.splits[-1]  # test, if there is one
        self.view = next(iter(result["val"]))  # the one that selects
        self.label = trained[0].config["label"]
        self.mavrec = trained[0].config["mavrec"]
        self.truth: dict[str, set[Any]] = {}  # each split's hashes, set by report.py

    def untagged_forks(self) -> list[Experiment]:
        """They differ from another in their code alone. The original is the one in the folder
        that train.py chose; if there is not exactly one such, all of them count as forks."""
        namesakes = defaultdict(list)
        for experiment, name in self.names.items():
            namesakes[name].append(experiment)
        forks = []
        for group in namesakes.values():
            originals = list(filter(in_default_folder, group))
            if len(originals) == 1:
                group.remove(originals[0])
                forks += group
            elif len(group) > 1:
                forks += group
        return forks

    def parent_of(self, experiment: Experiment) -> Experiment | None:
        """The untagged experiment with the same method and settings."""
        untagged = dict(self.changes[experiment])
        if untagged.pop("tag", None):
            for other in self.experiments:
                alike = other.method == experiment.method and self.changes[other] == untagged
                if alike and other not in self.forks:
                    return other
        return None

    def baseline_of(self, experiment: Experiment) -> Experiment | None:
        """The most alike of the baselines from which it differs only in what may vary."""
        own = self.changes[experiment]

        def fits(baseline: Experiment) -> bool:
            theirs = self.changes[baseline]
            if experiment.method == "baseline" and theirs == own:  # a fork, against its original
                return experiment in self.forks and baseline not in self.forks
            makes_all_their_changes = theirs.items() <= own.items()
            controlled_changes = own.keys() & CONTROLLED
            return makes_all_their_changes and controlled_changes <= theirs.keys()

        def likeness(baseline: Experiment) -> tuple[int, bool, bool]:
            same_code = baseline.config["code_hash"] == experiment.config["code_hash"]
            return len(self.changes[baseline]), same_code, baseline not in self.forks

        baselines = [each for each in self.experiments if each.method == "baseline"]
        return max(filter(fits, baselines), key=likeness, default=None)
