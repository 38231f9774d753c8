"""Non-maximum suppression, by supervision, with ties broken the same way everywhere."""

import numpy as np
import supervision as sv

NMS_IOU = 0.5  # for a checkpoint that records none


def nms(found: sv.Detections, threshold: float, by_confidence: bool = False) -> sv.Detections:
    """Class-wise non-maximum suppression. Of two boxes whose IoU is over `threshold`, the one
    generated first stays, since the paper's boxes have no scores. The order is kept."""
    if len(found) < 2:
        return found
    best_first = np.arange(len(found))
    if by_confidence:  # for boxes that come from several tiles or from a file
        best_first = np.argsort(-np.asarray(found.confidence), kind="stable")

    # supervision breaks ties differently on different CPUs, so it gets strictly falling scores.
    ranked = found.select(best_first)
    ranked.confidence = np.linspace(1, 0, len(found), endpoint=False)
    ranked.data["original_row"] = best_first
    kept = ranked.with_nms(threshold)
    return found.select(np.sort(kept.data["original_row"]))
