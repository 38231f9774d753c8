"""examples/detr.py, with a small DETR of random weights."""

import json

import pytest
import torch
import transformers
from helpers import call, refusal

from data import load_dataset
from examples.detr import load_detr


@pytest.fixture(params=["Detr", "DeformableDetr"])
def model(request, tmp_path):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32, 32], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = getattr(transformers, f"{request.param}Config")(
        backbone_config=backbone, num_queries=8, id2label={0: "cat", 1: "Car", 2: "dog"}, **sizes
    )
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(tmp_path / "small")
    getattr(transformers, f"{request.param}ImageProcessor")().save_pretrained(tmp_path / "small")
    return tmp_path / "small"


@pytest.mark.parametrize("classes", [["bus", "car"], ["car", "cow", "van"]])
def test_a_class_that_the_model_knows_keeps_its_weights(model, classes):
    old = transformers.AutoModelForObjectDetection.from_pretrained(model).state_dict()
    new = load_detr(str(model), classes).state_dict()
    heads = [key for key in new if "class" in key]
    assert heads
    for key in heads:
        assert torch.equal(new[key][classes.index("car")], old[key][1])
        assert len(old[key]) == 3 or torch.equal(new[key][-1], old[key][-1])


def test_it_trains_selects_and_appears_in_the_report(model, scenes, tmp_path):
    flags = ["--data", scenes, "--model", model, "--method", "both", "--epochs", 4, "--image-size", 128]
    flags += ["--out", tmp_path / "runs/mine"]
    assert "gate weight" in call("examples.detr", *flags)
    result = json.loads((tmp_path / "runs/mine/scores.json").read_bytes())
    assert list(result["candidates"]) == ["2", "3", "4"] and set(result["test"]) == {"aerial", "ground"}
    assert result["val"]["aerial"]["scored"]["mAP"] == max(result["candidates"].values())
    later = load_dataset([scenes], model=str(tmp_path / "runs/mine"))
    for split, digests in (("train", later.seen), ("val", later.selected_on)):
        assert [f.path for f in later.frames() if f.origin in digests] == [f.path for f in later.splits[split]]
    assert "already holds" in refusal(call, "examples.detr", *flags)
    call("report", tmp_path / "runs")
    assert "| mine" in (tmp_path / "runs/report.md").read_text("utf-8")
