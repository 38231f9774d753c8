import pytest
import torch
from helpers import gradients, make_net, random_examples, run_step

from config import Config
from fast import memory
from fast.training import fit_the_card
from model import Batch
from runtime.cli import Problem


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_count_is_what_the_forward_pass_keeps(dtype):
    net, processor = make_net()
    batch = Batch.of(*random_examples(processor, [3, 40]))
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, keep), torch.autocast("cpu", dtype, dtype != torch.float32):
        net(batch)
    for parameter in net.parameters():
        kept.pop(parameter.data_ptr(), None)
    counted = memory.activation_bytes(net, batch, dtype)
    assert counted == pytest.approx(sum(storage.nbytes() for storage in kept.values()), rel=0.01)
    net.fast.checkpointing = True
    assert memory.activation_bytes(net, batch, dtype) < counted / 4


def test_checkpointing_covers_the_plain_layers_too_and_replays_their_dropout():
    results, kept = [], []
    for checkpointing in (False, True):
        net, processor = make_net(dropout=0.1, checkpointing=checkpointing, fast=False)
        batch = Batch.of(*random_examples(processor, [3, 40]))
        kept.append(memory.activation_bytes(net, batch, torch.float32))
        run_step(net, [batch], Config(lr=0))
        results.append(gradients(net))
    torch.testing.assert_close(*results)
    assert kept[1] < kept[0] / 4


def test_a_hook_that_the_backward_pass_would_miss_is_refused():
    net, processor = make_net(checkpointing=True, fast=False)
    with net.florence.model.language_model.decoder.layers[0].fc1.register_forward_hook(lambda _, __, out: out + 1):
        out = net(Batch.of(*random_examples(processor, [3])))
    with pytest.raises(Problem, match="a hook was removed"):
        out["detection"].sum().backward()


@pytest.mark.parametrize(
    "room, flags, expected",
    [(8, {}, (8, 2)), (7, {}, (4, 4)), (3, {}, (2, 8)), (1, {}, (2, 8)), (1, {"batch_size"}, (8, 2))],
)
def test_a_micro_batch_is_halved_until_it_fits_and_keeps_pairs_and_the_step(monkeypatch, room, flags, expected):
    net, processor = make_net()
    config = net.config
    config.given = set(flags)
    monkeypatch.setattr(memory, "share_of_the_card", lambda _net, first, *_: len(first.lengths) / room)
    share = fit_the_card(net, lambda: Batch.of(*random_examples(processor, [1] * config.batch_size)), [7])
    assert (config.batch_size, config.accumulation) == expected and share == expected[0] / room
