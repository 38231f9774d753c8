"""An edit to the network takes effect in every command, and no checkpoint runs as another network."""

import copy
import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import supervision as sv
import torch
from helpers import ROOT, call, fast_detector, generate, make_net, random_examples, refusal, steps_of, train, weights_of
from torch import nn
from transformers import AutoProcessor, Florence2ForConditionalGeneration
from transformers.models.bart.modeling_bart import BartDecoderLayer

import cpa
import model
from decode import Detector, Grammar, Vocabulary
from decode.cached_layer import CachedLayer
from evaluate import load_detector
from fast import layers
from model import Batch, CrossVL
from runtime import checkpoints
from runtime.run_folder import Run

FLAGS = ["--epochs", 2, "--keep", 1, "--max-length", 16]


@pytest.fixture
def edit(monkeypatch):
    """edit(change) ends CrossVL.__init__ with change(net)."""

    def apply(change):
        real = CrossVL.__init__
        monkeypatch.setattr(CrossVL, "__init__", lambda net, *args: (real(net, *args), change(net))[0])

    return apply


class Adapter(nn.Module):
    """It starts as an identity."""

    def __init__(self, width):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return x + 10 * self.shift


def decoder_layer(net):
    return net.florence.model.language_model.decoder.layers[0]


def hook_the_decoder(net):
    net.adapter = Adapter(decoder_layer(net).fc1.out_features)
    decoder_layer(net).fc1.register_forward_hook(lambda _, __, out: net.adapter(out))


def hook_the_vision_tower(net):
    net.adapter = Adapter((64, 1, 1))
    net.florence.model.vision_tower.blocks[0][0].register_forward_hook(lambda _, __, out: net.adapter(out))


def wrap_a_layer(net):
    decoder_layer(net).fc2 = nn.Sequential(decoder_layer(net).fc2, Adapter(64))


def edit_encode(net):
    net.adapter, real = Adapter(64), net.encode
    net.encode = lambda pixels: tuple(map(net.adapter, real(pixels)))


def predictions(run, out, *flags):
    call("evaluate", run, "--split", "test", "--out", out.with_suffix(".json"), *flags)
    return table_of(out.with_suffix(".predictions.json"))


def table_of(file):
    rows = json.loads(file.read_bytes())
    assert rows
    return np.array([[row["image_id"], row["category_id"], *row["bbox"], row["score"]] for row in rows])


@pytest.mark.parametrize("change", [hook_the_decoder, hook_the_vision_tower, wrap_a_layer, edit_encode])
def test_an_edit_that_starts_as_an_identity_is_trained_saved_and_run_everywhere(
    scenes, tmp_path, edit, notes, monkeypatch, change
):
    edit(change)
    run = tmp_path / "run"
    train(scenes, run, *FLAGS, "--min-steps", 100)  # enough to give boxes
    assert ["is hooked, replaced or edited" in note for note in notes()] == ([] if change is edit_encode else [True])
    (shift,) = [weight for name, weight in weights_of(run, 2).items() if name.endswith("shift")]
    assert shift.abs().min() > 0 and (run / "epoch-02/scores/routing.json").is_file()

    selected = table_of(run / "epoch-02/scores/test-aerial.predictions.json")
    for flags in ([], ["--no-fast"]):
        assert predictions(run, tmp_path / "scores", *flags) == pytest.approx(selected, abs=0.01)
    call("detect", run, scenes / "test/aerial", "--out", tmp_path / "found")
    records = json.loads((tmp_path / "found/detections.json").read_bytes())
    in_python = load_detector(run)(sorted(scenes.glob("test/aerial/*.png")))
    assert [box["box"][0] for each in records for box in each["detections"]] == pytest.approx(selected[:, 2], abs=0.02)
    assert np.concatenate([found.xyxy[:, 0] for found in in_python]) == pytest.approx(selected[:, 2], abs=0.02)
    with monkeypatch.context() as without:
        without.setattr(Adapter, "forward", lambda _, x: x)
        assert predictions(run, tmp_path / "scores") != pytest.approx(selected, abs=0.01)

    # Nothing runs it as the unmodified network.
    assert "load_detector" in (run / "epoch-02/README.md").read_text("utf-8")
    with pytest.raises(OSError, match="edited model.py"):
        Detector.from_pretrained(run)
    with pytest.raises(OSError, match="edited model.py"):
        Detector(
            *(kind.from_pretrained(run / "epoch-02") for kind in (Florence2ForConditionalGeneration, AutoProcessor))
        )
    monkeypatch.undo()
    monkeypatch.setattr(checkpoints, "CODE_HASH", "the original")
    assert "use the code that trained it" in refusal(call, "evaluate", run)


def test_an_edit_to_the_postprocessing_reaches_each_command_and_python(finished_run, scenes, tmp_path, monkeypatch):
    box = sv.Detections(
        np.array([[1.0, 2, 4, 6]]), None, np.ones(1), np.zeros(1, int), data={"class_name": np.array(["bus"])}
    )
    box.metadata["cut_off"] = False
    monkeypatch.setattr("evaluate.postprocess", lambda *_: copy.deepcopy(box))
    image = scenes / "test/aerial/test_00000.png"
    call("detect", finished_run, image, "--out", tmp_path / "found")
    assert json.loads((tmp_path / "found/detections.json").read_bytes())[0]["detections"][0]["box"] == [1, 2, 4, 6]
    assert predictions(finished_run, tmp_path / "scores")[:, 2:6].tolist() == [[1, 2, 3, 4]] * 3
    assert load_detector(finished_run)(image)[0].xyxy.tolist() == [[1, 2, 4, 6]]


def test_a_forks_logits_processor_gets_the_models_own_logits(finished_run, notes):
    detector, seen = load_detector(finished_run), []
    plain = detector.net.florence.generate

    def generate(logits_processor, **options):
        return plain(
            logits_processor=[lambda _, scores: (seen.append(scores), scores)[1], *logits_processor], **options
        )

    detector.net.florence.generate = generate
    detector.fast.on = False
    detector(ROOT / "docs/scene.png")
    assert seen and torch.cat(seen).isfinite().all()


def test_a_checkpoint_that_other_code_runs_says_so(finished_run, monkeypatch, capsys):
    CrossVL.load(finished_run)
    assert not capsys.readouterr().err
    monkeypatch.setattr(checkpoints, "CODE_HASH", "edited")
    CrossVL.load(finished_run)
    assert "the code has changed since" in capsys.readouterr().err


class Transposed(Vocabulary):
    def parse(self, output, size):
        found = super().parse(output, size)
        return replace(found, xyxy=found.xyxy[:, [1, 0, 3, 2]])


def stretch_the_contrast(net):
    """Which changes nothing in an image that spans 0 to 255."""
    real = net.encode
    net.encode = lambda pixels: real((pixels - pixels.min()) * (255 / (pixels.max() - pixels.min())))


WITHOUT_WEIGHTS = {
    "beams": lambda net: net.florence.generation_config.update(num_beams=2),
    "generate": lambda net: setattr(net.florence, "generate", partial(net.florence.generate, num_beams=2)),
    "parse": lambda net: setattr(net, "vocabulary", Transposed(net.processor.tokenizer, net.vocabulary.classes)),
    "contrast": stretch_the_contrast,
}


@pytest.mark.parametrize("kind", WITHOUT_WEIGHTS)
def test_a_fork_with_no_weights_of_its_own_is_known_too(scenes, tmp_path, edit, notes, monkeypatch, capsys, kind):
    edit(WITHOUT_WEIGHTS[kind])
    train(scenes, tmp_path / "run", *FLAGS)
    assert len(notes()) == (kind in ("beams", "generate"))
    with pytest.raises(OSError, match="edited model.py"):
        Detector.from_pretrained(tmp_path / "run")
    monkeypatch.undo()
    monkeypatch.setattr(checkpoints, "CODE_HASH", "the original")
    assert "detects in its own way" in refusal(call, "evaluate", tmp_path / "run")
    call("train", "--data", scenes, "--model", tmp_path / "run", "--epochs", 0, "--out", tmp_path / "on")
    assert "has its weights, and not its code" in capsys.readouterr().err


def test_a_fork_that_changes_training_alone_saves_a_stock_checkpoint(scenes, tmp_path, edit, notes):
    def change(net):
        nn.init.zeros_(decoder_layer(net).fc1.bias)  # which loading must not do to the trained weights
        net.florence.model.vision_tower.register_forward_hook(lambda *_: None)

    edit(change)
    train(scenes, tmp_path, *FLAGS)
    assert len(notes()) == 1 and decoder_layer(CrossVL.load(tmp_path)).fc1.bias.all()
    assert len(Detector.from_pretrained(tmp_path)(scenes / "test/aerial/test_00000.png")) == 1


def shift_the_bins(net):
    def hook(_, inputs, out):
        return out + (inputs[0] >= net.vocabulary.first_bin)[..., None] * torch.arange(64)

    net.florence.model.language_model.decoder.embed_tokens.register_forward_hook(hook)


@pytest.mark.parametrize("change", [shift_the_bins, lambda net: setattr(net, "adapter", Adapter(1))])
def test_what_loading_would_not_restore_is_refused(scenes, tmp_path, monkeypatch, notes, change):
    def make_model(*args):
        net = model.make_model(*args)
        change(net)
        return net

    monkeypatch.setattr("train.make_model", make_model)
    assert "in CrossVL.__init__" in refusal(train, scenes, tmp_path, *FLAGS)
    assert len(notes()) == (change is shift_the_bins)
    assert not list(tmp_path.glob("epoch-*"))


def test_a_checkpoint_may_lack_only_layers_that_detection_does_not_use(finished_run, edit, monkeypatch):
    monkeypatch.setitem(cpa.PATHWAYS, "more", cpa.DensePathway)
    assert json.loads(call("evaluate", finished_run, "--json")) == Run(finished_run).result()["val"]["aerial"]
    edit(edit_encode)
    assert "no weights for" in (said := refusal(call, "evaluate", finished_run)) and "adapter.shift" in said


def test_a_fork_trains_on_from_either_checkpoint_and_lora_leaves_its_layers_trained(
    scenes, finished_run, tmp_path, edit, notes
):
    edit(wrap_a_layer)
    flags = ["--data", scenes, "--epochs", 1, "--max-length", 16, "--out"]
    call("train", *flags, tmp_path / "first", "--model", finished_run, "--lora", 2, "--lr", 1e-3)
    call("train", *flags, tmp_path / "second", "--model", tmp_path / "first", "--lr", 0)
    before, first = weights_of(finished_run, Run(finished_run).result()["epoch"]), weights_of(tmp_path / "first", 1)
    fc2 = "model.language_model.decoder.layers.0.fc2"
    assert torch.equal(first[f"{fc2}.0.weight"], before[f"{fc2}.weight"]) and first[f"{fc2}.1.shift"].all() and notes()
    torch.testing.assert_close(weights_of(tmp_path / "second", 1), first)


def test_lora_adapts_a_projection_that_is_wrapped_or_hooked(scenes, tmp_path, edit, notes):
    def change(net):
        attention = decoder_layer(net).encoder_attn
        attention.q_proj = nn.Sequential(attention.q_proj, nn.Identity())
        attention.v_proj.register_forward_hook(lambda _, __, out: -out)

    edit(change)
    train(scenes, tmp_path, *FLAGS, "--lora", 4, "--keep", 2, "--lr", 0.02)  # saving compares it with the merged one
    name = "model.language_model.decoder.layers.0.encoder_attn.q_proj.0.weight"
    assert not torch.equal(weights_of(tmp_path, 1)[name], weights_of(tmp_path, 2)[name]) and notes()


def test_an_edit_to_the_grammars_logits_turns_the_token_loop_off(trained, monkeypatch, notes):
    real = Grammar.__call__
    monkeypatch.setattr(
        Grammar,
        "__call__",
        lambda self, ids, scores: real(self, ids, scores.index_fill(1, torch.tensor(2), -torch.inf)),
    )
    outputs = generate(fast_detector(*trained[:2]), trained[2])
    assert {len(output.tokens) for output in outputs} == {40} and "the logits" in notes()[0]


def test_the_routing_analysis_runs_the_cpa_that_was_trained(scenes, tmp_path, monkeypatch, capsys):
    def narrow(width):
        module = cpa.CPA(width)
        module.estimator = nn.Sequential(nn.Linear(2 * width + 3, 32), nn.Linear(32, 3))
        return module

    monkeypatch.setattr(model, "CPA", narrow)
    train(scenes, tmp_path, *FLAGS)
    routing = json.loads((tmp_path / "epoch-02/scores/routing.json").read_bytes())
    assert np.shape(routing["as trained"]["weights"]) == (6, 3) and "failed" not in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--recipe", "strong", "--min-steps", 10], ["--lora", 2, "--tiles", 2]])
def test_no_fast_gives_the_same_losses_and_boxes_with_none_of_the_fast_code(scenes, tmp_path, monkeypatch, flags):
    flags = [*FLAGS, *flags, "--method", "cpa", "--single-path", "--eps", 1e-3, "--limit", 8, "--lr", 2e-4]
    train(scenes, tmp_path / "fast", *flags)
    monkeypatch.setattr(layers.Runner, "__call__", None)
    monkeypatch.setattr(CachedLayer, "forward", None)
    train(scenes, tmp_path / "plain", *flags, "--no-fast")
    fast, plain = ([line.get("loss", 0) for line in steps_of(tmp_path / name)] for name in ("fast", "plain"))
    assert plain == pytest.approx(fast, rel=1e-4)
    stored = table_of(tmp_path / "fast/epoch-02/scores/test-aerial.predictions.json")
    assert predictions(tmp_path / "fast", tmp_path / "scores", "--no-fast") == pytest.approx(stored, abs=0.01)
    call("detect", tmp_path / "fast", scenes / "test/aerial", "--no-fast", "--out", tmp_path / "found")


def patch_the_class(net, monkeypatch):
    real = BartDecoderLayer.forward
    monkeypatch.setattr(BartDecoderLayer, "forward", lambda *args, **kwargs: real(*args, **kwargs))


IDENTITIES = {
    "a hook": lambda net, _: decoder_layer(net).fc1.register_forward_pre_hook(lambda *_: None),
    "a backward hook": lambda net, _: decoder_layer(net).fc1.register_full_backward_hook(lambda *_: None),
    "its forward": lambda net, _: setattr(decoder_layer(net), "forward", partial(decoder_layer(net).forward)),
    "its class": patch_the_class,
    "a setting": lambda net, _: setattr(decoder_layer(net).self_attn, "dropout", 0.5),
    "a bias": lambda net, _: setattr(decoder_layer(net), "bias", nn.Parameter(torch.zeros(1))),
    "a wrapper": lambda net, _: setattr(decoder_layer(net), "fc1", nn.Sequential(decoder_layer(net).fc1)),
}


@pytest.mark.parametrize("change", IDENTITIES.values(), ids=IDENTITIES)
def test_an_edit_that_changes_no_result_is_seen_even_after_the_first_batch(trained, monkeypatch, notes, change):
    net, processor = make_net()
    batch = Batch.of(*random_examples(processor, [2, 5]))
    net.fast.check(batch, torch.float32)
    detector = fast_detector(copy.deepcopy(trained[0]), trained[1])
    generate(detector, trained[2][:4])
    assert net.fast.path.on and detector.fast.on

    change(net, monkeypatch)
    change(detector.net, monkeypatch)
    net(batch)
    generate(detector, trained[2][:1])
    (note,) = notes()
    assert not net.fast.path.on and not detector.fast.on and "decoder.layers.0" in note


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_first_batch_shows_one_parameters_wrong_gradient(monkeypatch, notes, dtype):
    net, processor = make_net()
    batch = Batch.of(*random_examples(processor, [2, 5], size=32))
    net.fast.check(batch, dtype)
    assert net.fast.path.on

    def patch_embedding(embed, x, real=layers.patch_embedding):
        return real(embed, x) + (embed.norm.bias - embed.norm.bias.detach()).mean()  # which is 0

    monkeypatch.setattr(layers, "patch_embedding", patch_embedding)
    net.fast.check(batch, dtype)
    assert not net.fast.path.on and "the gradient of florence.model.vision_tower.convs" in notes()[0]


@pytest.mark.parametrize("owner, name", [(layers, "davit_block"), (layers, "bart_layer"), (CachedLayer, "forward")])
def test_fast_code_that_gives_other_results_is_not_used_to_detect(trained, monkeypatch, notes, owner, name):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: real(*args).roll(1, -1))
    ours, plain = (generate(fast_detector(*trained[:2], fast=fast), trained[2]) for fast in (True, False))
    assert [each.tokens for each in ours] == [each.tokens for each in plain] and "would be off by" in notes()[0]


def test_a_call_that_the_fast_code_does_not_know_goes_to_transformers(notes):
    net, processor = make_net()
    real, layer_counts = net.encode, []

    def encode(pixels):
        out = net.florence.get_image_features(model.decode.normalize(pixels), output_hidden_states=True)
        layer_counts.append(len(out.hidden_states))
        return real(pixels)

    net.encode = encode
    net(Batch.of(*random_examples(processor, [2])))
    assert layer_counts == [4] and "output_hidden_states" in notes()[0]


def test_the_result_is_saved_before_any_picture_and_outlives_its_failure(scenes, tmp_path, monkeypatch, capsys):
    def draw(*_):
        assert not (tmp_path / "result.json").exists(), "the result was there"

    monkeypatch.setattr("reporting.pictures.panel", draw)
    assert "test gap" in train(scenes, tmp_path, *FLAGS) and "the result was there" in capsys.readouterr().err
    monkeypatch.undo()
    train(scenes, tmp_path, *FLAGS, error_page=True)  # the same command draws what is missing
    assert (tmp_path / "detections.png").is_file() and "worst frames" in (tmp_path / "errors/errors.md").read_text()


def test_a_checkpoint_names_no_folder(finished_run, scenes, tmp_path):
    folder = shutil.copytree(finished_run / "epoch-04", tmp_path / "shared")
    assert scenes.parent.name not in (folder / "config.json").read_text("utf-8")
    assert CrossVL.load(folder).config.epochs == 4
