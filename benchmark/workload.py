"""Both sides' work: Florence-2-base's shape with random weights, and MAVREC's mix of boxes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from scipy import stats
from transformers import Florence2Config, Florence2ForConditionalGeneration

import demo
from config import Config
from decode.loading import load_florence, quiet_transformers
from decode.pixels import stack
from decode.processor import make_processor
from decode.vocabulary import Vocabulary
from model import Batch, CrossVL, to_tokens
from runtime.pretrained import fit_processor

CLASSES = [
    "bicycle", "bus", "car", "other", "person",
    "streetlight", "traffic_light", "tram", "truck", "van",
]  # fmt: skip
COMMON_LABELS = [2, 4, 5, 9]
NOT_FAST = "the fast path was turned off, for the reason above"


@dataclass(frozen=True)
class Case:
    task: Literal["train", "detect"]
    size: int
    batch: int  # on a CPU; a GPU trains on 8
    sparse: bool = False  # five boxes an image
    checkpointing: bool | None = False  # None is train.py's choice for us, and off for the others
    accumulation: int = 1
    paper: bool = False  # plain transformers follows the paper's recipe
    best_batch: bool = False  # each side splits the images into the batches that suit it


def make_base() -> tuple[Any, Any]:
    """Florence-2-base's shape, and a processor."""
    tokenizer = demo.make_tokenizer(CLASSES)
    text = {"model_type": "bart", "vocab_size": 51328, "d_model": 768}
    text |= {"attention_dropout": 0.1, "activation_dropout": 0.1}
    for part in ("encoder", "decoder"):
        text |= {f"{part}_layers": 6, f"{part}_attention_heads": 12, f"{part}_ffn_dim": 3072}
    config = Florence2Config(
        text_config=text,
        vision_config={"projection_dim": 768},
        image_token_id=tokenizer.image_token_id,
    )
    return Florence2ForConditionalGeneration(config), make_processor(tokenizer)


@quiet_transformers()
def save_model(shape: str, folder: str) -> None:
    torch.manual_seed(0)
    for part in demo.make_tiny(CLASSES, 64) if shape == "tiny" else make_base():
        part.save_pretrained(folder)


def load_net(case: Case, config: Config) -> CrossVL:
    florence, processor = load_florence(config.model)
    fit_processor(florence, processor, case.size, config.max_length)
    florence.config.crossvl = {"classes": CLASSES, "max_length": config.max_length}
    return CrossVL(florence, processor, config).to(config.device)


def box_counts(images: int, sparse: bool = False) -> list[int]:
    """Half of the images are aerial, and half ground."""
    if sparse:
        return [5] * images
    aerial = gamma_quantiles(images - images // 2, shape=2, mean=80, most=250)
    ground = gamma_quantiles(images // 2, shape=3, mean=28, most=88)
    return aerial + ground


def gamma_quantiles(count: int, shape: int, mean: int, most: int) -> list[int]:
    """Evenly spaced quantiles stand for random draws, so that no batch is skewed by luck."""
    quantiles = stats.gamma.ppf((np.arange(count) + 0.5) / count, shape, scale=mean / shape)
    return [min(round(quantile), most) for quantile in quantiles]


def make_targets(counts: list[int], vocabulary: Vocabulary) -> list[list[int]]:
    rng = np.random.default_rng(0)
    boxes = [np.sort(rng.random((count, 2, 2)), axis=1).reshape(-1, 4) for count in counts]
    targets = []
    for corners in boxes:
        labels = rng.choice(COMMON_LABELS, len(corners))
        targets.append(to_tokens(corners, labels, (1, 1), vocabulary, 1024)[0])
    return targets


def make_image(size: tuple[int, int], seed: int = 0) -> Image.Image:
    """Draw smooth colour with sensor noise. At 4K its PNG is about the size of MAVREC's."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(250, size=(27, 48, 3), dtype=np.uint8)).resize(size)
    noise = rng.integers(4, size=(size[1], size[0], 1), dtype=np.uint8)
    return Image.fromarray(np.asarray(smooth) + noise)


def make_examples(case: Case, net: CrossVL) -> tuple[list[Image.Image], list[list[int]]]:
    """Return images and shuffled targets. The images are all alike, which changes no timing."""
    counts = np.random.default_rng(0).permutation(box_counts(case.batch, case.sparse)).tolist()
    return [make_image((case.size, case.size))] * case.batch, make_targets(counts, net.vocabulary)


def make_batch(case: Case, net: CrossVL) -> Batch:
    images, targets = make_examples(case, net)
    pixels = stack([np.asarray(image) for image in images], net.florence.device.type == "cuda")
    return Batch.of(pixels, targets)


def timed(work: Callable[[], Any], device: torch.device | str) -> tuple[float, Any]:
    """Return the seconds that `work` takes, including its work on the GPU, and its result."""
    wait = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - start, result
