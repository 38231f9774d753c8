"""Frames -> detections -> NMS -> COCO mAP, for a checkpoint or for anyone's predictions.

    python evaluate.py runs/both-42            # its selected epoch, on its own validation data
    python evaluate.py runs/both-42/epoch-09 --data MAVREC --split test --view ground
    python evaluate.py --predictions P.json --annotations A.json --json
    python evaluate.py runs/both-42 --explain why    # a page on what it gets wrong
    torchrun --nproc-per-node 8 evaluate.py runs/both-42

There are always two kinds of mAP. `paper` gives every box the same score, as the paper does, and
`scored` ranks the same boxes by confidence. decode/ turns pixels into boxes, greedily.
"""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import supervision as sv
import torch
import tyro
from pycocotools.cocoeval import COCOeval
from tyro.conf import OmitArgPrefixes, Positional

import demo
from backbone import layers
from backbone.tuning import fit_to_job
from config import check_tiles
from data import load_dataset
from decode import tiles
from decode.detector import Detector, Size, recorded_settings
from decode.loading import find_checkpoint, load_florence
from decode.names import labels_for
from decode.nms import NMS_IOU, nms
from decode.vocabulary import from_bins
from model import to_bins
from readers.box_checks import drop_empty_boxes
from readers.classes import choose_as_trained
from readers.coco import find_images_for
from readers.coco_file import read_coco
from readers.fingerprint import fingerprint, truth_of
from readers.folders import leave_out_unlabelled
from readers.frames import Dataset, Frame, box_counts, by_view
from readers.images import FrameCache
from readers.predictions import as_results, read_predictions
from readers.tiling import with_tiles
from reporting import explain, matching, terminal
from reporting.errors import Scored
from reporting.matching import FEWEST_BOXES, MAX_DETECTIONS
from runtime.cli import MAIN_PROCESS, Problem, Switch, first_few, one_line_errors, progress, say
from runtime.files import read_json, refuse_to_overwrite, write_json
from runtime.parallel import (
    CORES,
    RANK,
    WORLD_SIZE,
    Precision,
    compute_dtype,
    gather,
    prefetch,
    use_device,
)
from runtime.run_folder import Run


def precision_curves(
    truth: list[matching.Box], guesses: list[matching.Box], cap: int
) -> np.ndarray:
    """One class's boxes -> [IoU thresholds, recalls, sizes], with -1 where there is no truth.
    `matching` spares COCOeval the comparisons that cannot change a figure."""
    with redirect_stdout(io.StringIO()):
        coco_truth, coco_guesses = matching.in_clusters(truth, guesses, cap)
        evaluation = COCOeval(coco_truth, coco_guesses, "bbox")
        evaluation.params.maxDets = [cap]
        matching.match_each_image_once(evaluation)
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, :, 0]


def coco_map(
    frames: Sequence[Frame], detections: Sequence[sv.Detections], classes: Sequence[str], kind: str
) -> dict[str, Any]:
    """One kind of mAP, `paper` or `scored`, in percent, with None where there is no truth.
    Where COCO's cap leaves boxes out, `mAP_uncapped` is the figure with all of them."""
    truth: list[list[matching.Box]] = [[] for _ in classes]
    guesses: list[list[matching.Box]] = [[] for _ in classes]
    most = np.zeros(len(classes), dtype=int)  # guesses of each class in one image
    for image, (frame, found) in enumerate(zip(frames, detections, strict=True)):
        found = found.select(~frame.in_ignored_region(found.xyxy))
        most = np.maximum(most, np.bincount(np.asarray(found.class_id), minlength=len(classes)))
        # With equal scores, boxes rank as they come: by image, and then as they were generated.
        scores = np.ones(len(found)) if kind == "paper" else np.asarray(found.confidence)
        for label, box in matching.true_boxes(image, frame):
            truth[label].append(box)
        for label, box in matching.guessed_boxes(image, found, scores):
            guesses[label].append(box)

    curves = [
        precision_curves(*boxes, MAX_DETECTIONS) for boxes in zip(truth, guesses, strict=True)
    ]
    precision = np.stack(curves, axis=2)  # [IoU thresholds, recalls, classes, sizes]
    any_size, small, medium, large = np.moveaxis(precision, 3, 0)
    common = box_counts(frames, len(classes)) >= FEWEST_BOXES
    figures = {
        "mAP": percent(any_size),  # over IoU 0.50, 0.55, ... 0.95
        "mAP50": percent(any_size[0]),
        "mAP75": percent(any_size[5]),  # 0.75 is the sixth
        "mAP_S": percent(small),
        "mAP_M": percent(medium),
        "mAP_L": percent(large),
        "mAP_common": percent(any_size[..., common]),  # which no single box can swing
        "per_class": {name: percent(any_size[..., label]) for label, name in enumerate(classes)},
    }
    if most.max() > MAX_DETECTIONS:
        for label in np.flatnonzero(most > MAX_DETECTIONS).tolist():
            curves[label] = precision_curves(truth[label], guesses[label], most[label])
        figures["mAP_uncapped"] = percent(np.stack(curves)[..., 0])
    return figures


def percent(precision: np.ndarray) -> float | None:
    known = precision[precision >= 0]
    return 100 * float(known.mean()) if known.size else None


def score(
    frames: Sequence[Frame], detections: Sequence[sv.Detections], classes: Sequence[str]
) -> dict[str, Any]:
    return {
        "paper": coco_map(frames, detections, classes, "paper"),
        "scored": coco_map(frames, detections, classes, "scored"),
        "images": len(frames),
        "boxes": dict(zip(classes, box_counts(frames, len(classes)).tolist(), strict=True)),
        **truth_of(frames),
    }


def best_possible_map(frames: Sequence[Frame], classes: Sequence[str]) -> float | None:
    """That of a perfect model, whose only error is that its coordinates come in bins."""
    perfect = []
    for frame in frames:
        boxes = from_bins(to_bins(frame.boxes[frame.wanted], frame.size), frame.size)
        perfect.append(sv.Detections(boxes, class_id=frame.labels[frame.wanted]))
    return coco_map(frames, perfect, classes, "paper")["mAP"]


# Running a checkpoint.


@dataclass(frozen=True)
class PredictOptions:
    """How a checkpoint is run."""

    tiles: int | None = None  # also look at n x n tiles; by default as the checkpoint was trained
    nms: float | None = None  # the IoU threshold; by default the checkpoint's
    batch_size: int | None = None  # images decoded together; by default what suits the device
    workers: int = CORES  # threads that load images; by default one for each core
    precision: Precision = "auto"  # auto is fp16 on CUDA and fp32 elsewhere
    compile: Switch = None  # torch.compile the model; by default on CUDA, from 500 images on

    def __post_init__(self) -> None:
        if self.tiles is not None:
            check_tiles(self.tiles)
        if self.nms is not None and not 0 <= self.nms <= 1:
            raise Problem(f"--nms is {self.nms}, and must be from 0 to 1")
        if self.batch_size is not None and self.batch_size < 1:
            raise Problem(f"--batch-size is {self.batch_size}, and must be at least 1")

    @classmethod
    def of_run(cls, settings: dict[str, Any]) -> "PredictOptions":
        return cls(
            batch_size=settings["eval_batch_size"],
            workers=settings["workers"],
            precision=settings["precision"],
            compile=settings["compile"],
        )


class Predictor:
    """Frames -> their final detections. It uses a model as it was trained, unless `options` or
    `classes` say otherwise."""

    def __init__(
        self,
        florence: Any,
        processor: Any,
        options: PredictOptions,
        cache: bool,
        classes: Sequence[str] | None = None,
    ) -> None:
        self.options = options
        dtype = compute_dtype(options.precision, florence.device)
        self.detector = Detector(florence, processor, classes, layers.encode, dtype)
        self.detector.tiles = options.tiles or self.detector.tiles
        trained = recorded_settings(florence)
        if trained.get("tiles", self.detector.tiles) != self.detector.tiles:
            say(f"note: it was trained with --tiles {trained['tiles']}, and may do worse otherwise")
        self.nms_iou: float = trained.get("nms", NMS_IOU) if options.nms is None else options.nms
        on_gpu = florence.device.type == "cuda"
        self.cache = FrameCache(self.detector.image_size, cache, pin_memory=on_gpu)

    def __call__(self, frames: Sequence[Frame]) -> list[sv.Detections]:
        """The processes take the frames in turns, and each of them gets every result."""

        def load(image: Frame) -> tuple[np.ndarray, Size]:
            return self.cache.load(image), image.size

        mine = frames[RANK::WORLD_SIZE]
        images = prefetch(load, with_tiles(mine, self.detector.tiles), self.options.workers)
        results = progress(self.stream(images, len(mine)), "detecting", total=len(mine))
        detections: list[Any] = [None] * len(frames)
        for rank, its_results in enumerate(gather(list(results))):
            detections[rank::WORLD_SIZE] = its_results
        return detections

    def stream(
        self, images: Iterator[tuple[np.ndarray, Size]], frames: int | None
    ) -> Iterator[sv.Detections]:
        """Each frame's pixels and size, followed by its tiles' -> its boxes after NMS, in order.
        `frames` is about how many there are, if that is known."""
        per_frame = len(tiles.windows(self.detector.tiles))
        count = None if frames is None else frames * per_frame
        options = self.options
        rows, compile = fit_to_job(self.detector, count, options.batch_size, options.compile)
        for found in self.detector.stream(images, rows, compile):
            yield nms(found, self.nms_iou, by_confidence=per_frame > 1)

    def labelled(self, frames: Sequence[Frame], classes: Sequence[str]) -> list[sv.Detections]:
        """With a data set's own labels. `metadata["unmatched"]` has the names that fit none."""
        detections = []
        for found in self(frames):
            names = np.asarray(found.data.get("class_name", []))
            labels = found.class_id = np.array(labels_for(names.tolist(), classes), dtype=int)
            found.metadata["unmatched"] = names[labels < 0].tolist()
            found = found.select(labels >= 0)
            if self.detector.vocabulary.classes is None:  # a `man` and a `person` are now one
                found["class_name"] = np.array(classes)[labels[labels >= 0]]
                found = nms(found, self.nms_iou)
            detections.append(found)
        return detections


def evaluate(
    predictor: Predictor, dataset: Dataset, split: str, view: str, out: Path | None
) -> tuple[dict[str, Any], list[sv.Detections]]:
    """Detect and score. `out` is the file for the figures, and the predictions go beside it."""
    frames = by_view(dataset.splits[split])[view]
    detections = predictor.labelled(frames, dataset.classes)
    result = score(frames, detections, dataset.classes)
    result["cut_off"] = sum(bool(found.metadata.get("cut_off")) for found in detections)
    if predictor.detector.vocabulary.classes is None:
        names = Counter(name for found in detections for name in found.metadata["unmatched"])
        result["unmatched"] = {"boxes": names.total(), "commonest": dict(names.most_common(10))}
    result["split"] = split
    result["view"] = view
    result["label"] = recorded_settings(predictor.detector.florence).get("label", "")
    if out and MAIN_PROCESS:
        predictions = as_results(frames, detections, dataset.category_ids[split, view])
        write_json(out.with_suffix(".predictions.json"), predictions, indent=None)
        write_json(out, result)
    return result, detections


# The command.


@dataclass
class Options:
    """Score a checkpoint, or a file of COCO results."""

    checkpoint: Positional[str | None] = None  # an epoch's folder, a run's folder or a hub name
    data: tuple[Path, ...] = ()  # by default a run's own; for --predictions, where images lie
    split: Literal["train", "val", "test"] = "val"
    view: Literal["aerial", "ground"] | None = None  # by default aerial, or the only view
    predictions: Path | None = None  # COCO results to score; they get no NMS unless --nms
    annotations: Path | None = None  # the COCO ground truth for --predictions
    out: Path | None = None  # write the figures to this JSON file, and the predictions beside it
    explain: Path | None = None  # write a page on the errors, with pictures, into this folder
    json: bool = False  # print one JSON object
    device: str = "auto"
    cache: bool = True  # keep resized frames on disk
    prediction: OmitArgPrefixes[PredictOptions] = PredictOptions()


def load_run_data(run: Run, needed: Sequence[str] = ("val", "test")) -> Dataset:
    """Some splits of the data that a run was trained on, and of no other."""
    config = run.config()
    settings = config["settings"]
    folders = settings["data"] or [demo.scenes()]
    dataset = load_dataset(
        folders, settings["limit"], needed, config["rules"], settings.get("classes", ())
    )
    hashes = fingerprint(dataset)
    for part, stored in config["data"].items():
        if part.split()[0] in needed and hashes.get(part) != stored:
            fault = "has changed since it was trained" if part in hashes else "is not there now"
            advice = "evaluate.py takes other data with --data"
            raise Problem(f"{run.folder}: its {part} data {fault}; {advice}")
    return dataset


def score_file(predictions: Path, annotations: Path, options: Options) -> dict[str, Any]:
    truth, labels = read_coco(annotations, read_json(annotations))
    if not any(len(frame.boxes) for frame in truth.frames):
        raise Problem(f"{annotations}: it has no boxes")
    detections = read_predictions(predictions, truth.frames, labels)
    detections = list(compress(detections, [frame.labelled for frame in truth.frames]))
    for note in leave_out_unlabelled(truth) + drop_empty_boxes(truth):
        say(f"note: {note}")
    if options.prediction.nms is not None:
        detections = [
            nms(found, options.prediction.nms, by_confidence=True) for found in detections
        ]

    classes = list(truth.categories)
    result = score(truth.frames, detections, classes)
    if options.explain:
        find_images_for(truth, options.data)
        explain.check_folder(options.explain, [frame.path for frame in truth.frames])
        scored = Scored(truth.frames, detections, classes)
        result |= explain.write_page(options.explain, predictions.name, scored)
    return result


def score_checkpoint(name: str, options: Options, device: torch.device) -> dict[str, Any]:
    folder = find_checkpoint(name)
    florence, processor = load_florence(folder)
    run = Run(Path(folder).resolve().parent)
    if not options.data and not run.log_file.is_file():
        raise Problem(f"{name}: it is not inside a run, so give --data")
    if options.data:
        dataset = load_dataset(options.data, needed=[options.split])
        choose_as_trained(dataset, recorded_settings(florence).get("chosen_classes", []))
    else:
        dataset = load_run_data(run, needed=[options.split])
    for note in dataset.notes:
        say(f"note: {note}")
    if options.out:
        inputs = [*dataset.files, *Path(folder).glob("*"), *run.own_files()]
        refuse_to_overwrite(options.out, inputs)
        refuse_to_overwrite(options.out.with_suffix(".predictions.json"), inputs)

    if options.explain:
        explain.check_folder(options.explain, dataset.files)

    views = by_view(dataset.splits.get(options.split, []))
    if not views or (options.view and options.view not in views):
        there = f"; it has {first_few(list(views))}" if views else ""
        raise Problem(
            f"the data has no {options.split} {options.view or 'split'} with images{there}"
        )

    # The model writes the names that it learned. Any that this data lacks go last, with no truth.
    # An untuned one writes any name.
    learned = recorded_settings(florence).get("classes", dataset.classes)
    unknown = [class_name for class_name in dataset.classes if class_name not in learned]
    if unknown == dataset.classes:
        cause = f"the data has none of them: it has {first_few(unknown)}"
        raise Problem(f"{name} knows {first_few(learned)}, and {cause}")
    if unknown:
        say(f"note: the checkpoint was not trained on {first_few(unknown)}, which will score 0")
    dataset.classes += [class_name for class_name in learned if class_name not in dataset.classes]

    florence.to(device)
    predictor = Predictor(florence, processor, options.prediction, options.cache)
    view = options.view or list(views)[0]  # aerial comes first
    result, detections = evaluate(predictor, dataset, options.split, view, options.out)
    if options.explain:
        scored = [Scored(views.pop(view), detections, dataset.classes)]
        for frames in [] if options.view else views.values():
            found = predictor.labelled(frames, dataset.classes)
            scored.append(Scored(frames, found, dataset.classes))
        title = f"{result['label']} {Path(name).name}, {options.split} {view}"
        if MAIN_PROCESS:
            result |= explain.write_page(options.explain, title, *scored)
    return result


@one_line_errors()
def main() -> None:
    options = tyro.cli(Options)
    if options.explain:
        explain.check_folder(options.explain, [])
    if options.predictions and options.annotations and not options.checkpoint:
        if options.out:
            refuse_to_overwrite(options.out, [options.predictions, options.annotations])
        result = score_file(options.predictions, options.annotations, options)
        name = options.predictions.name
        if options.out:
            write_json(options.out, result)
    elif options.checkpoint and not options.predictions and not options.annotations:
        with use_device(options.device) as device:
            result = score_checkpoint(options.checkpoint, options, device)
        name = f"{result['label']} {result['split']} {result['view']}".strip()
    else:
        raise Problem("give a checkpoint, or both --predictions and --annotations")

    if MAIN_PROCESS:
        print(json.dumps(result) if options.json else terminal.one_score(name, result))
    for note in terminal.score_notes({name: result}):
        say(note)
    if options.explain:
        say(f"the errors are explained in {options.explain / explain.PAGE}")


if __name__ == "__main__":
    main()
