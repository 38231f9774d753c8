"""Constrained decoding, as a logits processor for transformers' `generate`.

It allows only known class names and whole boxes with ordered corners, and records what scores.py
needs of each token's distribution. The token loop also calls `allowed_columns` and `choose`, so
change the decoding rule in those two.
Shapes: R rows, V tokens that an output may hold, Q quantiles.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from . import stopping
from .scores import QUANTILES
from .vocabulary import BINS, DONE, END, START, X2, Y2, Output, Vocabulary

NOT_FINITE = "the model's output is not finite, as after divergence or an overflow in fp16"


def greedy_settings(florence: Any, max_length: int) -> Any:
    """Greedy decoding without Florence-2's ban on repeated trigrams, which would forbid boxes that
    share coordinates."""
    text = florence.config.text_config
    return transformers.GenerationConfig(
        decoder_start_token_id=text.decoder_start_token_id,
        bos_token_id=text.bos_token_id,
        eos_token_id=text.eos_token_id,
        pad_token_id=text.pad_token_id,
        max_new_tokens=max_length,
        num_beams=1,
        no_repeat_ngram_size=0,
    )


def allowed_columns(table: Tensor, state: Tensor, two_back: Tensor) -> Tensor:
    """Which tokens may come next [R, V]. x2 may not be less than x1, nor y2 than y1, which is the
    column that was written two steps ago, `two_back` [R]."""
    lowest = torch.where((state == X2) | (state == Y2), two_back, 0)
    columns = torch.arange(table.shape[1], device=table.device)
    return (table[state] >= 0) & (columns >= lowest[:, None])


def choose(logits: Tensor, allowed: Tensor, pool_bins: bool) -> tuple[Tensor, Tensor, Tensor]:
    """[R, V] -> the next column [R], the summed probability of all location tokens [R], and the
    quantiles of the distribution over those [R, Q]."""
    probabilities = logits.masked_fill(~allowed, -torch.inf).softmax(1)
    best, column = probabilities.max(1)
    cumulative = probabilities[:, :BINS].cumsum(1)
    any_bin = cumulative[:, -1]
    levels = (torch.arange(QUANTILES, device=logits.device) + 0.5) / QUANTILES
    quantiles = torch.searchsorted(cumulative, any_bin[:, None] * levels, out_int32=True)
    if pool_bins:  # write a coordinate if the bins' summed probability is the highest
        column = torch.where(any_bin >= best, densest_bin(quantiles), column)
    return column, any_bin, quantiles


def densest_bin(quantiles: Tensor) -> Tensor:
    """[R, Q] -> the middle of the narrowest range that holds half of each distribution. The argmax
    of a flat distribution is often the image's edge, where clipped boxes pile up."""
    half = QUANTILES // 2
    first = (quantiles[:, half:] - quantiles[:, :half]).argmin(1, keepdim=True)
    return quantiles.gather(1, first + half // 2)[:, 0].long()


class Grammar:
    """Make one for each call of `generate`, and pass the result to `outputs`."""

    def __init__(self, vocabulary: Vocabulary, pool_bins: bool = False) -> None:
        self.vocabulary = vocabulary
        self.pool_bins = pool_bins
        self.states: dict[tuple[int, ...], int] = {}  # by tokens so far, since beams change rows
        self.chances: dict[int, Any] = defaultdict(list)  # for each row, one a step
        self.quantiles: dict[int, Any] = defaultdict(list)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        vocabulary, device = self.vocabulary, scores.device
        rows = [tuple(row) for row in input_ids.tolist()]
        self.states = {row: self.state_after(row) for row in rows}
        state = torch.tensor([self.states[row] for row in rows], device=device)
        two_back = input_ids[:, -2:][:, 0] - vocabulary.first_bin

        ids = vocabulary.ids.to(device)
        logits = scores[:, ids]
        allowed = allowed_columns(vocabulary.table.to(device), state, two_back)
        if self.pool_bins and input_ids.shape[1] > 1:
            allowed &= ~self.forbidden_columns(state, rows)
        column, chances, quantiles = choose(logits, allowed, self.pool_bins)
        if logits.isnan().any():
            raise FloatingPointError(NOT_FINITE)
        for row, chance in enumerate(chances.cpu().numpy()):
            self.chances[row].append(chance)
        for row, its_quantiles in enumerate(quantiles.cpu().numpy()):
            self.quantiles[row].append(its_quantiles)

        if self.pool_bins:
            allowed = F.one_hot(column, len(ids)).bool()
        constrained = torch.full_like(scores, -torch.inf)
        constrained[:, ids] = logits.masked_fill(~allowed, -torch.inf)
        return constrained

    def forbidden_columns(self, state: Tensor, rows: list[tuple[int, ...]]) -> Tensor:
        column_of = self.vocabulary.column_of
        columns = state.new_tensor(
            [[column_of.get(token, END) for token in row[1:]] for row in rows]
        )
        chances = torch.tensor(np.array(list(self.chances.values())), device=state.device)
        written = torch.full_like(state, columns.shape[1])
        return stopping.forbidden_columns(state, columns, chances, written, len(column_of))

    def state_after(self, tokens: tuple[int, ...]) -> int:
        if not self.states:
            return START
        column = self.vocabulary.column_of.get(tokens[-1], END)  # a finished row gets padding
        state = int(self.vocabulary.table[self.states[tokens[:-1]], column])
        return DONE if state < 0 else state  # a spare beam may take a forbidden token

    def outputs(self, generated: Any) -> list[Output]:
        """Each image's tokens, with the recorded statistics of their distributions."""
        outputs = []
        for image, tokens in enumerate(generated.sequences[:, 1:].tolist()):
            if self.vocabulary.eos in tokens:
                tokens = tokens[: tokens.index(self.vocabulary.eos) + 1]
            rows = [image] * len(tokens)  # the row that wrote each token
            if "beam_indices" in generated:
                rows = generated.beam_indices[image, : len(tokens)].tolist()
            chances = [self.chances[row][step] for step, row in enumerate(rows)]
            quantiles = [self.quantiles[row][step] for step, row in enumerate(rows)]
            outputs.append(Output(tokens, np.array(chances), np.array(quantiles)))
        return outputs
