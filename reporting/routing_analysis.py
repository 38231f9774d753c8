"""Does CPA route by scene complexity? The paper's Section 4.3, on validation and in eval mode.

CPA's text statistics come from a decoder that has read the true boxes, so routing could follow the
object count without looking at the image. So each figure is taken twice: as trained, and with
those statistics held at their mean.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from decode.fast_path import overriding
from readers.frames import Frame

FILE = "scores/routing.json"  # in the selected epoch
TEXTS = {"as trained": "as trained", "text held": "controlling for the text"}  # key -> heading


@torch.no_grad()
def measure(cpa: Any, frames: Sequence[Frame], passes: Iterable[object]) -> dict[str, Any]:
    """Return each frame's view and object count, and its complexity scores and gate weights under
    each of TEXTS. Each step through `passes` must run the network on the next frames."""
    calls = []  # the arguments of CPA.route

    def route(plain: Callable[..., Any], *arguments: Any) -> Any:
        calls.append(arguments)
        return plain(*arguments)

    routed = []  # of each batch's last call, which is that of the losses
    with overriding([(cpa, "route", route)]):
        for _ in passes:
            routed.append(calls[-1])
            calls.clear()
    visual_stats, text_stats, *others = map(torch.cat, zip(*routed, strict=True))
    held = text_stats.mean(0).expand_as(text_stats)

    result: dict[str, Any] = {
        "pathways": list(cpa.pathways),
        "view": [frame.view for frame in frames],
        "objects": [int(frame.is_target.sum()) for frame in frames],
    }
    for name, stats in zip(TEXTS, (text_stats, held), strict=True):
        out = cpa.route(visual_stats, stats, *others)
        result[name] = {
            "complexity": out["complexity"].tolist(),
            "weights": out["weights"].tolist(),
            "aligned_spread": out["aligned"].std(0, correction=0).mean().item(),
        }
    return result


def correlation(
    result: dict[str, Any], text: str, key: str, pathway: int, view: str
) -> float | None:
    """Return Pearson's r with the object count in one view, or None for a near constant."""
    rows = np.array(result["view"]) == view
    objects = np.array(result["objects"])[rows]
    values = np.array(result[text][key])[rows, pathway]
    if np.ptp(objects) == 0 or np.ptp(values) <= 1e-3:
        return None
    return float(np.corrcoef(objects, values)[0, 1])
