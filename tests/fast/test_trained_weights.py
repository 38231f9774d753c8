"""Trained weights have outliers that random ones lack. facebook/bart-large-cnn has the shape of
Florence-2-large's language model, so it takes that model's place here."""

import os
from pathlib import Path

import pytest
import torch
import transformers
from helpers import CLASSES, fast_detector, generate, net_of, random_examples, small_florence, tokens_of
from huggingface_hub import snapshot_download
from transformers.modeling_outputs import BaseModelOutput

from decode import Grammar, Vocabulary, microsoft
from decode.fast_path import overriding
from decode.processor import make_processor
from fast.training import FastTraining
from model import Batch

NAME = "facebook/bart-large-cnn"
FILES = ["*.json", "*.txt", "*.safetensors"]
TEXT = "A drone flew over the harbour on Monday and counted forty cars, two buses and one bicycle near the quay."
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

pytestmark = [
    pytest.mark.skipif(not os.environ.get("CROSSVL_BART"), reason=f"set CROSSVL_BART to {NAME} or its folder"),
    pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16]),
]


@pytest.fixture(scope="module")
def model():
    folder = Path(os.environ["CROSSVL_BART"])
    if not folder.is_dir():
        folder = Path(snapshot_download(os.environ["CROSSVL_BART"], allow_patterns=FILES))
    tokenizer = microsoft.convert_tokenizer(folder)
    bart = transformers.BartModel.from_pretrained(folder, dtype=torch.float32)
    bart.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    vision = small_florence()[0].config.vision_config.to_dict() | {"projection_dim": bart.config.d_model}
    config = transformers.Florence2Config(
        text_config=bart.config.to_dict(), vision_config=vision, image_token_id=tokenizer.image_token_id
    )
    florence = transformers.Florence2ForConditionalGeneration(config)
    florence.model.language_model.load_state_dict(bart.state_dict())
    assert torch.equal(florence.lm_head.weight, bart.shared.weight)
    florence.config.crossvl = {"classes": CLASSES, "max_length": 24}
    processor = make_processor(tokenizer)
    processor.num_image_tokens = 17  # at 32 px
    return florence.to(DEVICE).eval(), processor


def test_the_fast_layers_give_the_plain_losses_and_gradients(model, dtype):
    net = net_of(*model, method="cpa")
    pixels, targets = random_examples(model[1], [3, 0], size=32)
    targets[1] = model[1].tokenizer(TEXT).input_ids
    fast = FastTraining(net)
    fast.check(Batch.of(pixels, targets).to(DEVICE), dtype)
    net.eval()
    assert fast.path.on


def test_detection_passes_its_checks_and_in_fp32_gives_the_plain_tokens(model, dtype):
    pixels = random_examples(model[1], [0, 0], size=32)[0]
    detector = fast_detector(*model, dtype=dtype)
    tokens = tokens_of(generate(detector, pixels))
    assert detector.fast.on and detector.fast.checked == {"the vision tower", "the encoder", "generate"}
    if dtype == torch.float32:
        assert tokens == tokens_of(generate(fast_detector(*model, fast=False), pixels))


@torch.no_grad()
def test_on_english_the_token_loop_writes_what_generate_does(model, dtype):
    """Here the model is sure of itself, as a trained detector is."""
    detector = fast_detector(*model, dtype=dtype)
    florence, tokenizer = detector.net.florence, model[1].tokenizer
    vocabulary = Vocabulary(tokenizer, None)
    embeds = florence.get_input_embeddings()(torch.tensor([tokenizer(TEXT).input_ids], device=DEVICE))

    def written(memory, generate):
        options = {"max_new_tokens": 12, "return_dict_in_generate": True}
        out = generate(encoder_outputs=BaseModelOutput(memory), logits_processor=[Grammar(vocabulary)], **options)
        return tokenizer.decode(out.sequences[0], skip_special_tokens=True)

    expected = written(florence.model.language_model.encoder(inputs_embeds=embeds)[0], florence.generate)
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32), overriding(detector.fast_path(1)[1]):
        ours = written(florence.model.language_model.encoder(inputs_embeds=embeds)[0], florence.generate)
    assert ours == expected and "drone" in ours and detector.fast.on
