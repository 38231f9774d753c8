"""Frames -> detections -> NMS -> COCO mAP, for a checkpoint or for anyone's predictions.

    python evaluate.py runs/both-42            # its selected epoch, on its own validation data
    python evaluate.py runs/both-42/epoch-09 --data MAVREC --split test --view ground
    python evaluate.py --predictions P.json --annotations A.json --json
    python evaluate.py --predictions P.json --data PHOTOS --split test
    python evaluate.py runs/both-42 --split test --threshold best    # with precision and recall
    python evaluate.py runs/both-42 --explain runs/errors    # a page on what it gets wrong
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

import hotcoco
import numpy as np
import supervision as sv
import torch
import tyro
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tyro.conf import OmitArgPrefixes, Positional

from config import check_tiles
from data import BatchLoader, load_dataset, load_run_data, subset
from decode import Detector, recorded_settings
from decode.detector import threshold_of
from decode.loading import find_checkpoint
from decode.names import labels_for
from decode.nms import NMS_IOU, nms
from fast import FastDetector
from model import CrossVL
from readers import predictions
from readers.classes import add_learned_classes
from readers.coco import find_images_for
from readers.cocoeval import MAX_DETECTIONS, result_rows, truth_as_coco
from readers.fingerprint import truth_of
from readers.frames import Dataset, Frame, box_counts, by_view
from readers.holdout import hold_out_unseen
from readers.images import FrameCache
from readers.seen import digests_in
from readers.tiling import with_tiles
from reporting import diagnosis, explain, terminal
from reporting.errors import Matches
from reporting.experiments import FEWEST_BOXES, split_and_view
from runtime import parallel
from runtime.cli import MAIN_PROCESS, Problem, Switch, first_few, one_line_errors, progress, say
from runtime.files import refuse_to_overwrite, write_json
from runtime.parallel import RANK, WORLD_SIZE, Precision, gather
from runtime.run_folder import Run

Scorer = Literal["hotcoco", "pycocotools"]
Threshold = float | Literal["best"]

# They give the same figures. pycocotools is the paper's, and hotcoco is many times as fast.
SCORERS: dict[str, Any] = {
    "hotcoco": (hotcoco.COCO, hotcoco.COCOeval),
    "pycocotools": (COCO, COCOeval),
}


def postprocess(found: sv.Detections, detector: Detector) -> sv.Detections:
    """A frame's boxes -> its final ones, in every command and in `load_detector`. They come in the
    order of generation, with `xyxy`, `confidence`, `class_id` and `data["class_name"]`."""
    # Class-wise NMS. The box that was generated first stays; among tiles, the best scored.
    return nms(found, detector.nms_iou, by_confidence=detector.tiles > 1)


def coco_map(
    frames: Sequence[Frame],
    detections: Sequence[sv.Detections],
    classes: Sequence[str],
    kind: str,
    scorer: Scorer = "hotcoco",
) -> dict[str, Any]:
    """One kind of mAP, `paper` or `scored`, in percent, with None where there is no truth.
    Where COCO's cap leaves boxes out, `mAP_uncapped` is the figure with all of them."""
    coco, coco_eval = SCORERS[scorer]
    rows = result_rows(frames, detections, kind)
    image_and_class = rows[:, 0] * len(classes) + rows[:, 6]
    most = int(np.unique_counts(image_and_class).counts.max(initial=MAX_DETECTIONS))
    with redirect_stdout(io.StringIO()):
        truth = truth_as_coco(coco, frames, len(classes))
        results = truth.loadRes(rows) if len(rows) else coco()  # pycocotools fails on no rows
        evaluation = coco_eval(truth, results, "bbox")
        evaluation.params.maxDets = sorted({MAX_DETECTIONS, most})
        evaluation.evaluate()
        evaluation.accumulate()

    precision = evaluation.eval["precision"]  # [IoU thresholds, recalls, classes, sizes, caps]
    any_size, small, medium, large = np.moveaxis(precision[..., 0], 3, 0)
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
        "per_class_50": {
            name: percent(any_size[0, :, label]) for label, name in enumerate(classes)
        },
    }
    if most > MAX_DETECTIONS:
        figures["mAP_uncapped"] = percent(precision[..., 0, -1])
    return figures


def percent(precision: np.ndarray) -> float | None:
    known = precision[precision >= 0]
    return 100 * float(known.mean()) if known.size else None


def score(
    frames: Sequence[Frame],
    detections: Sequence[sv.Detections],
    classes: Sequence[str],
    scorers: tuple[Scorer, Scorer] = ("hotcoco", "hotcoco"),  # of `paper` and `scored`
) -> dict[str, Any]:
    return {
        "paper": coco_map(frames, detections, classes, "paper", scorers[0]),
        "scored": coco_map(frames, detections, classes, "scored", scorers[1]),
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
    beams: int | None = None  # search with this many beams; by default decoding is greedy
    pool_bins: Switch = None  # train.py's --pool-bins; by default as trained, and off with beams
    batch_size: int | None = None  # images decoded together; by default what suits the device
    workers: int = parallel.CORES  # threads that load images; by default one for each core
    precision: Precision = "auto"  # auto is fp16 on CUDA and fp32 elsewhere
    fast: bool = True  # --no-fast runs transformers' own layers and its generate
    compile: Switch = None  # torch.compile the model; by default on CUDA, from 20,000 images on

    def __post_init__(self) -> None:
        if self.tiles is not None:
            check_tiles(self.tiles)
        if self.nms is not None and not 0 <= self.nms <= 1:
            raise Problem(f"--nms is {self.nms}, and must be from 0 to 1")
        if self.batch_size is not None and self.batch_size < 1:
            raise Problem(f"--batch-size is {self.batch_size}, and must be at least 1")
        if self.beams is not None and self.beams < 1:
            raise Problem(f"--beams is {self.beams}, and must be at least 1")
        if self.pool_bins and (self.beams or 1) > 1:
            raise Problem("--pool-bins and --beams cannot be used together; give only one of them")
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


def check_threshold(threshold: Threshold | None) -> None:
    if isinstance(threshold, float) and not 0 <= threshold <= 1:
        raise Problem(f"--threshold is {threshold}, and must be a score from 0 to 1, or `best`")


def make_detector(net: CrossVL, options: PredictOptions) -> Detector:
    """It uses the network as it was trained, unless `options` say otherwise."""
    dtype = parallel.compute_dtype(options.precision, net.florence.device)
    detector = FastDetector(
        net, dtype=dtype, fast=options.fast, beams=options.beams, pool_bins=options.pool_bins
    )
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


def mark_looping(found: sv.Detections, detector: Detector, frame: Frame | None = None) -> None:
    """An output that was cut off is of a crowded frame if its distinct boxes would fill half of
    it, and the frame's true boxes too where they are known. Otherwise the model was looping."""
    if found.metadata.get("cut_off"):
        objects = len(nms(found, NMS_IOU))
        if frame:
            objects = min(objects, len(frame.boxes))
        found.metadata["looping"] = 4 * objects < detector.net.max_length / 2  # 4 tokens a box


def detect_in_frames(
    detector: Detector, frames: Sequence[Frame], classes: Sequence[str], workers: int, cache: bool
) -> list[sv.Detections]:
    """The processes take the frames in turns, and each of them gets every result."""
    pixels = FrameCache(detector.image_size, cache)

    def load(image: Frame) -> tuple[np.ndarray, tuple[float, float]]:
        return pixels.load(image), image.size

    mine = frames[RANK::WORLD_SIZE]
    images = parallel.prefetch(load, with_tiles(mine, detector.tiles), workers)
    stream = progress(detector.stream(images, len(mine)), "detecting", total=len(mine))
    results = []
    for found, frame in zip(stream, mine, strict=True):
        mark_looping(found, detector, frame)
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
    loader = BatchLoader(with_tiles(frames, config.tiles), net.vocabulary, config, cache)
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
    scorers: tuple[Scorer, Scorer],
) -> dict[str, Any]:
    """Score its detections. `out` is the file for the figures, and the predictions go beside it."""
    frames = by_view(dataset.splits[split])[view]
    result = score(frames, detections, dataset.classes, scorers)
    if split == "val":
        result["best_threshold"] = Matches(frames, detections, dataset.classes).best_threshold()
    result["cut_off"] = sum(bool(found.metadata.get("cut_off")) for found in detections)
    for frame, found in zip(frames, detections, strict=True):
        if found.metadata.get("looping"):
            result.setdefault("looping_ids", []).append(frame.id)
    seen = dataset.seen | digests_in(recorded_settings(net.florence).get("trained_on", ""))
    leaked = sum(frame.origin in seen for frame in frames)
    if leaked:
        result["trained_on"] = leaked
    if net.vocabulary.classes is None:
        names = Counter(name for found in detections for name in found.metadata["unmatched"])
        result["unmatched"] = {"boxes": names.total(), "commonest": dict(names.most_common(10))}
    if dataset.reader_version > 2:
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
    data: tuple[Path, ...] = ()  # the data set (by default the run's), or --annotations' images
    split: Literal["train", "val", "test"] = "val"  # with no splits, all unseen images are scored
    view: Literal["aerial", "ground"] | None = None  # by default aerial, or the only view
    predictions: Path | None = None  # COCO results to score; they get no NMS unless --nms
    annotations: Path | None = None  # a COCO file of true boxes for --predictions, or give --data
    threshold: Threshold | None = None  # give precision and recall at it; `best` is validation's
    scorer: Scorer = "hotcoco"  # pycocotools gives the same figures, more slowly
    out: Path | None = None  # write the figures to this JSON file, and the predictions beside it
    explain: Path | None = None  # write a page on the errors, with pictures, into this folder
    json: bool = False  # print one JSON object
    device: str = "auto"
    cache: bool = True  # keep resized frames on disk
    prediction: OmitArgPrefixes[PredictOptions] = PredictOptions()


def views_to_score(dataset: Dataset, options: Options) -> dict[str, list[Frame]]:
    """The first is the one that is scored. The error page shows the recall of any other."""
    for note in dataset.notes:
        say(f"note: {note}")
    views = by_view(dataset.splits.get(options.split, []))
    if not views or (options.view and options.view not in views):
        there = f"; it has {first_few(list(views))}" if views else ""
        raise Problem(
            f"the data has no {options.split} {options.view or 'split'} with images{there}"
        )
    return {options.view: views[options.view]} if options.view else views


def score_file(file: Path, options: Options) -> dict[str, Any]:
    if options.threshold == "best":
        advice = "give the number that evaluate.py prints for its validation predictions"
        raise Problem(f"{file}: a predictions file records no best threshold; {advice}")
    if options.annotations:
        truth, detections = predictions.read_with_truth(file, options.annotations)
        frames, classes, about = truth.frames, list(truth.categories), {}
        if options.explain:
            find_images_for(truth, options.data)
        inputs = [file, options.annotations, *(frame.path for frame in frames)]
    else:
        dataset = load_dataset(options.data, needed=[options.split])
        view, frames = next(iter(views_to_score(dataset, options).items()))
        classes, about = dataset.classes, {"split": options.split, "view": view}
        labels = predictions.labels_of(classes, dataset.category_ids[options.split, view])
        scored = set(map(id, frames))
        others = [frame for frame in dataset.frames() if id(frame) not in scored]
        detections = predictions.read_any_predictions(file, frames, labels, others)
        inputs = [file, *dataset.files]
    if options.out:
        refuse_to_overwrite(options.out, inputs)
    if (iou := options.prediction.nms) is not None:
        detections = [nms(found, iou, by_confidence=True) for found in detections]

    result = score(frames, detections, classes, (options.scorer, options.scorer)) | about
    is_validation = about.get("split") == "val"
    if is_validation or options.threshold is not None or options.explain:
        matches = Matches(frames, detections, classes)
        if is_validation:
            result["best_threshold"] = matches.best_threshold()
        if options.threshold is not None:
            result |= matches.at(options.threshold)
        if options.explain:
            result |= explain.write_page(options.explain, file.name, [matches], options.threshold)
    return result


def score_checkpoint(name: str, options: Options, device: torch.device) -> dict[str, Any]:
    folder = find_checkpoint(name)
    net = CrossVL.load(folder, device)
    threshold = None if options.threshold is None else threshold_of(net.florence, options.threshold)
    run = Run(Path(folder).resolve().parent)
    if not options.data and not run.log_file.is_file():
        raise Problem(f"{name}: it is not inside a run, so give --data")
    if options.data:
        dataset = load_dataset(
            options.data,
            needed=[options.split],
            classes=recorded_settings(net.florence)["chosen_classes"],
            strict=False,
            model=folder,
            held_out={},
        )
        if options.split in dataset.lacking and "train" in dataset.splits:
            hold_out_unseen(dataset, options.split)
    else:
        dataset = load_run_data(run, needed=[options.split])
    views = views_to_score(dataset, options)
    if options.out:
        inputs = [*dataset.files, *Path(folder).glob("*"), *run.own_files()]
        refuse_to_overwrite(options.out, inputs)
        refuse_to_overwrite(options.out.with_suffix(".predictions.json"), inputs)
    if net.vocabulary.classes is not None:  # an untuned model writes any name
        add_learned_classes(dataset, net.vocabulary.classes, name)

    detector = make_detector(net, options.prediction)

    def detections_in(frames: Sequence[Frame]) -> list[sv.Detections]:
        workers = options.prediction.workers
        return detect_in_frames(detector, frames, dataset.classes, workers, options.cache)

    view, *other_views = views  # aerial comes first
    detections = detections_in(views[view])
    scorers = options.scorer, options.scorer
    result = evaluate(net, detections, dataset, options.split, view, options.out, scorers)
    if threshold is not None:
        result |= Matches(views[view], detections, dataset.classes).at(threshold)
    if options.explain:
        matches = [Matches(views[view], detections, dataset.classes)]
        for other in other_views:
            matches.append(Matches(views[other], detections_in(views[other]), dataset.classes))
        title = f"{result['label']} {Path(name).name}, {split_and_view(options.split, view)}"
        if MAIN_PROCESS:
            result |= explain.write_page(options.explain, title, matches, threshold)
    return result


@one_line_errors()
def main() -> None:
    options = tyro.cli(Options)
    check_threshold(options.threshold)
    if options.explain:
        explain.check_folder(options.explain)
    if options.predictions and (options.annotations or options.data) and not options.checkpoint:
        result = score_file(options.predictions, options)
        name = options.predictions.name
    elif options.checkpoint and not options.predictions and not options.annotations:
        with parallel.use_device(options.device) as device:
            result = score_checkpoint(options.checkpoint, options, device)
        name = f"{result['label']} {split_and_view(result['split'], result['view'])}".strip()
    else:
        raise Problem("give a checkpoint, or --predictions with --annotations or --data")

    if MAIN_PROCESS and options.out:
        write_json(options.out, result)
    if MAIN_PROCESS:
        print(json.dumps(result) if options.json else terminal.one_score(name, result))
    for note in diagnosis.of_figures({name: result}):
        say(f"note: {note}")
    if options.explain:
        say(f"the errors are explained in {options.explain / explain.PAGE}")


if __name__ == "__main__":
    main()
