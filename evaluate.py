"""NMS and COCO mAP, for a checkpoint or for anyone's predictions.

    python evaluate.py runs/both-42                          # its selected epoch, on its own validation data
    python evaluate.py runs/both-42/epoch-09 --data MAVREC --split test --view ground
    python evaluate.py --predictions P.json --annotations A.json --json
    torchrun --nproc-per-node 8 evaluate.py runs/both-42

`paper` gives every box the same score, as the paper does. `scored` ranks the same boxes by confidence.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import supervision as sv
import torch
from tyro.conf import Positional

import checkpoints
import data
import demo
import formats
import layers
import metrics
import tiles
from cli import LEADER, Problem, figure, one_line_errors, parse, progress, say, some
from dataset import Data, Frame, by_view
from decode import Detector
from files import read_json, write_json
from frames import Loader, prefetch
from parallel import RANK, WORLD, Precision, autocast, gather, processes
from run_folder import Run


@dataclass
class Predictor:
    """Frames -> their detections after NMS, shared out among the processes."""

    detector: Detector
    loader: Loader
    batch_size: int = 16
    workers: int = 4
    precision: Precision = "auto"
    tiles: int = 1
    nms: float = 0.5

    @classmethod
    def of(
        cls, florence: Any, processor: Any, classes: Sequence[str] | None, cache: bool, **options: Any
    ) -> "Predictor":
        """Uses a model as it was trained, but for those of `options` that are not None."""
        detector = Detector(florence, processor, classes, layers.encode)
        trained = {key: value for key, value in facts_of(florence).items() if key in ("tiles", "nms")}
        if options.get("tiles") not in (None, trained_tiles := trained.get("tiles")) and trained_tiles:
            say(f"note: it was trained with --tiles {trained_tiles}, and may do worse at another scale")
        loader = Loader(detector.image_size, cache, pin=florence.device.type == "cuda")
        return cls(detector, loader, **trained | {key: value for key, value in options.items() if value is not None})

    @classmethod
    def for_run(cls, florence: Any, processor: Any, settings: Mapping[str, Any]) -> "Predictor":
        options = {"workers": settings["workers"], "precision": settings["precision"]}
        return cls.of(florence, processor, None, settings["cache"], batch_size=settings["eval_batch_size"], **options)

    def __call__(self, frames: Sequence[Frame]) -> list[sv.Detections]:
        parts = tiles.cut(frames, self.tiles)
        batches = [parts[start : start + self.batch_size] for start in range(0, len(parts), self.batch_size)]
        mine = batches[RANK::WORLD]
        loaded = zip(progress(mine, "detecting", unit="batch"), prefetch(self.loader, mine, self.workers), strict=True)
        shares = gather([self.detect(pixels, [part.size for part in batch]) for batch, pixels in loaded])
        found = [each for number in range(len(batches)) for each in shares[number % WORLD][number // WORLD]]
        return self.merge(found, [frame.size for frame in frames])

    def detect(self, pixels: torch.Tensor, sizes: Sequence[tuple[float, float]]) -> list[sv.Detections]:
        with autocast(self.detector.florence.device, self.precision):
            return self.detector.detect(pixels, sizes)

    def merge(self, found: Sequence[sv.Detections], sizes: Sequence[tuple[float, float]]) -> list[sv.Detections]:
        each = len(tiles.windows(self.tiles))
        return [
            tiles.merge(found[i * each : (i + 1) * each], size, self.tiles, self.nms) for i, size in enumerate(sizes)
        ]


def predictor_flags(options: Any) -> dict[str, Any]:
    """The flags that evaluate.py and detect.py both pass to `Predictor.of`."""
    return {key: getattr(options, key) for key in ("batch_size", "workers", "precision", "tiles", "nms")}


def check_merging(tiles: int | None, nms: float | None, batch_size: int) -> None:
    if not 1 <= (1 if tiles is None else tiles) <= 16 or not 0 <= (nms or 0) <= 1 or batch_size < 1:
        raise Problem("--tiles must be from 1 to 16, --nms from 0 to 1, and a batch size at least 1")


def facts_of(florence: Any) -> dict[str, Any]:
    """What train.py recorded in a checkpoint's config.json; nothing, for a model that it did not train."""
    return getattr(florence.config, "crossvl", {})


def find_checkpoint(name: str) -> str:
    """A run's folder stands for its selected epoch."""
    run = Run(Path(name))
    if result := run.result():
        return str(run.checkpoint(result["epoch"]))
    if run.log_file.is_file():
        raise Problem(f"{name}: this run has not selected an epoch yet; finish it, or give an epoch's folder")
    return name


def load_run_data(run: Run) -> Data:
    """The data that a run was trained on, and no other."""
    config = run.config()
    loaded = data.load(config["settings"]["data"] or [demo.scenes()], config["settings"]["limit"])
    if data.fingerprint(loaded) != config["data"]:
        raise Problem(
            f"{run.folder}: its data has changed since it was trained; evaluate.py takes other data with --data"
        )
    return loaded


def as_results(frames: Sequence[Frame], found: Sequence[sv.Detections], ids: Mapping[str, int | str]) -> list[Any]:
    """COCO results in the annotation file's own ids. A class that the file lacks has no id, and no score to change."""
    return [
        {"image_id": frame.id, "category_id": ids[name], "bbox": box, "score": float(score)}
        for frame, each in zip(frames, found, strict=True)
        if len(each)
        for box, name, score in zip(
            metrics.to_xywh(each.xyxy), each.data["class_name"], np.asarray(each.confidence), strict=True
        )
        if name in ids
    ]


def assess(predict: Predictor, frames: Sequence[Frame], loaded: Data, split: str, out: Path | None) -> dict[str, Any]:
    """Both mAPs on frames of one view. `out` is the file for them, and the predictions go beside it."""
    found = predict(frames)
    label_of = {name: label for label, name in enumerate(loaded.classes)}
    for each in found:  # the checkpoint's class list may not be this data's
        each.class_id = np.array([label_of[name] for name in each.data.get("class_name", [])], dtype=int)
    counts = {"cut_off": sum(bool(each.metadata.get("cut_off")) for each in found)}
    result = metrics.score(frames, found, loaded.classes) | counts | {"split": split, "view": frames[0].view}
    result["label"] = facts_of(predict.detector.florence).get("label", "")
    if out and LEADER:
        results = as_results(frames, found, loaded.category_ids[split, frames[0].view])
        write_json(out.with_suffix(".predictions.json"), results, indent=None)
        write_json(out, result)
    return result


def cut_off_notes(results: Mapping[str, dict[str, Any]]) -> list[str]:
    return [
        f"note: {name}: {result['cut_off']} of {result['images']} outputs were cut off at the length limit"
        for name, result in results.items()
        if result.get("cut_off")
    ]


@dataclass
class Options:
    """Score a checkpoint, or a file of COCO results."""

    checkpoint: Positional[str | None] = None  # an epoch's folder, a run's folder or a hub name
    data: tuple[Path, ...] = ()  # by default, the data that the run was trained on
    split: Literal["train", "val", "test"] = "val"
    view: Literal["aerial", "ground"] | None = None  # by default aerial, or the only view
    predictions: Path | None = None  # COCO results, to score in place of a checkpoint
    annotations: Path | None = None  # the COCO ground truth for --predictions
    nms: float | None = None  # an IoU threshold; by default the run's for a checkpoint, and no NMS for a file
    tiles: int | None = None  # also look at n x n tiles; by default as the checkpoint was trained
    out: Path | None = None  # write the figures to this JSON file, and a checkpoint's predictions beside it
    json: bool = False  # print one JSON object
    batch_size: int = 16
    workers: int = 4
    device: str = "auto"
    precision: Precision = "auto"
    cache: bool = True  # keep resized frames on disk


def score_file(predictions: Path, annotations: Path, threshold: float | None) -> dict[str, Any]:
    truth, label_of = formats.read_coco(annotations, read_json(annotations))
    if not any(len(frame.boxes) for frame in truth.frames):
        raise Problem(f"{annotations}: it has no boxes")
    found = formats.read_predictions(predictions, truth, label_of)
    if threshold is not None:
        found = [metrics.nms(each, threshold, by_confidence=True) for each in found]
    return metrics.score(truth.frames, found, list(truth.categories))


def score_checkpoint(name: str, options: Options, device: torch.device) -> dict[str, Any]:
    folder = find_checkpoint(name)
    florence, processor = checkpoints.load(folder)
    run = Run(Path(folder).resolve().parent)
    if not options.data and not run.log_file.is_file():
        raise Problem(f"{name}: it is not inside a run, so give --data")
    loaded = data.load(options.data) if options.data else load_run_data(run)
    views = by_view(loaded.splits.get(options.split, []))
    if not views or (options.view and options.view not in views):
        there = [f"{split} {view}" for split, view in loaded.category_ids]
        raise Problem(f"the data has no {options.split} {options.view or 'split'}; it has {some(there, 9)}")

    # The model writes the names that it learned. Any that this data lacks go last, with no ground truth.
    trained = facts_of(florence).get("classes", loaded.classes)
    if not set(trained) & set(loaded.classes):
        raise Problem(f"{name} knows {some(trained)}, and the data has none of them: it has {some(loaded.classes)}")
    if unknown := [label for label in loaded.classes if label not in trained]:
        say(f"note: the checkpoint was not trained on {some(unknown)}, which will score 0")
    loaded.classes += [label for label in trained if label not in loaded.classes]

    predict = Predictor.of(florence.to(device), processor, trained, options.cache, **predictor_flags(options))
    return assess(predict, views[options.view or min(views)], loaded, options.split, options.out)


@one_line_errors()
def main() -> None:
    options = parse(Options)
    check_merging(options.tiles, options.nms, options.batch_size)
    if options.predictions and options.annotations and not options.checkpoint:
        result = score_file(options.predictions, options.annotations, options.nms)
        name = options.predictions.name
        if options.out:
            write_json(options.out, result)
    elif options.checkpoint and not options.predictions and not options.annotations:
        with processes(options.device) as device:
            result = score_checkpoint(options.checkpoint, options, device)
        name = " ".join(filter(None, [result["label"], result["split"], result["view"]]))
    else:
        raise Problem("give a checkpoint, or both --predictions and --annotations")

    if LEADER and options.json:
        print(json.dumps(result))
    elif LEADER:
        per_class = [f"{label} {figure(value)}" for label, value in result["paper"]["per_class"].items()]
        print(metrics.as_table({name: result}), f"paper mAP by class: {some(per_class, 50)}", sep="\n")
    for note in cut_off_notes({name: result}):
        say(note)


if __name__ == "__main__":
    main()
