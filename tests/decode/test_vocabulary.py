import numpy as np
import pytest
from helpers import sure_of
from transformers import Florence2Processor

import demo
from decode.names import labels_for
from decode.vocabulary import BEGIN, DONE, END, START, Vocabulary
from model import to_tokens


def test_the_published_output_parses():
    vocabulary = Vocabulary(demo.make_tokenizer([]), ["car", "door handle", "wheel"])
    vocabulary.first_bin, vocabulary.names = 50269, [[5901], [11219, 3679], [13630]]
    tokens = [2, 0, 5901, 50322, 50602, 51202, 51043, 11219, 3679, 50694, 50772, 50743, 50784]
    tokens += [13630, 50978, 50845, 51134, 51041, 50419, 50853, 50578, 51042, 2]
    found = vocabulary.parse(sure_of(vocabulary, tokens), (640, 480))
    assert found["class_name"].tolist() == ["car", "door handle", "wheel", "wheel"]
    assert found.xyxy[0] == pytest.approx([34.24, 160.08, 597.44, 371.76])
    assert found.confidence == pytest.approx([1, 1, 1, 1]) and not found.metadata["cut_off"]


@pytest.mark.parametrize("known", [True, False])
def test_any_class_name_comes_back_as_written(known):
    names = [
        "<loc_5>",
        "</s>",
        "<image>",
        "<pad>",
        "Fußgänger",
        "自転車",
        "F-150",
        "7",
        " lead",
        "a  b",
        "a b",
        "a",
        "A",
    ]
    vocabulary = Vocabulary(demo.make_tokenizer(names if known else []), names)
    assert not set(sum(vocabulary.names, [])) & set(vocabulary.tokenizer.added_tokens_decoder)
    tokens, _ = to_tokens(np.tile([1, 2, 3, 4], (len(names), 1)), np.arange(len(names)), (9, 9), vocabulary, 1024)
    assert vocabulary.parse(sure_of(vocabulary, tokens), (9, 9))["class_name"].tolist() == names


def test_the_published_tokenizer_gives_the_published_ids(samples):
    processor = Florence2Processor.from_pretrained(samples / "florence-2/published")
    vocabulary = Vocabulary(processor.tokenizer, ["car", "door handle"])
    assert vocabulary.prompt == [0, 574, 22486, 5, 8720, 19, 4120, 766, 11, 5, 2274, 4, 2]
    assert (vocabulary.first_bin, vocabulary.names) == (50269, [[5901], [11219, 3679]])


@pytest.mark.parametrize("classes, most", [(None, 3), (["car"], 1)])
def test_only_an_untuned_model_may_begin_up_to_three_times(classes, most):
    vocabulary = Vocabulary(demo.make_tokenizer(["car"]), classes)
    ids, table = vocabulary.ids, vocabulary.table
    state = START
    for begun in range(1, most + 1):
        state = table[state, BEGIN]
        assert table[state, END] == DONE and table[state, ids.tolist().index(vocabulary.spell("car")[0])] >= 0
        tokens = [vocabulary.bos] * begun + vocabulary.spell("car") + vocabulary.example()[-5:]
        assert vocabulary.parse(sure_of(vocabulary, tokens), (9, 9))["class_name"].tolist() == ["car"]
    assert table[state, BEGIN] == -1


@pytest.mark.parametrize("flat", [(5, 5, 5, 9), (5, 5, 9, 5), (0, 0, 0, 0), (999, 0, 999, 999)])
def test_a_box_with_no_area_is_no_box(flat):
    vocabulary = Vocabulary(demo.make_tokenizer(["car"]), ["car"])
    bins = [vocabulary.first_bin + edge for edge in (*flat, 5, 5, 6, 6)]
    found = vocabulary.parse(sure_of(vocabulary, [vocabulary.bos, *vocabulary.names[0], *bins]), (1000, 1000))
    assert found.xyxy.tolist() == [[5.5, 5.5, 6.5, 6.5]] and found.metadata["cut_off"]


def test_free_names_map_to_classes():
    names = ["man", "Street light", "land vehicle", "van", "taxi", "wheel", "traffic light"]
    assert labels_for(names, ["car", "person", "streetlight", "taxi", "traffic_light"]) == [1, 2, 0, -1, 3, -1, 4]
