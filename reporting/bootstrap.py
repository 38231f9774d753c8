"""A paired bootstrap over frames or whole clips, which asks if a gain holds on other images.

Both models are scored on the same resampled sets. In shapes, D is the draws and F the frames.
"""

from collections import defaultdict
from collections.abc import Sequence

import hotcoco
import numpy as np
import supervision as sv
from hotcoco.metrics import precision_recall_curve
from scipy import stats

from readers.cocoeval import result_rows, truth_as_coco
from readers.frames import Frame
from reporting.errors import match

DRAWS = 200  # enough for a standard error, though not for percentiles
THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()


def draw_weights(clips: Sequence[str], draws: int = DRAWS) -> np.ndarray:
    """Return how often each frame is in the real set and in each resampled one, [1 + D, F]."""
    names, clip_of_frame = np.unique(clips, return_inverse=True)
    chances = np.full(len(names), 1 / len(names))
    drawn = np.random.default_rng(0).multinomial(len(names), chances, draws)
    return np.vstack([np.ones(len(names)), drawn])[:, clip_of_frame]


def weighted_maps(
    frames: Sequence[Frame], detections: Sequence[sv.Detections], classes: int, weights: np.ndarray
) -> np.ndarray:
    """Return the `paper` mAP for each row of weights, or NaN if a row leaves no true box."""
    truth = truth_as_coco(hotcoco.COCO, frames, classes)
    evaluation = match(truth, result_rows(frames, detections, "paper"), THRESHOLDS)
    by_class = defaultdict(list)
    for image in filter(None, evaluation.evalImgs):
        by_class[image["category_id"]].append(image)

    total, present = np.zeros(len(weights)), np.zeros(len(weights))
    for images in by_class.values():
        its_weights = weights[:, [image["image_id"] for image in images]]
        true = its_weights @ [image["gtIgnore"].count(False) for image in images]
        box_weights = its_weights.repeat([len(image["dtIds"]) for image in images], axis=1)
        matched = np.hstack([image["dtMatches"] for image in images]) > 0  # [thresholds, boxes]
        counted = np.hstack([image["dtIgnore"] for image in images]) == 0
        present += true > 0
        for is_matched, counts in zip(matched, counted, strict=True):
            is_correct = is_matched & counts  # only there can precision rise
            correct = box_weights[:, is_correct].cumsum(1)
            wrong = (box_weights * (counts & ~is_matched)).cumsum(1)[:, is_correct]
            for draw in np.flatnonzero(true):
                _, curve = precision_recall_curve(correct[draw], wrong[draw], int(true[draw]))
                total[draw] += sum(precision for _, precision, _ in curve) / 101
    return 100 * total / len(THRESHOLDS) / np.where(present > 0, present, np.nan)


def interval(gains: np.ndarray, clips: int) -> tuple[float, float]:
    """Return the 95% interval around `gains[0]`, the real gain. It uses Student's t, since with a
    dozen clips the percentiles of the draws are too narrow."""
    error = np.nanstd(gains[1:], ddof=1) * np.sqrt(clips / (clips - 1))
    margin = stats.t.ppf(0.975, clips - 1) * error
    return float(gains[0] - margin), float(gains[0] + margin)
