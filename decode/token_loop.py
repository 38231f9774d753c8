"""Greedy decoding that keeps to the grammar. Each row of the batch is at a position of its own, so
a row that finishes takes the next waiting image, and one crowded frame holds up no other.

A step reads and writes only buffers that never move. So it can be compiled with fixed shapes, and
replayed as a CUDA graph. Shapes: R rows, S encoder tokens, d features, V columns of the grammar.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import compiling
from .cached_layer import CachedLayer, Projection
from .scores import QUANTILES
from .vocabulary import BINS, DONE, START, X2, Y2, Output

# Not cuDNN's, which makes a new plan for every sequence length.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
STEPS_BETWEEN_LOOKS = 16  # for finished rows, since on a GPU each look waits
CACHE_LENGTHS = (256, 1024)  # a compiled step reads the first that is enough, or else all of it
NOT_FINITE = "the model's output is not finite: its weights have diverged, or fp16 overflowed"


def densest_bin(quantiles: Tensor) -> Tensor:
    """[R, Q] -> the middle of the narrowest range that holds half of each distribution. In an
    unsure one, the likeliest single bin is often the image's edge, where cut boxes pile up."""
    half = QUANTILES // 2
    first = (quantiles[:, half:] - quantiles[:, :half]).argmin(1, keepdim=True)
    return quantiles.gather(1, first + half // 2)[:, 0].long()


class TokenLoop(nn.Module):
    def __init__(
        self,
        florence: Any,
        grammar: tuple[Tensor, Tensor],
        shape: tuple[int, int, int],  # R, S, and the most tokens in an output
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.rows, sources, self.max_length = shape
        self.decoder = florence.model.language_model.decoder
        self.start_token = florence.config.text_config.decoder_start_token_id
        self.ids, self.table = map(nn.Buffer, grammar)
        self.layers: Any = nn.ModuleList()
        for layer in self.decoder.layers:
            self.layers.append(CachedLayer(layer, self.rows, sources, self.max_length, dtype))
        weight = florence.lm_head.weight[self.ids]  # only the tokens that can come out
        self.head = Projection(weight, weight.new_zeros(len(weight)), dtype)

        # Each row's progress. A row with no image, or a finished one, writes past its output's end.
        self.state = nn.Buffer(self.ids.new_full([self.rows], DONE))  # in the grammar
        self.token = nn.Buffer(self.ids.new_zeros(self.rows))  # the last one
        self.written = nn.Buffer(self.ids.new_zeros(self.rows))  # how many tokens
        self.columns = nn.Buffer(self.ids.new_zeros(self.rows, self.max_length + 1))
        self.chances = nn.Buffer(torch.zeros_like(self.columns, dtype=torch.float32))
        self.quantiles = nn.Buffer(self.ids.new_zeros(*self.columns.shape, QUANTILES).int())
        self.levels = nn.Buffer((torch.arange(QUANTILES, device=weight.device) + 0.5) / QUANTILES)

        self.image_in: dict[int, int] = {}  # each busy row's image, by number
        self.longest = 0  # the most tokens in a busy row, at the last look
        self.compiled = False
        self.pool_bins = False  # let the bins vote together: against a word, and on where

    def step(self, count: int, length: int) -> Tensor:
        """One more token in each of the first `count` rows, none of which has passed `length`.
        Returns the logits [count, V]."""
        rows = torch.arange(count, device=self.ids.device)
        state, written = self.state[rows], self.written[rows]
        position = written.clamp(max=self.max_length - 1)
        seen = torch.arange(length, device=rows.device) <= position[:, None]

        positions = self.decoder.embed_positions
        x = self.decoder.embed_tokens(self.token[rows])
        x = self.decoder.layernorm_embedding(x + positions.weight[position + positions.offset])
        for layer in self.layers:
            x = layer(x, rows, position, seen[:, None, None])
        logits = self.head(x).float()
        allowed = self.allowed(rows, state, written)
        probabilities = logits.masked_fill(~allowed, -torch.inf).softmax(1)
        best, column = probabilities.max(1)

        # What scores.py needs: the chance of any bin at all, and how that is spread over the bins.
        cumulative = probabilities[:, :BINS].cumsum(1)
        any_bin = cumulative[:, -1]
        self.chances[rows, written] = any_bin
        levels = any_bin[:, None] * self.levels
        quantiles = torch.searchsorted(cumulative, levels, out_int32=True)
        self.quantiles[rows, written] = quantiles

        if self.pool_bins:
            column = torch.where(any_bin >= best, densest_bin(quantiles), column)
        self.columns[rows, written] = column
        self.token[rows] = self.ids[column]
        self.written[rows] = written + (state != DONE)
        is_last = written + 1 >= self.max_length
        self.state[rows] = torch.where(is_last, DONE, self.table[state, column].long())
        return logits

    def allowed(self, rows: Tensor, state: Tensor, written: Tensor) -> Tensor:
        """Which columns may come next [R, V]. A box's far corner may not lie before its near one,
        which is two tokens back."""
        two_back = self.columns[rows, (written - 2).clamp(min=0)]
        lowest = torch.where((state == X2) | (state == Y2), two_back, 0)
        columns = torch.arange(len(self.ids), device=rows.device)
        return (self.table[state] >= 0) & (columns >= lowest[:, None])

    @torch.no_grad()
    def outputs(self, memories: Iterator[Tensor], compile: bool) -> Iterator[tuple[int, Output]]:
        """Each image's encoder output [S, d] -> its number and its output, as they finish."""
        waiting = enumerate(memories)
        finished: list[tuple[int, Output]] = []
        while True:
            free = [row for row in range(self.rows) if row not in self.image_in]
            arrivals = dict(islice(waiting, len(free)))
            if arrivals:
                self.start(free[: len(arrivals)], arrivals)
            if self.image_in:
                self.advance()
            if compile and compiling.usable() and not self.compiled:
                self.compiled = compiling.works("detection", self.check_compiled_steps)
            yield from finished  # the caller works on these while the GPU takes those steps
            if not self.image_in:
                return
            finished = self.collect()

    def start(self, free: list[int], memories: dict[int, Tensor]) -> None:
        self.image_in.update(zip(free, memories, strict=True))
        rows = torch.tensor(free).to(self.ids.device, non_blocking=True)
        memory = torch.stack(list(memories.values()))
        for layer in self.layers:
            layer.start(rows, memory)
        self.state.index_fill_(0, rows, START)
        self.token.index_fill_(0, rows, self.start_token)
        self.written.index_fill_(0, rows, 0)

    @sdpa_kernel(ATTENTION_KERNELS)
    def advance(self) -> None:
        if self.compiled:
            needed = min(self.longest + STEPS_BETWEEN_LOOKS, self.max_length)
            length = min(length for length in self.cache_lengths() if length >= needed)
            for _ in range(STEPS_BETWEEN_LOOKS):
                self.compiled_step(length)
        else:  # with no compiler, shapes may change, so it takes the busy rows and tokens alone
            self.close_gaps()
            for ahead in range(1 if self.ids.is_cpu else STEPS_BETWEEN_LOOKS):
                self.step(len(self.image_in), min(self.longest + ahead + 1, self.max_length))

    def collect(self) -> list[tuple[int, Output]]:
        """Free the rows that have finished. This waits for the GPU."""
        states, written = self.state.tolist(), self.written.tolist()
        done = [row for row in self.image_in if states[row] == DONE]
        finished = []
        if done:
            written_part = done, slice(max(written[row] for row in done))
            tokens = self.ids[self.columns[written_part]].tolist()
            chances = self.chances[written_part].cpu().numpy()
            quantiles = self.quantiles[written_part].cpu().numpy()
            for index, row in enumerate(done):
                its = index, slice(written[row])
                if np.isnan(chances[its]).any():
                    raise FloatingPointError(NOT_FINITE)
                output = Output(tokens[index][: written[row]], chances[its], quantiles[its])
                finished.append((self.image_in.pop(row), output))
        self.longest = max((written[row] for row in self.image_in), default=0)
        return finished

    def close_gaps(self) -> None:
        """Once no image waits, move the last busy rows into the free ones before them."""
        for row in range(len(self.image_in)):
            if row not in self.image_in:
                last = max(self.image_in)
                self.image_in[row] = self.image_in.pop(last)
                for buffer in (self.state, self.token, self.written):
                    buffer[row] = buffer[last]
                for buffer in (self.columns, self.chances, self.quantiles):
                    buffer[row, : self.longest] = buffer[last, : self.longest]
                self.state[last] = DONE
                for layer in self.layers:
                    layer.move_row(last, row, self.longest)

    def cache_lengths(self) -> list[int]:
        return [length for length in CACHE_LENGTHS if length < self.max_length] + [self.max_length]

    def compiled_step(self, length: int) -> Tensor:
        step = compiling.compiled(type(self).step, cuda_graphs=self.ids.is_cuda)
        return step(self, self.rows, length)

    @sdpa_kernel(ATTENTION_KERNELS)
    def check_compiled_steps(self) -> None:
        """Take the next step both ways, for each length, and put the rows back as they were."""
        progress = self.state, self.token, self.written
        before = torch.stack(progress)

        def rewind() -> Tensor:
            after = torch.stack(progress)
            for buffer, old in zip(progress, before, strict=True):
                buffer.copy_(old)
            return after

        try:
            for length in self.cache_lengths():
                for _ in range(3):  # a CUDA graph is warmed up, then recorded, then replayed
                    rewind()
                    logits = self.compiled_step(length).clone()
                state, token, written = rewind()
                chances = self.chances.clone()
                compiling.check_close(logits, self.step(self.rows, length), self.head.weight.dtype)
                # Rounding may tip a few rows to another token.
                alike = (token == self.token) & (state == self.state)
                advances = torch.equal(written, self.written) and 2 * alike.sum() >= self.rows
                if not advances or not torch.allclose(chances, self.chances, atol=0.1):
                    raise compiling.Disagreement("its rows advance otherwise than the eager ones")
        finally:
            rewind()
