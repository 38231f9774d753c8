"""That the benchmark runs and gives both sides the same work. No test judges a time."""

import json
import time

import numpy as np
import pytest
import torch
from helpers import fast_detector, finish, generate, spawn

from benchmark import launches, measure, plain, whole_run, workload
from benchmark.measure import in_new_process
from benchmark.ours import follow
from data import find_pairs, load_dataset
from runtime.pretrained import fit_processor


def test_the_mix_is_mavrecs():
    aerial, ground = np.split(np.array(workload.box_counts(2000)), 2)
    assert (round(aerial.mean()), aerial.max(), round(ground.mean()), ground.max()) == (79, 250, 28, 88)


def test_both_sides_read_the_same_and_write_the_same_lengths():
    florence, processor = workload.make_model("tiny")
    fit_processor(florence, processor, 64, 1024)
    florence.config.crossvl = {"classes": workload.CLASSES}
    detector = fast_detector(florence, processor)
    targets = workload.make_targets([9, 0, 4], detector.net.vocabulary)
    images = [workload.make_image((64, 64), seed) for seed in range(3)]
    memory = plain.read(florence, processor, images)
    pixels = torch.from_numpy(np.stack(images))
    torch.testing.assert_close(detector.net.encode(pixels)[1], memory, atol=1e-4, rtol=1e-4)

    follow(detector, targets)
    lengths = list(map(len, targets))
    assert [len(tokens) for tokens, _, _ in generate(detector, pixels, rows=2)] == lengths
    assert [row[1:].tolist().index(2) + 1 for row in plain.generate(florence, memory, lengths)] == lengths
    assert plain.generate(florence, memory[:1], lengths[:1], beams=3).shape == (1, lengths[0] + 1)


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


def test_the_json_has_every_ratio_and_needs_nothing_of_unix(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NO_UNIX)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    cases = ["train_768", "detect", "frame_cache"]
    result = json.loads(finish(spawn("bench.py", "--json", "--shape", "tiny", "--device", "cpu", "--only", *cases)))
    assert result["ratios"].keys() == {*cases, "train_memory", "token_loop"} and result["device"].startswith("cpu")
    for name in cases:  # a ratio above 1 means that ours is the faster
        speeds = {side: result["cases"][name][side]["images_per_second"] for side in ("ours", "baseline")}
        assert result["ratios"][name] == pytest.approx(speeds["ours"] / speeds["baseline"])


def test_launches_are_counted_for_a_step_and_for_a_token(tmp_path):
    setup = workload.Setup(tmp_path, torch.device("cpu"), "auto", compile=False)
    workload.save_model("tiny", tmp_path)
    for side in ("baseline", "ours"):
        one, two = (launches.of_a_step(side, workload.Case("train", 64, 2, accumulation=n), setup) for n in (1, 2))
        assert 100 < one["launches"] < two["launches"] < 3 * one["launches"]
        few, many = (launches.of_a_token(side, workload.Case("detect", 64, n), setup) for n in (2, 4))
        assert 30 < few["launches"] == pytest.approx(many["launches"], rel=0.05) and len(few["costliest"]) == 25


def test_each_side_finds_its_best_batch(tmp_path):
    setup = workload.Setup(tmp_path, torch.device("cpu"), "auto", compile=False)
    workload.save_model("tiny", tmp_path)
    case = workload.Case("detect", 64, 16, sparse=True, best_batch=True)
    assert measure.time_detection("baseline", case, setup)["batch"] in (1, 2, 4, 8)
    assert measure.time_detection("ours", case, setup)["batch"] == 16


def test_the_replica_has_mavrecs_proportions_and_is_read_as_pairs(tmp_path, monkeypatch):
    monkeypatch.setattr(whole_run, "WIDTH", 96)
    monkeypatch.setattr(whole_run, "HEIGHT", 54)
    whole_run.write_replica(tmp_path, 32)
    splits = load_dataset([tmp_path]).splits
    assert {split: len(find_pairs(frames)) for split, frames in splits.items()} == {"train": 32, "val": 3, "test": 7}


def hold_memory():
    held = np.ones(10**9, dtype=np.uint8)
    time.sleep(0.2)
    del held


def test_peak_memory_counts_what_a_side_has_freed_again():
    assert 1.1 < in_new_process(hold_memory)[1] < 2.2  # the libraries take the rest
