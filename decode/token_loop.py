"""Greedy decoding under the grammar, with continuous batching. Each row has its own position, so a
finished row takes the next image, and a crowded frame does not hold up the others.

A step reads and writes only buffers at fixed addresses, so a GPU replays it as a CUDA graph.
Shapes: R rows, S encoder tokens, d features, V columns of the grammar.
"""

import math
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cached_layer import CachedLayer, Projection
from .cuda import Recorder
from .fast_path import Disagreement
from .grammar import NOT_FINITE, allowed_columns, choose
from .scores import QUANTILES
from .stopping import forbidden_columns
from .vocabulary import DONE, START, Output, Vocabulary

# Not cuDNN's, which makes a new plan for every sequence length.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
STEPS_BETWEEN_SYNCS = 16  # looking for finished rows makes the CPU wait for the GPU
ROW_MULTIPLE, LENGTH_MULTIPLE = 16, 256  # of a CUDA graph's shape, so that few are recorded
BYTES_ON_A_CPU = 2 * 10**9  # for the rows' keys and values
MOST_ROWS = 128  # by then a step is bound by reading its cache, and more rows gain little


def rows_that_fit(florence: Any, tokens: int, dtype: torch.dtype) -> int:
    """How many rows can cache `tokens` keys and values. A GPU spends a quarter of its memory."""
    room = BYTES_ON_A_CPU
    if florence.device.type == "cuda":
        room = torch.cuda.get_device_properties(florence.device).total_memory // 4
    text = florence.config.text_config
    values = 2 * text.decoder_layers * text.d_model * tokens
    return max(1, min(MOST_ROWS, room // (values * dtype.itemsize)))


class TokenLoop(nn.Module):
    def __init__(
        self,
        florence: Any,
        vocabulary: Vocabulary,
        shape: tuple[int, int, int],  # R, S, and the most tokens in an output
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.shape = shape
        self.rows, sources, self.max_length = shape
        self.decoder = florence.model.language_model.decoder
        self.start_token = florence.config.text_config.decoder_start_token_id
        self.ids = nn.Buffer(vocabulary.ids.to(florence.device))
        self.table = nn.Buffer(vocabulary.table.to(florence.device))
        self.layers: Any = nn.ModuleList()
        for layer in self.decoder.layers:
            self.layers.append(CachedLayer(layer, self.rows, sources, self.max_length, dtype))
        weight = florence.lm_head.weight[self.ids]  # only the tokens that can come out
        self.head = Projection(weight, weight.new_zeros(len(weight)), dtype)

        # Each row's progress. An idle or finished row writes to a spare slot after its output.
        self.state = nn.Buffer(self.ids.new_full([self.rows], DONE))  # in the grammar
        self.token = nn.Buffer(self.ids.new_zeros(self.rows))  # the last one
        self.written = nn.Buffer(self.ids.new_zeros(self.rows))  # how many tokens
        self.columns = nn.Buffer(self.ids.new_zeros(self.rows, self.max_length + 1))
        self.chances = nn.Buffer(torch.zeros_like(self.columns, dtype=torch.float32))
        self.quantiles = nn.Buffer(self.ids.new_zeros(*self.columns.shape, QUANTILES).int())

        self.image_in: dict[int, int] = {}  # each busy row's image, by number
        self.longest = 0  # the most tokens in a busy row, at the last sync
        self.pool_bins = False
        self.recorder = Recorder(florence.device) if self.ids.is_cuda else None
        self.graphs: dict[tuple[int, int, bool], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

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
        if self.pool_bins:
            so_far = self.columns[:count, :length], self.chances[:count, :length]
            allowed &= ~forbidden_columns(state, *so_far, written.clamp(max=length), len(self.ids))
        column, chance, quantiles = choose(logits, allowed, self.pool_bins)
        self.chances[rows, written] = chance
        self.quantiles[rows, written] = quantiles
        self.columns[rows, written] = column
        self.token[rows] = self.ids[column]
        self.written[rows] = written + (state != DONE)
        is_last = written + 1 >= self.max_length
        self.state[rows] = torch.where(is_last, DONE, self.table[state, column].long())
        return logits

    def allowed(self, rows: Tensor, state: Tensor, written: Tensor) -> Tensor:
        two_back = self.columns[rows, (written - 2).clamp(min=0)]
        return allowed_columns(self.table, state, two_back)

    def outputs(self, memory: Tensor) -> list[Output]:
        """The encoder's output for any number of images -> their outputs."""
        waiting = enumerate(memory)
        finished: dict[int, Output] = {}
        with self.without_autocast(), sdpa_kernel(ATTENTION_KERNELS):
            while len(finished) < len(memory):
                free = [row for row in range(self.rows) if row not in self.image_in]
                arrivals = dict(islice(waiting, len(free)))
                if arrivals:
                    self.start(free[: len(arrivals)], arrivals)
                self.advance()
                finished.update(self.collect())
        return [finished[image] for image in range(len(memory))]

    def logits_of(self, memory: Tensor, tokens: list[int]) -> Tensor:
        """The logits [tokens, V] when the image `memory` [1, S, d] is forced to write `tokens`,
        with -inf where the grammar forbids a column. No row may be busy."""
        steps = []
        row, state = self.ids.new_zeros(1), START
        with self.without_autocast(), sdpa_kernel(ATTENTION_KERNELS):
            self.start([0], {0: memory[0]})
            for position, token in enumerate(tokens):
                where = self.state[row], self.written[row]
                allowed = self.allowed(row, *where)
                in_the_grammar = TokenLoop.allowed(self, row, *where)
                logits = self.take_step(1, position + 1)[:1]
                steps.append(logits.masked_fill(~in_the_grammar, -torch.inf))
                self.check_stored(position, logits, allowed)

                column = self.vocabulary.column_of[token]
                state = int(self.table[state, column])
                self.state[0], self.token[0], self.columns[0, position] = state, token, column
        self.state[0] = DONE
        self.image_in.clear()
        return torch.cat(steps)

    def check_stored(self, position: int, logits: Tensor, allowed: Tensor) -> None:
        """What row 0 stored must follow from its logits. Rounding may move a few quantiles."""
        column, chance, quantiles = choose(logits, allowed, self.pool_bins)
        agrees = (self.written[0] == position + 1) & (self.columns[0, position] == column)
        agrees &= torch.isclose(self.chances[0, position], chance, atol=1e-4)
        agrees &= (self.quantiles[0, position] == quantiles).float().mean() > 0.9
        if not agrees and chance.isfinite():
            raise Disagreement("the token loop stores tokens or scores that differ from its logits")

    def without_autocast(self) -> torch.autocast:
        """The weights are cast already, and autocast would only add work."""
        return torch.autocast(self.ids.device.type, enabled=False)

    def start(self, free: list[int], memories: dict[int, Tensor]) -> None:
        self.image_in.update(zip(free, memories, strict=True))
        rows = self.ids.new_tensor(free)
        memory = torch.stack(list(memories.values()))
        for layer in self.layers:
            layer.start(rows, memory)
        self.state.index_fill_(0, rows, START)
        self.token.index_fill_(0, rows, self.start_token)
        self.written.index_fill_(0, rows, 0)

    def advance(self) -> None:
        """Take a few steps, over only the busy rows and the part of the cache that they use."""
        self.close_gaps()
        for ahead in range(1 if self.ids.is_cpu else STEPS_BETWEEN_SYNCS):
            self.take_step(len(self.image_in), min(self.longest + ahead + 1, self.max_length))

    def take_step(self, count: int, length: int) -> Tensor:
        """Replay `step` as a CUDA graph if possible, since kernel launches dominate its time."""
        if self.recorder is None:
            return self.step(count, length)
        count = min(ROW_MULTIPLE * math.ceil(count / ROW_MULTIPLE), self.rows)
        length = min(LENGTH_MULTIPLE * math.ceil(length / LENGTH_MULTIPLE), self.max_length)
        key = count, length, self.pool_bins
        if key in self.graphs:
            graph, logits = self.graphs[key]
            graph.replay()
        else:
            logits = self.step(count, length)
            self.graphs[key] = self.recorder.record(partial(self.step, count, length))
        return logits

    def drop_graphs_and_flash(self) -> None:
        self.recorder = None
        for layer in self.layers:
            layer.has_flash_attention = False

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
        """When no image is waiting, move the last busy rows forward into the free ones."""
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
