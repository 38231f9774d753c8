"""The experiments on one data set: what each is called, and what it is compared with."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from config import defining_settings, non_default_settings
from reporting.experiments import Experiment, model_name

METHODS = ("baseline", "cpa", "curriculum", "both")


def flags_of(experiment: Experiment) -> dict[str, Any]:
    return non_default_settings(experiment.settings) | {"model": experiment.settings["model"]}


def changes_from(shared: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    flags, settings = flags_of(experiment), defining_settings(experiment.settings)
    return {key: settings.get(key) for key in flags | shared if flags.get(key) != shared.get(key)}


def name_of(experiment: Experiment, changes: dict[str, Any]) -> str:
    """Return a name such as `both` or `both, t1=0.2, t2=0.5`."""
    zero_shot = experiment.settings["epochs"] == 0
    words = ["zero-shot" if zero_shot else experiment.method]
    for key, value in changes.items():
        if not (zero_shot and key == "epochs"):
            words.append(f"{key}={model_name(value) if key == 'model' else value}")
    return ", ".join(words)


def differences(ours: Experiment, theirs: Experiment) -> list[str]:
    """List everything in which two experiments differ, such as `method: baseline → cpa`."""

    def facts(experiment: Experiment) -> dict[str, Any]:
        settings = defining_settings(experiment.settings)
        del settings["seed"]
        weights = experiment.config["weights"][:8]  # a folder's can change under one name
        settings["model"] = model_name(settings["model"]) + (f" ({weights})" if weights else "")
        return settings | {"code": experiment.config["code_hash"]}

    new, old = facts(ours), facts(theirs)
    keys = [key for key in new | old if new.get(key) != old.get(key)]
    return [f"{key}: {old.get(key)} → {new.get(key)}" for key in keys]


class Study:
    """Each experiment is named by how it differs from the commonest flags. The main experiments
    have just those flags, and are listed first."""

    def __init__(self, experiments: Sequence[Experiment]) -> None:
        trained = [each for each in experiments if each.settings["epochs"]] or experiments
        sets = [flags_of(experiment) for experiment in trained]
        # Untagged flags come first, and on a tie the smaller set wins.
        self.shared = max(sets, key=lambda its: ("tag" not in its, sets.count(its), -len(its)))
        self.changes = {each: changes_from(self.shared, each) for each in experiments}

        def plainest_first(experiment: Experiment) -> tuple[int, int, str, bool, str]:
            folder = experiment.runs[0].folder.name
            is_renamed = "-code=" in folder or not re.match(rf"{experiment.method}-\d", folder)
            changes, method = self.changes[experiment], METHODS.index(experiment.method)
            return len(changes), method, name_of(experiment, changes), is_renamed, folder

        self.experiments = sorted(experiments, key=plainest_first)
        self.names: dict[Experiment, str] = {}
        for experiment in self.experiments:
            name = name_of(experiment, self.changes[experiment])
            if name in self.names.values():  # only its code or its starting weights differ
                name += f" ({re.sub('.*-(?=code=)', '', experiment.runs[0].folder.name)})"
            self.names[experiment] = name

        self.main = [each for each in self.experiments if not self.changes[each]]
        self.others = [each for each in self.experiments if self.changes[each]]
        self.shown = self.main + [each for each in self.others if "tag" in self.changes[each]]

        result = trained[0].results[0]
        self.splits = list(result["gap"])
        self.held_out = self.splits[-1]  # test, if there is one
        self.view = next(iter(result["val"]))  # the one that selects
        self.label = trained[0].config["label"]
        self.mavrec = trained[0].config["mavrec"]
        self.split_of: dict[Any, str] = {}  # by the hashes of its true boxes; report.py fills it

    def find(self, name: str | None) -> Experiment | None:
        """Find an experiment by its name in the tables, or by the folder of one of its runs."""
        for experiment in self.experiments:
            folders = [run.folder.name for run in experiment.runs]
            if name and (name == self.names[experiment] or Path(name).name in folders):
                return experiment
        return None

    def neighbour_of(self, experiment: Experiment) -> Experiment | None:
        """Return the first one listed before it that differs in the fewest settings."""
        before = self.experiments[: self.experiments.index(experiment)]
        return min(before, key=lambda other: len(differences(experiment, other)), default=None)
