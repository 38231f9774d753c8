"""`microsoft/Florence-2-*` and its fine-tunes -> transformers' own class, with no remote code.

Without this conversion no tensor name would match, and the weights would be random.
"""

import math
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from .vocabulary import BINS

# What the original processor adds to BART's tokenizer, in order and in its own spelling.
MARKERS = """
<cap> </cap> <ncap> </ncap> <dcap> </dcap> <grounding> </grounding> <seg> </seg> <sep>
<region_cap> </region_cap> <region_to_desciption> </region_to_desciption>
<proposal> </proposal> <poly> </poly> <and>
"""
LOCATIONS = [f"<loc_{index}>" for index in range(BINS)]
ADDED_TOKENS = ["<od>", "</od>", "<ocr>", "</ocr>", *LOCATIONS, *MARKERS.split()]

# The settings that both formats spell alike.
VISION_KEYS = """
depths num_heads num_groups window_size patch_size patch_stride patch_padding patch_prenorm
drop_path_rate projection_dim
"""
TEXT_KEYS = """
d_model encoder_layers encoder_ffn_dim encoder_attention_heads decoder_layers decoder_ffn_dim
decoder_attention_heads dropout attention_dropout activation_dropout activation_function
scale_embedding max_position_embeddings
"""

RENAMES = [
    (r"^language_model\.model\.", "language_model."),
    (r"^image_projection$", "multi_modal_projector.image_projection.weight"),
    (r"^image_pos_embed\.", "multi_modal_projector.image_position_embed."),
    (r"^(image_proj_norm|visual_temporal_embed)\.", r"multi_modal_projector.\1."),
    (r"(convs\.\d+)\.proj\.", r"\1.conv."),
    (r"\.(window|channel)_attn\.norm\.", ".norm1."),
    (r"\.ffn\.norm\.", ".norm2."),
    (r"\.fn\.(dw\.|net\.)?", "."),
]
HEAD = "language_model.lm_head.weight"
EMBEDDINGS = re.compile(r"language_model\.model\.(shared|(en|de)coder\.embed_tokens)\.weight")


def is_original(config: dict[str, Any]) -> bool:
    """transformers' conversion adds its own `embed_dim`, and leaves the original's beside it."""
    vision = config.get("vision_config", {})
    return "dim_embed" in vision and "embed_dim" not in vision


def rename(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return f"model.{name}"


def convert_tokenizer(folder: Path) -> Any:
    tokenizer = transformers.BartTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*ADDED_TOKENS, "<image>"], special_tokens=True)
    return transformers.BartTokenizer(
        tokenizer_object=tokenizer.backend_tokenizer,
        extra_special_tokens={"image_token": "<image>"},
    )


def convert_config(original: dict[str, Any], tokenizer: Any) -> Any:
    old_vision, old_text = original["vision_config"], original["text_config"]
    temporal = old_vision["visual_temporal_embedding"]
    vision = {key: old_vision[key] for key in VISION_KEYS.split()}
    vision["embed_dim"] = old_vision["dim_embed"]
    vision["max_position_embeddings"] = old_vision["image_pos_embed"]["max_pos_embeddings"]
    vision["max_temporal_embeddings"] = temporal["max_temporal_embeddings"]

    text = {key: old_text[key] for key in TEXT_KEYS.split() if key in old_text}
    text["model_type"] = "bart"
    # The vocabulary grows to hold <image>, and on to a multiple of 64, as the native one does.
    text["vocab_size"] = 64 * math.ceil(max(len(tokenizer), old_text["vocab_size"]) / 64)
    return transformers.Florence2Config(
        vision_config=vision, text_config=text, image_token_id=tokenizer.image_token_id
    )


def read_weights(folder: Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for file in sorted(folder.glob("model*.safetensors")):
        weights |= load_file(file)
    if not weights:
        for file in sorted(folder.glob("pytorch_model*.bin")):
            weights |= torch.load(file, "cpu", weights_only=True)
    return weights


def convert_weights(folder: Path, vocab_size: int) -> dict[str, Tensor]:
    original = read_weights(folder)
    if original.pop("language_model.final_logits_bias", torch.zeros(1)).any():
        raise ValueError("its final_logits_bias is not zero, and transformers' class has none")

    # A file may hold any of the tied copies, and some code trained the head apart from the rest.
    tables = [original.pop(name) for name in list(original) if EMBEDDINGS.fullmatch(name)]
    if any(not torch.equal(table, tables[0]) for table in tables):
        raise ValueError("its encoder's and decoder's embeddings differ; Florence-2 has one table")
    if HEAD in original:
        tables.append(original.pop(HEAD))
    if not tables:
        raise ValueError("it has no weights for the token embeddings")
    embeddings, head = tables[0], tables[-1]

    weights = {}
    for name, tensor in original.items():
        weights[rename(name)] = tensor.T.contiguous() if name == "image_projection" else tensor
    weights["model.language_model.shared.weight"] = with_more_rows(embeddings, vocab_size)
    if not torch.equal(head, embeddings):  # given both, transformers leaves them untied
        weights["lm_head.weight"] = with_more_rows(head, vocab_size)
    return weights


def with_more_rows(table: Tensor, rows: int) -> Tensor:
    """Each new row is the mean embedding, so its logit is never the highest."""
    table = table.float()
    return torch.cat([table, table.mean(0).expand(rows - len(table), -1)])
