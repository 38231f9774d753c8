"""What a checkpoint holds beyond transformers' files, and that it loads as the network it was.

Florence-2's weights are in model.safetensors, CPA's in cpa.safetensors, and those of any other
layer of `CrossVL` in added.safetensors. `net` is always a `CrossVL`.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from decode.loading import REVISIONS, find_checkpoint, quiet_transformers, recorded_settings
from runtime import probe
from runtime.cli import Problem, first_few, say
from runtime.code_hash import CODE_HASH
from runtime.files import atomic_write, read_json, write_json
from runtime.migrations import settings_of_checkpoint

PREFIXES = {"model.safetensors": "florence.", "cpa.safetensors": "cpa.", "added.safetensors": ""}


def fingerprint(name: str) -> str:
    """Hash a local folder's weights, which can change under one name. A hub name gives ""
    instead."""
    folder = Path(find_checkpoint(name))
    files = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    digests = []
    for path in sorted(files):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    return " ".join(digests)


def recorded_in(name: str) -> dict[str, Any]:
    """Read what train.py wrote into a checkpoint's config.json, without loading its weights."""
    folder = Path(find_checkpoint(name))
    file = folder / "config.json"
    if not folder.parent.is_dir() and name not in REVISIONS:
        with suppress(Exception):  # loading the model then says what is wrong
            file = Path(hf_hub_download(name, file.name))
    return read_json(file).get("crossvl", {}) if file.is_file() else {}


def tensors_of(module: Any) -> dict[str, Tensor]:
    """Return the parameters and buffers themselves, so that a shared one is known by its id."""
    return module.state_dict(keep_vars=True)


def names_of(net: Any) -> set[str]:
    """Return the names that the weights have once any LoRA is merged."""
    return {name.replace(".base_layer.", ".") for name in tensors_of(net) if ".lora_" not in name}


def save_other_weights(net: Any, folder: Path) -> None:
    in_florence = set(map(id, tensors_of(net.florence).values()))
    files: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors_of(net).items():
        if id(tensor) not in in_florence:
            file = "cpa.safetensors" if name.startswith("cpa.") else "added.safetensors"
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            files.setdefault(file, {})[name.removeprefix(PREFIXES[file])] = copy
    for file, weights in files.items():
        save_file(weights, folder / file)


@contextmanager
def writing(folder: Path, net: Any) -> Iterator[Path]:
    """Yields a scratch folder to fill. It is then loaded again and compared with `net`, and is
    marked as a fork's unless it detects just as unmodified Florence-2 does with its weights."""
    with atomic_write(folder) as scratch, quiet_transformers(), torch.random.fork_rng(devices=[]):
        yield scratch
        begin_once(scratch)
        record(scratch, fork=True, code_hash=CODE_HASH)
        trained = probe.run(net)  # first, so that no work of a first call counts in the others
        again = type(net).load(scratch, net.florence.device)
        has_its_layers = names_of(again) == names_of(net)
        loaded = probe.run(again)
        del again
        if not has_its_layers or not probe.agree(loaded, trained):
            cause = "it would load as a different network from the one that was trained"
            advice = "create every layer, buffer and hook in CrossVL.__init__"
            raise Problem(f"{folder}: {cause}; {advice}")
        if probe.is_stock(loaded, scratch, net.florence.device):
            record(scratch, fork=False)


def begin_once(folder: Path) -> None:
    """Forbid a second <s>. Plain `generate` has no grammar, and could repeat it for ever."""
    settings = read_json(folder / "generation_config.json")
    bos = settings["bos_token_id"]
    rules = {"forced_bos_token_id": bos, "bad_words_ids": [[bos]]}
    write_json(folder / "generation_config.json", rules | settings, indent=2)


def record(folder: Path, **facts: Any) -> None:
    """Add facts to the `crossvl` section of a checkpoint's config.json."""
    config = read_json(folder / "config.json")
    config.setdefault("crossvl", {}).update(facts)
    write_json(folder / "config.json", config, indent=2)


class Saved:
    """A checkpoint's weights. It is made before `CrossVL`, which may wrap or change the layers that
    transformers has loaded."""

    def __init__(self, name: str | Path, florence: Any) -> None:
        self.name = name
        self.folder = Path(find_checkpoint(str(name)))
        self.fork = recorded_settings(florence)["fork"]
        self.code_hash = recorded_settings(florence).get("code_hash", CODE_HASH)
        self.is_ours = hasattr(florence.config, "crossvl") and self.folder.is_dir()
        self.settings = settings_of_checkpoint(recorded_settings(florence), self.folder)
        # transformers could not vouch for a fork's, whose layers may have other names.
        self.loaded = [] if self.fork else list(tensors_of(florence).values())

    def read(self) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for file, prefix in PREFIXES.items():
            if self.is_ours and (self.folder / file).is_file():
                try:
                    tensors = load_file(self.folder / file)
                except SafetensorError as error:
                    raise Problem(f"{self.folder / file}: cannot be loaded ({error})") from error
                weights |= {prefix + name: tensor for name, tensor in tensors.items()}
        return weights

    def copy_into(self, net: Any) -> tuple[list[str], list[str]]:
        """Returns the names of the net's weights that it lacks, and of its own that were unused."""
        saved, own = self.read(), tensors_of(net)
        fitting = {}
        for name, tensor in saved.items():
            if name in own and own[name].shape == tensor.shape:
                fitting[name] = tensor
        for name, tensor in fitting.items():
            if not torch.equal(own[name], tensor):  # most are, and then need no memory of their own
                own[name].detach().copy_(tensor)
        filled = set(map(id, self.loaded)) | {id(own[name]) for name in fitting}
        lacking = [name for name, tensor in own.items() if id(tensor) not in filled]
        unused = [name for name in saved if name not in fitting]
        if self.fork and any(name.startswith("florence.") for name in lacking):
            raise self.of_other_code(f"it has no weights for {lacking[0]}")
        return lacking, unused

    def start_training(self, net: Any) -> None:
        """Load the weights for training. A layer that the checkpoint lacks keeps its initial
        ones."""
        lacking, unused = self.copy_into(net)
        if net.cpa is None:
            unused = [name for name in unused if not name.startswith("cpa.")]
        if unused and (lacking or self.fork):
            say(f"note: {self.name} has weights that fit no layer here: {first_few(unused, 3)}")
        if self.fork and self.code_hash != CODE_HASH:
            say(f"note: a fork trained {self.name}; this run has its weights, and not its code")

    def restore(self, net: Any) -> None:
        """Load the weights for detection. The checkpoint may lack only layers that detection does
        not use, such as a new pathway of CPA. They are filled with NaN, so that any use of them
        shows."""
        lacking, unused = self.copy_into(net)
        if lacking:
            for name, tensor in tensors_of(net).items():
                if name in lacking and tensor.is_floating_point():
                    tensor.detach().fill_(torch.nan)
            try:
                probe.run(net)
            except FloatingPointError:
                names = first_few(sorted(lacking), 3)
                raise self.of_other_code(f"it has no weights for {names}") from None

        if self.code_hash == CODE_HASH:
            return
        if self.fork and unused:
            raise self.of_other_code(f"no layer here takes its {unused[0]}")
        if self.fork and probe.is_stock(probe.run(net), self.folder, net.florence.device):
            anyway = 'or set "fork" to false in its config.json'
            cause = "a fork that detects in its own way trained it, and this model.py is unmodified"
            raise Problem(f"{self.name}: {cause}; use the code that trained it, {anyway}")
        say(f"note: the code has changed since {self.name} was trained, and today's code runs it")

    def of_other_code(self, cause: str) -> Problem:
        advice = "use the code that trained it"
        return Problem(f"{self.name}: it does not fit the network in model.py ({cause}); {advice}")
