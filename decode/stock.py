"""Unmodified Florence-2 as a detector, so that this folder runs a checkpoint without model.py.

Its `generate` repeats that of model.py's `CrossVL`, operation for operation. The two are compared
whenever a checkpoint is saved. If they differ, the checkpoint is marked as a fork's.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from .grammar import Grammar, greedy_settings
from .loading import recorded_settings
from .pixels import normalize
from .vocabulary import Output, Vocabulary


class StockFlorence:
    def __init__(self, florence: Any, processor: Any, classes: Sequence[str] | None = None) -> None:
        settings = recorded_settings(florence)
        self.processor = processor
        self.vocabulary = Vocabulary(processor.tokenizer, classes or settings["classes"])
        self.prompt = torch.tensor(self.vocabulary.prompt)
        self.max_length: int = settings["max_length"]
        self.pool_bins: bool = settings["pool_bins"]
        self.florence = copy.copy(florence)  # shares the layers, but not the generation config
        self.florence.generation_config = greedy_settings(florence, self.max_length)

    def encode(self, pixels: Tensor) -> Tensor:
        """uint8 [B, H, W, 3] -> the encoder's output [B, S, d]."""
        florence = self.florence
        visual = florence.get_image_features(normalize(pixels).to(florence.dtype)).pooler_output
        prompt = florence.get_input_embeddings()(self.prompt.to(florence.device))
        embeds = torch.cat([visual, prompt.expand(len(pixels), -1, -1)], dim=1)
        return florence.model.language_model.encoder(inputs_embeds=embeds).last_hidden_state

    @torch.no_grad()
    def generate(self, batches: Iterable[Tensor]) -> list[Output]:
        grammar = Grammar(self.vocabulary, self.pool_bins)
        generated = self.florence.generate(
            encoder_outputs=BaseModelOutput(torch.cat(list(map(self.encode, batches)))),
            logits_processor=[grammar],
            max_new_tokens=self.max_length,
            return_dict_in_generate=True,
        )
        return grammar.outputs(generated)
