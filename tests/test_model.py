"""Targets, losses, and the optimizer step that is made of them."""

import numpy as np
import pytest
import torch
from helpers import (
    CLASSES,
    batches_of,
    gradients,
    make_net,
    random_boxes,
    random_examples,
    run_step,
    small_florence,
    sure_of,
)

import demo
from config import Config
from decode.vocabulary import Vocabulary
from model import Batch, to_tokens
from train import learning_rate, make_optimizer


def test_checkpointing_keeps_no_logits():
    net, processor = make_net(checkpointing=True)
    widths = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (widths.update(t.shape), t)[1], lambda t: t):
        net(Batch.of(*random_examples(processor, [3, 8])))
    assert widths and net.florence.lm_head.out_features not in widths


@pytest.mark.parametrize("seed", range(3))
def test_batch_mates_do_not_change_an_images_loss(seed):
    net, processor = make_net()
    pixels, targets = random_examples(processor, [2, 30, 0, 7], seed)
    together = net(Batch.of(pixels, targets))
    alone = [net(batch) for batch in batches_of(pixels, targets, 1)]
    torch.testing.assert_close(together, {name: torch.cat([out[name] for out in alone]) for name in together})


@pytest.mark.parametrize("name", ["align", "entropy"])
def test_cpa_losses_reach_the_backbone(name):
    net, processor = make_net()
    net(Batch.of(*random_examples(processor, [2, 5])))[name].sum().backward()
    model = net.florence.model
    assert model.vision_tower.convs[0].conv.weight.grad.any()
    assert model.language_model.decoder.layers[0].fc1.weight.grad.any()


def test_cpa_with_no_weight_leaves_the_baselines_gradient_even_with_dropout():
    results = []
    for cpa in (False, True):
        net, processor = make_net(cpa, dropout=0.1)
        run_step(
            net, batches_of(*random_examples(processor, [2, 5, 9, 1]), 2), Config(align_weight=0, entropy_weight=0)
        )
        results.append(gradients(net.florence))
    torch.testing.assert_close(*results, atol=1e-7, rtol=1e-5)


def test_how_a_step_is_split_does_not_change_its_gradient():
    results = []
    for size in (16, 8, 5):
        net, processor = make_net()
        out = run_step(net, batches_of(*random_examples(processor, range(16)), size), Config(max_grad_norm=1e9))
        results.append(gradients(net) | out)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=2e-6, rtol=1e-4)


def test_fp16_clips_unscaled_gradients_and_skips_a_step_with_an_infinity():
    net, processor = make_net()
    batches = batches_of(*random_examples(processor, [2, 3], size=32), 1)
    true_norm = run_step(net, batches, Config(lr=0, precision="fp32"))["grad_norm"].item()

    config, scaler = (Config(lr=1e-3, precision="fp16", max_grad_norm=true_norm / 4), torch.amp.GradScaler("cpu", 256))
    optimizer, dtypes = make_optimizer(net.parameters(), config), []
    net.florence.lm_head.register_forward_hook(lambda *call: dtypes.append(call[-1].dtype))
    weight = net.florence.lm_head.weight
    start = weight.detach().clone()
    assert run_step(net, batches, config, scaler, optimizer)["grad_norm"].item() == pytest.approx(true_norm, rel=0.02)
    assert torch.nn.utils.get_total_norm(gradients(net).values()).item() == pytest.approx(true_norm / 4, rel=1e-3)
    assert set(dtypes) == {torch.float16} and weight.dtype == torch.float32
    assert not torch.equal(weight, start) and scaler.get_scale() == 256

    before = [parameter.detach().clone() for parameter in net.parameters()]
    weight.register_hook(lambda gradient: gradient + torch.inf)
    assert not run_step(net, batches, config, scaler, optimizer)["grad_norm"].isfinite()
    assert all(map(torch.equal, net.parameters(), before))
    assert scaler.get_scale() == 128 and optimizer.state[weight]["step"] == 1


def test_warm_up_then_cosine():
    rates = [learning_rate(Config(lr=1, warmup_steps=10), step, 110) for step in (0, 9, 10, 60, 109)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5, 0], abs=1e-3)


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(small_florence()[1].tokenizer, CLASSES)


@pytest.mark.parametrize("seed", range(10))
def test_boxes_survive_the_round_trip_within_a_bin(vocabulary, seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(50, 4000, 2))
    boxes, labels = (np.vstack([random_boxes(rng, 40, size), [0, 0, *size]]), rng.integers(3, size=41))
    tokens, left_out = to_tokens(boxes, labels, size, vocabulary, 1024)
    found = vocabulary.parse(sure_of(vocabulary, tokens), size)
    order = np.lexsort([-(boxes[:, 2:] - boxes[:, :2]).prod(1), labels])  # by class, and large first
    assert found.class_id.tolist() == labels[order].tolist() and not left_out
    assert (abs(found.xyxy - boxes[order]) <= np.tile(size, 2) / 2000 + 1e-9).all()
    assert len(tokens) == 2 + 4 * 41 + sum(map(len, vocabulary.names))  # each name once


def test_a_crowded_image_keeps_its_largest_boxes_whole(vocabulary):
    rng = np.random.default_rng(0)
    sides = rng.permutation(334) + 2.0
    boxes = np.column_stack([0 * sides, 0 * sides, sides, sides])
    tokens, left_out = to_tokens(boxes, rng.integers(3, size=334), (1000, 1000), vocabulary, 1024)
    found = vocabulary.parse(sure_of(vocabulary, tokens), (1000, 1000))
    assert 1020 < len(tokens) <= 1024 and not found.metadata["cut_off"]
    assert sorted(found.xyxy[:, 2] - 0.5) == sorted(sides)[left_out:]


def test_left_first_reorders_a_classs_boxes_and_still_leaves_out_the_smallest():
    vocabulary = Vocabulary(demo.make_tokenizer(CLASSES), CLASSES)
    boxes, labels = np.array([[500, 0, 900, 400], [0, 0, 10, 10], [100, 0, 200, 100]]), np.zeros(3, int)
    for order, lefts in (("large-first", [500, 100]), ("left-first", [100, 500])):
        tokens, left_out = to_tokens(boxes, labels, (1000, 1000), vocabulary, 12, order)
        assert [token - vocabulary.first_bin for token in tokens[-9:-1:4]] == lefts and left_out == 1
