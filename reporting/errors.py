"""Every detection and every true box of a view, with what became of it at IoU 0.5.

The six kinds of error are TIDE's (Bolya, Foley, Hays and Hoffman, ECCV 2020).
"""

from collections.abc import Sequence

import numpy as np
import supervision as sv

from readers.frames import Frame
from reporting import hits

FOREGROUND, BACKGROUND = 0.5, 0.1  # IoUs
ERRORS = ("classification", "localization", "both", "duplicate", "background", "missed")
KINDS = ("correct", *ERRORS)
CORRECT, CLASSIFICATION, LOCALIZATION, BOTH, DUPLICATE, NOTHING_THERE, MISSED = range(len(KINDS))

# `target` is the true box that it found or nearly found, and `iou` is with its class's nearest.
GUESS = np.dtype(
    [("frame", int), ("label", int), ("score", float), ("kind", int), ("target", int)]
    + [("iou", float), ("box", float, 4)]
)
# `found_at` is the score of the detection that found it.
TRUTH = np.dtype([("frame", int), ("label", int), ("area", float), ("found_at", float)])


def judge(frame: Frame, found: sv.Detections) -> np.ndarray:
    """A GUESS for each detection that counts. Targets are indices into the frame's wanted boxes."""
    found = hits.counted(frame, found, by_confidence=True)
    ious = hits.overlaps(frame, found)
    (matched,) = hits.match(frame, found, ious, [FOREGROUND])

    same_class = np.asarray(found.class_id)[:, None] == frame.labels[frame.wanted]
    ious = ious[:, frame.wanted]
    own = np.pad(ious * same_class, ((0, 0), (0, 1)))  # so that a frame with no box has a column
    other = np.pad(ious * ~same_class, ((0, 0), (0, 1)))
    rules = {  # the first that holds
        CORRECT: matched >= 0,
        LOCALIZATION: (own.max(1) >= BACKGROUND) & (own.max(1) < FOREGROUND),
        CLASSIFICATION: other.max(1) >= FOREGROUND,
        DUPLICATE: own.max(1) >= FOREGROUND,
        NOTHING_THERE: other.max(1) <= BACKGROUND,
    }
    guesses = np.zeros(len(found), GUESS)
    guesses["label"] = found.class_id
    guesses["score"] = found.confidence
    guesses["box"] = found.xyxy
    guesses["iou"] = own.max(1)
    guesses["kind"] = kind = np.select(list(rules.values()), list(rules), BOTH)
    place_among_wanted = np.append(np.cumsum(frame.wanted) - 1, -1)
    guesses["target"] = np.select(
        [kind == CORRECT, kind == LOCALIZATION, kind == CLASSIFICATION],
        [place_among_wanted[matched], own.argmax(1), other.argmax(1)],
        -1,
    )
    return guesses[np.append(frame.wanted, True)[matched]]


class Scored:
    """`guesses` are best first, and `truths` in the order of the frames."""

    def __init__(
        self, frames: Sequence[Frame], detections: Sequence[sv.Detections], classes: Sequence[str]
    ) -> None:
        self.frames, self.classes = frames, classes
        self.cut_off = [bool(found.metadata.get("cut_off")) for found in detections]
        all_guesses, all_truths = [], []
        truths_so_far = 0
        for number, (frame, found) in enumerate(zip(frames, detections, strict=True)):
            guesses, truths = judge(frame, found), np.zeros(frame.wanted.sum(), TRUTH)
            guesses["frame"] = truths["frame"] = number
            guesses["target"][guesses["target"] >= 0] += truths_so_far
            truths["label"], truths["area"] = frame.labels[frame.wanted], frame.areas[frame.wanted]
            all_guesses.append(guesses)
            all_truths.append(truths)
            truths_so_far += len(truths)

        guesses = np.concatenate(all_guesses)
        self.guesses = guesses[np.argsort(-guesses["score"], kind="stable")]
        self.truths = np.concatenate(all_truths)
        correct = self.guesses[self.guesses["kind"] == CORRECT]
        self.truths["found_at"] = -np.inf
        self.truths["found_at"][correct["target"]] = correct["score"]
        self.missed = np.ones(len(self.truths), dtype=bool)  # and not even nearly found
        self.missed[self.guesses["target"][self.guesses["target"] >= 0]] = False

    def counts(self) -> dict[str, int]:
        counts = np.bincount(self.guesses["kind"], minlength=len(KINDS))
        counts[MISSED] = self.missed.sum()
        return dict(zip(ERRORS, counts[1:].tolist(), strict=True))

    def f1_curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each distinct score as a threshold, falling, with its precision, recall and F1."""
        scores = self.guesses["score"]
        last_of_its_score = np.flatnonzero(np.diff(scores, append=-np.inf))
        found = np.cumsum(self.guesses["kind"] == CORRECT)[last_of_its_score]
        tries = last_of_its_score + 1
        truths = max(1, len(self.truths))
        f1 = 2 * found / (tries + truths)
        return scores[last_of_its_score], found / tries, found / truths, f1

    def best_threshold(self) -> float | None:
        thresholds, _, _, f1 = self.f1_curve()
        return float(thresholds[f1.argmax()]) if len(thresholds) else None

    def curves(self, without: int | None = None) -> dict[int, np.ndarray]:
        """Each class's precision at hits.RECALLS, with one kind of error put right if given."""
        guesses, truths = self.guesses, self.truths
        if without == MISSED:
            truths = truths[~self.missed]
        elif without is not None:
            guesses = self.mended(without)
        curves = {}
        for label in np.unique(self.truths["label"]).tolist():
            is_correct = guesses["kind"][guesses["label"] == label] == CORRECT
            tries = np.arange(1, len(is_correct) + 1)
            to_find = (truths["label"] == label).sum()
            if to_find:
                curves[label] = hits.precisions(np.cumsum(is_correct), tries, to_find)
            elif len(is_correct):
                curves[label] = np.zeros_like(hits.RECALLS)
        return curves

    def mended(self, kind: int) -> np.ndarray:
        """Of the near misses of a box that none found, the best becomes a hit. Others go."""
        guesses = self.guesses.copy()
        targets, best = np.unique(guesses["target"], return_index=True)
        best = best[targets >= 0]
        unfound = np.isneginf(self.truths["found_at"][guesses["target"][best]])
        mended = best[unfound & (guesses["kind"][best] == kind)]
        guesses["kind"][mended] = CORRECT
        guesses["label"][mended] = self.truths["label"][guesses["target"][mended]]
        return guesses[guesses["kind"] != kind]

    def map50(self, without: int | None = None) -> float:
        curves = list(self.curves(without).values())
        return 100 * float(np.mean(curves)) if curves else 0.0

    def confusion(self, threshold: float) -> np.ndarray:
        """[true class, detected class], each with a last place for `nothing`."""
        nothing = len(self.classes)
        matrix = np.zeros((nothing + 1, nothing + 1), dtype=int)
        guesses = self.guesses[self.guesses["score"] >= threshold]
        answered = self.truths["found_at"] >= threshold
        for label, kind, target in guesses[["label", "kind", "target"]].tolist():
            if kind == CORRECT or (kind == CLASSIFICATION and not answered[target]):
                answered[target] = True
                matrix[self.truths["label"][target], label] += 1
            else:
                matrix[nothing, label] += 1
        matrix[:nothing, nothing] = np.bincount(self.truths["label"][~answered], minlength=nothing)
        return matrix
