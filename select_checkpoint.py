"""The protocol (supplement, Section 4.1): choose an epoch on validation, test that one once, and
give the mean ± sample deviation over seeds.

python select_checkpoint.py runs/both-42 runs/both-123 runs/both-789
"""

import gc
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import supervision as sv
import torch
import tyro
from tyro.conf import Positional

from config import Config, defining_settings
from data import BatchLoader, draw_sample, load_run_data
from decode import Detector, Vocabulary
from evaluate import PredictOptions, Scorer, detect_in_frames, evaluate, make_detector
from model import CrossVL
from readers.frames import Dataset, by_view
from readers.images import FrameCache
from reporting import explain, model_card, routing_analysis, terminal
from reporting.errors import Matches
from reporting.experiments import FIGURES, KINDS, Experiment, split_and_view, stored_predictions
from runtime import checkpoints
from runtime.cli import MAIN_PROCESS, Problem, one_line_errors, or_a_note, progress, say
from runtime.code_hash import CODE_HASH
from runtime.files import read_json, write_json
from runtime.parallel import barrier, broadcast, use_device
from runtime.run_folder import Run

Score = Callable[[int, str, str], dict[str, Any]]  # an epoch, a split and a view -> the figures
Detect = Callable[[str, str], list[sv.Detections]]  # a split and a view -> each frame's boxes


def protocol(
    epochs: Sequence[int], views: Mapping[str, Sequence[str]], score: Score, kind: str = "paper"
) -> dict[str, Any]:
    """`views` lists the views of val and of test, aerial first. `kind` of mAP selects."""
    on_val = {str(epoch): score(epoch, "val", views["val"][0])[kind] for epoch in sorted(epochs)}

    def choose(key: str) -> dict[str, Any]:
        candidates = {epoch: figures.get(key) for epoch, figures in on_val.items()}
        best = max(candidates, key=lambda epoch: candidates[epoch] or 0)  # the earlier on a tie
        return {"epoch": int(best), "candidates": candidates}

    result = choose("mAP")
    result["gap"] = {}
    result["common"] = choose("mAP_common")  # a steadier figure's choice, which is only shown
    best = result["epoch"]
    for split in views:
        result[split] = {view: score(best, split, view) for view in views[split]}
        result["gap"][split] = view_gap(result[split], kind)
    return result


def view_gap(scores: dict[str, dict[str, Any]], kind: str) -> float | None:
    """Ground mAP less aerial mAP, as in the paper's Table 3."""
    mean_ap = {view: figures[kind]["mAP"] for view, figures in scores.items()}
    if mean_ap.get("ground") is None or mean_ap.get("aerial") is None:
        return None
    return mean_ap["ground"] - mean_ap["aerial"]


def keep_checkpoint(net: CrossVL, run: Run, epoch: int) -> None:
    """In training: save the epoch, if it is one of those to choose from."""
    if MAIN_PROCESS and epoch in run.record["kept_epochs"]:
        net.save(run.checkpoint(epoch))
        model_card.write(run, epoch)


def select(run: Run, dataset: Dataset, device: torch.device) -> None:
    """Follow the protocol on a trained run, and write its result.json.
    Scores are kept as they come, so a kill loses one."""
    barrier()  # wait for the main process to finish writing
    config = run.config()
    settings = config["settings"]
    views = dataset.scored_views()

    @lru_cache(maxsize=1)
    def detector_of(epoch: int) -> Detector:
        gc.collect()  # the network that was trained, and its optimizer, leave the device
        net = CrossVL.load(run.checkpoint(epoch), device)
        return make_detector(net, PredictOptions.of_run(settings))

    def score(epoch: int, split: str, view: str) -> dict[str, Any]:
        file = run.checkpoint(epoch) / "scores" / f"{split}-{view}.json"
        stored = broadcast(read_json(file) if MAIN_PROCESS and file.is_file() else None)
        if stored:
            return stored
        say(f"scoring epoch {epoch} on {split_and_view(split, view)}")
        detector, frames = detector_of(epoch), by_view(dataset.splits[split])[view]
        workers, cache = settings["workers"], settings["cache"]
        detections = detect_in_frames(detector, frames, dataset.classes, workers, cache)
        of_record: Scorer = "pycocotools" if split == "test" else "hotcoco"  # for `paper`
        return evaluate(
            detector.net, detections, dataset, split, view, file, (of_record, "hotcoco")
        )

    result = protocol(config["kept_epochs"], views, score)
    result["label"] = config["label"]
    thresholds = {}
    for epoch in config["kept_epochs"]:
        thresholds[epoch] = score(epoch, "val", views["val"][0]).get("best_threshold")
    result["best_threshold"] = thresholds[result["epoch"]]
    if MAIN_PROCESS:
        for epoch, threshold in thresholds.items():
            checkpoints.record(run.checkpoint(epoch), best_threshold=threshold)
            model_card.write(run, epoch)
        (run.folder / "detections.png").unlink(missing_ok=True)  # so that it is drawn anew
        run.finish(result)


def describe_run(run: Run, dataset: Dataset, device: torch.device) -> None:
    """The routing analysis and the pictures. The result is saved, and does not depend on them."""
    if not MAIN_PROCESS or (run.folder / "detections.png").exists():  # which is drawn last
        return
    epoch = read_json(run.result_file)["epoch"]
    if any("routing" in line for line in run.read_log()):
        with or_a_note("the routing analysis"):
            analyse_routing(run, dataset, device)
    with or_a_note("drawing the pictures"):
        detect = cache(partial(stored_predictions, run.checkpoint(epoch), dataset))
        draw_results(run.folder, epoch, dataset, detect)


def draw_results(
    folder: Path, epoch: int, dataset: Dataset, detect: Detect, threshold: float = 0
) -> None:
    """The error page for validation, and a sample of the boxes on test, if there is that split."""
    matches = []
    for view, frames in by_view(dataset.splits["val"]).items():
        matches.append(Matches(frames, detect("val", view), dataset.classes))
    title = f"{dataset.label} epoch {epoch}, {split_and_view('val', matches[0].frames[0].view)}"
    explain.write_page(folder / "errors", title, matches)

    split = "test" if "test" in dataset.splits else "val"
    shown = {}
    for view, frames in by_view(dataset.splits[split]).items():
        for frame, found in zip(frames, detect(split, view), strict=True):
            shown[id(frame)] = found.select(np.asarray(found.confidence) >= threshold)
    draw_sample(dataset, split, lambda frame: shown[id(frame)], folder / "detections.png")


def analyse_routing(run: Run, dataset: Dataset, device: torch.device) -> dict[str, Any]:
    """On validation. It is stored with the run, unless the code has changed since training."""
    net = CrossVL.load(run.folder, device)
    config, frames = Config.of_checkpoint(run.config()["settings"]), dataset.splits["val"]
    vocabulary = Vocabulary(net.processor.tokenizer, dataset.classes)
    loader = BatchLoader(frames, vocabulary, config, FrameCache(config.image_size, config.cache))
    batches = progress(loader.batches(range(len(frames)), config.batch_size), "routing")
    result = routing_analysis.measure(net.cpa, frames, (net(each.to(device)) for each in batches))
    if math.isnan(result["as trained"]["aligned_spread"]):  # as are layers that a checkpoint lacks
        raise Problem(f"{run.folder}: its CPA has different layers from those in cpa.py")
    if not run.config()["code_hash"].endswith(CODE_HASH):
        return result | {"other_code": True}
    write_json(run.selected() / routing_analysis.FILE, result, indent=None)
    return result


def group_by_experiment(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs are averaged only if they share their settings, data, starting weights and tag.
    With no tag, the hash of their code stands for it."""
    groups: dict[str, dict[int, Run]] = {}
    for run in runs:
        config = run.config()
        settings = defining_settings(config["settings"])
        seed = settings.pop("seed")
        code = settings["tag"] or config["code_hash"]
        identity = json.dumps([settings, config["data"], config["weights"], code], sort_keys=True)
        by_seed = groups.setdefault(identity, {})
        if seed in by_seed:
            cause = "have the same settings, method and seed, so only one can count"
            raise Problem(f"{by_seed[seed].folder} and {run.folder} {cause}")
        by_seed[seed] = run
    return [[by_seed[seed] for seed in sorted(by_seed)] for by_seed in groups.values()]


def summarize(experiment: Experiment) -> dict[str, Any]:
    """The mean and deviation of each figure over the seeds."""
    first = experiment.results[0]
    summary: dict[str, Any] = {
        "method": experiment.method,
        "label": first["label"],
        "runs": [str(run.folder) for run in experiment.runs],
        "seeds": experiment.seeds,
        "epochs": [result["epoch"] for result in experiment.results],
        "gap": {},
        "notes": experiment.leaks(),
    }
    for split in first["gap"]:
        summary["gap"][split] = experiment.gap(split)
        summary[split] = {view: {} for view in first[split]}
        for view, kind in product(first[split], KINDS):
            means = {key: experiment.mean(split, view, key, kind) for key in FIGURES}
            summary[split][view][kind] = means
    return summary


@dataclass
class Options:
    """Select and test each run that needs it, and print the mean ± sample deviation over seeds."""

    runs: Positional[list[Path]]  # folders that train.py wrote
    json: bool = False  # print one JSON object
    device: str = "auto"


def finish(run: Run, device: torch.device) -> None:
    saved = [run.checkpoint(epoch) / "config.json" for epoch in run.config()["kept_epochs"]]
    if not all(file.is_file() for file in saved):
        advice = "run its train.py command again"
        raise Problem(f"{run.folder}: it has not finished training; {advice}")
    with run.locked():
        dataset = load_run_data(run)
        select(run, dataset, device)
        describe_run(run, dataset, device)


@one_line_errors()
def main() -> None:
    options = tyro.cli(Options)
    if not options.runs:
        raise Problem("give at least one run's folder")
    runs = {folder.resolve(): Run(folder) for folder in options.runs}  # each folder once
    groups = group_by_experiment(list(runs.values()))

    with use_device(options.device) as device:
        for run in runs.values():
            if not run.result():
                finish(run, device)
            if run.made_by_other_code():
                say(f"note: other code made {run.folder}")
    if not MAIN_PROCESS:
        return
    summaries = [summarize(Experiment(group)) for group in groups]
    if options.json:
        print(json.dumps({"experiments": summaries}, default=asdict))
    else:
        print("\n\n".join(map(terminal.experiment_summary, summaries)))
        print(terminal.LEGEND)


if __name__ == "__main__":
    main()
