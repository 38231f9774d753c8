import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import (
    CLASSES,
    detect,
    fast_detector,
    generate,
    next_tokens,
    plain_constrained,
    plain_generate,
    random_examples,
    small_florence,
    tokens_of,
)
from PIL import Image
from transformers.modeling_outputs import BaseModelOutput

from decode.detector import Detector
from decode.grammar import Grammar
from decode.pixels import normalize, to_pixels
from decode.token_loop import TokenLoop
from decode.vocabulary import BINS, Y1, Vocabulary


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("rows", [1, 2, 4, 9, 12])
def test_the_same_tokens_and_scores_as_generate_under_the_same_constraint_in_any_batch(trained, rows, fast):
    florence, processor, pixels = trained
    detector = fast_detector(florence, processor, fast=fast)
    ours = generate(detector, pixels, rows)
    tokens, probabilities = plain_constrained(detector, processor, pixels)
    assert tokens_of(ours) == tokens
    assert len(set(map(len, tokens))) > 2  # so rows did finish at different times
    first_bin = detector.net.vocabulary.first_bin
    for output, expected in zip(ours, probabilities, strict=True):
        cumulative = expected[: len(output.tokens), first_bin : first_bin + BINS].cumsum(1).numpy()
        assert output.chances == pytest.approx(cumulative[:, -1], abs=1e-3)
        for row in np.flatnonzero(output.chances > 0.5):  # each quantile is where its level is passed
            levels = (np.arange(64) + 0.5) / 64 * output.chances[row]
            passed = np.append(0, cumulative[row])
            assert (passed[output.quantiles[row]] < levels + 1e-3).all()
            assert (passed[output.quantiles[row] + 1] > levels - 1e-3).all()


def test_generate_with_the_saved_settings_equals_ours_without_its_constraint(trained):
    florence, processor, pixels = trained

    class Unconstrained(TokenLoop):
        def allowed(self, rows, state, written):
            return (self.ids == processor.tokenizer.bos_token_id) == (written == 0)[:, None]

    detector = Detector(florence, processor)
    detector.token_loop = Unconstrained
    vocabulary = detector.net.vocabulary
    ours = vocabulary.ids.tolist()
    vocabulary.ids = torch.tensor(ours + sorted(set(range(florence.config.text_config.vocab_size)) - set(ours)))
    vocabulary.table = torch.full((8, len(vocabulary.ids)), 1).index_fill(1, torch.tensor(BINS + 1), 6)  # eos ends it
    assert tokens_of(generate(detector, pixels)) == plain_generate(florence, processor, pixels)[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_finished_row_takes_a_waiting_image_and_batch_mates_change_nothing(trained, seed, monkeypatch):
    florence, processor, pixels = trained
    detector = Detector(florence, processor)
    alone = tokens_of(generate(detector, pixels, rows=1))
    order = np.random.default_rng(seed).integers(len(pixels), size=8)  # one call of generate
    busy, real = [], TokenLoop.step
    monkeypatch.setattr(TokenLoop, "step", lambda loop, rows, length: (busy.append(rows), real(loop, rows, length)))
    assert tokens_of(generate(detector, pixels[order], rows=4)) == [alone[image] for image in order]
    assert sum(busy) == sum(len(alone[image]) for image in order)  # no step is spent on a finished row
    assert busy == sorted(busy, reverse=True) and busy[0] == 4  # and none idles while an image waits


def test_plain_transformers_parses_a_checkpoints_output(trained):
    florence, processor, pixels = trained
    (tokens,), _ = plain_generate(florence, processor, pixels[1:2])
    plain = processor.post_process_generation(processor.decode(tokens), task="<OD>", image_size=(32, 32))["<OD>"]
    ours = detect(Detector(florence, processor), pixels[1:2], [(32, 32)])[0]
    assert plain["labels"] == ours["class_name"].tolist() and plain["bboxes"] == pytest.approx(ours.xyxy, abs=1.1)


def test_batched_equals_one_at_a_time(trained):
    florence, processor, pixels = trained
    detector, images = Detector(florence, processor), list(map(Image.fromarray, pixels.numpy()))
    for image, together in zip(images, detector(images), strict=True):
        (alone,) = detector([image])
        assert alone.xyxy == pytest.approx(together.xyxy, abs=1e-3) and np.array_equal(
            alone.class_id, together.class_id
        )
        assert alone.confidence == pytest.approx(together.confidence, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_the_grammar_allows_exactly_what_the_obvious_rule_does(seed):
    vocabulary, rng = Vocabulary(small_florence()[1].tokenizer, CLASSES), np.random.default_rng(seed)
    grammar, tokens = Grammar(vocabulary), []
    for _ in range(60):
        scores = grammar(torch.tensor([[2, *tokens]]), torch.zeros(1, len(vocabulary.tokenizer)))
        allowed = scores[0].isfinite().nonzero()[:, 0].tolist()
        assert set(allowed) == set(next_tokens(vocabulary, tokens))
        words = sorted(set(allowed) & set(vocabulary.words()))
        tokens.append(int(rng.choice(words if words and rng.random() < 0.5 else allowed)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("classes", [CLASSES, None])
@pytest.mark.parametrize("pool_bins", [False, True])
def test_the_token_loop_gives_what_generate_does_for_a_model_that_is_unsure(pool_bins, classes, seed):
    florence, processor = small_florence(seed=seed)
    florence.config.crossvl = {"classes": classes, "max_length": 30, "pool_bins": pool_bins}
    florence.generation_config.update(num_beams=3, no_repeat_ngram_size=3)  # as published
    pixels = random_examples(processor, [0] * 3, seed, size=32)[0]
    fast, plain = (generate(Detector(florence, processor, fast=fast), pixels) for fast in (True, False))
    assert tokens_of(fast) == tokens_of(plain) and florence.generation_config.num_beams == 3
    for ours, theirs in zip(fast, plain, strict=True):
        assert ours.chances == pytest.approx(theirs.chances, abs=1e-5)
        assert abs(ours.quantiles - theirs.quantiles).max() <= 1


def test_each_beam_keeps_to_the_grammar_and_has_its_own_distributions(notes):
    florence, processor = small_florence(seed=1)
    florence.config.crossvl = {"classes": CLASSES, "max_length": 20}
    detector, pixels = Detector(florence, processor), random_examples(processor, [0] * 3, size=32)[0]
    greedy = generate(detector, pixels)
    net = detector.net
    net.florence.generation_config.update(num_beams=3, min_new_tokens=19)
    outputs = generate(detector, pixels)
    assert "is not that of greedy decoding" in notes()[0] and tokens_of(outputs) != tokens_of(greedy)
    for image, output in zip(pixels, outputs, strict=True):
        inputs = torch.tensor([[2, *output.tokens]])
        with torch.no_grad():
            logits = florence(encoder_outputs=BaseModelOutput(net.encode(image[None])), decoder_input_ids=inputs).logits
        logits[..., net.vocabulary.eos] = -torch.inf
        alone = Grammar(net.vocabulary)
        for step, token in enumerate(output.tokens[:19]):
            assert token in next_tokens(net.vocabulary, output.tokens[:step])
            alone(inputs[:, : step + 1], logits[:, step])
        assert abs(output.quantiles[:19] - alone.quantiles[0]).max() <= 1


def test_beams_are_those_of_transformers_and_keep_the_rest_of_the_fast_path():
    florence, processor = small_florence(seed=1)
    florence.config.crossvl = {"classes": CLASSES, "max_length": 20, "pool_bins": True}
    pixels = random_examples(processor, [0] * 3, size=32)[0]
    ours, plain = (fast_detector(florence, processor, beams=3, fast=fast) for fast in (True, False))
    greedy = fast_detector(florence, processor, pool_bins=False)
    assert (
        tokens_of(generate(ours, pixels)) == tokens_of(generate(plain, pixels)) != tokens_of(generate(greedy, pixels))
    )
    assert "the encoder" in ours.fast.checked and not ours.net.pool_bins and not greedy.net.pool_bins
    with pytest.raises(ValueError, match="without pool_bins"):
        Detector(florence, processor, beams=3, pool_bins=True)


def test_an_array_is_an_opencv_frame(trained):
    detector, rgb = Detector(*trained[:2]), trained[2].numpy()
    expected = [found.xyxy for found in detector(list(map(Image.fromarray, rgb)))]
    for frames in (rgb[..., ::-1], list(rgb[..., ::-1])):
        np.testing.assert_equal([found.xyxy for found in detector(frames)], expected)
    assert detector(rgb[1, :, :, ::-1])[0].xyxy == pytest.approx(expected[1], abs=1e-3)
    assert detector(rgb[1, :, :, 0]) == detector(Image.fromarray(rgb[1, :, :, 0])) and detector.classes == CLASSES
    for wrong in (rgb[0] / 255, rgb[0].transpose(2, 0, 1), None):
        with pytest.raises(ValueError, match="uint8|imread"):
            detector([wrong])


def test_a_threshold_is_a_number_or_the_best_one_that_the_checkpoint_records(trained):
    florence, processor, pixels = copy.deepcopy(trained)
    image = Image.fromarray(pixels[4].numpy())
    scores = Detector(florence, processor)(image)[0].confidence
    middle = np.sort(scores)[len(scores) // 2]
    with pytest.raises(OSError, match="records no best threshold"):
        Detector(florence, processor, threshold="best")
    with pytest.raises(ValueError, match="from 0 to 1"):
        Detector(florence, processor, threshold=50)
    florence.config.crossvl["best_threshold"] = middle
    for threshold in (middle, "best"):
        (found,) = Detector(florence, processor, threshold=threshold)(image)
        assert 0 < len(found) < len(scores) and found.confidence.tolist() == scores[scores >= middle].tolist()


def test_threads_may_share_a_detector(trained):
    detector, images = Detector(*trained[:2]), list(map(Image.fromarray, trained[2].numpy()))
    expected = [detector(image)[0].xyxy for image in images]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal([found.xyxy for (found,) in pool.map(detector, images)], expected)


@pytest.mark.parametrize("precision", [None, torch.float16])
def test_an_untrained_model_gives_well_formed_boxes_and_says_when_it_is_cut_off(precision):
    florence, processor = small_florence(seed=1)
    detector = fast_detector(florence, processor, pool_bins=True)
    detector.net.max_length, detector.net.vocabulary.table[:, BINS + 1] = 23, -1  # it may never end
    with torch.autocast("cpu", torch.float16, enabled=bool(precision)):
        (found,) = detect(detector, random_examples(processor, [0], size=32)[0], [(100, 50)])
    assert found.metadata["cut_off"] and len(found) and set(found["class_name"]) <= set(CLASSES)
    assert (found.xyxy[:, 2:] > found.xyxy[:, :2]).all() and (found.xyxy < [100, 50] * 2).all()
    assert ((found.confidence >= 0) & (found.confidence <= 1)).all()


def test_without_a_class_list_the_model_gives_its_own_names(trained):
    florence, processor, pixels = trained
    listed, free = Detector(florence, processor), Detector(florence, processor)
    free.net.vocabulary = Vocabulary(processor.tokenizer, None)
    ours, expected = (detect(detector, pixels[:2], [(9, 9)] * 2)[1] for detector in (free, listed))
    assert len(ours) and ours["class_name"].tolist() == expected["class_name"].tolist()


def test_pixels_are_those_of_florence_2s_processor(trained):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 90, 3), dtype=np.uint8))
    expected = trained[1](text="<OD>", images=image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(normalize(torch.tensor(to_pixels(image, 32))[None]), expected, atol=0.04, rtol=0)


def test_the_large_models_positions_take_fewer_rows():
    detector = Detector(*small_florence(), CLASSES)
    assert detector.most_rows() == 128
    text = detector.net.florence.config.text_config
    text.decoder_layers, text.d_model, detector.net.max_length = 12, 1024, 4096
    assert detector.most_rows() == 4  # 0.46 GB each


@pytest.mark.parametrize("pool_bins, expected", [(False, 0), (True, 600)])
def test_pooled_bins_choose_the_main_peak_and_not_a_spike_or_a_valley(pool_bins, expected):
    detector = Detector(*small_florence(), ["car"])
    loop = TokenLoop(detector.net.florence, detector.net.vocabulary, (1, 1, 9), torch.float32)
    loop.pool_bins, loop.state[0] = pool_bins, Y1
    chances = torch.full([BINS], 1e-9)
    chances[0], chances[200:240], chances[580:620] = 0.1, 0.35 / 40, 0.55 / 40
    with torch.no_grad():
        loop.head.weight.zero_()
        loop.head.bias[:BINS] = chances.log()
        loop.step(1, 1)
    assert loop.columns[0, 0].item() == pytest.approx(expected, abs=3)
