"""Whether two networks detect alike, from what each does with one image of noise."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from decode.fast_generate import check_arguments
from decode.fast_path import TOLERANCE, Disagreement, FastPath, overriding
from decode.loading import load_florence
from decode.scores import QUANTILES
from decode.stock import StockFlorence
from decode.vocabulary import Output

TOKENS = 12  # that the network writes: a name and two boxes
READ_NO_VALUE = {"__get__", "__len__", "dim", "is_floating_point", "numel", "size", "to"}


class Probe(NamedTuple):
    logits: list[Tensor]  # over a given output with one box, for each call of `generate`
    settings: list[Any]  # of decoding, which may show only in a longer output
    boxes: list[Any]  # that the given output is parsed into
    outputs: list[Output]  # that the network writes itself
    operations: Counter[str]  # one of them may change nothing in this image, and much in another


class Operations(TorchFunctionMode):
    """Counts the operations that read a tensor's values, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in READ_NO_VALUE and any(map(torch.is_tensor, args)):
            self.counts[func.__name__] += 1
        return func(*args, **kwargs or {})


def run(net: Any) -> Probe:
    """`net` is a `CrossVL` in eval mode, or a `StockFlorence`."""
    florence, max_length, tokens = net.florence, net.max_length, net.vocabulary.example()
    logits = []
    settings = [max_length, net.pool_bins]

    def generate(plain: Any, *args: Any, **options: Any) -> Any:
        others = dict(options)
        encoded = others.pop("encoder_outputs", None)
        if encoded is not None:
            start = florence.generation_config.decoder_start_token_id
            inputs = torch.tensor([[start, *tokens]] * len(encoded[0]), device=florence.device)
            logits.append(florence(encoder_outputs=encoded, decoder_input_ids=inputs).logits)
        try:
            check_arguments(florence, others.pop("logits_processor", []), others)
        except Disagreement as cause:
            settings.append(str(cause))
        return plain(*args, **options)

    side = net.processor.image_processor.size["height"]
    noise = np.random.default_rng(0).integers(256, size=(1, side, side, 3), dtype=np.uint8)
    pixels = torch.from_numpy(noise).to(florence.device)
    net.max_length = min(max_length, TOKENS)
    try:
        with torch.random.fork_rng(devices=[]), overriding([(florence, "generate", generate)]):
            torch.manual_seed(0)  # a fork may sample
            with Operations() as operations:
                outputs = net.generate([pixels])
    finally:
        net.max_length = max_length

    spread = np.array(tokens)[:, None] - net.vocabulary.first_bin + np.arange(QUANTILES)
    found = net.vocabulary.parse(Output(tokens, np.full(len(tokens), 0.9), spread), (640, 480))
    boxes = [found.xyxy.tolist(), found.confidence.tolist(), found["class_name"].tolist()]
    return Probe(logits, settings, boxes, outputs, operations.counts)


def agree(ours: Probe, theirs: Probe, tolerance: float = TOLERANCE[torch.float32]) -> bool:
    """Up to rounding, as when LoRA is merged. That could tip a choice, so none is compared."""
    if [each.shape for each in ours.logits] != [each.shape for each in theirs.logits]:
        return False
    for logits, others in zip(ours.logits, theirs.logits, strict=True):
        known = others.isfinite()
        if not (logits - others)[known].norm() <= tolerance * others[known].norm():
            return False
    return ours.settings == theirs.settings and ours.boxes == theirs.boxes


def is_stock(ours: Probe, checkpoint: Path, device: torch.device) -> bool:
    """Whether unmodified Florence-2, with that checkpoint's weights, does just the same."""
    florence, processor = load_florence(str(checkpoint))
    try:
        FastPath(florence).check_layers("")  # a fork may have patched transformers' own classes
    except Disagreement:
        return False
    stock = run(StockFlorence(florence.to(device), processor))
    if not agree(ours, stock, tolerance=1e-6) or ours.operations != stock.operations:
        return False
    output, expected = ours.outputs[0], stock.outputs[0]
    return (
        output.tokens == expected.tokens
        and np.allclose(output.chances, expected.chances, atol=1e-4)
        and np.allclose(output.quantiles, expected.quantiles, atol=1)
    )
