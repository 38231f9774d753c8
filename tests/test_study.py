import json
import signal
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from forked import Forked
from helpers import QUICK, call, finish, refusal, spawn

import study
from config import read_config, run_name
from runtime.cli import STOP_FILE
from runtime.jobs import slots, time_left


def test_a_stopped_study_saves_its_runs_with_no_signal_to_them(scenes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(subprocess.Popen, "send_signal", None)  # on Windows it is a hard kill

    def stop_once_it_trains():
        deadline = time.monotonic() + 120
        while not any(log.stat().st_size for log in tmp_path.glob("*/log.jsonl")) and time.monotonic() < deadline:
            time.sleep(0.05)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=stop_once_it_trains, daemon=True).start()
    flags = [*QUICK, "--data", scenes, "--epochs", 500, "--out", tmp_path]
    with pytest.raises(SystemExit, match="130"):
        call("study", *flags, "--experiments", "cpa", "--seeds", 1, 2, "--jobs", 1)
    (state,) = tmp_path.glob("*/state.pt")
    assert 0 < torch.load(state, weights_only=True)["step"] < 2500
    (log,) = tmp_path.glob("*.log")  # the second run never started
    assert "stopped and saved" in log.read_text("utf-8") and "runs done" not in capsys.readouterr().err


def test_a_run_obeys_the_stop_file_outside_its_training_loop_too(scenes, tmp_path, monkeypatch):
    (tmp_path / "stop").touch()
    monkeypatch.setenv(STOP_FILE, str(tmp_path / "stop"))
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as for a job in the background
    process = spawn("train.py", *QUICK, "--data", scenes, "--out", tmp_path / "run")
    signal.signal(signal.SIGINT, handler)
    process.communicate()
    assert process.returncode and not (tmp_path / "run/state.pt").exists()


def test_a_study_names_a_run_that_fails(tmp_path):
    assert "1 runs failed" in refusal(
        call, "study", "--data", tmp_path / "none", "--experiments", "cpa", "--seeds", 1, "--out", tmp_path
    )


def test_each_experiment_has_its_own_folder_and_gpus_are_shared_out(monkeypatch):
    assert len({run_name(read_config(flags.split())) for flags in study.EXPERIMENTS.values()}) == len(study.EXPERIMENTS)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots(None)] == ["4", "6"]


def test_the_time_left_counts_whole_runs_on_each_slot():
    assert time_left([50, 70], runs=3, slots=2) == "; about 0:02:00 left"
    assert time_left([], 3, 2) == time_left([60], 0, 2) == ""


def test_a_flag_may_serve_some_of_a_studys_methods_and_its_finished_runs_outlive_an_edit(scenes, tmp_path, monkeypatch):
    # test_report.py covers real processes, and the selection and the report that end a study.
    jobs = SimpleNamespace(call=lambda command, env, **_: finish(Forked(*command[1:], env=env)) and 0)
    monkeypatch.setattr("runtime.jobs.subprocess", jobs)
    monkeypatch.setattr("study.subprocess", SimpleNamespace(run=lambda _: SimpleNamespace(returncode=0)))
    flags = [*QUICK, "--data", scenes, "--epochs", 1, "--t1", 0.1, "--seeds", 1, "--out", tmp_path, "--experiments"]
    assert "--t1 would do nothing in any run" in refusal(call, "study", *flags, "baseline", "cpa")
    call("study", *flags, "baseline", "curriculum")
    assert len(list(tmp_path.glob("*/result.json"))) == 2

    (file,) = tmp_path.glob("baseline-*/config.json")
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"code_hash": "as it was"}))
    before = {file: file.read_bytes() for file in tmp_path.glob("*-1-*/*.json*")}
    call("study", *flags, "baseline")
    assert {file: file.read_bytes() for file in tmp_path.glob("*-1-*/*.json*")} == before
