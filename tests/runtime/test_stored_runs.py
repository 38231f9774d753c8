"""Runs that a released version stored still open. They are in tests/stored."""

import csv
import json
import os
import shutil
import tarfile

import numpy as np
import pytest
import torch
from helpers import ROOT, call, save_image
from safetensors.torch import load_file

from config import read_config, run_path
from data import load_dataset, load_run_data, trained_on
from decode import Detector
from model import CrossVL
from reporting import routing_analysis
from runtime.run_folder import Run
from select_checkpoint import analyse_routing

FLAGS = "--image-size 32 --max-length 32 --epochs 50 --batch-size 4"
FLAGS += " --accumulation 1 --lr 0.01 --keep 1 --watch 2"


def unpack(format, folder):
    with tarfile.open(ROOT / f"tests/stored/format-{format}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for log in folder.glob("*/*/log.jsonl"):
        config = json.loads(log.with_name("config.json").read_bytes())
        assert config["format"] == format
        config["settings"] |= {"data": [str(folder / "scenes")], "model": str(folder / "model")}
        log.with_name("config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def store(tmp_path):
    return unpack(1, tmp_path)


def its_command(store, run):
    return call("train", *FLAGS.split(), "--data", store / "scenes", "--model", store / "model", "--out", run.folder)


def test_a_stored_run_is_scored_as_it_was(store, monkeypatch):
    monkeypatch.setattr("decode.scores.refine", lambda bins, _: bins)  # its figures are of the bins as chosen
    run = Run(store / "finished/both-42")
    for view, stored in run.result()["test"].items():
        scored = json.loads(call("evaluate", run.folder, "--split", "test", "--view", view, "--json"))
        for key in ("images", "truth", "cut_off", "split", "view", "label"):
            assert scored[key] == stored[key]
        assert scored["paper"]["mAP"] == stored["paper"]["mAP"] > 5


def test_a_stored_run_is_reported_on(store):
    run = Run(store / "finished/both-42")
    expected = run.result()["test"]["aerial"]["paper"]["mAP"]
    (experiment,) = json.loads(call("select_checkpoint", run.folder, "--json"))["experiments"]
    assert experiment["test"]["aerial"]["paper"]["mAP"]["mean"] == expected

    call("report", store / "finished")
    (row,) = csv.DictReader((store / "finished/report/main.csv").read_text().splitlines())
    assert float(row["test mAP"]) == expected
    assert "Left out" not in (store / "finished/report.md").read_text("utf-8")


def test_a_stored_run_resumes_with_the_losses_that_its_own_code_went_on_to(store):
    finished, resumed = Run(store / "finished/both-42"), Run(store / "interrupted/both-42")
    before = resumed.read_log()
    its_command(store, resumed)
    assert resumed.read_log()[: len(before)] == before
    for key in ("loss", "lr", "grad_norm", "pair_share"):
        ours, theirs = ([line[key] for line in run.read_log() if key in line] for run in (resumed, finished))
        assert len(ours) == 100 and ours == pytest.approx(theirs, rel=1e-3)
    assert resumed.result()["epoch"] == 50
    assert not {"code", "code_changes"} & json.loads(resumed.config_file.read_bytes()).keys()


def test_a_stored_runs_command_prints_its_result_and_changes_nothing(store, capsys):
    run = Run(store / "finished/both-42")
    before = run.config_file.read_bytes()
    assert "selected epoch 50" in its_command(store, run)
    assert "other code made it" in capsys.readouterr().err and run.config_file.read_bytes() == before


def test_stored_runs_share_a_hash_where_they_were_one_experiment(store):
    run = Run(store / "finished/both-42")
    stored, original = json.loads(run.config_file.read_bytes()), run.config()["code_hash"]

    def hash_with(**changes):
        run.config_file.write_text(json.dumps(stored | changes))
        return run.config()["code_hash"]

    for file, same in (("cli.py", True), ("cpa.py", False), ("mine.py", False)):
        assert (hash_with(code=stored["code"] | {file: "edited"}) == original) == same
        assert (hash_with(code_changes=[{"after_step": 4, "code_changed": [file]}]) == original) == same
    assert hash_with(code_hash="given") == "given"  # as CHANGELOG.md tells users to join runs


# Format 2: the strong recipe, on data whose validation and test splits were held out.

FLAGS_2 = "--image-size 32 --max-length 32 --batch-size 4 --accumulation 1 --lr 0.01 --keep 1 --watch 2"
STRONG = "--recipe strong --epochs 20 --min-steps 900 --mosaic 0.2 --zoom 0.03"


@pytest.fixture
def store_2(tmp_path):
    return unpack(2, tmp_path)


def arguments(store, flags):
    return [*FLAGS_2.split(), *flags.split(), "--data", str(store / "scenes"), "--model", str(store / "model")]


@pytest.mark.parametrize("flag", ["--fast", "--no-fast"])
def test_format_2_is_scored_as_it_was_on_the_frames_that_it_held_out(store_2, flag):
    run = Run(store_2 / "finished/both-42")
    for split in ("val", "test"):
        call("evaluate", run.folder, "--split", split, "--out", store_2 / "now.json", flag)
        figures = json.loads((store_2 / "now.json").read_bytes())
        figures.pop("best_threshold", None)  # these three are newer than the run
        del figures["paper"]["per_class_50"], figures["scored"]["per_class_50"]
        assert figures == run.result()[split]["aerial"]
        files = store_2 / "now.predictions.json", run.checkpoint(20) / f"scores/{split}-aerial.predictions.json"
        now, then = (json.loads(file.read_bytes()) for file in files)
        assert then and [row["image_id"] for row in now] == [row["image_id"] for row in then]
        assert np.array([row["bbox"] for row in now]) == pytest.approx(
            np.array([row["bbox"] for row in then]), abs=0.02
        )
    assert len(Detector.from_pretrained(run.folder)(store_2 / "scenes/aerial/frame_01.png")[0]) == len(then) / 2


def test_format_2_is_reported_on_and_its_cpa_loads(store_2):
    run = Run(store_2 / "finished/both-42")
    stored = json.loads((run.selected() / routing_analysis.FILE).read_bytes())
    (run.selected() / routing_analysis.FILE).unlink()
    call("report", store_2 / "finished")
    (row,) = csv.DictReader((store_2 / "finished/report/main.csv").read_text().splitlines())
    assert float(row["test mAP"]) == run.result()["test"]["aerial"]["paper"]["mAP"] > 50
    assert "Left out" not in (store_2 / "finished/report.md").read_text("utf-8")

    measured = analyse_routing(run, load_run_data(run), torch.device("cpu"))
    for text in routing_analysis.TEXTS:
        np.testing.assert_allclose(measured[text]["complexity"], stored[text]["complexity"], atol=1e-5)
    single = store_2 / "others/single-path"
    torch.testing.assert_close(CrossVL.load(single).cpa.state_dict(), load_file(single / "epoch-01/cpa.safetensors"))


def test_format_2_resumes_by_the_same_command_with_the_losses_that_its_own_code_went_on_to(store_2, monkeypatch):
    monkeypatch.chdir(store_2)
    folder = run_path(read_config(arguments(store_2, STRONG)))
    resumed = Run(shutil.copytree(store_2 / "interrupted/both-42", folder))
    call("train", *arguments(store_2, STRONG))
    finished = Run(store_2 / "finished/both-42")
    for key in ("loss", "lr", "epoch", "pair_share"):
        ours, theirs = ([line[key] for line in run.read_log() if key in line] for run in (resumed, finished))
        assert len(ours) == 960 and ours == pytest.approx(theirs, rel=1e-3)
    assert resumed.result()["epoch"] == 20 and list(folder.parent.iterdir()) == [folder]


def test_a_stored_run_keeps_a_flag_that_does_nothing(store_2):
    flags = arguments(store_2, "--method cpa --single-path --epochs 1 --t1 0.1")
    assert "selected epoch 1" in call("train", *flags, "--out", store_2 / "others/single-path")


def test_a_checkpoint_that_recorded_no_training_images_gets_them_from_its_runs_data(store, capsys):
    run, data = Run(store / "finished/both-42"), store / "scenes"
    images = {frame.origin for frame in load_dataset([data]).splits["train"]}
    assert trained_on(str(run.folder), []) == images
    moved = shutil.move(data, store / "moved")
    assert trained_on(str(run.folder), [moved]) == images and not capsys.readouterr().err
    assert not trained_on(str(run.folder), []) and "does not record" in capsys.readouterr().err

    shutil.move(moved, data)
    for file in data.rglob("*.png"):
        os.utime(file, (0, 0))
    frame = load_dataset([data]).splits["train"][0]
    save_image(frame.path, tuple(map(int, frame.size)))
    unchanged = {frame.origin for frame in load_dataset([data]).splits["train"][1:]}
    assert trained_on(str(run.folder), []) == unchanged and "has changed" in capsys.readouterr().err
