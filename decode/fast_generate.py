"""The token loop, with the arguments and the result of transformers' `generate`."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from .fast_path import Disagreement, FastPath, check_result, note, noted, one_line
from .grammar import Grammar, greedy_settings
from .token_loop import TokenLoop

OPTIONS = {"return_dict_in_generate": True}
NO_GRAPHS_NOTE = "decoding goes on without CUDA graphs and flash attention"


def check_arguments(florence: Any, logits_processor: list[Any], options: dict[str, Any]) -> None:
    """The token loop decodes greedily under the grammar, in eval mode, and does nothing else."""
    if [type(processor) for processor in logits_processor] != [Grammar]:
        raise Disagreement("generate has logits processors other than the grammar")
    asked = florence.generation_config.to_dict() | options
    greedy = greedy_settings(florence, asked["max_new_tokens"]).to_dict() | OPTIONS
    for name, value in asked.items():
        if name not in greedy or value != greedy[name]:
            raise Disagreement(f"generate's {name} is not that of greedy decoding")
    if any(module.training for module in florence.model.language_model.decoder.modules()):
        raise Disagreement("the decoder is in training mode")


class FastGenerate:
    """It keeps a copy of the weights, so make a new one whenever they may have changed."""

    def __init__(
        self, path: FastPath, rows: int, dtype: torch.dtype, token_loop: Callable[..., TokenLoop]
    ) -> None:
        self.path = path
        self.rows = rows
        self.dtype = dtype
        self.token_loop = token_loop
        self.loop: TokenLoop | None = None

    def __call__(
        self,
        plain: Callable[..., Any],
        *,
        encoder_outputs: Any,
        logits_processor: list[Any],
        max_new_tokens: int,
        **options: Any,
    ) -> Any:
        florence, memory = self.path.florence, encoder_outputs[0]
        check_arguments(florence, logits_processor, options)
        (grammar,) = logits_processor
        shape = self.rows, memory.shape[1], max_new_tokens
        vocabulary = grammar.vocabulary
        if self.loop is None or self.loop.shape != shape or self.loop.vocabulary is not vocabulary:
            self.loop = self.token_loop(florence, vocabulary, shape, self.dtype)
        if NO_GRAPHS_NOTE in noted:
            self.loop.drop_graphs_and_flash()
        if "generate" not in self.path.checked:
            self.check(plain, self.loop, memory[:1])
            self.path.checked.add("generate")
        self.loop.pool_bins = grammar.pool_bins

        sequences = []
        for row, output in enumerate(self.loop.outputs(memory)):
            grammar.chances[row] = output.chances
            grammar.quantiles[row] = output.quantiles
            sequences.append(torch.tensor([self.loop.start_token, *output.tokens]))
        padding = florence.generation_config.pad_token_id
        padded: Any = pad_sequence(sequences, batch_first=True, padding_value=padding)
        return transformers.generation.GenerateEncoderDecoderOutput(padded.to(memory.device))

    def check(self, plain: Callable[..., Any], loop: TokenLoop, memory: Tensor) -> None:
        try:
            self.check_logits(plain, loop, memory)
        except (Disagreement, RuntimeError) as cause:
            if loop.recorder is None or isinstance(cause, torch.OutOfMemoryError):
                raise
            loop.drop_graphs_and_flash()
            self.check_logits(plain, loop, memory)  # if this fails too, the whole fast path is off
            note(NO_GRAPHS_NOTE, one_line(cause))

    def check_logits(self, plain: Callable[..., Any], loop: TokenLoop, memory: Tensor) -> None:
        """Force the token loop and `generate` to write the same box, and compare their logits."""
        vocabulary = loop.vocabulary
        tokens = vocabulary.example()[: loop.max_length]

        def plain_logits() -> Tensor:
            steps = []

            def force_next_token(_input_ids: Tensor, scores: Tensor) -> Tensor:
                steps.append(scores[0, loop.ids])
                forced = torch.full_like(scores, -torch.inf)
                forced[:, tokens[len(steps) - 1]] = 0
                return forced

            encoded: Any = memory.to(self.path.florence.dtype)
            plain(
                encoder_outputs=BaseModelOutput(encoded),
                logits_processor=[Grammar(vocabulary), force_next_token],
                max_new_tokens=len(tokens),
            )
            return torch.stack(steps).nan_to_num(neginf=0).to(encoded.dtype)

        ours = loop.logits_of(memory, tokens).nan_to_num(neginf=0)
        check_result("the logits", ours, plain_logits)
