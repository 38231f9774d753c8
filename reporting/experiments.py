"""The figures of runs that differ in nothing but their seed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import supervision as sv

from readers.fingerprint import truth_of
from readers.frames import Dataset, by_view
from readers.predictions import labels_of, read_predictions
from runtime.cli import Problem, two_decimals
from runtime.files import read_json
from runtime.run_folder import Run

KINDS = ("paper", "scored")
FIGURES = ("mAP", "mAP50", "mAP75", "mAP_S", "mAP_M", "mAP_L")
LEGEND = "`paper` gives every box the same score, as the paper does; `scored` ranks by confidence."
FEWEST_BOXES = 10  # of a class that counts in `mAP_common`


@dataclass(frozen=True)
class Mean:
    mean: float | None
    std: float | None  # the sample deviation, which one seed does not have
    n: int

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Mean":
        known = [value for value in values if value is not None]
        mean = statistics.fmean(known) if known else None
        std = statistics.stdev(known) if len(known) > 1 else None
        return cls(mean, std, len(known))

    def __str__(self) -> str:
        if self.std is None:
            return two_decimals(self.mean)
        return f"{self.mean:.2f} ± {self.std:.2f}"


def split_and_view(split: str, view: str) -> str:
    """Data with one view has no name for it."""
    return split if view == "main" else f"{split} {view}"


def model_name(model: str) -> str:
    """Leave out a folder's full path, since reports and model cards get shared."""
    path = Path(model)
    if not path.is_absolute():
        return model
    return f"{path.parent.name}/{path.name}" if path.name.startswith("epoch-") else path.name


def candidates_of(result: dict[str, Any]) -> str:
    """List the validation mAP of each epoch that could be selected."""
    items = result["candidates"].items()
    return ", ".join(f"epoch {epoch}: {two_decimals(value)}" for epoch, value in items)


def cut_off_causes(cut_off: int, looping: int) -> list[str]:
    """Say how many outputs were cut off, for each cause that there is."""
    causes = {
        "because the model was looping; more training may help": looping,
        "because the frame was crowded; --tiles may help": cut_off - looping,
    }
    return [f"{n:,} reached the length limit {cause}" for cause, n in causes.items() if n]


def by_split_and_view(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A run's figures, under names such as `val aerial`."""
    figures: dict[str, Any] = {}
    for split in result["gap"]:
        figures |= {split_and_view(split, view): each for view, each in result[split].items()}
    return figures


def leaks(results: dict[str, dict[str, Any]]) -> list[str]:
    """Return a sentence for each result that includes images from the model's training."""
    lines = []
    for name, result in results.items():
        if "trained_on" in result:
            count = f"{result['trained_on']:,} of its {result['images']:,} images"
            lines.append(f"{name}: the model was trained on {count}, so the mAP is too high")
    return lines


class Experiment:
    """Finished runs that differ only in their seed."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        self.config = runs[0].config()
        self.settings: dict[str, Any] = self.config["settings"]
        self.method: str = self.settings["method"]
        self.seeds = [run.config()["settings"]["seed"] for run in runs]
        self.results = [read_json(run.result_file) for run in runs]
        self.checkpoints = [run.selected() for run in runs]

    def values(self, split: str, view: str, key: str = "mAP", kind: str = "paper") -> list[Any]:
        """Return the figure of each seed, or None if the data has no such split or view."""
        values = []
        for result in self.results:
            scores = result.get(split, {}).get(view)
            values.append(scores[kind].get(key) if scores else None)
        return values

    def mean(self, split: str, view: str, key: str = "mAP", kind: str = "paper") -> Mean:
        return Mean.of(self.values(split, view, key, kind))

    def leaks(self) -> list[str]:
        """The runs share their data and starting weights, so only the first is checked."""
        return leaks(by_split_and_view(self.results[0]))

    def gap(self, split: str) -> Mean:
        return Mean.of([result["gap"][split] for result in self.results])


def stored_predictions(
    checkpoint: Path, dataset: Dataset, split: str, view: str
) -> list[sv.Detections]:
    """Read a checkpoint's saved detections for each frame of a split and view."""
    file = checkpoint / "scores" / f"{split}-{view}.predictions.json"
    figures = read_json(file.with_name(f"{split}-{view}.json"))
    ids = figures.get("category_ids") or dataset.category_ids[split, view]
    frames = by_view(dataset.splits[split])[view]
    detections = read_predictions(file, frames, labels_of(dataset.classes, ids))
    if any(map(len, detections)) and figures["truth"] != truth_of(frames)["truth"]:
        raise Problem(f"{file}: the images have other ids now; were more added since?")
    looping = set(figures.get("looping_ids", []))
    for frame, found in zip(frames, detections, strict=True):
        if frame.id in looping:  # it may have no box to carry the mark
            found.metadata |= {"cut_off": True, "looping": True}
    return detections
