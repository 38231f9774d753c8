"""The language of detection: its tokens, its grammar, and an output's tokens -> boxes.

An output reads `<s> name box box name box </s>`. A box is four location tokens, x1 y1 x2 y2,
each one of 1,000 bins. Shapes: V tokens that an output may hold.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import supervision as sv
import torch
from torch import Tensor

from . import scores

BINS = 1000
PROMPT = "Locate the objects with category name in the image."  # Florence-2's task `<OD>`

# The grammar's columns are the bins, <s>, </s>, and then the words.
BEGIN, END, FIRST_WORD = BINS, BINS + 1, BINS + 2
# The grammar's states. Those from NAME on are inside a name.
START, OPEN, Y1, X2, Y2, AFTER_BOX, DONE, BEGUN_ONCE, BEGUN_TWICE, NAME = range(10)


class Output(NamedTuple):
    """An image's T tokens, with a summary of the model's distribution at each step."""

    tokens: list[int]
    chances: np.ndarray  # [T]: the summed probability of all location tokens
    quantiles: np.ndarray  # [T, Q]: quantiles of the distribution over the location tokens


def from_bins(bins: np.ndarray, size: tuple[float, float]) -> np.ndarray:
    """Bins [n, 4] -> xyxy boxes at the bins' centres, on an image of `size` (width, height)."""
    return (bins + 0.5) * np.tile(size, 2) / BINS


class Vocabulary:
    """Token ids, read from a tokenizer. With `classes` None, the model gives its own names."""

    def __init__(self, tokenizer: Any, classes: Sequence[str] | None) -> None:
        self.tokenizer = tokenizer
        self.classes = None if classes is None else list(classes)
        self.bos = tokenizer.bos_token_id
        self.eos = tokenizer.eos_token_id
        self.first_bin = tokenizer.convert_tokens_to_ids("<loc_0>")
        self.prompt = [self.bos, *self.spell(PROMPT), self.eos]
        self.names = [self.spell(name) for name in classes or []]

        # The tokens that an output may hold, as the grammar's columns.
        ids = [*range(self.first_bin, self.first_bin + BINS), self.bos, self.eos, *self.words()]
        self.ids = torch.tensor(ids)  # [V]
        self.column_of = {token: column for column, token in enumerate(ids)}
        self.table = self.grammar()

    def spell(self, text: str) -> list[int]:
        """Plain tokens only: a class called `<loc_5>` or `</s>` stays text."""
        backend = self.tokenizer.backend_tokenizer
        ids = []
        for word, _ in backend.pre_tokenizer.pre_tokenize_str(text):
            ids += [token.id for token in backend.model.tokenize(word)]
        return ids

    def words(self) -> list[int]:
        """The tokens that a name may hold."""
        if self.classes is None:
            special = set(self.tokenizer.added_tokens_decoder)
            return sorted(set(range(len(self.tokenizer))) - special)
        return sorted(set().union(*self.names))

    def grammar(self) -> Tensor:
        """The state that each column leads to from each state [states, V], where -1 forbids it.

            START -<s>-> OPEN -a name-> NAME... -x1-> Y1 -y1-> X2 -x2-> Y2 -y2-> AFTER_BOX

        After a box comes another box of that name, a new name, or </s>, which leads to DONE.
        """
        # A state for each prefix of a name, so that `traffic` and `traffic light` can both occur.
        state_of: dict[tuple[int, ...], int] = {}
        for name in self.names:
            for length in range(1, len(name) + 1):
                state_of.setdefault(tuple(name[:length]), NAME + len(state_of))

        table = np.full((NAME + max(len(state_of), 1), len(self.ids)), -1, dtype=np.int32)
        for prefix, state in state_of.items():
            previous = state_of.get(prefix[:-1], OPEN)
            table[previous, self.column_of[prefix[-1]]] = state
        for name in self.names:
            table[state_of[tuple(name)], :BINS] = Y1
        if self.classes is None:
            table[[OPEN, NAME], FIRST_WORD:] = NAME
            table[NAME, :BINS] = Y1

        table[START, BEGIN] = OPEN
        table[OPEN, END] = DONE
        table[DONE, END] = DONE
        table[Y1, :BINS] = X2
        table[X2, :BINS] = Y2
        table[Y2, :BINS] = AFTER_BOX
        table[AFTER_BOX] = table[OPEN]
        table[AFTER_BOX, :BINS] = Y1
        if self.classes is None:  # untuned, the large model begins with up to three <s>
            table[[BEGUN_ONCE, BEGUN_TWICE]] = table[OPEN]
            table[[START, BEGUN_ONCE, BEGUN_TWICE], BEGIN] = BEGUN_ONCE, BEGUN_TWICE, OPEN
        return torch.from_numpy(table)

    def example(self) -> list[int]:
        """An output with one box, with which to compare two ways of running a model."""
        name = self.names[0] if self.names else [int(self.ids[FIRST_WORD])]
        box = [self.first_bin + edge for edge in (100, 200, 400, 700)]
        return [self.bos, *name, *box, self.eos]

    def whole_boxes(self, tokens: Sequence[int]) -> tuple[list[tuple[int, ...]], list[int]]:
        """Each whole box's name as tokens, and the positions of the coordinates, four a box."""
        spellings = []
        positions: list[int] = []
        name: tuple[int, ...] = ()
        coordinates = 0  # since the last name
        for position, token in enumerate(tokens):
            if self.first_bin <= token < self.first_bin + BINS:
                coordinates += 1
                if coordinates % 4 == 0:
                    spellings.append(name)
                    positions += range(position - 3, position + 1)
            elif token not in (self.bos, self.eos):
                name = (token,) if coordinates else (*name, token)
                coordinates = 0
        return spellings, positions

    def parse(self, output: Output, size: tuple[float, float]) -> sv.Detections:
        """An output's boxes, in generation order and in pixels of an image of `size`. A box
        with no width or no height is left out.
        `metadata["cut_off"]` says that the output ran out of positions before it ended."""
        tokens = output.tokens
        spellings, positions = self.whole_boxes(tokens)
        if self.classes is None:
            text_of = {ids: self.tokenizer.decode(list(ids)).strip() for ids in set(spellings)}
        else:
            text_of = dict(zip(map(tuple, self.names), self.classes, strict=True))
        names = [text_of[spelling] for spelling in spellings]
        classes = self.classes or sorted(set(names))
        label_of = {name: label for label, name in enumerate(classes)}

        where = np.array(positions, dtype=int).reshape(-1, 4)
        quantiles = output.quantiles[where]
        written = np.array(tokens)[where] - self.first_bin
        bins = scores.refine(written, quantiles)
        is_an_object = output.chances[where[:, 0]].clip(max=1)  # and not a name or the end
        found = sv.Detections(
            xyxy=from_bins(bins, size),
            confidence=is_an_object * scores.expected_iou(bins, quantiles),
            class_id=np.array([label_of[name] for name in names], dtype=int),
            data={"class_name": np.array(names, dtype=str)},
            metadata={"cut_off": tokens[-1] != self.eos, "own_names": self.classes is None},
        )
        has_area = (written[:, 2:] > written[:, :2]) & (bins[:, 2:] > bins[:, :2])
        return found.select(has_area.all(1))
