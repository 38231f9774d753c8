"""As much of the GPU path as runs without one. Tensors on the meta device take the branches that a
GPU takes, and refuse to be read, which is what makes a CPU wait. No value is checked here."""

from contextlib import nullcontext

import pytest
import torch
from backbone import layers
from helpers import CLASSES, batches_of, detect, random_examples, small_florence

from config import Config
from cpa import CPA
from data import Step
from decode.detector import Detector
from decode.vocabulary import Vocabulary
from model import CrossVL
from train import train_step


@pytest.fixture(autouse=True)
def no_autocast(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # the meta device has none


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_off_the_cpu_mixes_no_devices_and_never_waits(checkpointing):
    florence, processor = small_florence(dropout=0.1)
    net = CrossVL(florence, CPA(32), Vocabulary(processor.tokenizer, CLASSES).prompt, checkpointing).train().to("meta")
    florence.tie_weights()  # a move to this device, alone among devices, unties them
    batches = batches_of(*random_examples(processor, [3, 0, 9]), 2)
    step = Step(0, batches, 3, sum(sum(batch.lengths) for batch in batches))
    optimizer, scaler = torch.optim.AdamW(net.parameters()), torch.amp.GradScaler(enabled=False)
    outputs, norm = train_step(net, step, optimizer, scaler, Config(precision="fp32"))
    assert len(outputs) == 2 and norm.is_meta and all(parameter.grad.is_meta for parameter in net.parameters())


def test_decoding_off_the_cpu_waits_only_every_16_tokens():
    florence, processor = small_florence()
    detector, steps = Detector(florence.to("meta"), processor, CLASSES, layers.encode, torch.float32), []
    florence.model.language_model.decoder.layernorm_embedding.register_forward_hook(lambda *_: steps.append(1))
    with pytest.raises(NotImplementedError, match="meta"):
        detect(detector, random_examples(processor, [0, 0])[0], [(64, 64)] * 2)
    assert len(steps) == 16
