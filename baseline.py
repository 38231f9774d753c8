"""Plain transformers, used well: what bench.py times us against. Nothing else imports this."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from decode import normalize
from model import Batch


def train_step(
    florence: Any, batch: Batch, prompt: list[int], optimizer: Any, scaler: Any, autocast: Any, pad_to: int = 0
) -> None:
    """Targets are padded to the longest in the batch or, as the paper does, to `pad_to`."""
    labels = pad_sequence(list(batch.targets.split(batch.lengths)), batch_first=True, padding_value=-100)
    labels = F.pad(labels, (0, max(pad_to - labels.shape[1], 0)), value=-100)
    ids = torch.tensor([prompt] * len(labels))
    pixels, ids, labels = (tensor.to(florence.device, non_blocking=True) for tensor in (batch.pixels, ids, labels))
    optimizer.zero_grad()
    with autocast:
        loss = florence(input_ids=ids, pixel_values=normalize(pixels).contiguous(), labels=labels).loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(florence.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()


@torch.no_grad()
def read(florence: Any, processor: Any, images: Sequence[Image.Image]) -> Tensor:
    """The encoder's output, as `generate` computes it; apart, so that the token loop can be timed alone."""
    inputs = processor(text=["<OD>"] * len(images), images=list(images), return_tensors="pt").to(florence.device)
    embeds = florence.get_input_embeddings()(inputs["input_ids"])
    visual = florence.get_image_features(inputs["pixel_values"]).pooler_output
    embeds[:, : visual.shape[1]] = visual
    return florence.model.language_model.encoder(inputs_embeds=embeds)[0]


def generate(florence: Any, memory: Tensor, lengths: Sequence[int], beams: int = 1) -> Tensor:
    """Cached `generate`, in which each output ends at its given length."""
    eos, ends = florence.generation_config.eos_token_id, torch.tensor(lengths, device=memory.device)

    def end_on_time(ids: Tensor, scores: Tensor) -> Tensor:
        scores[:, eos] = torch.where(ends.repeat_interleave(beams) <= ids.shape[1], 1e4, -torch.inf)
        return scores

    return florence.generate(
        encoder_outputs=BaseModelOutput(memory),
        logits_processor=[end_on_time],
        max_new_tokens=max(lengths),
        num_beams=beams,
        bad_words_ids=None,
        use_cache=True,
    )


def parse(processor: Any, outputs: Tensor, images: Sequence[Image.Image]) -> list[Any]:
    texts = zip(processor.batch_decode(outputs), images, strict=True)
    return [processor.post_process_generation(text, task="<OD>", image_size=image.size) for text, image in texts]
