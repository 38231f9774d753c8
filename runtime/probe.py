"""Whether two networks detect alike, from how they begin their output for one image of noise."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decode.fast_generate import check_arguments
from decode.fast_path import TOLERANCE, Disagreement, FastPath, standing_in
from decode.loading import load_florence
from decode.stock import StockFlorence
from decode.vocabulary import Output

TOKENS = 12  # a name and two boxes


class Probe(NamedTuple):
    logits: list[Tensor]  # of each step
    outputs: list[Output]
    decoding: list[Any]  # its settings, which may show only in a longer output


def run(net: Any) -> Probe:
    """`net` is a `CrossVL` in eval mode, or a `StockFlorence`."""
    florence, max_length = net.florence, net.max_length
    logits: list[Tensor] = []
    decoding = [max_length, net.pool_bins]

    def generate(plain: Any, *args: Any, **options: Any) -> Any:
        others = dict(options)
        others.pop("encoder_outputs", None)
        try:
            check_arguments(florence, others.pop("logits_processor", []), others)
            decoding.append("greedy")
        except Disagreement as cause:
            decoding.append(str(cause))
        return plain(*args, **options)

    side = net.processor.image_processor.size["height"]
    noise = np.random.default_rng(0).integers(256, size=(1, side, side, 3), dtype=np.uint8)
    hook = florence.register_forward_hook(lambda _, __, out: logits.append(out.logits.clone()))
    net.max_length = min(max_length, TOKENS)
    try:
        with torch.random.fork_rng(devices=[]), standing_in([(florence, "generate", generate)]):
            torch.manual_seed(0)  # a fork may sample
            outputs = net.generate([torch.from_numpy(noise).to(florence.device)])
    finally:
        net.max_length = max_length
        hook.remove()
    return Probe(logits, outputs, decoding)


def logits_agree(ours: list[Tensor], theirs: list[Tensor], tolerance: float) -> bool:
    if [step.shape for step in ours] != [step.shape for step in theirs]:
        return False
    for step, other in zip(ours, theirs, strict=True):
        known = other.isfinite()
        if not (step - other)[known].norm() <= tolerance * other[known].norm():
            return False
    return True


def begin_alike(ours: Probe, theirs: Probe) -> bool:
    """Up to rounding, as when LoRA is merged, and so before rounding could choose other tokens."""
    agree = logits_agree(ours.logits[:2], theirs.logits[:2], TOLERANCE[torch.float32])
    return agree and ours.decoding == theirs.decoding


def is_stock(ours: Probe, checkpoint: Path, device: torch.device) -> bool:
    """Whether unmodified Florence-2, with that checkpoint's weights, does just the same."""
    florence, processor = load_florence(str(checkpoint))
    try:
        FastPath(florence).check_layers("")  # a fork may have patched transformers' own classes
    except Disagreement:
        return False
    stock = run(StockFlorence(florence.to(device), processor))
    if ours.decoding != stock.decoding or not logits_agree(ours.logits, stock.logits, 1e-6):
        return False
    output, expected = ours.outputs[0], stock.outputs[0]
    return (
        output.tokens == expected.tokens
        and np.allclose(output.chances, expected.chances, atol=1e-4)
        and np.allclose(output.quantiles, expected.quantiles, atol=1)
    )
