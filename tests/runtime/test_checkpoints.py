import os
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    CLASSES,
    call,
    generate,
    make_net,
    net_of,
    random_examples,
    write_mavrec,
)
from safetensors.torch import load_file
from transformers import Florence2Config, Florence2ForConditionalGeneration

import demo
from config import FLORENCE, Config
from decode.detector import Detector
from decode.loading import load_florence
from decode.pixels import to_pixels
from fast import FastDetector
from fast.training import FastTraining
from model import Batch, CrossVL
from runtime.pretrained import fit_processor

PUBLISHED = "florence-2/published"


def test_lora_trains_every_attention_projection_and_saves_merged(tmp_path):
    net, processor = make_net(cpa=False, checkpointing=True, lora=True)
    florence = net.florence
    fit_processor(florence, processor, 64, 1024)
    adapters = [parameter for name, parameter in florence.named_parameters() if "lora_B" in name]
    assert len(adapters) == 3 * 2 * 2 + 2 * 4 + 2 * 8  # DaViT, the encoder and the decoder
    pixels, targets = random_examples(processor, [2, 4])
    net(Batch.of(pixels, targets))["detection"].sum().backward()
    assert all(adapter.grad.any() for adapter in adapters)
    assert all("lora" in name for name, parameter in florence.named_parameters() if parameter.grad is not None)
    torch.optim.Adam(adapters, 0.05).step()

    net.eval().save(tmp_path)
    assert not any("lora" in name for name in load_file(tmp_path / "model.safetensors"))
    results = []
    for model in (florence, load_florence(str(tmp_path))[0]):
        detector = Detector(model, processor, CLASSES)
        detector.net.max_length = 12
        tokens, scores, _ = zip(*generate(detector, pixels), strict=True)
        results.append((net_of(model, processor)(Batch.of(pixels, targets)), tokens, scores))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not os.environ.get("CROSSVL_REAL_SIZE"), reason="set CROSSVL_REAL_SIZE=1")
def test_the_real_shape_trains_evaluates_and_saves(samples, tmp_path):
    """Florence-2-base's published files, with random weights. It takes minutes, and 10 GB."""
    model = tmp_path / "model"
    florence = Florence2ForConditionalGeneration(Florence2Config.from_pretrained(samples / PUBLISHED))
    florence.half().save_pretrained(model)
    for file in (samples / PUBLISHED).iterdir():
        shutil.copyfile(file, model / file.name)

    flags = ["--limit", 2, "--epochs", 2, "--keep", 1, "--max-length", 32]
    flags += ["--batch-size", 2, "--accumulation", 1]
    data = write_mavrec(tmp_path / "MAVREC", size=(2704, 1520))
    printed = call("train", "--data", data, "--model", model, "--out", tmp_path / "run", *flags)
    assert "test gap" in printed
    trained, report = Florence2ForConditionalGeneration.from_pretrained(
        tmp_path / "run/epoch-02", output_loading_info=True
    )
    assert not any(report.values())
    assert not torch.equal(trained.lm_head.weight, florence.lm_head.weight.float())
    generation = trained.generation_config  # the published one has 3 beams and bans trigrams
    assert (generation.num_beams, generation.no_repeat_ngram_size) == (1, 0)


@pytest.mark.skipif(not os.environ.get("CROSSVL_WEIGHTS"), reason=f"set CROSSVL_WEIGHTS to {FLORENCE} or its folder")
def test_the_real_weights_agree_with_transformers():
    florence, processor = load_florence(os.environ["CROSSVL_WEIGHTS"])
    image, _ = demo.draw_view(np.random.default_rng(0), ["car"] * 4, "ground", 1, 128)
    net = CrossVL(florence, processor, Config(method="baseline")).eval()
    inputs = processor(text="<OD>", images=image, return_tensors="pt")
    assert net.vocabulary.first_bin == 50269 and inputs["input_ids"][0, 577:].tolist() == net.vocabulary.prompt

    pixels = torch.tensor(to_pixels(image, 768))[None]
    net.max_length = 40
    ours, plain = (generate(FastDetector(net, fast=fast), pixels.expand(4, -1, -1, -1)) for fast in (True, False))
    tokens = ours[0].tokens
    assert tokens == plain[0].tokens
    batch = Batch.of(pixels, [tokens])
    FastTraining(net).check(batch, torch.float32)  # it says so if they disagree, which fails the test
    losses = net.eval()(batch)["detection"]
    logits = florence(**inputs, decoder_input_ids=torch.tensor([[2, *tokens[:-1]]])).logits[0]
    assert losses.mean().item() == pytest.approx(
        torch.nn.functional.cross_entropy(logits, torch.tensor(tokens)).item(), abs=0.02
    )
    assert losses.mean() < 6, "random weights give about 10"
