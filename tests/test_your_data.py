"""Beyond the paper: the strong recipe, freezing, choosing classes, and training on from a run."""

import json
import shutil

import pytest
import torch
from helpers import call, refusal, save_json, steps_of, train, weights_of, write_split

import train as train_script
from config import FLORENCE, defining_settings, read_config, run_path
from data import load_dataset
from decode import loading
from runtime.run_folder import Run


def test_a_recipe_is_only_defaults():
    strong = read_config(["--data", "x", "--recipe", "strong"])
    assert strong.zoom and strong.min_steps and strong.lr == 5e-6 and run_path(strong).name == "both-42-recipe=strong"
    given = read_config(["--data", "x", "--recipe", "strong", "--zoom", "0", "--epochs", "3", "--lora", "8"])
    assert (given.zoom, given.min_steps, given.lr) == (0, 0, 1e-5)
    assert run_path(given).name == "both-42-epochs=3-lora=8-min_steps=0-recipe=strong-zoom=0.0"


def test_a_flag_that_is_newer_than_a_run_counts_as_off_whatever_its_recipe():
    settings = read_config(["--data", "x", "--recipe", "strong"]).settings()
    assert settings.pop("zoom") and defining_settings(settings)["zoom"] == 0


def test_a_strong_run_reaches_its_steps_and_resumes_exactly(scenes, tmp_path, monkeypatch, capsys):
    flags = ["--recipe", "strong", "--epochs", 2, "--min-steps", 25]
    train(scenes, tmp_path / "whole", *flags)
    assert "hardly move" not in capsys.readouterr().err
    log = steps_of(tmp_path / "whole")
    assert [line["epoch"] for line in log if "step" in line] == [1] * 15 + [2] * 15 and len(log) == 32

    real = train_script.train_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            train_script, "train_step", lambda net, step, *rest: 1 / (step.number - 17) and real(net, step, *rest)
        )
        train(scenes, tmp_path / "killed", *flags, "--save-minutes", 0)
    train(scenes, tmp_path / "killed", *flags, "--workers", 2)
    torch.testing.assert_close(weights_of(tmp_path / "killed", 2), weights_of(tmp_path / "whole", 2), atol=0, rtol=0)


def test_a_run_that_can_hardly_learn_names_the_recipe_and_frozen_vision_stays(scenes, tmp_path, capsys):
    train(scenes, tmp_path, "--epochs", 2, "--freeze", "vision", "--gradient-checkpointing")
    assert "can hardly move the weights; on this data, try --recipe strong" in capsys.readouterr().err
    first, second = weights_of(tmp_path, 1), weights_of(tmp_path, 2)
    unchanged = {name for name in first if torch.equal(first[name], second[name]) and name.endswith("weight")}
    assert unchanged and {name for name in first if "vision_tower" in name and name.endswith("weight")} == unchanged


def test_classes_are_kept_renamed_and_merged(scenes, tmp_path):
    def counts(*choices):
        return json.loads(call("data", scenes, "--json", "--classes", *choices))["splits"]["train"]["aerial"][
            "per_class"
        ]

    before, choices = counts(), ["person", "bus=car", "truck=car"]
    assert counts(*choices) == {"car": before["bus"] + before["truck"], "person": before["person"]}
    assert "no 'tram'" in refusal(counts, "tram") and "one name" in refusal(counts, "car=a", "car=b")

    train(scenes, tmp_path / "run", "--epochs", 1, "--classes", *choices)
    stored = Run(tmp_path / "run").result()["val"]["aerial"]
    assert list(stored["boxes"]) == ["car", "person"]
    for data in ([], ["--data", scenes]):
        assert json.loads(call("evaluate", tmp_path / "run", "--json", *data)) == stored
    whole = load_dataset([scenes]).splits["val"][0]
    assert whole.label_signature != load_dataset([scenes], classes=choices).splits["val"][0].label_signature


def test_classes_mend_two_spellings_and_a_run_that_trains_on_keeps_them(tmp_path):
    write_split(tmp_path / "a/train", classes=["car", "Person", "tree"])
    write_split(tmp_path / "a/val", classes=["Car", "Person"])
    assert "--classes 'Car' 'car=Car'" in refusal(call, "data", tmp_path / "a")
    flags = ["--method", "cpa", "--epochs", 1]
    train(tmp_path / "a", tmp_path / "first", *flags, "--classes", "car", "Car=car", "Person=people")
    assert json.loads(call("evaluate", tmp_path / "first", "--data", tmp_path / "a", "--json"))["images"] == 2

    for split in ("train", "val"):  # labelled by the first model, and so with its names
        write_split(tmp_path / "b" / split, classes=["car", "people", "tree"])
    for name, data, more in (("same", "a", []), ("next", "b", []), ("all", "b", ["--classes"])):
        train(tmp_path / data, tmp_path / name, *flags, "--model", tmp_path / "first", *more)
        assert Run(tmp_path / name).config()["classes"] == ["car", "people", "tree"][: 2 + len(more)]
        assert json.loads(call("evaluate", tmp_path / name, "--json")) == Run(tmp_path / name).result()["val"]["main"]

    save_json(tmp_path / "stored/config.json", {"format": 2, "rules": 2})
    assert not read_config(["--model", str(tmp_path / "first"), "--out", str(tmp_path / "stored")]).classes


def test_a_run_is_trained_on_as_it_was_trained(scenes, tmp_path):
    first, flags = tmp_path / "first", ["--limit", 2, "--epochs", 1]
    train(scenes, first, *flags, "--image-size", 96, "--tiles", 2, "--max-length", 20, "--nms", 0.4, "--pool-bins")
    command = ["--data", scenes, "--model", first, *flags, "--lr", 0, "--out"]
    call("train", *command, tmp_path / "second", "--tiles", 1)
    settings = Run(tmp_path / "second").config()["settings"]
    assert [settings[key] for key in ("image_size", "tiles", "max_length", "nms", "pool_bins")] == [
        96,
        1,
        20,
        0.4,
        True,
    ]
    strong = read_config([*map(str, command[:4]), "--recipe", "strong", "--no-pool-bins"])
    assert (strong.lr, strong.pool_bins) == (2e-3, False)
    torch.testing.assert_close(weights_of(tmp_path / "second", 1), weights_of(first, 1))  # CPA's too
    assert run_path(read_config(list(map(str, command[:4])))).name.count("model=first") == 1

    save_json(tmp_path / "stored/config.json", {"format": 1})
    assert read_config(list(map(str, [*command, tmp_path / "stored"]))).image_size == 768


def test_the_default_model_is_pinned(finished_run, monkeypatch):
    asked = []
    monkeypatch.setattr(
        loading, "snapshot_download", lambda _, revision, **__: asked.append(revision) or finished_run / "epoch-04"
    )
    for name in (FLORENCE, "someone/else"):
        loading.load_florence(name)
    assert asked == ["00921df66db728a9ceb750f5eca43e5c203a2051", None]


def test_each_checkpoint_has_a_card_whose_code_runs(finished_run, scenes, tmp_path, monkeypatch):
    run = Run(finished_run)
    for epoch in (2, 3, 4):
        card = (run.checkpoint(epoch) / "README.md").read_text("utf-8")
        assert f"| val aerial | 3 | {run.result()['candidates'][str(epoch)]:.2f} |" in card
        assert ", ".join(run.config()["classes"]) in card and str(scenes.parent) not in card
    shutil.copytree(run.checkpoint(4), tmp_path / "THIS_FOLDER")
    shutil.copy(scenes / "val/aerial/val_00000.png", tmp_path / "street.jpg")
    monkeypatch.chdir(tmp_path)
    exec(card.split("```")[1].removeprefix("python").replace("from crossvl.", "from ", 1), scope := {})
    assert scope["detections"].xyxy.shape[1] == 4
