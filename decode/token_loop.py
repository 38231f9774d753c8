"""Greedy decoding that keeps to the grammar. Each row of the batch is at a position of its own, so
a row that finishes takes the next waiting image, and one crowded frame holds up no other.

A step reads and writes only buffers that never move. So fast/ can compile it with fixed shapes, and
replay it as a CUDA graph. Shapes: R rows, S encoder tokens, d features, V columns of the grammar.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cached_layer import CachedLayer, Projection
from .grammar import NOT_FINITE, allowed_columns, choose
from .scores import QUANTILES
from .vocabulary import DONE, START, Output, Vocabulary

# Not cuDNN's, which makes a new plan for every sequence length.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
STEPS_BETWEEN_LOOKS = 16  # for finished rows, since on a GPU each look waits
BYTES_ON_A_CPU = 2 * 10**9  # for the rows' keys and values
MOST_ROWS = 128  # by then a step is bound by reading its cache, and more rows gain little


def rows_that_fit(florence: Any, tokens: int, dtype: torch.dtype) -> int:
    """As many as have room for `tokens` keys and values: on a GPU, a quarter of its memory."""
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

        # Each row's progress. A row with no image, or a finished one, writes past its output's end.
        self.state = nn.Buffer(self.ids.new_full([self.rows], DONE))  # in the grammar
        self.token = nn.Buffer(self.ids.new_zeros(self.rows))  # the last one
        self.written = nn.Buffer(self.ids.new_zeros(self.rows))  # how many tokens
        self.columns = nn.Buffer(self.ids.new_zeros(self.rows, self.max_length + 1))
        self.chances = nn.Buffer(torch.zeros_like(self.columns, dtype=torch.float32))
        self.quantiles = nn.Buffer(self.ids.new_zeros(*self.columns.shape, QUANTILES).int())

        self.image_in: dict[int, int] = {}  # each busy row's image, by number
        self.longest = 0  # the most tokens in a busy row, at the last look
        self.pool_bins = False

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

    def outputs(self, memory: Tensor, advance: Callable[["TokenLoop"], None]) -> list[Output]:
        """The encoder's output for any number of images -> their outputs."""
        waiting = enumerate(memory)
        finished: dict[int, Output] = {}
        with self.own_precision(), sdpa_kernel(ATTENTION_KERNELS):
            while len(finished) < len(memory):
                free = [row for row in range(self.rows) if row not in self.image_in]
                arrivals = dict(islice(waiting, len(free)))
                if arrivals:
                    self.start(free[: len(arrivals)], arrivals)
                advance(self)
                finished.update(self.collect())
        return [finished[image] for image in range(len(memory))]

    def logits_of(self, memory: Tensor, tokens: list[int]) -> Tensor:
        """[tokens, V], if the image of `memory` [1, S, d] is made to write them, with -inf where
        the grammar forbids. No row may be busy."""
        logits = []
        state, columns = START, [0, 0]
        with self.own_precision(), sdpa_kernel(ATTENTION_KERNELS):
            for layer in self.layers:
                layer.start(self.ids.new_zeros(1), memory)
            for position, previous in enumerate([self.start_token, *tokens[:-1]]):
                self.token[0] = previous
                self.written[0] = position
                where = self.ids.new_tensor([[state], [columns[-2]]])
                allowed = allowed_columns(self.table, *where)
                logits.append(self.step(1, position + 1).masked_fill(~allowed, -torch.inf))
                columns.append(self.vocabulary.column_of[tokens[position]])
                state = int(self.table[state, columns[-1]])
        return torch.cat(logits)

    def own_precision(self) -> torch.autocast:
        """The weights are cast already, and autocast would only add work."""
        return torch.autocast(self.ids.device.type, enabled=False)

    def start(self, free: list[int], memories: dict[int, Tensor]) -> None:
        self.image_in.update(zip(free, memories, strict=True))
        rows = torch.tensor(free).to(self.ids.device, non_blocking=True)
        memory = torch.stack(list(memories.values()))
        for layer in self.layers:
            layer.start(rows, memory)
        self.state.index_fill_(0, rows, START)
        self.token.index_fill_(0, rows, self.start_token)
        self.written.index_fill_(0, rows, 0)

    def advance(self) -> None:
        """Take a few steps, on the busy rows and their written tokens alone."""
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
