"""The tuned forward pass, against plain transformers."""

import pytest
import torch
import torch.nn.functional as F
from helpers import batches_of, gradients, make_net, net_of, plain_loss, random_examples, run_step, small_florence

from config import Config
from fast import cpu, layers, speed_up_training
from model import Batch


@pytest.mark.parametrize(
    "options", [{}, {"checkpointing": True}, {"lora": True}, {"lora": True, "checkpointing": True}]
)
@pytest.mark.parametrize("size, fast", [(64, True), (192, True), (64, False)])
def test_loss_and_gradients_equal_plain_transformers(options, size, fast, monkeypatch):
    monkeypatch.setattr("decode.cpu.PIXELS_AT_ONCE", 4 * 64**2)  # so that large images go one by one
    net, processor = make_net(cpa=False, fast=fast, **options)
    pixels, targets = random_examples(processor, [3, 0, 0, 140], size=size)
    expected = plain_loss(net, pixels, targets)
    expected.backward()
    plain = gradients(net)
    net.zero_grad()
    loss = net(Batch.of(pixels, targets))["detection"].mean()
    loss.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(net), plain, atol=2e-6, rtol=1e-3)


def test_checkpointing_replays_dropout_and_covers_davit(monkeypatch):
    results, calls, real = [], [], layers.convolve

    def convolve(conv, x):
        if conv is first:
            calls.append(checkpointing)
        return real(conv, x)

    monkeypatch.setattr(layers, "convolve", convolve)
    for checkpointing in (False, True):
        net, processor = make_net(dropout=0.1, checkpointing=checkpointing)
        first = net.florence.model.vision_tower.blocks[0][0].spatial_block.conv1
        run_step(net, batches_of(*random_examples(processor, [3, 8, 200]), 3), Config(lr=0))
        results.append(gradients(net))
    torch.testing.assert_close(*results)
    assert calls == [False, True, True]


def test_our_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    x = torch.ones(999, 1001, requires_grad=True)
    out = layers.dropout(x, 0.1, True)
    assert out.unique().tolist() == pytest.approx([0, 1 / 0.9])
    for lane in range(4):  # each quarter of a 64-bit draw
        assert (out.flatten()[lane::4] == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    out.sum().backward()
    torch.testing.assert_close(x.grad, out)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [None, [40, 7]])
def test_attention_with_dropout_is_sdpa_on_the_real_tokens(causal, lengths):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 40, 8)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    if lengths:
        expected[1, :, 7:] = 0
    torch.testing.assert_close(cpu.attend_with_dropout(q, k, v, 1e-9, causal, lengths), expected)
    draws = torch.stack([cpu.attend_with_dropout(q, k, v, 0.5, causal, lengths) for _ in range(400)])
    assert draws.std(0).max() > 0.5 > (draws.mean(0) - expected).abs().max()


@pytest.mark.parametrize("needs_its_size", [False, True])
def test_a_cpu_checks_a_corner_of_large_images_unless_a_fork_needs_them_whole(needs_its_size):
    florence, processor = small_florence()
    net = net_of(florence, processor)
    batch = Batch.of(*random_examples(processor, [9, 3], size=144))
    encode, sides = net.encode, []

    def fork(pixels):
        sides.append(pixels.shape[1])
        return encode(pixels + torch.zeros(144, 144, 3) if needs_its_size else pixels)

    net.encode = fork
    assert speed_up_training(net, lambda: batch, batch.lengths, steps=1).path.on and net.training
    assert sides[1:] == [144 if needs_its_size else 128] * 2
