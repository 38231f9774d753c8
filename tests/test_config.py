import json
import os
from dataclasses import asdict

import pytest
from helpers import refusal, train

from config import DEMO, TINY, Config, keep_stored_defaults, read_config, run_path


@pytest.fixture(autouse=True)
def no_runs_yet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_defaults_are_the_papers_and_flags_beat_tinys(monkeypatch):
    paper = {
        "model": "florence-community/Florence-2-base",
        "lr": 1e-6,
        "scheduler": "cosine",
        "warmup_steps": 500,
        "weight_decay": 0.01,
        "max_grad_norm": 1,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "batch_size": 8,
        "accumulation": 2,
        "epochs": 10,
        "max_length": 1024,
        "align_weight": 0.1,
        "entropy_weight": 0.01,
        "t1": 0.3,
        "t2": 0.7,
        "pair_probability": (1, 0),
        "nms": 0.5,
        "image_size": 768,
    }
    assert asdict(read_config(["--data", "x"])).items() >= paper.items()
    assert read_config([]) == Config(model="tiny", **TINY | DEMO)
    assert run_path(read_config([])).as_posix() == "runs/demo/both-42"
    own = read_config(["--data", "x", "--model", "tiny", "--lr", "1e-6"])
    assert (own.lr, own.image_size, run_path(own).as_posix()) == (1e-6, 64, "runs/both-42-lr=1e-06-model=tiny")
    monkeypatch.setenv("MAVREC_ROOT", "x")
    assert read_config([]) == Config(data=(os.path.abspath("x"),))
    assert run_path(read_config(["--batch-size", "4", "--accumulation", "4"])).as_posix() == "runs/both-42"


@pytest.mark.parametrize(
    "flags, name, value",
    [
        ("--batch-size 8", "batch_size", 8),
        ("--batch_size=8", "batch_size", 8),
        ("--gradient-checkpointing", "gradient_checkpointing", True),
        ("--no-gradient-checkpointing", "gradient_checkpointing", False),
        ("--compile", "compile", True),
        ("--data x --no-compile", "compile", False),
        ("--data x", "compile", None),
        ("--tag epochs", "epochs", 7),
        (f"--model {Config.model}", "image_size", 768),
    ],
)
def test_a_flag_wins_over_the_demos_default_even_with_the_papers_value(flags, name, value):
    assert getattr(read_config(flags.split()), name) == value


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--batch-size", 3], "even"),
        (["--method", "baseline", "--single-path"], "--single-path would do nothing"),
        (["--method", "curriculum", "--align-weight", 1], "needs --method cpa or both"),
        (["--single-path", "--entropy-weight", 1], "--entropy-weight would do nothing"),
        (["--method", "cpa", "--t1", 0.1], "needs --method curriculum or both"),
        (["--method", "baseline", "--random-partners"], "--random-partners would do nothing"),
        (["--pair-probability", 1, 1, "--t1", 0.1], "--t1 would do nothing"),
        (["--pair-probability", 0, 0, "--random-partners"], "--random-partners would do nothing"),
        (["--lora-alpha", 8], "needs --lora"),
        (["--no-fast", "--compile"], "--compile would do nothing"),
        (["--lr", "nan"], "--lr"),
        (["--tag", "../up"], "--tag"),
        (["--t1", 0.9], "t1 <= t2"),
        (["--tiles", 17], "from 1 to 16"),
        (["--max-length", 2000], "1024 positions"),
        (["--device", "cuda:99"], "--device"),
        (["--model", "/no/such/folder"], "not a folder"),
    ],
)
def test_bad_flags(scenes, tmp_path, flags, cause):
    assert cause in refusal(train, scenes, tmp_path, *flags)


def test_a_tag_shows_in_the_folders_name():
    assert run_path(read_config(["--tag", "peak"])).as_posix() == "runs/demo/both-42-tag=peak"
    long = run_path(read_config(["--tag", "峰_2", "--data", "x", "--model", "a/" + "b" * 200]))
    assert long.name.startswith("both-42-tag=峰_2-model=bbb")


def test_a_limit_makes_a_quick_trial_and_a_run_that_has_begun_keeps_its_length(tmp_path):
    flags = ["--recipe", "strong", "--limit", "4", "--out", str(tmp_path)]
    assert read_config(flags).min_steps == 0 and read_config([*flags, "--min-steps", "9"]).min_steps == 9
    (tmp_path / "config.json").write_text('{"format": 2, "settings": {"min_steps": 8000}}')
    assert read_config(flags).min_steps == 8000


def test_a_demo_run_of_an_earlier_release_resumes_with_its_own_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = Config(model="tiny", **TINY).settings()
    del settings["box_order"], settings["fast"]
    (folder := tmp_path / "runs/demo/both-42").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"format": 2, "settings": settings, "code_hash": "earlier"}))
    (folder / "state.pt").touch()
    keep_stored_defaults(config := read_config([]))
    assert (config.epochs, config.box_order, run_path(config).resolve()) == (4, "large-first", folder)
    assert not config.changes_from(settings, flags_only=False)
