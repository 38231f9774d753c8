"""Does CPA route by scene complexity? The analysis of the paper's Section 4.3, on validation and in eval mode.

CPA's text statistics come from a decoder that has read the true boxes, so routing could follow the object count without
looking at the image. Each figure is therefore taken twice: as trained, and with those statistics held at their mean.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

import checkpoints
from batches import Examples
from cli import progress
from cpa import CPA, text_statistics
from dataset import Data
from evaluate import Predictor
from files import read_json, write_json
from model import CrossVL
from run_folder import Run

TEXTS = ("as trained", "text held")


@torch.no_grad()
def measure(run: Run, data: Callable[[], Data], device: torch.device) -> dict[str, Any]:
    """For each validation image: its view, its object count, and under each of TEXTS its scores and weights [P].
    The result is kept beside the selected checkpoint's scores."""
    folder = run.checkpoint(read_json(run.result_file)["epoch"])
    if (stored := folder / "scores" / "routing.json").is_file():
        return read_json(stored)
    florence, processor = checkpoints.load(str(folder))
    predict, cpa = Predictor.of(florence.to(device), processor, None, True), CPA(florence.config.text_config.d_model)
    cpa.load_state_dict(load_file(folder / "cpa.safetensors"))
    vocabulary, frames = predict.detector.vocabulary, data().splits["val"]
    net = CrossVL(florence, cpa, vocabulary.prompt).to(device).eval()
    examples = Examples(frames, vocabulary, predict.detector.max_length, predict.loader)

    visuals, statistics = [], []
    for start in progress(range(0, len(frames), 8), "routing"):
        batch = examples.batch(range(len(frames))[start : start + 8])
        visual, text = net.features(batch)
        visuals.append(visual.cpu())
        statistics.append(text_statistics(*net.padded(text, batch.lengths)))
    mean = torch.cat(statistics).mean(0)

    result: dict[str, Any] = {"view": [f.view for f in frames], "objects": [int((~f.crowd).sum()) for f in frames]}
    for name, texts in zip(TEXTS, (statistics, [mean.expand_as(each) for each in statistics]), strict=True):
        outs = [cpa.route(visual.to(device), text) for visual, text in zip(visuals, texts, strict=True)]
        result[name] = {key: torch.cat([out[key] for out in outs]).tolist() for key in ("complexity", "weights")}
        result[name]["aligned_spread"] = torch.cat([out["aligned"] for out in outs]).std(0, correction=0).mean().item()
    write_json(stored, result, indent=None)
    return result


def correlation(result: dict[str, Any], text: str, key: str, pathway: int, view: str | None) -> float | None:
    """Pearson's r with the object count, in one view or in all. A value that never moves by 0.001 has none."""
    rows = np.array([view in (None, each) for each in result["view"]])
    objects, values = np.array(result["objects"])[rows], np.array(result[text][key])[rows, pathway]
    return float(np.corrcoef(objects, values)[0, 1]) if np.ptp(objects) and np.ptp(values) > 1e-3 else None
