"""A Pillow image -> the model's input, as Florence-2's processor makes it."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]


def to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip a 16-bit image to white."""
    values = np.asarray(image, dtype=np.float32)
    if values.max() < 2**14:  # raw sensor counts, which would come out nearly black
        low, span = values.min(), np.ptp(values) or 1
    else:
        low, span = 0, 2**16 - 1
    scaled = (values - low) * (255 / span)
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def to_rgb(image: Image.Image) -> Image.Image:
    """Any Pillow image as 8-bit RGB. Transparent parts become white."""
    if image.mode.startswith("I"):
        image = to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_pixels(image: Image.Image, size: int) -> np.ndarray:
    """Stretch an image to the model's square: uint8 [size, size, 3]."""
    return np.asarray(to_rgb(image).resize((size, size), Image.Resampling.BICUBIC))


def stack(images: Sequence[np.ndarray], pin_memory: bool = False) -> Tensor:
    """uint8 [B, size, size, 3]. From pinned memory, a copy to a GPU does not wait for it."""
    pixels = torch.empty(len(images), *images[0].shape, dtype=torch.uint8, pin_memory=pin_memory)
    np.stack(images, out=pixels.numpy())
    return pixels


@cache
def mean_and_std(device: torch.device) -> Tensor:
    """Kept on the device, since a copy to a GPU may wait for it."""
    return torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=device)


def normalize(pixels: Tensor) -> Tensor:
    """From 0 to 255 [B, H, W, 3] -> float [B, 3, H, W]. Memory stays channels-last."""
    mean, std = mean_and_std(pixels.device)
    return (pixels / 255).sub_(mean).div_(std).permute(0, 3, 1, 2)
