"""A pretrained Florence-2, made ready to fine-tune: its image size, and LoRA."""

import math
import re
from typing import Any

from torch import Tensor, nn

from decode.cached_layer import weight_of
from runtime.cli import Problem

ATTENTION_PROJECTIONS = r"\.(q_proj|k_proj|v_proj|out_proj|(window|channel)_attn\.(qkv|proj))\b"
PROMPT_POSITIONS = 16  # of the encoder's; the image's tokens may take the rest


def fit_processor(florence: Any, processor: Any, image_size: int, max_length: int) -> None:
    """Refuse sizes that the model cannot take, and set the processor, which a checkpoint saves."""
    vision, text = florence.config.vision_config, florence.config.text_config
    positions = text.max_position_embeddings
    if max_length > positions:
        raise Problem(f"--max-length {max_length} is more than the model's {positions} positions")

    side = image_size
    stages = zip(vision.patch_size, vision.patch_stride, vision.patch_padding, strict=True)
    for kernel, stride, padding in stages:
        side = (side + 2 * padding - kernel) // stride + 1
    largest = min(vision.max_position_embeddings, math.isqrt(positions - PROMPT_POSITIONS))
    if not 2 <= side <= largest:
        limit = f"the model takes 2 to {largest} a side"
        raise Problem(f"--image-size {image_size} gives {side}x{side} image tokens, and {limit}")
    images = processor.image_processor
    images.size = images.crop_size = type(images.size)(height=image_size, width=image_size)
    images.image_seq_length = processor.num_image_tokens = side * side + 1
    text.forced_eos_token_id = None  # it would hide that an output was cut off


def add_lora(florence: Any, rank: int, alpha: int) -> None:
    """Adapt each attention projection of a frozen model, in place."""
    import peft  # takes seconds to import, and few runs need it

    targets = {}
    for name, module in florence.named_modules():
        is_pretrained = isinstance(module, nn.Linear) and not module.weight.requires_grad
        if is_pretrained and re.search(ATTENTION_PROJECTIONS, name):  # a fork may have wrapped it
            targets[name] = module
    trained = [parameter for parameter in florence.parameters() if parameter.requires_grad]
    pattern = "|".join(map(re.escape, targets))
    lora = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=pattern)
    peft.inject_adapter_in_model(lora, florence)

    for name, module in targets.items():  # a fork's hooks see the adapted layer, as once merged
        inner, outer = vars(module), vars(florence.get_submodule(name))
        for key in [key for key in inner if "hook" in key and "state_dict" not in key]:
            inner[key], outer[key] = outer.get(key), inner[key]
    for parameter in trained:  # a fork's own layers, which peft has frozen with the rest
        parameter.requires_grad_(True)


def merge_lora(florence: Any) -> dict[str, Tensor]:
    """The state dict, with any adapters added into the weights that they adapt."""
    weights = {}
    for name, tensor in florence.state_dict().items():
        if name.endswith(".base_layer.weight"):
            layer = florence.get_submodule(name.removesuffix(".base_layer.weight"))
            tensor = weight_of(layer).detach()
        if ".lora_" not in name:
            weights[name.replace(".base_layer.", ".")] = tensor
    return weights
