import json
import os
import re

import pytest
import torch
from helpers import CLASSES, ROOT, net_of, save_florence, save_json, small_florence, spawn
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import BartTokenizer, Florence2Config, Florence2ForConditionalGeneration

from decode import microsoft
from decode.loading import load_florence
from decode.vocabulary import Vocabulary
from runtime.pretrained import add_lora, fit_processor


def original_name(name):
    """transformers' name for a tensor -> Microsoft's."""
    name = name.removeprefix("model.").removeprefix("multi_modal_projector.")
    for pattern, replacement in [
        (r"^language_model\.", "language_model.model."),
        (r"^lm_head", "language_model.lm_head"),
        (r"image_projection\.weight", "image_projection"),
        (r"image_position_embed", "image_pos_embed"),
        (r"\.conv\.", ".proj."),
        (r"\.(conv[12])\.", r".\1.fn.dw."),
        (r"\.ffn\.", ".ffn.fn.net."),
        (r"\.norm2\.", ".ffn.norm."),
        (r"\.(window|channel)_attn\.", r".\1_attn.fn."),
        (r"spatial_block\.norm1", "spatial_block.window_attn.norm"),
        (r"channel_block\.norm1", "channel_block.channel_attn.norm"),
    ]:
        name = re.sub(pattern, replacement, name)
    return name


def write_original(folder, change=lambda weights: None, file="model.safetensors"):
    """A small model in Microsoft's format, with the bare BART tokenizer that comes with it."""
    florence, processor = small_florence()
    bpe = json.loads(processor.tokenizer.backend_tokenizer.to_str())["model"]
    words = bpe["vocab"] | {"<mask>": len(bpe["vocab"])}
    BartTokenizer(vocab=words, merges=list(map(tuple, bpe["merges"]))).save_pretrained(folder)
    florence.resize_token_embeddings(len(words) + 1024, mean_resizing=False)
    vision = florence.config.vision_config.to_dict()
    vision |= {"dim_embed": vision.pop("embed_dim"), "image_pos_embed": {"max_pos_embeddings": 50}, "model_type": ""}
    vision["visual_temporal_embedding"] = {"max_temporal_embeddings": 100}
    text = florence.config.text_config.to_dict() | {"num_beams": 3}
    remote = {"AutoConfig": "configuration_florence2.Florence2Config"}
    save_json(
        folder / "config.json",
        {"model_type": "florence2", "vision_config": vision, "text_config": text, "auto_map": remote},
    )
    (folder / "configuration_florence2.py").write_text("raise SystemExit('remote code ran')")
    weights = {original_name(name): tensor.clone() for name, tensor in florence.state_dict().items()}
    weights["image_projection"] = weights["image_projection"].T.contiguous()
    weights["language_model.final_logits_bias"] = torch.zeros(1, text["vocab_size"])
    change(weights)
    (save_file if file.endswith("safetensors") else torch.save)(weights, folder / file)
    return florence, len(words)


def prepare(folder):
    florence, processor = load_florence(str(folder))
    fit_processor(florence, processor, 32, 64)
    return florence, processor


def keep_only_the_head(weights):
    for name in [name for name in weights if "embed_tokens" in name or "shared" in name]:
        del weights[name]


@pytest.mark.parametrize("options", [{}, {"change": keep_only_the_head}, {"file": "pytorch_model.bin"}])
def test_microsofts_format_gives_the_same_logits(tmp_path, options):
    expected, words = write_original(tmp_path, **options)
    florence, processor = prepare(tmp_path)
    assert Vocabulary(processor.tokenizer, CLASSES).first_bin == words + 4
    assert florence.config.image_token_id == processor.image_token_id == words + 1024
    inputs = processor(text="<OD>", images=Image.linear_gradient("L").convert("RGB"), return_tensors="pt")
    logits = florence(**inputs, decoder_input_ids=torch.tensor([[2, 0, 400]])).logits
    expected.config.image_token_id = 3
    inputs["input_ids"][inputs["input_ids"] == words + 1024] = 3
    torch.testing.assert_close(
        logits[..., : words + 1024], expected(**inputs, decoder_input_ids=torch.tensor([[2, 0, 400]])).logits
    )

    net_of(florence, processor).save(tmp_path / "saved")
    assert load_florence(str(tmp_path / "saved"))[1].image_token_id == words + 1024


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda weights: weights.pop("image_proj_norm.bias"), "missing"),
        (lambda weights: weights.update(image_projection=torch.zeros(3, 3)), "wrong shape"),
        (lambda weights: weights["language_model.final_logits_bias"].add_(1), "final_logits_bias"),
        (lambda weights: weights["language_model.model.shared.weight"].add_(1), "embeddings differ"),
    ],
)
def test_what_cannot_be_converted_is_refused(tmp_path, change, cause):
    write_original(tmp_path, change)
    with pytest.raises(OSError, match=cause):
        load_florence(str(tmp_path))


@pytest.mark.filterwarnings("ignore:Input and output embeddings are no longer tied")
def test_a_head_that_was_trained_apart_stays_apart(tmp_path):
    expected, words = write_original(tmp_path, lambda weights: weights["language_model.lm_head.weight"].mul_(2))
    florence, processor = prepare(tmp_path)
    net = net_of(florence, processor)
    net.save(tmp_path / "saved")
    add_lora(florence.requires_grad_(False), 2, 2)
    net.eval().save(tmp_path / "merged")
    for folder in ("saved", "merged"):
        loaded, _ = load_florence(str(tmp_path / folder))
        assert torch.equal(loaded.lm_head.weight[: words + 1024], 2 * expected.lm_head.weight)
        for stack in (loaded.model.language_model.encoder, loaded.model.language_model.decoder):
            assert stack.embed_tokens.weight is loaded.get_input_embeddings().weight
            assert torch.equal(stack.embed_tokens.weight[: words + 1024], expected.lm_head.weight)


def test_a_native_config_may_keep_the_originals_keys(tmp_path):
    """transformers' conversion script passes them all on, and the published config has them."""
    expected, processor = small_florence()
    save_florence(tmp_path / "model", expected, processor)
    config = json.loads((tmp_path / "model/config.json").read_bytes())
    config["vision_config"] |= {
        "dim_embed": config["vision_config"]["embed_dim"],
        "image_pos_embed": {"type": "learned_abs_2d", "max_pos_embeddings": 50},
        "visual_temporal_embedding": {"type": "COSINE", "max_temporal_embeddings": 100},
    }
    config["text_config"] |= {"num_beams": 3, "no_repeat_ngram_size": 3, "early_stopping": True}
    save_json(tmp_path / "model/config.json", config)
    net_of(*prepare(tmp_path / "model")).save(tmp_path / "epoch")
    torch.testing.assert_close(load_florence(str(tmp_path / "epoch"))[0].state_dict(), expected.state_dict())


def test_a_broken_download_is_one_line(tmp_path):
    write_original(tmp_path, file="pytorch_model.bin")
    os.truncate(tmp_path / "pytorch_model.bin", 90_000)
    with pytest.raises(OSError, match="cannot be loaded"):
        load_florence(str(tmp_path))


def test_half_precision_loads_as_fp32_and_missing_weights_are_refused(tmp_path):
    florence, processor = small_florence()
    save_florence(tmp_path, florence.half(), processor)
    assert {parameter.dtype for parameter in load_florence(str(tmp_path))[0].parameters()} == {torch.float32}
    weights = load_file(file := tmp_path / "model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in weights.items() if "fc2.bias" not in name}, file, {"format": "pt"}
    )
    with pytest.raises(OSError, match="missing"):
        load_florence(str(tmp_path))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(OSError, match="cannot be loaded"):
        load_florence(str(tmp_path))


def test_a_model_that_cannot_be_fetched_is_one_line(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="could not be fetched"):
        load_florence("nobody/nothing")


@pytest.mark.parametrize("scale", [1, 2])
def test_the_real_tensor_names_convert_at_base_and_other_widths(samples, scale):
    original = json.loads((samples / "florence-2/microsoft/config.json").read_bytes())
    shapes = json.loads((samples / "florence-2/microsoft/tensor-names.json").read_bytes())
    tokenizer = type("Tokenizer", (), {"image_token_id": 51289, "__len__": lambda _: 51290})()
    if scale == 2:  # Florence-2-large
        original["vision_config"] |= {"dim_embed": [256, 512, 1024, 2048], "projection_dim": 1024}
        original["text_config"] |= {"d_model": 1024, "max_position_embeddings": 4096}
        for stack in ("encoder", "decoder"):
            original["text_config"] |= {f"{stack}_layers": 12, f"{stack}_attention_heads": 16, f"{stack}_ffn_dim": 4096}
    config = microsoft.convert_config(original, tokenizer)
    with torch.device("meta"):
        florence = Florence2ForConditionalGeneration(config)
    names = {microsoft.rename(original_name(name)): name for name in florence.state_dict() if name != "lm_head.weight"}
    assert all(ours == theirs for ours, theirs in names.items())
    if scale == 1:
        assert sum(parameter.numel() for parameter in florence.parameters()) == 231_443_968
        assert set(map(original_name, florence.state_dict())) == shapes.keys() - {"language_model.final_logits_bias"}
        native = Florence2Config.from_pretrained(samples / "florence-2/native")
        for key in ("dropout", "attention_dropout", "activation_dropout", "vocab_size", "scale_embedding"):
            assert getattr(config.text_config, key) == getattr(native.text_config, key)
        added = json.loads((samples / "florence-2/native/added_tokens.json").read_bytes())
        assert sorted(added, key=added.get) == [*microsoft.ADDED_TOKENS, "<image>"]
    else:
        assert 770e6 < sum(parameter.numel() for parameter in florence.parameters()) < 780e6


STAYS_AS_IT_WAS = """
import sys
from transformers.utils import logging
before = logging.get_verbosity(), logging.is_progress_bar_enabled()
from decode import Detector
Detector.from_pretrained(sys.argv[1])([sys.argv[2]])
assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == before == (logging.WARNING, True)
assert logging.set_tqdm_hook(None) is None
"""


def test_decode_is_quiet_and_leaves_the_logging_of_transformers_as_it_was(finished_run):
    process = spawn("-c", STAYS_AS_IT_WAS, finished_run, ROOT / "docs/scene.png")
    assert process.communicate() == ("", "") and not process.returncode
