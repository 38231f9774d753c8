import os
import shutil

import numpy as np
import pytest
import torch
from backbone import checkpoints, layers
from helpers import CLASSES, call, generate, random_examples, small_florence, write_mavrec
from transformers import Florence2Config, Florence2ForConditionalGeneration

import demo
from config import FLORENCE
from decode.detector import Detector
from decode.loading import load_florence
from decode.pixels import to_pixels
from decode.vocabulary import Vocabulary
from model import Batch, CrossVL

PUBLISHED = "florence-2/published"


def test_lora_trains_every_attention_projection_and_saves_merged(tmp_path):
    florence, processor = small_florence()
    wrapper = checkpoints.add_lora(florence, 4, 8)
    adapters = [parameter for name, parameter in florence.named_parameters() if "lora_B" in name]
    assert len(adapters) == 3 * 2 * 2 + 2 * 4 + 2 * 8  # DaViT, the encoder and the decoder
    prompt, (pixels, targets) = (Vocabulary(processor.tokenizer, CLASSES).prompt, random_examples(processor, [2, 4]))
    CrossVL(florence, None, prompt, checkpointing=True)(Batch.of(pixels, targets))["detection"].sum().backward()
    assert all(adapter.grad.any() for adapter in adapters)
    assert all("lora" in name for name, parameter in florence.named_parameters() if parameter.grad is not None)
    torch.optim.Adam(adapters, 0.05).step()

    checkpoints.save(tmp_path, wrapper, processor, None)
    results = []
    for model in (florence.eval(), load_florence(str(tmp_path))[0]):
        detector = Detector(model, processor, CLASSES)
        detector.max_length = 12
        tokens, scores, _ = zip(*generate(detector, pixels), strict=True)
        results.append((CrossVL(model, None, prompt)(Batch.of(pixels, targets)), tokens, scores))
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
    ours, plain = Detector(florence, processor, encode=layers.encode), Detector(florence, processor)
    inputs = processor(text="<OD>", images=image, return_tensors="pt")
    assert ours.vocabulary.first_bin == 50269 and inputs["input_ids"][0, 577:].tolist() == ours.vocabulary.prompt

    pixels = torch.tensor(to_pixels(image, 768))[None]
    torch.testing.assert_close(ours.read(pixels), plain.read(pixels), atol=5e-3, rtol=5e-3)
    ours.max_length = 40
    ((tokens, _, _),) = generate(ours, pixels)
    losses = CrossVL(florence, None, ours.vocabulary.prompt)(Batch.of(pixels, [tokens]))["detection"]
    logits = florence(**inputs, decoder_input_ids=torch.tensor([[2, *tokens[:-1]]])).logits[0]
    assert losses.mean().item() == pytest.approx(
        torch.nn.functional.cross_entropy(logits, torch.tensor(tokens)).item(), abs=0.02
    )
    assert losses.mean() < 6, "random weights give about 10"
