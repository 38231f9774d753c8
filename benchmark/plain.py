"""The other side of bench.py: plain transformers, used well."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from benchmark.workload import Case, Setup, Work, timed
from decode.pixels import normalize
from decode.vocabulary import Vocabulary
from model import Batch
from runtime.parallel import autocast


def training(
    case: Case, setup: Setup, florence: Any, processor: Any, batch: Batch, compile: bool = False
) -> Callable[[], object]:
    """An optimizer step. Targets are padded to the longest or, as in the paper, to 1,024."""
    device = florence.device
    cast = autocast(device, setup.precision)
    optimizer = torch.optim.AdamW(florence.train().parameters(), 1e-6, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=cast.fast_dtype == torch.float16)
    if case.checkpointing:
        with warnings.catch_warnings(action="ignore"):  # its newer name is not in older releases
            florence.gradient_checkpointing_enable()
    net = torch.compile(florence, dynamic=False) if compile else florence

    image_tokens = [florence.config.image_token_id] * processor.num_image_tokens
    prompt = image_tokens + Vocabulary(processor.tokenizer, None).prompt
    ids = torch.tensor([prompt] * len(batch.lengths), device=device)
    labels = batch.targets.masked_fill(~batch.mask, -100).to(device)
    if case.paper:
        labels = F.pad(labels, (0, 1024 - labels.shape[1]), value=-100)

    def step() -> None:
        optimizer.zero_grad()
        for _ in range(case.accumulation):
            images = normalize(batch.pixels.to(device, non_blocking=True)).contiguous()
            with cast:
                loss = net(input_ids=ids, pixel_values=images, labels=labels).loss
            scaler.scale(loss / case.accumulation).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(florence.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step


@torch.no_grad()
def read(florence: Any, processor: Any, images: Sequence[Image.Image]) -> Tensor:
    """The encoder's output, as `generate` computes it; apart, to time the token loop alone."""
    inputs = processor(text=["<OD>"] * len(images), images=list(images), return_tensors="pt")
    inputs = inputs.to(florence.device)
    embeds = florence.get_input_embeddings()(inputs["input_ids"])
    visual = florence.get_image_features(inputs["pixel_values"]).pooler_output
    embeds[:, : visual.shape[1]] = visual
    return florence.model.language_model.encoder(inputs_embeds=embeds)[0]


def generate(florence: Any, memory: Tensor, lengths: Sequence[int], beams: int = 1) -> Tensor:
    """Cached `generate`, in which each output ends at its given length."""
    eos = florence.generation_config.eos_token_id
    ends = torch.tensor(lengths, device=memory.device)

    def end_on_time(ids: Tensor, scores: Tensor) -> Tensor:
        scores[:, eos] = torch.where(ends.repeat_interleave(beams) <= ids.shape[1], 1e4, -torch.inf)
        return scores

    return florence.generate(
        encoder_outputs=BaseModelOutput(memory),
        logits_processor=[end_on_time],
        max_new_tokens=max(lengths),
        num_beams=beams,
        use_cache=True,
    )


def detection(case: Case, setup: Setup, florence: Any, processor: Any) -> Work:
    """The whole batch greedily or, as the paper does, one image at a time with three beams."""
    beams = 3 if case.paper else 1

    def detect(images: list[Image.Image], lengths: list[int]) -> float:
        at_once = 1 if case.paper else len(images)
        loop_seconds = 0.0
        for start in range(0, len(images), at_once):
            part = slice(start, start + at_once)
            with autocast(florence.device, setup.precision):
                memory = read(florence, processor, images[part])
                loop = partial(generate, florence, memory, lengths[part], beams)
                seconds, outputs = timed(loop, florence.device)
            loop_seconds += seconds
            for text, image in zip(processor.batch_decode(outputs), images[part], strict=True):
                processor.post_process_generation(text, task="<OD>", image_size=image.size)
        return loop_seconds

    def work(images: list[Image.Image], targets: list[list[int]]) -> dict[str, float]:
        lengths = [len(target) for target in targets]
        seconds, loop_seconds = timed(partial(detect, images, lengths), florence.device)
        return {"seconds": seconds, "loop_seconds": loop_seconds}

    def work_at_best_batch(images: list[Image.Image], targets: list[list[int]]) -> dict[str, float]:
        """Time one batch of each size, with the job's mix of lengths, and scale up the best."""
        by_length = sorted(targets, key=len)
        tries = []
        for batches in (16, 8, 4, 2):
            sample = by_length[batches // 2 :: batches] or by_length
            with suppress(torch.OutOfMemoryError):
                times = work(images[: len(sample)], sample)
                scale = len(targets) / len(sample)
                times = {key: value * scale for key, value in times.items()}
                tries.append(times | {"batch": len(sample)})
        if not tries:
            raise MemoryError
        return min(tries, key=lambda times: times["seconds"])

    return work_at_best_batch if case.best_batch else work
