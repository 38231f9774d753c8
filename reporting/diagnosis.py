"""What to know when reading a run's figures: about its routing, its length and its data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reporting.experiments import FEWEST_BOXES, KINDS, cut_off_causes, leaks
from runtime.cli import first_few, two_decimals

Log = Sequence[dict[str, Any]]

LAST_STEPS = 20  # over which routing is averaged
ONE_PATHWAY = 0.95  # a mean gate weight from which the others are unused
MARGIN = 1.0  # mAP; a smaller difference between epochs is not worth a word


def skipped_steps(log: Log) -> list[str]:
    steps = [line for line in log if "step" in line]
    skipped = sum(line["skipped"] for line in steps)
    if not skipped:
        return []
    return [f"{skipped:,} of {len(steps):,} steps were skipped, as their gradient was not finite"]


def collapsed_routing(log: Log) -> list[str]:
    last = [line["routing"] for line in log if "routing" in line][-LAST_STEPS:]
    weights = [view for routing in last for view in routing.values() if None not in view]
    heaviest = np.mean(weights, axis=0).max() if weights else 0
    if heaviest < ONE_PATHWAY:
        return []
    return [f"CPA's routing collapsed onto one pathway ({heaviest:.0%}); see docs/results.md"]


def course_of_validation(log: Log, result: dict[str, Any], min_steps: int) -> list[str]:
    """Every epoch is scored on a few images, and only the kept epochs on the whole split."""
    view = next(iter(result["val"]))
    watched = {}
    for line in log:
        if "watch" in line and line["watch"]["mAP"].get(view) is not None:
            watched[line["watch"]["epoch"]] = line["watch"]["mAP"][view]
    kept = {int(epoch): value or 0 for epoch, value in result["candidates"].items()}

    # Where --min-steps set the run's length, --epochs would turn it off and leave a few steps.
    steps = sum("step" in line for line in log)
    length = "--min-steps" if steps < 2 * min_steps else "--epochs"

    peak = max(watched, key=lambda epoch: watched[epoch], default=None)
    best_kept = max((watched[epoch] for epoch in kept if epoch in watched), default=np.inf)
    if peak is not None and watched[peak] > best_kept + MARGIN:
        figures = f"{watched[peak]:.2f} against {best_kept:.2f} mAP on the --watch images"
        advice = f"try fewer {length}, or a larger --keep"
        return [f"validation peaked at epoch {peak}, before the kept epochs ({figures}); {advice}"]
    *earlier, last = list((kept if len(kept) > 1 else watched).values()) or [0]
    if earlier and last > max(earlier) + MARGIN:
        figures = f"{max(earlier):.2f} to {last:.2f} mAP in the last epoch"
        return [f"validation was still rising ({figures}); more {length} may help"]
    return []


def rare_classes(result: dict[str, Any]) -> list[str]:
    on_val = next(iter(result["val"].values()))
    counts = on_val.get("boxes", {})
    rare = [f"{name} ({count})" for name, count in counts.items() if 0 < count < FEWEST_BOXES]
    if not rare:
        return []
    note = "mAP weighs all classes equally, and these have under 10 validation boxes: "
    note += first_few(rare)
    steadier = on_val["paper"]["mAP_common"]
    if steadier is not None:
        choice = result["common"]["epoch"]
        which = "the same epoch" if choice == result["epoch"] else f"epoch {choice}"
        note += f". Without them, mAP is {two_decimals(steadier)}, and would select {which}"
    return [note]


def of_figures(results: dict[str, dict[str, Any]]) -> list[str]:
    """What makes evaluate.py's figures too high or too low. Each result comes under its name."""
    notes = leaks(results)
    for name, result in results.items():
        for cause in cut_off_causes(result.get("cut_off", 0), len(result.get("looping_ids", []))):
            notes.append(f"{name}: of {result['images']:,} outputs, {cause}")
        unmatched = result.get("unmatched", {})
        if unmatched.get("boxes"):
            examples = first_few([ascii(each[:30]) for each in unmatched["commonest"]][:3])
            notes.append(f"{name}: {unmatched['boxes']:,} boxes match no class, such as {examples}")
        capped = [two_decimals(result[kind]["mAP"]) for kind in KINDS]
        uncapped = [two_decimals(result[kind].get("mAP_uncapped")) for kind in KINDS]
        if "mAP_uncapped" in result["paper"] and uncapped != capped:
            cap = "COCO counts at most 100 detections of a class in an image; without that limit"
            notes.append(f"{name}: {cap}, mAP is {uncapped[0]} (paper) and {uncapped[1]} (scored)")
    return notes
