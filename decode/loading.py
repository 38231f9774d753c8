"""A folder or a hub name -> Florence-2 and its processor. As in transformers, a checkpoint that
cannot be used is an OSError."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from . import microsoft
from .nms import NMS_IOU
from .processor import make_processor

REVISIONS = {"florence-community/Florence-2-base": "00921df66db728a9ceb750f5eca43e5c203a2051"}
MODEL_FILES = ["*.json", "*.txt", "*.safetensors", "pytorch_model*.bin"]


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers' warnings and progress bars for the duration of the block."""
    logs = transformers.utils.logging
    verbosity = logs.get_verbosity()
    hook = logs.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    logs.set_verbosity_error()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        logs.set_tqdm_hook(hook)


def recorded_settings(florence: Any) -> dict[str, Any]:
    """The settings that train.py wrote into the checkpoint's config.json, or their defaults."""
    defaults = {
        "classes": None,
        "chosen_classes": [],
        "label": "",
        "max_length": florence.config.text_config.max_position_embeddings,
        "tiles": 1,
        "nms": NMS_IOU,
        "pool_bins": False,
        "best_threshold": None,  # on validation; a run records it once it has scored this epoch
        "fork": False,  # whether an edited model.py trained it, so that its boxes would differ here
    }
    return defaults | getattr(florence.config, "crossvl", {})


def find_checkpoint(name: str) -> str:
    """A run's folder stands for its selected epoch."""
    result = Path(name, "result.json")
    if result.is_file():
        try:
            return str(Path(name, f"epoch-{json.loads(result.read_bytes())['epoch']:02}"))
        except (ValueError, KeyError, TypeError) as error:
            raise OSError(f"{result}: it does not say which epoch was selected") from error
    if Path(name, "log.jsonl").is_file():
        advice = "finish it, or give an epoch's folder"
        raise OSError(f"{name}: this run has not selected an epoch yet; {advice}")
    return name


def load_florence(name: str) -> tuple[Any, Any]:
    """The model comes in fp32 and in eval mode."""
    folder = Path(find_checkpoint(name))
    if not folder.is_dir():
        if folder.parent.is_dir():  # probably a mistyped path, so do not ask the hub
            raise OSError(f"{name}: not a folder")
        try:
            revision = REVISIONS.get(name)
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=MODEL_FILES))
        except Exception as error:  # the hub's client passes on many libraries' errors
            cause = f"it could not be fetched from huggingface.co ({type(error).__name__})"
            raise OSError(f"{name}: not a folder, and {cause}") from error

    if (folder / "adapter_config.json").is_file():  # transformers would load its base model
        advice = "save model.merge_and_unload() and the processor into a new folder"
        raise OSError(f"{name}: it is a peft adapter, and not a whole model; {advice}")
    if not (folder / "config.json").is_file():
        raise OSError(f"{name}: not a Florence-2 checkpoint; it has no config.json")
    try:
        return read_checkpoint(folder)
    except Exception as error:  # each library reports a damaged file in its own way
        raise OSError(f"{name}: cannot be loaded ({type(error).__name__}: {error})") from error


@quiet_transformers()  # the cases that it would warn of raise errors below
def read_checkpoint(folder: Path) -> tuple[Any, Any]:
    saved = json.loads((folder / "config.json").read_bytes())
    if saved.get("model_type") != "florence2":
        raise ValueError("not a Florence-2 checkpoint; its config.json is another model's")
    if not (folder / "tokenizer.json").is_file() and not (folder / "vocab.json").is_file():
        raise ValueError("it has no tokenizer; save the processor into this folder too")

    network: Any = transformers.Florence2ForConditionalGeneration
    options: dict[str, Any] = {
        "dtype": torch.float32,  # at a rate of 1e-6, most half-precision weights could not move
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    if microsoft.is_original(saved):
        processor = make_processor(microsoft.convert_tokenizer(folder))
        config = microsoft.convert_config(saved, processor.tokenizer)
        options["state_dict"] = microsoft.convert_weights(folder, config.text_config.vocab_size)
        florence, report = network.from_pretrained(None, config=config, **options)
    else:
        processor = transformers.Florence2Processor.from_pretrained(folder)
        florence, report = network.from_pretrained(folder, **options)

    # transformers would fill these with random numbers, and only warn. A fork's weights may have
    # other names, and are checked once model.py has built its layers.
    absent = sorted(report["missing_keys"]) + sorted(key for key, *_ in report["mismatched_keys"])
    if absent and not recorded_settings(florence)["fork"]:
        fault = "weights are missing or have the wrong shape"
        raise ValueError(f"{len(absent)} of its {fault}, such as {absent[0]}")
    if "<loc_999>" not in processor.tokenizer.get_added_vocab():
        raise ValueError("its tokenizer has no location tokens")
    return florence, processor
