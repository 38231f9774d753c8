"""Finished runs -> the report's tables. Runs are averaged only if they differ in nothing but their seed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import paper
import routing
from config import departures
from cpa import PATHWAYS
from files import read_json
from run_folder import Run, binding
from select_checkpoint import group_by_experiment, mean_and_std
from tables import Table

METHODS = ("baseline", "cpa", "curriculum", "both")
FIGURES = ("mAP", "mAP50", "mAP75", "mAP_S", "mAP_M")
# What the paper's experiments vary. An experiment is compared with the baseline that shares all its other settings.
VARIED = {
    "single_path", "align_weight", "entropy_weight", "t1", "t2", "pair_probability", "random_partners", "lora",
    "lora_alpha", "tiles",
}  # fmt: skip


@dataclass
class Experiment:
    runs: list[Run]

    def __post_init__(self) -> None:
        self.results = [read_json(run.result_file) for run in self.runs]
        configs = [run.config() for run in self.runs]
        self.config, self.seeds = configs[0], [config["settings"]["seed"] for config in configs]
        self.method: str = self.config["settings"]["method"]
        self.changes = departures(self.config["settings"])
        self.untuned = self.config["settings"]["epochs"] == 0

    @property
    def name(self) -> str:
        changes = [
            f"{key}={Path(value).name if key == 'model' else value}"
            for key, value in self.changes.items()
            if not (key == "epochs" and self.untuned)
        ]
        return ", ".join(["zero-shot" if self.untuned else self.method, *changes])

    def values(self, split: str, view: str, key: str = "mAP", kind: str = "paper") -> list[Any]:
        return [result.get(split, {}).get(view, {}).get(kind, {}).get(key) for result in self.results]

    def mean(self, split: str, view: str, key: str = "mAP", kind: str = "paper") -> dict[str, Any]:
        return mean_and_std(self.values(split, view, key, kind))


class Study:
    """The experiments on one data set. Settings that most of them share are left out of their names."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.experiments = [Experiment(group) for group in group_by_experiment(runs)]
        trained = [each for each in self.experiments if not each.untuned] or self.experiments
        # The study's own settings are those that most of its runs have, and a varied one only if all have it.
        usual = [{k: v for k, v in each.changes.items() if k not in VARIED} for each in trained for _ in each.runs]
        first = trained[0]
        everywhere = {k: v for k, v in first.changes.items() if all(each.changes.get(k) == v for each in trained)}
        self.shared = max(usual, key=usual.count) | everywhere
        for each in self.experiments:
            own = binding(each.config["settings"])
            keys = [key for key in each.changes | self.shared if own.get(key) != self.shared.get(key)]
            each.changes = {key: own.get(key) for key in keys}
        self.experiments.sort(key=lambda each: (bool(each.changes), METHODS.index(each.method), each.name))
        self.main = [each for each in self.experiments if not each.changes]
        self.others = [each for each in self.experiments if each.changes]
        self.splits = list(first.results[0]["gap"])
        self.last = self.splits[-1]  # test, if there is one
        self.view = next(iter(first.results[0]["val"]))
        self.label, self.mavrec = first.config["label"], first.config["mavrec"]

    def cited(self, name: str, figures: dict[str, Any], split: str) -> list[Any]:
        return [figures.get(name, (None, None))[split == "test"]] if self.mavrec else []

    def accuracy(self, experiments: Sequence[Experiment], keys: Sequence[str], kind: str = "paper") -> Table:
        cite = self.mavrec and kind == "paper"
        header, rows = ["", "seeds"], [[each.name, len(each.seeds)] for each in experiments]
        for split in self.splits:
            header += [f"{split} {key}" for key in keys] + [f"the paper's {split} mAP"] * cite
            for row, each in zip(rows, experiments, strict=True):
                row += [each.mean(split, self.view, key, kind) for key in keys] + self.cited(
                    each.name, paper.MAP, split
                ) * cite
        return Table(header, rows)

    def scored(self, outside: dict[Path, dict[str, Any]]) -> Table:
        """With other detectors' figures from evaluate.py; detr-val.json and detr-test.json share a row."""
        ours, detectors = self.accuracy(self.experiments, FIGURES[:3], "scored"), {}  # type: ignore[var-annotated]
        for path, result in outside.items():
            name = re.sub(r"[-_. ](val|test)$", "", path.stem)
            if split := self.split_of(result):
                detectors.setdefault(name, {})[split] = result["scored"]
        rows = [
            [name, None, *(each.get(split, {}).get(key) for split in self.splits for key in FIGURES[:3])]
            for name, each in detectors.items()
        ]
        return Table(ours.header, [*ours.rows, *rows])

    def split_of(self, result: dict[str, Any]) -> str | None:
        """The split on whose frames a predictions file was scored, if this study's tables show them."""
        ours = self.experiments[0].results[0]
        return next((s for s in self.splits if ours[s].get(self.view, {}).get("truth") == result["truth"]), None)

    def baseline_of(self, experiment: Experiment) -> Experiment | None:
        """The baseline that is most like it, among those from which it differs only in what experiments vary."""
        baselines = [
            base
            for base in self.experiments
            if base.method == "baseline" and base is not experiment
            if base.changes.items() <= experiment.changes.items()
            and set(experiment.changes) - VARIED <= set(base.changes)
        ]
        return max(baselines, key=lambda base: len(base.changes), default=None)

    def against_baseline(self) -> Table:
        rows = []
        for each in self.experiments:
            if base := self.baseline_of(each):
                ours, theirs = (np.array(e.values(self.last, self.view), dtype=float) for e in (each, base))
                gain, interval = float(ours.mean() - theirs.mean()), list[float | None]([None] * 3)
                if min(len(ours), len(theirs)) > 1 and (ours.std() or theirs.std()):
                    test = stats.ttest_ind(ours, theirs, equal_var=False)
                    interval = [*map(float, test.confidence_interval()), float(test.pvalue)]
                rows.append([each.name, base.name, f"{len(ours)}, {len(theirs)}", gain, *interval])
        return Table(["", "against", "seeds of each", f"{self.last} mAP gain", "95% low", "95% high", "p"], rows)

    def gaps(self) -> Table:
        header, rows = [""], [list[Any]([each.name]) for each in self.experiments]
        for split in self.splits:
            header += [f"{split} ground", f"{split} aerial", f"{split} gap"] + [
                f"the paper's {split} gap"
            ] * self.mavrec
            for row, each in zip(rows, self.experiments, strict=True):
                gap = mean_and_std([result["gap"][split] for result in each.results])
                row += [
                    each.mean(split, "ground"),
                    each.mean(split, "aerial"),
                    gap,
                    *self.cited(each.name, paper.GAP, split),
                ]
        return Table(header, rows)

    def stability(self) -> Table:
        seeds, rows = sorted({seed for each in self.experiments for seed in each.seeds}), []
        for each in self.experiments:
            held_out, validation = each.values(self.last, self.view), each.values("val", self.view)
            by_seed = dict(zip(each.seeds, held_out, strict=True))
            drop = [
                None if self.last == "val" or t is None else v - t for v, t in zip(validation, held_out, strict=True)
            ]
            rows.append([each.name, *map(by_seed.get, seeds), each.mean(self.last, self.view), mean_and_std(drop)])
        return Table(["", *(f"seed {seed}" for seed in seeds), f"{self.last} mAP", "val less test"], rows)

    def selection(self) -> Table:
        rows = [
            [
                each.name,
                seed,
                ", ".join(f"{e}: {value:.2f}" for e, value in result["candidates"].items()),
                result["epoch"],
                score,
            ]
            for each in self.experiments
            for seed, result, score in zip(each.seeds, each.results, each.values(self.last, self.view), strict=True)
        ]
        return Table(["", "seed", "val mAP by epoch", "selected", f"{self.last} mAP"], rows)

    def per_class(self) -> Table:
        shown = self.main or self.experiments
        columns = [[seed or {} for seed in each.values(self.last, self.view, "per_class")] for each in shown]
        rows = [[name, *(mean_and_std([seed[name] for seed in seeds]) for seeds in columns)] for name in columns[0][0]]
        return Table(["", *(each.name for each in shown)], rows)


def routing_table(measured: dict[str, list[dict[str, Any]]], seeds: dict[str, list[int]]) -> Table:
    """A row for each run: which pathway wins is a matter of the seed, so a mean over seeds would hide it."""
    rows = []
    for name, results in measured.items():
        for seed, result in zip(seeds[name], results, strict=True):
            weights = np.array(result[routing.TEXTS[0]]["weights"])
            row: list[Any] = [name, seed, " / ".join(f"{weight:.2f}" for weight in weights.mean(0))]
            for text in routing.TEXTS:
                for key in ("complexity", "weights"):
                    each = [routing.correlation(result, text, key, number, None) for number in range(len(PATHWAYS))]
                    row.append(max((abs(r) for r in each if r is not None), default=None))
            rows.append([*row, f"{result[routing.TEXTS[0]]['aligned_spread']:.2g}"])
    correlations = [f"{key} r, {text}" for text in routing.TEXTS for key in ("score", "gate")]
    return Table(["", "seed", " / ".join(PATHWAYS), *correlations, "aligned spread"], rows)
