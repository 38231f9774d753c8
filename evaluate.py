"""Frames -> detections -> NMS -> COCO mAP, for a checkpoint or for anyone's predictions.

    python evaluate.py runs/both-42            # its selected epoch, on its own validation data
    python evaluate.py runs/both-42/epoch-09 --data MAVREC --split test --view ground
    python evaluate.py --predictions P.json --annotations A.json --json
    python evaluate.py runs/both-42 --explain why    # a page on what it gets wrong
    torchrun --nproc-per-node 8 evaluate.py runs/both-42

There are always two kinds of mAP. `paper` gives every box the same score, as the paper does, and
`scored` ranks the same boxes by confidence. The boxes come from model.py's `CrossVL.generate`.
"""

import io
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import supervision as sv
import torch
import tyro
from pycocotools.cocoeval import COCOeval
from tyro.conf import OmitArgPrefixes, Positional

from config import check_tiles
from data import BatchLoader, load_dataset, load_run_data, subset, trained_on
from decode import Detector, recorded_settings
from decode.loading import find_checkpoint
from decode.names import labels_for
from decode.nms import nms
from fast import FastDetector
from model import CrossVL
from readers import predictions
from readers.classes import add_learned_classes
from readers.coco import find_images_for
from readers.fingerprint import digests_in, truth_of
from readers.frames import Dataset, Frame, box_counts, by_view
from readers.holdout import hold_out_unseen
from readers.images import FrameCache
from readers.tiling import with_tiles
from reporting import explain, matching, terminal
from reporting.matching import FEWEST_BOXES, MAX_DETECTIONS
from runtime import parallel
from runtime.cli import MAIN_PROCESS, Problem, Switch, first_few, one_line_errors, progress, say
from runtime.files import refuse_to_overwrite, write_json
from runtime.parallel import RANK, WORLD_SIZE, Precision, gather
from runtime.run_folder import Run


def postprocess(found: sv.Detections, detector: Detector) -> sv.Detections:
    """A frame's boxes -> its final ones, in every command and in `load_detector`. They come in the
    order of generation, with `xyxy`, `confidence`, `class_id` and `data["class_name"]`."""
    # Class-wise NMS. The box that was generated first stays; among tiles, the best scored.
    return nms(found, detector.nms_iou, by_confidence=detector.tiles > 1)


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


# Running a checkpoint.


@dataclass(frozen=True)
class PredictOptions:
    """How a checkpoint is run."""

    tiles: int | None = None  # also look at n x n tiles; by default as the checkpoint was trained
    nms: float | None = None  # the IoU threshold; by default the checkpoint's
    batch_size: int | None = None  # images decoded together; by default what suits the device
    workers: int = parallel.CORES  # threads that load images; by default one for each core
    precision: Precision = "auto"  # auto is fp16 on CUDA and fp32 elsewhere
    fast: bool = True  # --no-fast runs transformers' own layers and its generate
    compile: Switch = None  # torch.compile the model; by default on CUDA, from 500 images on

    def __post_init__(self) -> None:
        if self.tiles is not None:
            check_tiles(self.tiles)
        if self.nms is not None and not 0 <= self.nms <= 1:
            raise Problem(f"--nms is {self.nms}, and must be from 0 to 1")
        if self.batch_size is not None and self.batch_size < 1:
            raise Problem(f"--batch-size is {self.batch_size}, and must be at least 1")
        if self.compile and not self.fast:
            raise Problem("--compile needs the fast path, which --no-fast turns off")

    @classmethod
    def of_run(cls, settings: dict[str, Any]) -> "PredictOptions":
        return cls(
            batch_size=settings["eval_batch_size"],
            workers=settings["workers"],
            precision=settings["precision"],
            fast=settings.get("fast", True),
            compile=settings["compile"],
        )


def make_detector(net: CrossVL, options: PredictOptions) -> Detector:
    """It uses the network as it was trained, unless `options` say otherwise."""
    dtype = parallel.compute_dtype(options.precision, net.florence.device)
    detector = FastDetector(net, dtype=dtype, fast=options.fast)
    detector.postprocess = postprocess
    detector.batch_size = options.batch_size
    detector.compile = options.compile
    if options.nms is not None:
        detector.nms_iou = options.nms
    if options.tiles not in (None, detector.tiles) and net.vocabulary.classes:
        say(f"note: it was trained with --tiles {detector.tiles}, and may do worse otherwise")
    detector.tiles = options.tiles or detector.tiles
    return detector


def load_detector(checkpoint: str | Path, device: str = "auto") -> Detector:
    """For Python: images or their paths -> the boxes that detect.py gives, with any edit of yours.
    `Detector.from_pretrained` always runs unmodified Florence-2."""
    return make_detector(CrossVL.load(checkpoint, parallel.find_device(device)), PredictOptions())


def detect_in_frames(
    detector: Detector, frames: Sequence[Frame], classes: Sequence[str], workers: int, cache: bool
) -> list[sv.Detections]:
    """The processes take the frames in turns, and each of them gets every result."""
    pixels = FrameCache(detector.image_size, cache)

    def load(image: Frame) -> tuple[np.ndarray, tuple[float, float]]:
        return pixels.load(image), image.size

    mine = frames[RANK::WORLD_SIZE]
    images = parallel.prefetch(load, with_tiles(mine, detector.tiles), workers)
    results = []
    for found in progress(detector.stream(images, len(mine)), "detecting", total=len(mine)):
        results.append(with_labels(found, classes, detector))
    detections: list[Any] = [None] * len(frames)
    for rank, its_results in enumerate(gather(results)):
        detections[rank::WORLD_SIZE] = its_results
    return detections


def with_labels(found: sv.Detections, classes: Sequence[str], detector: Detector) -> sv.Detections:
    """With a data set's own labels. `metadata["unmatched"]` has the names that fit none."""
    names = np.asarray(found.data.get("class_name", []))
    labels = found.class_id = np.array(labels_for(names.tolist(), classes), dtype=int)
    found.metadata["unmatched"] = names[labels < 0].tolist()
    found = found.select(labels >= 0)
    if detector.net.vocabulary.classes is None:  # untuned: a `man` and a `person` are now one
        found["class_name"] = np.array(classes)[labels[labels >= 0]]
        found = nms(found, detector.nms_iou)
    return found


@torch.no_grad()
def watch(net: CrossVL, dataset: Dataset) -> dict[str, Any]:
    """The loss and mAP on a few validation frames, in training. They select nothing."""
    config, device = net.config, net.florence.device
    frames = subset(dataset.splits["val"], config.watch)
    cache = FrameCache(config.image_size, config.cache)
    loader = BatchLoader(with_tiles(frames, config.tiles), net.vocabulary, config.max_length, cache)
    total = 0.0
    for batch in loader.batches(range(RANK, len(loader.frames), WORLD_SIZE), config.batch_size):
        with parallel.autocast(device, config.precision):
            total += net(batch.to(device))["detection"].sum().item()
    loss = sum(gather(total)) / sum(map(len, loader.targets))

    result: dict[str, Any] = {"images": len(frames), "val_loss": loss, "mAP": {}, "mAP50": {}}
    if np.isfinite(loss):
        options = PredictOptions.of_run(config.settings() | {"compile": False})
        detector = make_detector(net, options)
        for view, group in by_view(frames).items():
            found = detect_in_frames(detector, group, dataset.classes, config.workers, config.cache)
            scores = coco_map(group, found, dataset.classes, "paper")
            result["mAP"][view] = scores["mAP"]
            result["mAP50"][view] = scores["mAP50"]
    return result


def evaluate(
    net: CrossVL,
    detections: Sequence[sv.Detections],
    dataset: Dataset,
    split: str,
    view: str,
    out: Path | None,
) -> dict[str, Any]:
    """Score its detections. `out` is the file for the figures, and the predictions go beside it."""
    frames = by_view(dataset.splits[split])[view]
    result = score(frames, detections, dataset.classes)
    result["cut_off"] = sum(bool(found.metadata.get("cut_off")) for found in detections)
    seen = dataset.seen | digests_in(recorded_settings(net.florence).get("trained_on", ""))
    leaked = sum(frame.origin in seen for frame in frames)
    if leaked:
        result["trained_on"] = leaked
    if net.vocabulary.classes is None:
        names = Counter(name for found in detections for name in found.metadata["unmatched"])
        result["unmatched"] = {"boxes": names.total(), "commonest": dict(names.most_common(10))}
    if dataset.rules > 2:
        result["category_ids"] = dataset.category_ids[split, view]  # as the predictions have them
    result["split"] = split
    result["view"] = view
    result["label"] = recorded_settings(net.florence)["label"]
    if out and MAIN_PROCESS:
        rows = predictions.as_results(frames, detections, dataset.category_ids[split, view])
        write_json(out.with_suffix(".predictions.json"), rows, indent=None)
        write_json(out, result)
    return result


# The command.


@dataclass
class Options:
    """Score a checkpoint, or a file of COCO results."""

    checkpoint: Positional[str | None] = None  # an epoch's folder, a run's folder or a hub name
    data: tuple[Path, ...] = ()  # by default a run's own; for --predictions, where images lie
    split: Literal["train", "val", "test"] = "val"  # with no splits, all that it has not seen
    view: Literal["aerial", "ground"] | None = None  # by default aerial, or the only view
    predictions: Path | None = None  # COCO results to score; they get no NMS unless --nms
    annotations: Path | None = None  # the COCO ground truth for --predictions
    out: Path | None = None  # write the figures to this JSON file, and the predictions beside it
    explain: Path | None = None  # write a page on the errors, with pictures, into this folder
    json: bool = False  # print one JSON object
    device: str = "auto"
    cache: bool = True  # keep resized frames on disk
    prediction: OmitArgPrefixes[PredictOptions] = PredictOptions()


def score_file(file: Path, annotations: Path, options: Options) -> dict[str, Any]:
    truth, detections = predictions.read_with_truth(file, annotations)
    if options.prediction.nms is not None:
        detections = [
            nms(found, options.prediction.nms, by_confidence=True) for found in detections
        ]

    classes = list(truth.categories)
    result = score(truth.frames, detections, classes)
    if options.explain:
        find_images_for(truth, options.data)
        explain.check_folder(options.explain, [frame.path for frame in truth.frames])
        scored = explain.Scored(truth.frames, detections, classes)
        result |= explain.write_page(options.explain, file.name, scored)
    return result


def score_checkpoint(name: str, options: Options, device: torch.device) -> dict[str, Any]:
    folder = find_checkpoint(name)
    net = CrossVL.load(folder, device)
    run = Run(Path(folder).resolve().parent)
    if not options.data and not run.log_file.is_file():
        raise Problem(f"{name}: it is not inside a run, so give --data")
    if options.data:
        dataset = load_dataset(
            options.data,
            needed=[options.split],
            classes=recorded_settings(net.florence)["chosen_classes"],
            strict=False,
            seen=trained_on(folder, options.data),
            held_out={},
        )
        if options.split in dataset.lacking and "train" in dataset.splits:
            hold_out_unseen(dataset, options.split)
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

    if net.vocabulary.classes is not None:  # an untuned model writes any name
        add_learned_classes(dataset, net.vocabulary.classes, name)

    detector = make_detector(net, options.prediction)

    def detections_in(frames: Sequence[Frame]) -> list[sv.Detections]:
        workers = options.prediction.workers
        return detect_in_frames(detector, frames, dataset.classes, workers, options.cache)

    view = options.view or list(views)[0]  # aerial comes first
    detections = detections_in(views[view])
    result = evaluate(net, detections, dataset, options.split, view, options.out)
    if options.explain:
        scored = [explain.Scored(views.pop(view), detections, dataset.classes)]
        for frames in [] if options.view else views.values():
            scored.append(explain.Scored(frames, detections_in(frames), dataset.classes))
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
        with parallel.use_device(options.device) as device:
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
