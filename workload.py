"""The work that bench.py gives both sides: Florence-2-base's shape with random weights, and MAVREC's mix of boxes."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import stats
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from transformers import Florence2Config, Florence2ForConditionalGeneration

import layers
import tiny
from decode import BINS, Detector, Vocabulary, plain_encode
from model import to_tokens

CLASSES = ["bicycle", "bus", "car", "other", "person", "streetlight", "traffic_light", "tram", "truck", "van"]


def make_model(shape: str) -> tuple[Any, Any]:
    """`base` is Florence-2-base's shape; `tiny` only checks that the benchmark runs."""
    torch.manual_seed(0)
    if shape == "tiny":
        return tiny.make_tiny(CLASSES, 64)
    tokenizer = tiny.make_tokenizer(CLASSES)
    text = {
        "model_type": "bart",
        "vocab_size": 51328,
        "d_model": 768,
        "attention_dropout": 0.1,
        "activation_dropout": 0.1,
    }
    for stack in ("encoder", "decoder"):
        text |= {f"{stack}_layers": 6, f"{stack}_attention_heads": 12, f"{stack}_ffn_dim": 3072}
    config = Florence2Config(
        text_config=text, vision_config={"projection_dim": 768}, image_token_id=tokenizer.image_token_id
    )
    return Florence2ForConditionalGeneration(config), tiny.make_processor(tokenizer)


def box_counts(images: int, sparse: bool = False) -> list[int]:
    """Half aerial (mean 80, a tail to 250) and half ground (mean 28, to 88). The counts are evenly spaced quantiles
    of two gamma distributions and not random draws, so no batch is luckily or unluckily skewed."""
    if sparse:
        return [5] * images
    halves = ((images - images // 2, 2, 80, 250), (images // 2, 3, 28, 88))
    return [
        min(round(stats.gamma.ppf((index + 0.5) / count, shape, scale=mean / shape)), most)
        for count, shape, mean, most in halves
        for index in range(count)
    ]


def make_targets(counts: list[int], vocabulary: Vocabulary) -> list[list[int]]:
    rng = np.random.default_rng(0)
    boxes = [np.sort(rng.random((count, 2, 2)), axis=1).reshape(-1, 4) for count in counts]
    return [to_tokens(each, rng.choice([2, 4, 5, 9], len(each)), (1, 1), vocabulary, 1024)[0] for each in boxes]


def make_image(size: tuple[int, int], seed: int = 0) -> Image.Image:
    """Smooth colour with sensor noise. At 4K its PNG is about the size of MAVREC's."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(250, size=(27, 48, 3), dtype=np.uint8)).resize(size)
    return Image.fromarray(np.asarray(smooth) + rng.integers(4, size=(size[1], size[0], 1), dtype=np.uint8))


class Scripted(Detector):
    """Random weights never stop by themselves, so this writes outputs in the pattern of given targets: the same
    names and the same length, with boxes of the model's choice. All else is Detector's own work."""

    def follow(self, targets: list[list[int]]) -> None:
        column = {token: index for index, token in enumerate(self.ids.tolist())}
        script = [torch.tensor([column[token] for token in target]) for target in targets]
        script.append(torch.zeros(self.max_length, dtype=torch.long))  # pads every row to the full length
        self.script = torch.nn.utils.rnn.pad_sequence(script, True, BINS + 1).to(self.ids.device)

    def allowed(self, state: Tensor, before_last: Tensor, rows: Tensor, position: int) -> Tensor:
        wanted, columns = self.script[rows, position, None], torch.arange(len(self.ids), device=rows.device)
        return super().allowed(state, before_last, rows, position) & (
            columns.clamp(min=BINS - 1) == wanted.clamp(min=BINS - 1)
        )


def step_operations(shape: str, size: int, images: int, sparse: bool) -> int:
    """The arithmetic of a training step as plain Florence-2 does it with no padding: three forward passes' worth."""
    with torch.device("meta"):
        florence, processor = make_model(shape)
    vocabulary, decoder = Vocabulary(processor.tokenizer, CLASSES), florence.model.language_model.decoder
    lengths = list(map(len, make_targets(box_counts(images, sparse), vocabulary)))
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        _, memory = plain_encode(florence.eval(), torch.empty(images, 3, size, size), torch.tensor(vocabulary.prompt))
        florence.lm_head(layers.bart(decoder, torch.empty(sum(lengths), memory.shape[2]), lengths, memory, False))
    return 3 * counter.get_total_flops()
