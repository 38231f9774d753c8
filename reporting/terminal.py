"""A run's plan and its figures, as the commands print them."""

from typing import Any

import torch

from reporting import diagnosis, experiments
from reporting.errors import rounded_down
from reporting.experiments import FIGURES, KINDS, LEGEND, split_and_view
from runtime.cli import say, table, two_decimals
from runtime.files import read_json
from runtime.parallel import WORLD_SIZE
from runtime.run_folder import Run

ENOUGH_REACH = 2e-3  # the learning rate times the steps; this is a fifth of the paper's
ENOUGH_REACH_FROM_SCRATCH = 0.4  # the tiny model has more to learn

Results = dict[str, dict[str, Any]]  # evaluate.py's figures, under a name for each row


def say_plan(run: Run, passes: int, notes: list[str], device: torch.device) -> None:
    record = run.record
    settings = record["settings"]
    batch = settings["batch_size"] * settings["accumulation"]
    text = (
        f"{settings['method']}, seed {settings['seed']}: {settings['model']} "
        f"on {WORLD_SIZE} x {device.type}, into {run.folder}\n"
        f"{settings['epochs']} epochs, {record['steps']:,} steps of {batch} images; "
        f"the learning rate warms up for {record['warmup_steps']} steps"
    )
    if passes > 1:
        text += f"\nan epoch goes over the data {passes:,} times, to reach --min-steps"

    # Adam moves a weight by at most about the rate in a step.
    reach = settings["lr"] * record["steps"]
    enough = ENOUGH_REACH_FROM_SCRATCH if settings["model"] == "tiny" else ENOUGH_REACH
    if settings["recipe"] == "paper" and not record["mavrec"] and 0 < reach < enough:
        steps = f"{record['steps']:,} steps at a learning rate of {settings['lr']:g}"
        text += f"\nnote: {steps} can hardly move the weights; on this data, try --recipe strong"
    say(text)
    for note in notes:
        say(f"note: {note}")


def score_table(results: Results) -> str:
    rows = [["", "", *FIGURES]]
    for name, result in results.items():
        for kind in KINDS:
            figures = [two_decimals(result[kind][key]) for key in FIGURES]
            rows.append([name, kind, *figures])
    return f"{table(rows, labels=2)}\n{LEGEND}"


def threshold_lines(result: dict[str, Any]) -> list[str]:
    lines = []
    if result.get("best_threshold") is not None and result.get("split", "val") == "val":
        where = "on validation" if "split" in result else "on these images"
        best = rounded_down(result["best_threshold"])
        lines.append(f"best threshold (highest F1 {where}): {best}")
    if "threshold" in result:
        figures = [f"{key} {two_decimals(result[key])}" for key in ("precision", "recall", "f1")]
        where = f"at threshold {rounded_down(result['threshold'])} and IoU 0.5"
        lines.append(f"{where}: {', '.join(figures)} (mAP counts the boxes of any score)")
    return lines


def one_score(name: str, result: dict[str, Any]) -> str:
    rows = [["class", "boxes", "paper AP", "paper AP50", "scored AP", "scored AP50"]]
    for class_name, boxes in result["boxes"].items():
        row = [class_name, f"{boxes:,}"]
        for kind in KINDS:
            row.append(two_decimals(result[kind]["per_class"][class_name]))
            row.append(two_decimals(result[kind]["per_class_50"][class_name]))
        rows.append(row)
    lines = [score_table({name: result}), "", table(rows)]
    if result["paper"]["mAP_common"] not in (None, result["paper"]["mAP"]):
        common = [f"{two_decimals(result[kind]['mAP_common'])} ({kind})" for kind in KINDS]
        lines.append(f"mAP over the classes with at least 10 boxes: {' and '.join(common)}")
    return "\n".join(lines + threshold_lines(result))


def run_result(run: Run) -> str:
    result, log = read_json(run.result_file), run.read_log()
    scores = experiments.by_split_and_view(result)
    selecting = next(iter(scores))
    choice = f"selected epoch {result['epoch']} by {selecting} paper mAP"
    choice += f" ({experiments.candidates_of(result)})"
    lines = [f"{result['label']} {choice}".strip(), score_table(scores)]
    for split, gap in result["gap"].items():
        if gap is not None:
            lines.append(f"{split} gap (ground minus aerial): {gap:+.2f} mAP")
    lines += threshold_lines(scores[selecting])
    lines += diagnosis.collapsed_routing(log)
    lines += diagnosis.course_of_validation(
        log, result, run.config()["settings"].get("min_steps", 0)
    )
    if "test" not in result:
        lines.append("note: there is no test split, so these figures also selected the epoch")
    notes = diagnosis.of_figures(scores) + diagnosis.skipped_steps(log)
    lines += [f"note: {note}" for note in notes + diagnosis.rare_classes(result)]
    model = run.checkpoint(result["epoch"]).name
    lines.append(f"files: {run.folder} (the model is {model}; see errors/errors.md and log.jsonl)")
    return "\n".join(lines)


def experiment_summary(summary: dict[str, Any]) -> str:
    rows = [["", "paper mAP", "paper mAP50", "scored mAP"]]
    for split, gap in summary["gap"].items():
        for view, means in summary[split].items():
            shown = means["paper"]["mAP"], means["paper"]["mAP50"], means["scored"]["mAP"]
            rows.append([split_and_view(split, view), *map(str, shown)])
        if gap.n:
            rows.append([f"{split} gap", str(gap), "", ""])
    chosen = []
    for run, epoch in zip(summary["runs"], summary["epochs"], strict=True):
        chosen.append(f"{run} (epoch {epoch})")
    title = f"{summary['label']} {summary['method']}, n = {len(summary['seeds'])}".strip()
    notes = [f"note: {line}" for line in summary["notes"]]
    return "\n".join([f"{title}: {', '.join(chosen)}", table(rows), *notes])
