"""That the benchmark runs and gives both sides the same work. No test judges a time."""

import builtins
import json
import pickle
import re
import runpy
import time
from functools import partial
from multiprocessing import context

import numpy as np
import pytest
import torch
from helpers import ROOT
from torch.utils._device import _device_constructors

from benchmark import detection, gpu_check, launches, measure, training, whole_run, workload
from benchmark.measure import in_new_process
from config import Config
from data import find_pairs, load_dataset
from decode.token_loop import TokenLoop


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    workload.save_model("tiny", folder)
    return Config("baseline", model=str(folder), device="cpu", compile=False)


def test_the_mix_is_mavrecs():
    aerial, ground = np.split(np.array(workload.box_counts(2000)), 2)
    assert (round(aerial.mean()), aerial.max(), round(ground.mean()), ground.max()) == (79, 250, 28, 88)


def test_both_sides_write_outputs_of_the_targets_lengths(setup, monkeypatch):
    case = workload.Case("detect", 64, 2)
    net, detect = detection.make_side("ours", case, setup)
    targets = workload.make_targets([9, 0, 4, 2, 7], net.vocabulary)
    lengths, written, real = list(map(len, targets)), [], TokenLoop.outputs
    monkeypatch.setattr(TokenLoop, "outputs", lambda *args: written.append(real(*args)) or written[-1])
    detect([workload.make_image((64, 64))] * 5, targets)
    assert [len(output.tokens) for call in written for output in call] == lengths

    memory = net.encode(torch.zeros(5, 64, 64, 3))[1]
    assert [row[1:].tolist().index(2) + 1 for row in detection.generate(net.florence, memory, lengths, 1)] == lengths
    assert detection.generate(net.florence, memory[:1], lengths[:1], beams=3).shape == (1, lengths[0] + 1)


def test_both_sides_of_training_have_the_same_detection_loss(setup):
    losses = []
    for side, paper in (("ours", False), ("baseline", False), ("baseline", True)):
        logged, _ = training.make_step(side, workload.Case("train", 64, 2, paper=paper), setup)[1]()
        losses.append(logged[0]["detection"].item())
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5)


# Every Python that the test starts reads this first, and then has no `resource` and cannot fork.
NO_UNIX = """
import builtins, multiprocessing.context as context

def guarded(name, globals=None, *rest, real=builtins.__import__, **more):
    if name == "resource" and (globals or {}).get("__name__", "").startswith(("bench", "__")):
        raise ImportError(name)
    return real(name, globals, *rest, **more)

builtins.__import__ = guarded
context.ForkProcess._Popen = context.ForkServerProcess._Popen = None
"""


def with_memory_freed_again(work, *arguments):
    held = np.ones(10**9, dtype=np.uint8)
    time.sleep(0.2)
    del held
    return work(*arguments)


def test_the_json_has_every_ratio_and_the_peak_memory_and_needs_nothing_of_unix(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(NO_UNIX)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(builtins, "__import__", builtins.__import__)  # so that these are put back
    monkeypatch.setattr(context.ForkProcess, "_Popen", None)
    monkeypatch.setattr(context.ForkServerProcess, "_Popen", None)
    exec(NO_UNIX, {})
    _device_constructors.cache_clear()  # an earlier from_pretrained can leave it without torch.linspace
    _device_constructors()

    def one_in_a_new_process(work, side, case, setup):  # each new process takes seconds to import
        if (case.task, side) == ("train", "ours"):
            return in_new_process(partial(with_memory_freed_again, work), side, case, setup)
        return {"peak_gb": 1} | measure.in_worker(*pickle.loads(pickle.dumps([work, side, case, setup])))

    cases = ["train_768", "detect", "frame_cache"]
    monkeypatch.setattr(measure, "in_new_process", one_in_a_new_process)
    monkeypatch.setattr("sys.argv", ["bench.py", "--json", "--shape", "tiny", "--device", "cpu", "--only", *cases])
    runpy.run_path(str(ROOT / "bench.py"), run_name="__main__")
    out, text = capsys.readouterr()
    result = json.loads(out)
    assert result["ratios"].keys() == {*cases, "train_memory", "token_loop"} and result["device"].startswith("cpu")
    assert 1.1 < result["cases"]["train_768"]["ours"]["peak_gb"] < 2.2  # the libraries take the rest
    for name in cases:  # a ratio above 1 means that ours is the faster
        speeds = {side: result["cases"][name][side]["images_per_second"] for side in ("ours", "baseline")}
        assert result["ratios"][name] == pytest.approx(speeds["ours"] / speeds["baseline"])
        assert re.search(rf"\n{name} +{result['ratios'][name]:.2f}x", text)


def test_launches_are_counted_for_a_step_and_for_a_token(setup, monkeypatch, capsys):
    monkeypatch.setattr(launches, "BOXES", 1)
    for side in ("baseline", "ours"):
        one, two = (launches.of_a_step(side, workload.Case("train", 64, 2, accumulation=n), setup) for n in (1, 2))
        assert 100 < one["launches"] < two["launches"] < 3 * one["launches"]
        few, many = (launches.of_a_token(side, workload.Case("detect", 64, n), setup) for n in (2, 4))
        assert 30 < few["launches"] == pytest.approx(many["launches"], rel=0.05)
    assert capsys.readouterr().err.count("Self CPU time total") == 4  # the costliest, of our side


def test_each_side_finds_its_best_batch(setup, monkeypatch):
    case = workload.Case("detect", 64, 16, sparse=True, best_batch=True)
    assert detection.time_side("baseline", case, setup)["batch"] in (2, 4, 8, 16)
    assert detection.time_side("ours", case, setup)["batch"] == 16
    monkeypatch.setattr("decode.token_loop.MOST_ROWS", 4)
    assert detection.time_side("ours", case, setup)["batch"] == 4


def test_the_replica_has_mavrecs_proportions_and_is_read_as_pairs(tmp_path, monkeypatch):
    monkeypatch.setattr(whole_run, "SIZE", (96, 54))
    whole_run.write_replica(tmp_path, 32)
    splits = load_dataset([tmp_path]).splits
    assert {split: len(find_pairs(frames)) for split, frames in splits.items()} == {"train": 32, "val": 3, "test": 7}


def test_the_check_goes_on_after_a_failure_and_ends_on_time(monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "MINUTES", 0.03)
    monkeypatch.setattr(gpu_check, "PARTS", ["-c 1/0", "-c print(42)", "-c __import__('time').sleep(600)"])
    assert not gpu_check.check(torch.device("cpu"), [])
    page = capsys.readouterr().out
    assert re.findall(r"`: (.*),", page) == ["FAILED", "passed", "out of time"] and "ZeroDivisionError" in page
