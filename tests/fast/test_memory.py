import pytest
import torch
from backbone import memory
from helpers import make_net, random_examples

from model import Batch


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
    net.checkpointing = True
    assert memory.activation_bytes(net, batch, dtype) < counted / 4
