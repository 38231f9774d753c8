"""Whole runs: what they write, that they learn, and that processes share them rightly."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from forked import two_ranks
from helpers import (
    QUICK,
    TORCHRUN,
    call,
    finish,
    refusal,
    save_json,
    spawn,
    steps_of,
    train,
    weights_of,
    write_mavrec,
    write_split,
)
from transformers import AutoProcessor, Florence2ForConditionalGeneration

import demo
from runtime.run_folder import Run


def test_what_a_run_writes(finished_run):
    names = [path.name for path in sorted(finished_run.glob("[!.]*"))]
    assert names == [
        "config.json",
        "detections.png",
        "epoch-02",
        "epoch-03",
        "epoch-04",
        "errors",
        "log.jsonl",
        "result.json",
    ]
    run = Run(finished_run)
    assert (run.config()["format"], run.config()["label"], run.result()["label"]) == (2, "[demo]", "[demo]")
    tested = {path.parent.parent for path in finished_run.glob("*/scores/test-*")}
    assert tested == {run.checkpoint(run.result()["epoch"])}

    steps = [line for line in run.read_log() if "step" in line]
    assert [line["step"] for line in steps] == list(range(1, 21))  # 18 images: four full steps and a short one
    assert [line["pair_share"] for line in steps[:6]] == [1] * 6 and steps[-1]["p_pair"] == 0
    line = steps[0]
    assert line["loss"] == pytest.approx(line["detection"] + 0.1 * line["align"] + 0.01 * line["entropy"])
    assert line["aligned_spread"] > 0 and set(line["routing"]) == {"aerial", "ground"}
    assert [line["watch"]["epoch"] for line in run.read_log() if "watch" in line] == [1, 2, 3, 4]

    _, report = Florence2ForConditionalGeneration.from_pretrained(run.checkpoint(4), output_loading_info=True)
    assert not any(report.values())
    assert AutoProcessor.from_pretrained(run.checkpoint(4)).num_image_tokens == 65
    assert (run.checkpoint(4) / "cpa.safetensors").is_file()


def test_methods_share_weights_and_schedule(scenes, finished_run, tmp_path):
    train(scenes, tmp_path, "--epochs", 4, "--method", "curriculum", "--keep", 1)
    ours, theirs = ([line for line in steps_of(run) if "step" in line] for run in (tmp_path, finished_run))
    assert ours[0]["detection"] == theirs[0]["detection"] and "align" not in ours[0]
    assert [line["lr"] for line in ours] == [line["lr"] for line in theirs]


def test_the_bare_command_is_the_demo(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "scenes", lambda: scenes)
    printed = call("train", "--epochs", 1, "--limit", 4, "--max-length", 16)
    assert printed.startswith("[demo] [partial: 4 images a split]") and "test gap" in printed
    (folder,) = tmp_path.glob("runs/demo/both-42-*")
    assert json.loads(call("evaluate", folder, "--json"))["images"] == 2


def memorize(folder, *flags):
    """Train on folder/train, and return mAP50 on a copy of it."""
    shutil.copytree(folder / "data/train", folder / "data/val")
    train(folder / "data", folder / "run", "--method", "cpa", "--keep", 1, "--watch", 1, *flags)
    return min(view["paper"]["mAP50"] for view in Run(folder / "run").result()["val"].values())


def test_a_model_learns_from_file_to_metric(scenes, tmp_path):
    shutil.copytree(scenes / "train/aerial", tmp_path / "data/train")
    assert memorize(tmp_path, "--limit", 3, "--epochs", 1, "--min-steps", 450, "--batch-size", 1) >= 90


def test_a_model_learns_16_real_photos(samples, tmp_path):
    source = samples / "data/ground-vehicles/train"
    coco = json.loads((source / "_annotations.coco.json").read_bytes())
    coco["images"] = coco["images"][:16]
    ids = {image["id"] for image in coco["images"]}
    coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] in ids]
    save_json(tmp_path / "data/train/annotations.json", coco)
    for image in coco["images"]:
        shutil.copyfile(source / image["file_name"], tmp_path / "data/train" / image["file_name"])
    assert memorize(tmp_path, "--epochs", 1, "--min-steps", 400, "--max-length", 64) >= 90


def test_mavrec_predictions_are_in_the_declared_size(tmp_path):
    train(write_mavrec(tmp_path / "MAVREC"), tmp_path / "run", "--epochs", 20, "--keep", 1)
    rows = json.loads(next((tmp_path / "run").glob("*/scores/test-aerial.predictions.json")).read_bytes())
    # Training's boxes start 6 px down a frame of 180, and the test frames declare a height of 337.
    assert np.median([row["bbox"][1] for row in rows]) == pytest.approx(6 / 180 * 337, abs=2.5)


def test_one_view_and_missing_splits(tmp_path):
    write_split(tmp_path / "data/train", classes=["<loc_5>", "Fußgänger"])
    write_split(tmp_path / "data/test", classes=["<loc_5>", "Fußgänger"])
    assert "no val split" in refusal(train, tmp_path / "data", tmp_path / "run", "--method", "cpa")
    (tmp_path / "data/test").rename(tmp_path / "data/valid")
    assert "use baseline or cpa" in refusal(train, tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert "no test split" in train(tmp_path / "data", tmp_path / "run", "--method", "cpa", "--epochs", 1)
    assert list(Run(tmp_path / "run").result()["val"]["main"]["paper"]["per_class"]) == ["<loc_5>", "Fußgänger"]


@pytest.mark.parametrize("flags", [["--gradient-checkpointing", "--limit", 17], ["--lora", 2, "--limit", 15]])
def test_two_processes_take_the_same_steps_as_one(scenes, tmp_path, flags):
    # The last step leaves the second process no image (17), or fewer micro-batches (15).
    # single-path has no dropout to differ by rank.
    flags = [*flags, "--method", "cpa", "--single-path", "--epochs", 2, "--eps", 1e-3]
    flags += ["--batch-size", 1, "--accumulation", 4, "--eval-batch-size", 2]
    two = two_ranks("train.py", *QUICK, "--data", scenes, "--out", tmp_path / "two", *flags)
    train(scenes, tmp_path / "one", *flags)
    assert "".join(map(finish, two)).count("selected epoch") == 1
    for ours, theirs in zip(steps_of(tmp_path / "two"), steps_of(tmp_path / "one"), strict=True):
        if "step" in ours:
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-6)
    torch.testing.assert_close(weights_of(tmp_path / "two", 2), weights_of(tmp_path / "one", 2), atol=1e-5, rtol=1e-3)


def test_two_processes_run_cpa_and_score_each_image_once(scenes, tmp_path):
    # DDP itself refuses a second step if any parameter went without a gradient.
    flags = ["--data", scenes, "--out", tmp_path / "run", "--epochs", 2, "--min-steps", 80, "--keep", 1]
    flags += ["--gradient-checkpointing"]
    finish(spawn(*TORCHRUN, "train.py", *QUICK, *flags))
    assert all(line["pair_share"] == 1 and len(line["routing"]) == 2 for line in steps_of(tmp_path / "run")[:5])
    flags = [tmp_path / "run", "--split", "train", "--batch-size", 2, "--out"]
    list(map(finish, two_ranks("evaluate.py", *flags, tmp_path / "two.json")))
    call("evaluate", *flags, tmp_path / "one.json")
    one, two = (json.loads((tmp_path / f"{n}.predictions.json").read_bytes()) for n in ("one", "two"))
    assert one and [(row["image_id"], row["bbox"]) for row in one] == [(row["image_id"], row["bbox"]) for row in two]


def test_wandb_gets_every_line(scenes, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    sent, real = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, line: (sent.append(line), real(run, line)))
    with monkeypatch.context() as first, pytest.raises(SystemExit):
        first.setattr("runtime.monitor.stop_requests", lambda: nullcontext(lambda: 15))
        train(scenes, tmp_path / "run", "--epochs", 1, "--wandb")
    train(scenes, tmp_path / "run", "--epochs", 1, "--wandb")
    wandb.teardown()
    assert sent == Run(tmp_path / "run").read_log()
    assert len({file.name for file in tmp_path.glob("run/wandb/offline-run-*/*.wandb")}) == 1  # one id, resumed
    assert b"grad_norm" in next(tmp_path.glob("run/wandb/offline-run-*/*.wandb")).read_bytes()
