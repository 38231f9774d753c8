"""The token loop, with the arguments and the result of transformers' `generate`."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from .fast_path import Disagreement, FastPath, check_result
from .grammar import Grammar, greedy_settings
from .token_loop import TokenLoop
from .vocabulary import BEGIN, FIRST_WORD

OPTIONS = {"bad_words_ids": None, "return_dict_in_generate": True}
CHECKED_COLUMNS = [BEGIN, FIRST_WORD, 100, 200, 300, 400, 500]  # an output's beginning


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
    """It keeps a copy of the weights, so it serves one job."""

    def __init__(
        self, path: FastPath, rows: int, dtype: torch.dtype, token_loop: Callable[..., TokenLoop]
    ) -> None:
        self.path = path
        self.rows = rows
        self.dtype = dtype
        self.token_loop = token_loop
        self.loop: TokenLoop | None = None
        self.advance: Callable[[TokenLoop], None] = TokenLoop.advance  # fast/ may compile it

    def __call__(
        self,
        _plain: Callable[..., Any],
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
        if self.loop is None or (self.loop.shape, self.loop.vocabulary) != (
            shape,
            grammar.vocabulary,
        ):
            self.loop = self.token_loop(florence, grammar.vocabulary, shape, self.dtype)
        self.loop.pool_bins = grammar.pool_bins
        if "generate" not in self.path.checked:
            self.check_logits(self.loop, memory[:1])
            self.path.checked.add("generate")

        sequences = []
        for row, output in enumerate(self.loop.outputs(memory, self.advance)):
            grammar.chances[row] = output.chances
            grammar.quantiles[row] = output.quantiles
            sequences.append(torch.tensor([self.loop.start_token, *output.tokens]))
        padding = florence.generation_config.pad_token_id
        padded: Any = pad_sequence(sequences, batch_first=True, padding_value=padding)
        return transformers.generation.GenerateEncoderDecoderOutput(padded.to(memory.device))

    def check_logits(self, loop: TokenLoop, memory: Tensor) -> None:
        """Both ways read the same few tokens, for one image."""
        florence = self.path.florence
        tokens = [loop.start_token, *loop.vocabulary.ids[CHECKED_COLUMNS].tolist()]
        tokens = tokens[: loop.max_length]

        def plain() -> Tensor:
            inputs = torch.tensor([tokens], device=memory.device)
            encoded: Any = BaseModelOutput(memory.to(florence.dtype))
            out = florence(encoder_outputs=encoded, decoder_input_ids=inputs)
            return out.logits[0, :, loop.ids]

        check_result("the logits", loop.logits_after(memory, tokens), plain)
