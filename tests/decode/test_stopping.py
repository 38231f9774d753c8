import math

import pytest
import torch

import demo
from decode import Grammar, Vocabulary
from decode.vocabulary import BINS


def write(boxes, go_on, pool_bins=True):
    """The boxes of a model that wants `boxes` as cars, and after each gives the next the probability `go_on`,
    spread over 20 bins. With the rest, it would rather name buses than end."""
    vocabulary = Vocabulary(demo.make_tokenizer(["bus", "car"]), ["bus", "car"])
    (bus,), (car,) = vocabulary.names
    grammar, tokens = Grammar(vocabulary, pool_bins), [2]
    wanted = iter(edge for box in boxes for edge in box)
    while len(tokens) == 1 or tokens[-1] not in (bus, vocabulary.eos):
        scores = torch.full((1, len(vocabulary.tokenizer)), -50.0)
        scores[0, [vocabulary.bos, car]] = 0.0
        if len(tokens) > 2:
            scores[0, [car, bus, vocabulary.eos]] = torch.tensor([1e-9, 0.6, 0.4]).mul(1 - go_on).log()
            edge = next(wanted, None)
            if edge is not None:
                scores[0, vocabulary.first_bin + edge :][:20] = math.log(go_on / 20)
        tokens.append(int(grammar(torch.tensor([tokens]), scores).argmax()))
    assert tokens[-1] == bus  # the end of one class's list is not the end of the output
    return sum(0 <= token - vocabulary.first_bin < BINS for token in tokens) // 4


APART = [(x, y, x + 40, y + 40) for y in range(0, 900, 60) for x in range(0, 900, 60)]


@pytest.mark.parametrize("go_on, pool_bins, count", [(0.8, False, 1), (0.3, True, 1), (0.999, True, 225)])
def test_pooling_goes_on_where_no_single_bin_beats_the_end(go_on, pool_bins, count):
    assert write(APART, go_on, pool_bins) == count


@pytest.mark.parametrize("go_on", [0.7, 0.8, 0.95, 0.98])
def test_a_list_ends_once_the_model_gives_its_length_under_one_chance_in_ten(go_on):
    assert write(APART, go_on) == 1 + math.ceil(math.log(0.1) / math.log(go_on))


@pytest.mark.parametrize("period", [1, 2, 7])
def test_a_confident_loop_ends_at_the_third_copy_of_a_box(period):
    drifting = [[edge + turn for edge in box] for turn in range(30) for box in APART[:period]]
    assert write(drifting, 0.9999) == 2 * period + 1


def test_one_repeat_ends_nothing():
    assert write([*APART[:5], *APART[:5], *APART[5:9]], 0.9999) == 14
