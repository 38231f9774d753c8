"""Which detections found which true boxes at an IoU of 0.5, and what was wrong with the rest.

hotcoco does the matching. The six kinds of error are TIDE's (Bolya et al., ECCV 2020).
"""

import math
from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np
import supervision as sv

from readers.cocoeval import MAX_DETECTIONS, result_rows, truth_as_coco
from readers.frames import Frame

DETECTED = np.dtype(
    [("frame", int), ("bbox", float, 4), ("score", float), ("label", int), ("correct", bool)]
)
# `found_at` is the score of the detection that found it, or minus infinity.
TRUE = np.dtype(
    [("frame", int), ("bbox", float, 4), ("area", float), ("label", int), ("found_at", float)]
)


def match(truth: hotcoco.COCO, rows: np.ndarray, ious: Sequence[float]) -> Any:
    """Run COCOeval's matching, for boxes of all sizes together."""
    evaluation = hotcoco.COCOeval(truth, truth.loadRes(rows), "bbox")
    evaluation.params.iouThrs = list(ious)
    evaluation.params.maxDets = [MAX_DETECTIONS]
    evaluation.params.areaRng = evaluation.params.areaRng[:1]
    evaluation.params.areaRngLbl = ["all"]
    evaluation.evaluate()
    return evaluation


def rounded_down(threshold: float) -> str:
    """Round down, so that the printed threshold keeps every box that the exact one keeps."""
    return f"{math.floor(round(threshold * 1000, 6)) / 1000:g}"


class Matches:
    """`true` has the boxes that are to be found, and `detected` those that COCO counts, best first.
    A detection on a crowd region or a difficult box is left out."""

    def __init__(
        self, frames: Sequence[Frame], detections: Sequence[sv.Detections], classes: Sequence[str]
    ) -> None:
        self.frames, self.detections, self.classes = frames, detections, classes
        rows = result_rows(frames, detections, "scored")
        evaluation = match(truth_as_coco(hotcoco.COCO, frames, len(classes)), rows, [0.5])
        true_id = np.zeros(len(rows), dtype=int)
        counts = np.zeros(len(rows), dtype=bool)
        for image in filter(None, evaluation.evalImgs):
            its_rows = np.array(image["dtIds"], dtype=int) - 1
            true_id[its_rows] = image["dtMatches"][0]
            counts[its_rows] = np.logical_not(image["dtIgnore"][0])

        is_target = np.concatenate([frame.is_target for frame in frames])
        true = np.zeros(len(is_target), TRUE)
        true["frame"] = np.repeat(range(len(frames)), [len(frame.boxes) for frame in frames])
        true["bbox"] = sv.xyxy_to_xywh(np.concatenate([frame.boxes for frame in frames]))
        true["area"] = np.concatenate([frame.areas for frame in frames])
        true["label"] = np.concatenate([frame.labels for frame in frames])
        true["found_at"] = -np.inf
        true["found_at"][true_id[true_id > 0] - 1] = rows[true_id > 0, 5]
        self.true = true[is_target]

        detected = np.zeros(len(rows), DETECTED)
        detected["frame"], detected["bbox"] = rows[:, 0], rows[:, 1:5]
        detected["score"], detected["label"] = rows[:, 5], rows[:, 6]
        detected["correct"] = true_id > 0
        self.detected = detected[counts][np.argsort(-rows[counts, 5], kind="stable")]

    def f1_curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return each distinct score, highest first, and the precision, recall and F1 there."""
        scores = self.detected["score"]
        last_of_its_score = np.flatnonzero(np.diff(scores, append=-np.inf))
        correct = np.cumsum(self.detected["correct"])[last_of_its_score]
        kept, true = last_of_its_score + 1, max(1, len(self.true))
        f1 = 2 * correct / (kept + true)
        return scores[last_of_its_score], correct / kept, correct / true, f1

    def best_threshold(self) -> float | None:
        thresholds, _, _, f1 = self.f1_curve()
        return float(thresholds[f1.argmax() if f1.any() else -1]) if len(thresholds) else None

    def at(self, threshold: float) -> dict[str, float | None]:
        """Return precision, recall and F1 over all classes together, in percent."""
        kept = self.detected["correct"][self.detected["score"] >= threshold]
        return {
            "threshold": threshold,
            "precision": percent_of(kept.sum(), len(kept)),
            "recall": percent_of(kept.sum(), len(self.true)),
            "f1": percent_of(2 * kept.sum(), len(kept) + len(self.true)),
        }

    def evaluation(self) -> Any:
        """Run COCOeval without the ignored boxes, which hotcoco's confusion matrix would count."""
        true, detected = self.true, self.detected
        images = [{"id": number} for number in range(len(self.frames))]
        classes = [{"id": label, "name": str(label)} for label in range(len(self.classes))]
        columns = [np.ascontiguousarray(true[key]) for key in ("frame", "label", "bbox")]
        truth = hotcoco.COCO.from_arrays(images, classes, *columns)
        rows = np.column_stack([detected[key] for key in ("frame", "bbox", "score", "label")])
        evaluation = match(truth, rows, [0.5])
        evaluation.accumulate()
        return evaluation


def percent_of(part: int, whole: int) -> float | None:
    return float(100 * part / whole) if whole else None
