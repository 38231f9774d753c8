"""The whole network: Florence-2 as a detector, with CPA beside it in training.

    loss = detection + 0.1 * align + 0.01 * entropy

`detection` is the cross-entropy of the target's tokens. The other two are CPA's, from cpa.py, and
the weights are `Config.loss_weights`. Training, validation, evaluate.py and detect.py all run
`CrossVL`, so an edit to it takes effect in each. In Python, `evaluate.load_detector` runs it.
Shapes: B images, N image tokens, S encoder tokens, L tokens in the longest target, T target tokens
in all, d features.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

import decode
import demo
from config import BoxOrder, Config
from cpa import CPA, SinglePath
from readers.augment import change_pixels
from readers.frames import Dataset, box_areas
from runtime import checkpoints, pretrained
from runtime.parallel import send


class CrossVL(nn.Module):
    def __init__(self, florence: Any, processor: Any, config: Config) -> None:
        """Every layer and hook belongs here, since `load` builds the network with this too."""
        super().__init__()
        self.florence = florence  # transformers' Florence2ForConditionalGeneration
        self.processor = processor
        self.config = config  # the flags of the run that trains it, or that trained it
        width = florence.config.text_config.d_model

        recorded = decode.recorded_settings(florence)
        self.vocabulary = decode.Vocabulary(processor.tokenizer, recorded["classes"])
        self.prompt = nn.Buffer(torch.tensor(self.vocabulary.prompt), persistent=False)
        self.max_length: int = recorded["max_length"]
        self.pool_bins: bool = recorded["pool_bins"]
        florence.generation_config = decode.greedy_settings(florence, self.max_length)

        self.cpa: Any = None
        if config.uses_cpa:  # last, so that every method of one seed starts from the same weights
            self.cpa = SinglePath(width) if config.single_path else CPA(width)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """RGB from 0 to 255 [B, H, W, 3] -> the paper's V, which is the image's tokens [B, N, d],
        and the encoder's output [B, S, d], which is all that the decoder sees of the image."""
        visual = self.florence.get_image_features(decode.normalize(pixels)).pooler_output
        prompt = self.florence.get_input_embeddings()(self.prompt).expand(len(pixels), -1, -1)
        encoder = self.florence.model.language_model.encoder
        memory = encoder(inputs_embeds=torch.cat([visual, prompt], dim=1)).last_hidden_state
        return visual, memory

    def forward(self, batch: "Batch") -> dict[str, Tensor]:
        """`detection`, the loss of each token [T], and CPA's outputs for each image. To add a loss,
        return its weighted value for each image [B] under a name that ends in `_loss`."""
        visual, memory = self.encode(batch.pixels)

        # Teacher forcing: the decoder reads each target one token late, behind the start token.
        start = self.florence.config.text_config.decoder_start_token_id
        text = self.florence.model.language_model.decoder(
            input_ids=F.pad(batch.targets[:, :-1], (1, 0), value=start),
            attention_mask=batch.mask,
            encoder_hidden_states=memory,
            use_cache=False,
        ).last_hidden_state  # the paper's T, [B, L, d]

        out = {"detection": self.token_losses(batch.unpad(text), batch.unpad(batch.targets))}
        if self.cpa is not None:  # last, so that its dropout does not shift Florence-2's
            out |= self.cpa(visual, text, batch.mask)
        return out

    def token_losses(self, text: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of each token, over the whole vocabulary: [T, d], [T] -> [T]."""
        return F.cross_entropy(self.florence.lm_head(text).float(), targets, reduction="none")

    @torch.no_grad()
    def generate(self, batches: Iterable[Tensor]) -> list[decode.Output]:
        """Batches of pixels, which can be iterated once -> an `Output` for each image: its tokens,
        and the distributions that give its boxes their scores. The boxes themselves then go
        through `postprocess`, in evaluate.py."""
        memory: Any = torch.cat([self.encode(pixels)[1] for pixels in batches])

        # Decoding is greedy, unless you add `num_beams` or the like. The grammar allows only class
        # names and whole boxes, and records the distributions, so your own processors go before it.
        grammar = decode.Grammar(self.vocabulary, self.pool_bins)
        generated = self.florence.generate(
            encoder_outputs=BaseModelOutput(memory),
            logits_processor=[grammar],
            max_new_tokens=self.max_length,
            return_dict_in_generate=True,
        )
        return grammar.outputs(generated)

    def save(self, folder: Path) -> None:
        """A transformers folder, with the weights of CPA and of any other layer beside it."""
        with checkpoints.writing(folder, self) as scratch:
            self.florence.save_pretrained(scratch, state_dict=pretrained.merge_lora(self.florence))
            self.processor.save_pretrained(scratch)
            checkpoints.save_other_weights(self, scratch)

    @classmethod
    def load(cls, name: str | Path, device: str | torch.device = "cpu") -> "CrossVL":
        """From a checkpoint, a run's folder or a hub name, in eval mode."""
        florence, processor = decode.load_florence(str(name))
        saved = checkpoints.Saved(name, florence)
        net = cls(florence, processor, Config.of_checkpoint(saved.settings))
        saved.restore(net.eval())
        return net.to(device)


def make_model(config: Config, dataset: Dataset) -> CrossVL:
    """The network at the start of training: its first weights, and which of them are trained."""
    torch.manual_seed(config.seed)
    if config.model == "tiny":
        florence, processor = demo.make_tiny(dataset.classes, config.image_size)
    else:
        florence, processor = decode.load_florence(config.model)
    saved = checkpoints.Saved(config.model, florence)
    pretrained.fit_processor(florence, processor, config.image_size, config.max_length)
    florence.config.crossvl = config.for_checkpoint(dataset, decode.recorded_settings(florence))
    florence.requires_grad_(not config.lora)

    with torch.random.fork_rng(devices=[]):  # so that LoRA starts alike with CPA and without
        net = CrossVL(florence, processor, config)
    saved.start_training(net)
    if config.lora:
        pretrained.add_lora(florence, config.lora, config.lora_alpha)
    if config.freeze == "vision":
        florence.model.vision_tower.requires_grad_(False)
    return net.train()


# Targets and losses.


def to_bins(boxes: np.ndarray, size: tuple[float, float]) -> np.ndarray:
    """xyxy boxes [n, 4] on an image of `size` (width, height) -> bins from 0 to 999."""
    return np.floor(boxes * decode.BINS / np.tile(size, 2)).clip(0, decode.BINS - 1).astype(int)


def to_tokens(
    boxes: np.ndarray,
    labels: np.ndarray,
    size: tuple[float, float],
    vocabulary: decode.Vocabulary,
    max_length: int,
    order: BoxOrder = "large-first",
) -> tuple[list[int], int]:
    """An image's target, and how many of its boxes did not fit, which are the smallest.

    A target reads as the pretrained model writes: `<s> bus box car box box </s>`, with classes
    in alphabetical order, each name once, and large boxes first. A box is four location tokens.
    """
    locations = (to_bins(boxes, size) + vocabulary.first_bin).tolist()
    largest_first = np.argsort(-box_areas(boxes), kind="stable").tolist()
    boxes_of_class: dict[int, list[list[int]]] = {}
    room = max_length - 2  # less <s> and </s>
    left_out = len(boxes)
    for box in largest_first:
        label = int(labels[box])
        room -= 4 if label in boxes_of_class else 4 + len(vocabulary.names[label])
        if room < 0:
            break
        boxes_of_class.setdefault(label, []).append(locations[box])
        left_out -= 1

    target = [vocabulary.bos]
    for label, its_boxes in sorted(boxes_of_class.items()):
        if order == "left-first":  # the demo's, which a model with no pretraining learns sooner
            its_boxes.sort()
        target += vocabulary.names[label]
        for location in its_boxes:
            target += location
    target.append(vocabulary.eos)
    return target, left_out


@dataclass
class Batch:
    pixels: Tensor  # [B, H, W, 3]
    targets: Tensor  # [B, L], padded on the right
    mask: Tensor  # [B, L], true on real tokens
    lengths: list[int]
    views: Sequence[str] = ()  # of each image: ground, aerial or main
    partners: Sequence[int] = ()  # where each image's partner is in this batch, or -1
    changes: Tensor | None = None  # [B, 4]: flips and zooms, which `to` applies on the device

    @classmethod
    def of(cls, pixels: Tensor, targets: Sequence[Sequence[int] | np.ndarray]) -> "Batch":
        lengths = [len(target) for target in targets]
        rows = [torch.tensor(target, dtype=torch.long) for target in targets]
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return cls(pixels, pad_sequence(rows, batch_first=True), mask, lengths)

    def to(self, device: torch.device) -> "Batch":
        pixels = send(self.pixels, device)
        if self.changes is not None:
            pixels = change_pixels(pixels, send(self.changes, device))
        targets, mask = send(self.targets, device), send(self.mask, device)
        return replace(self, pixels=pixels, targets=targets, mask=mask, changes=None)

    def unpad(self, values: Tensor) -> Tensor:
        """[B, L, ...] -> [T, ...]. Indexing by the mask would wait for the GPU."""
        return torch.cat([row[:length] for row, length in zip(values, self.lengths, strict=True)])


def weighted_loss(
    out: dict[str, Tensor], loss_weights: dict[str, float], step_tokens: int, step_images: int
) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the optimizer step's loss, and of each of its terms.

    Each term is a mean over the whole step: over its tokens for `detection`, and over its images
    for the others. So how a step is split into micro-batches and processes changes nothing.
    """
    already_weighted = [name for name in out if name.endswith("_loss")]
    loss_weights = dict.fromkeys(already_weighted, 1.0) | loss_weights
    terms = {}
    for name in loss_weights:
        if name in out:
            count = step_tokens if name == "detection" else step_images
            terms[name] = out[name].sum() / count
    loss = torch.stack([loss_weights[name] * term for name, term in terms.items()]).sum()
    return loss, terms
