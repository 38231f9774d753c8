"""What the demo is made of: drawn street scenes, seen from the ground and from above, and a tiny
Florence-2. As a command, write the scenes as a COCO data set.

python demo.py scenes/                       # train.py makes its own copy, in the cache folder
python demo.py scenes/ --size 256 --crowd 4  # larger frames, with more objects that are no larger
"""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import tyro
from filelock import FileLock
from PIL import Image, ImageDraw
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn
from tyro.conf import Positional

from decode.processor import make_processor
from decode.vocabulary import BINS, PROMPT
from readers.frames import SPLITS
from runtime.cli import Problem, one_line_errors, say
from runtime.files import CACHE, atomic_write

COLOURS = {
    "bus": (245, 205, 40),
    "car": (225, 50, 45),
    "person": (50, 110, 245),
    "truck": (60, 215, 90),
    "van": (240, 240, 240),
}
WIDTH_OVER_HEIGHT = {
    "ground": {"bus": 1.7, "car": 1.5, "person": 0.55, "truck": 1.3, "van": 1.2},
    "aerial": {"bus": 1.5, "car": 1.3, "person": 1.0, "truck": 0.7, "van": 0.8},
}
BACKDROPS = {"ground": (95, 105, 115), "aerial": (62, 76, 62)}
ROAD = (70, 70, 76)
TRAFFIC = [*COLOURS, "car"]  # what a scene's objects are drawn from

SCENES = (2000, 100, 200)  # pairs in train, val and test
SIZE = 128

Box = tuple[int, int, int, int]  # x, y, width, height


def covers(box: Box, other: Box, share: float) -> bool:
    """Whether they overlap by more than `share` of the smaller one."""
    across = min(box[0] + box[2], other[0] + other[2]) - max(box[0], other[0])
    down = min(box[1] + box[3], other[1] + other[3]) - max(box[1], other[1])
    return max(0, across) * max(0, down) > share * min(box[2] * box[3], other[2] * other[3])


def find_room(
    rng: np.random.Generator, size: int, width: int, height: int, taken: list[Box], overlap: float
) -> Box | None:
    for _ in range(20):
        x = int(rng.integers(size - width + 1))
        y = int(rng.integers(size - height + 1))
        if not any(covers((x, y, width, height), other, overlap) for other in taken):
            return x, y, width, height
    return None


def dimmed(colour: tuple[int, int, int], light: float) -> tuple[int, ...]:
    return tuple(int(channel * light) for channel in colour)


def draw_object(pen: ImageDraw.ImageDraw, name: str, box: Box, view: str, shade: float) -> None:
    x, y, width, height = box
    dark = dimmed(COLOURS[name], shade * 0.55)

    def part(left: float, top: float, right: float, bottom: float) -> list[float]:
        across, down = width - 1, height - 1
        return [x + left * across, y + top * down, x + right * across, y + bottom * down]

    radius = min(width, height) // (3 if name == "person" else 6)
    pen.rounded_rectangle(part(0, 0, 1, 1), radius=radius, fill=dimmed(COLOURS[name], shade))
    if name == "person" and view == "ground":
        pen.ellipse(part(0.25, 0.05, 0.75, 0.32), fill=dark)
    elif name == "person":
        pen.ellipse(part(0.3, 0.3, 0.7, 0.7), fill=dark)
    elif view == "ground":
        pen.rectangle(part(0.15, 0.15, 0.85, 0.42), fill=dark)
        pen.ellipse(part(0.12, 0.68, 0.34, 1), fill=dark)
        pen.ellipse(part(0.66, 0.68, 0.88, 1), fill=dark)
    else:
        pen.rectangle(part(0.3, 0.25, 0.7, 0.75), fill=dark)


def draw_view(
    rng: np.random.Generator, names: list[str], view: str, light: float, size: int
) -> tuple[Image.Image, list[tuple[str, Box]]]:
    image = Image.new("RGB", (size, size), dimmed(BACKDROPS[view], light))
    pen = ImageDraw.Draw(image)
    kerb = int(rng.uniform(0.2, 0.5) * size)
    if view == "aerial":  # the drone sees every object, small and apart
        road_end, sides, overlap = kerb + size // 3, (18, 28), 0.0
    else:  # the ground camera sees the nearest few, large and overlapping
        road_end, sides, overlap = size, (36, 56), 0.25
        names = names[: len(names) // 2]
    pen.rectangle([0, kerb, size, road_end], fill=dimmed(ROAD, light))

    objects: list[tuple[str, Box]] = []
    for name in names:
        side = rng.uniform(*sides)
        stretch = WIDTH_OVER_HEIGHT[view][name] ** 0.5
        taken = [box for _, box in objects]
        box = find_room(rng, size, round(side * stretch), round(side / stretch), taken, overlap)
        if box:
            objects.append((name, box))
            draw_object(pen, name, box, view, rng.uniform(0.85, 1))
    return image, objects


def write_view(folder: Path, split: str, view: str, count: int, size: int, crowd: int) -> None:
    """Each scene has its own seed, so no split repeats another's, and both views share it."""
    folder.mkdir(parents=True)
    ids = {name: number for number, name in enumerate(sorted(COLOURS), start=1)}
    images = []
    boxes: list[dict[str, Any]] = []
    for scene in range(count):
        seed = [SPLITS.index(split), scene]
        shared = np.random.default_rng(seed)
        traffic = shared.permutation(TRAFFIC * crowd).tolist()
        names = traffic[: shared.integers(3 * crowd, 5 * crowd + 1)]
        own = np.random.default_rng([*seed, 1 if view == "ground" else 2])
        image, objects = draw_view(own, names, view, shared.uniform(0.7, 1.1), size)

        file_name = f"{split}_{scene:05}.png"
        image.save(folder / file_name, compress_level=1)
        images.append({"id": scene + 1, "file_name": file_name, "width": size, "height": size})
        for name, box in objects:
            where = {"id": len(boxes) + 1, "image_id": scene + 1, "category_id": ids[name]}
            boxes.append({**where, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    coco = {
        "info": {"crossvl_demo": True},
        "images": images,
        "annotations": boxes,
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
    }
    (folder / "annotations.json").write_text(json.dumps(coco))


def write_scenes(
    folder: Path, scenes: tuple[int, int, int] = SCENES, size: int = SIZE, crowd: int = 1
) -> None:
    for split, count in zip(SPLITS, scenes, strict=True):
        for view in ("ground", "aerial"):
            write_view(folder / split / view, split, view, count, size, crowd)


def scenes() -> Path:
    """The demo's folder, drawn on first use, and again whenever this file changes."""
    version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    folder = CACHE / f"demo-{version}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            say("drawing the demo's scenes")
            with atomic_write(folder) as scratch:
                write_scenes(scratch)
    return folder


# `--model tiny`: transformers' own Florence-2 class, at a size that learns on a CPU in minutes.
# Nothing in it is pretrained, and its initialisation is built by hand.

WIDTH = 64
GRID = 8  # the image becomes 8 x 8 tokens, whatever its size


def make_tokenizer(classes: Sequence[str]) -> Any:
    """Byte-level BPE, like BART's, that knows the words of the prompt and of the classes."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        [PROMPT, *classes],
        min_frequency=1,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>"],
        show_progress=False,
    )
    bpe.add_tokens([f"<loc_{index}>" for index in range(BINS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        extra_special_tokens={"image_token": "<image>"},
    )


def waves(count: int) -> Tensor:
    """Sines and cosines of `count` positions across the image: [count, WIDTH / 2]."""
    centres = (torch.arange(count)[:, None] + 0.5) / count
    angles = centres * math.pi * 16 ** torch.linspace(0, 1, WIDTH // 4)  # half a turn to eight
    return torch.cat([angles.sin(), angles.cos()], dim=1)


@torch.no_grad()
def initialize(florence: Any, first_bin: int) -> None:
    """From transformers' own initialisation, a model this size sits at mAP 0 for thousands of
    steps. So its weights start larger, and it starts with a sense of place."""
    for name, module in florence.model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            ends_a_branch = name.endswith(("out_proj", "fc2", ".proj", "conv1", "conv2"))
            gain = 0.24 if ends_a_branch else 0.8
            module.weight.normal_(std=gain / math.sqrt(module.weight[0].numel()))
    projector = florence.model.multi_modal_projector
    decoder = florence.model.language_model.decoder
    decoder.embed_positions.weight.normal_(std=0.25)
    decoder.embed_tokens.weight.normal_(std=0.25)

    # The bins and the image's tokens share one code for position...
    decoder.embed_tokens.weight[first_bin : first_bin + BINS] = 0.35 * waves(BINS).repeat(1, 2)
    projector.image_position_embed.row_embeddings.weight[:GRID] = 3 * waves(GRID)
    projector.image_position_embed.column_embeddings.weight[:GRID] = 3 * waves(GRID)

    # ...which the projector and cross-attention pass through.
    nn.init.eye_(projector.image_projection.weight)
    for layer in decoder.layers:
        layer.encoder_attn.v_proj.weight.lerp_(torch.eye(WIDTH), 0.7)
        layer.encoder_attn.out_proj.weight.lerp_(torch.eye(WIDTH), 0.7)


def make_tiny(classes: Sequence[str], image_size: int) -> tuple[Any, Any]:
    """The model and its processor. What is random comes from torch's global seed."""
    tokenizer = make_tokenizer(classes)
    stride = image_size // GRID
    vision = {
        "depths": [1],
        "embed_dim": [WIDTH],
        "num_heads": [2],
        "num_groups": [2],
        "window_size": GRID,
        "patch_size": [stride + 2 * (stride // 4)],
        "patch_stride": [stride],
        "patch_padding": [stride // 4],
        "patch_prenorm": [False],
        "projection_dim": WIDTH,
        "mlp_ratio": 2.0,
        "drop_path_rate": 0.0,
    }
    text = {
        "model_type": "bart",
        "vocab_size": len(tokenizer),
        "d_model": WIDTH,
        "dropout": 0.0,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 2 * WIDTH,
        "decoder_layers": 2,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 2 * WIDTH,
    }
    config = transformers.Florence2Config(
        vision_config=vision, text_config=text, image_token_id=tokenizer.image_token_id
    )
    florence = transformers.Florence2ForConditionalGeneration(config)
    initialize(florence, tokenizer.convert_tokens_to_ids("<loc_0>"))
    return florence, make_processor(tokenizer)


# The command.


@dataclass
class Options:
    """Write the demo's scenes as a COCO data set."""

    folder: Positional[Path]  # a new folder
    scenes: tuple[int, int, int] = SCENES  # how many pairs to draw for train, val and test
    size: int = SIZE  # the frames' side in pixels; objects stay the same size
    crowd: int = 1  # how many times the usual number of objects


@one_line_errors()
def main() -> None:
    options = tyro.cli(Options)
    if options.folder.exists():
        raise Problem(f"{options.folder}: it exists; give a new folder")
    if min(*options.scenes, options.crowd) < 1 or options.size < SIZE:
        raise Problem(f"--scenes and --crowd must be at least 1, and --size at least {SIZE}")
    with atomic_write(options.folder) as scratch:
        write_scenes(scratch, options.scenes, options.size, options.crowd)


if __name__ == "__main__":
    main()
