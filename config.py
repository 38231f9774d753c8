"""Every setting of a run. Each field is a flag of train.py.

The defaults are those of the supplement's Table 1.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

import demo
from decode.loading import find_checkpoint
from decode.tiles import MAX_TILES
from readers.frames import READER_VERSION, Dataset
from readers.seen import images_seen
from runtime.cli import Problem, Switch, in_a_study
from runtime.files import read_json
from runtime.parallel import CORES, Precision
from runtime.run_folder import Run, folder_for_todays_code

FLORENCE = "florence-community/Florence-2-base"
Method = Literal["baseline", "cpa", "curriculum", "both"]
BoxOrder = Literal["large-first", "left-first"]


@dataclass
class Config:
    """Fine-tune Florence-2, select an epoch on validation, and test it.
    With no --data or $MAVREC_ROOT, run the built-in demo, which has smaller defaults."""

    # baseline is plain fine-tuning; cpa adds the routing module and its two losses; curriculum
    # starts with batches of ground-aerial pairs; both is the paper's CrossVL
    method: Method = "both"
    seed: int = 42  # of the initial weights, the order of the data and dropout
    recipe: Literal["paper", "strong"] = "paper"  # strong adds augmentation, for small data sets
    data: tuple[str, ...] = ()  # a folder or data.yaml, or GROUND AERIAL; by default $MAVREC_ROOT
    model: str = FLORENCE  # a hub name, a checkpoint, a run's folder, or the demo's `tiny`
    out: str | None = None  # the run's folder; by default runs/METHOD-SEED
    tag: str | None = None  # a name for your change to the code, which keeps its runs apart
    limit: int | None = None  # use this many images of each split, for a quick trial
    classes: tuple[str, ...] = ()  # keep only these classes; OLD=NEW renames or merges one

    epochs: int = 10  # 0 scores the model without training it
    batch_size: int = 8  # images in one forward pass; by default halved until it fits the GPU
    accumulation: int = 2  # a step has batch size x accumulation images, on all GPUs together
    image_size: int = 768  # Florence-2's own size; the supplement says 384
    max_length: int = 1024  # the most tokens in a target or an output
    lr: float = 1e-6  # the peak learning rate
    scheduler: Literal["cosine", "constant"] = "cosine"
    warmup_steps: int = 500  # or a tenth of the run, if that is less
    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    max_grad_norm: float = 1.0
    precision: Precision = "auto"  # auto is fp16 on CUDA and fp32 elsewhere
    gradient_checkpointing: Switch = None  # on by default for a CPU, or a GPU short of memory

    align_weight: float = 0.1  # the weight of CPA's alignment loss
    entropy_weight: float = 0.01  # the weight of the gate's entropy; below 0, it spreads routing
    single_path: bool = False  # one linear pathway in place of CPA, as in the paper's Table 2
    t1: float = 0.3  # until this fraction of training, every image comes with its partner
    t2: float = 0.7  # from this fraction of training on, no image does
    pair_probability: tuple[float, float] = (1.0, 0.0)  # a pair's chance before t1, and after t2
    random_partners: bool = False  # pair each image with any image of the other view
    lora: int = 0  # train only LoRA adapters of this rank; the paper tried 16
    lora_alpha: int = 32

    freeze: Literal["nothing", "vision"] = "nothing"  # vision freezes the image encoder, DaViT
    min_steps: int = 0  # repeat the data within each epoch, until the run has this many steps
    tiles: int = 1  # also train and detect on each image's n x n overlapping tiles
    mosaic: float = 0.0  # the chance that an image becomes a mosaic with three others
    flip: float = 0.0  # the chance of a horizontal flip
    zoom: float = 0.0  # rescale each image by up to (1 + this) times, either way, and shift it
    box_order: BoxOrder = "large-first"  # the order of a class's boxes in a target
    pool_bins: bool = False  # find more boxes in crowded images; see docs/method.md

    keep: int = 3  # save this many last epochs, and select among them
    nms: float = 0.5  # the IoU threshold of non-maximum suppression
    watch: int = 32  # validation images to score after each epoch; they select nothing
    eval_batch_size: int | None = None  # images decoded together; by default what fits the device

    device: str = "auto"  # auto is cuda if there is a GPU, and else cpu
    workers: int = CORES  # threads that load images; by default one for each core
    cache: bool = True  # keep resized images on disk, in $CROSSVL_CACHE or ~/.cache/crossvl
    fast: bool = True  # --no-fast runs transformers' own layers and its generate
    compile: Switch = None  # use torch.compile; by default on CUDA, for 20,000 images or more
    save_minutes: float = 5.0  # how often to save the state that a killed run resumes from
    wandb: bool = False  # send the log to Weights & Biases

    def __post_init__(self) -> None:
        self.given: set[str] = set()  # the settings that the command line names

    @property
    def uses_cpa(self) -> bool:
        return self.method in ("cpa", "both")

    @property
    def uses_curriculum(self) -> bool:
        return self.method in ("curriculum", "both")

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulation

    @property
    def loss_weights(self) -> dict[str, float]:
        return {"detection": 1.0, "align": self.align_weight, "entropy": self.entropy_weight}

    def for_checkpoint(self, dataset: Dataset, before: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint remembers how it is to be used. `before` is what the model came with."""
        settings = {key: value for key, value in self.settings().items() if key not in NOT_SHARED}
        usage = {
            "classes": dataset.classes,
            "label": dataset.label,
            "max_length": self.max_length,
            "tiles": self.tiles,
            "nms": self.nms,
            "pool_bins": self.pool_bins,
            "chosen_classes": list(self.classes),
            "settings": settings,
            **images_seen(dataset, self.epochs),
        }
        if self.epochs == 0 and before["classes"] is None:  # it keeps its own words and positions
            del usage["classes"]
            if self.max_length == Config.max_length:
                del usage["max_length"]
        return usage

    @classmethod
    def of_checkpoint(cls, settings: dict[str, Any]) -> "Config":
        """A flag that is newer than the checkpoint has its default."""
        known = cls().settings()
        return cls(**{key: value for key, value in settings.items() if key in known})

    def changes_from(self, stored: dict[str, Any], flags_only: bool) -> list[str]:
        """How it differs from a stored run's settings, or only the command line's flags do."""
        asked = self.settings()
        if flags_only:
            asked = stored | {key: value for key, value in asked.items() if key in self.given}
        then, now = defining_settings(stored), defining_settings(asked)
        changes = []
        for key in sorted(then | now):
            if then.get(key) != now.get(key):
                changes.append(f"{key} was {then.get(key)} and is now {now.get(key)}")
        return changes

    def settings(self) -> dict[str, Any]:
        """As a run's config.json holds them."""
        return json.loads(json.dumps(asdict(self)))


# The defaults that differ for --model tiny.
TINY: dict[str, Any] = {
    "epochs": 4,
    "batch_size": 16,
    "accumulation": 1,
    "image_size": 64,
    "lr": 2e-3,
    "gradient_checkpointing": False,
    "compile": False,
    "eval_batch_size": 64,
    "workers": 0,
}

# And for the tiny model on the demo's scenes. With these, its seeds agree within 2 mAP.
DEMO: dict[str, Any] = {"epochs": 7, "box_order": "left-first"}

# The defaults that differ for --recipe strong. docs/your-data.md has what it is worth.
STRONG: dict[str, Any] = {"mosaic": 0.5, "flip": 0.5, "zoom": 0.3, "pool_bins": True}

# These change how the work is done, and not what it computes. Data is compared by its content.
FREE_SETTINGS = {
    "out", "data", "device", "workers", "batch_size", "accumulation", "eval_batch_size",
    "gradient_checkpointing", "fast", "compile", "cache", "save_minutes", "wandb",
}  # fmt: skip
NOT_SHARED = {"out", "data", "model"}  # a checkpoint may be published, so it holds no paths

LOWEST = {
    "limit": 1, "batch_size": 1, "accumulation": 1, "keep": 1, "watch": 1, "eval_batch_size": 1,
    "seed": 0, "epochs": 0, "lr": 0, "warmup_steps": 0, "weight_decay": 0, "eps": 0, "lora": 0,
    "workers": 0, "save_minutes": 0, "align_weight": 0, "entropy_weight": -math.inf,
    "image_size": 16, "max_length": 8, "max_grad_norm": 1e-9, "min_steps": 0,
}  # fmt: skip


def flags_in(args: Sequence[str]) -> set[str]:
    """The settings that a command line names."""
    flags = [arg.split("=")[0].replace("-", "_") for arg in args if arg.startswith("--")]
    return {flag.removeprefix("__").removeprefix("no_") for flag in flags}


def defaults_for(model: str, recipe: str, lora: int, data: Sequence[str]) -> dict[str, Any]:
    """Those that differ from Config's."""
    defaults = dict(TINY) if model == "tiny" else {}
    if model == "tiny" and not data:
        defaults |= DEMO
    if recipe == "strong":
        defaults |= STRONG
        defaults["min_steps"] = 8000 if model == "tiny" else 2000  # tiny starts from nothing
        defaults.setdefault("lr", 1e-5 if lora else 5e-6)
    return defaults


def read_config(args: Sequence[str]) -> Config:
    """The command line -> a checked Config. A flag that is given wins over any default."""
    config = tyro.cli(Config, args=args)
    given = config.given = flags_in(args)

    if not config.data and os.environ.get("MAVREC_ROOT"):
        config.data = (os.environ["MAVREC_ROOT"],)
    config.data = tuple(os.path.abspath(folder) for folder in config.data)
    if not config.data and "model" not in given:
        config.model = "tiny"

    for name, value in defaults_for(config.model, config.recipe, config.lora, config.data).items():
        if name not in given:
            setattr(config, name, value)
    if "epochs" in given and "min_steps" not in given:
        config.min_steps = 0
    if config.model != "tiny" and Path(config.model).is_dir():
        config.model = str(Path(config.model).resolve())
        inherit(config)
    check(config)
    if config.limit and config.min_steps and "min_steps" not in given:
        # A trial must be quick. A run that has begun keeps its length.
        begun = Run(run_path(config)).begun().get("settings", {})
        config.min_steps = begun.get("min_steps", 0)
    return config


def inherit(config: Config) -> None:
    """A checkpoint of ours is trained on as it was trained. A stored run resumes as it began."""

    def its_reader_version() -> int:
        stored = run_path(config) / "config.json"
        return read_json(stored).get("rules", 1) if stored.is_file() else READER_VERSION

    saved = Path(find_checkpoint(config.model), "config.json")
    if its_reader_version() == 1:
        return
    checkpoint = read_json(saved) if saved.is_file() else {}
    trained = checkpoint.get("crossvl")
    if not trained:
        return
    processor = read_json(saved.with_name("processor_config.json"))
    trained["image_size"] = processor["image_processor"]["size"]["height"]
    for name in ({"image_size", "tiles", "max_length", "nms"} & trained.keys()) - config.given:
        setattr(config, name, trained[name])
    if "box_order" in trained.get("settings", {}) and "box_order" not in config.given:
        config.box_order = trained["settings"]["box_order"]
    if trained.get("pool_bins") and "pool_bins" not in config.given:
        config.pool_bins = True
    is_tiny = checkpoint["text_config"]["d_model"] == demo.WIDTH
    if is_tiny and config.recipe == "strong" and "lr" not in config.given:
        config.lr = TINY["lr"]  # Florence-2's rate would not move it
    if "classes" not in config.given and its_reader_version() > 2:
        config.classes = tuple(trained.get("chosen_classes", ()))


def keep_stored_defaults(config: Config) -> None:
    """A demo run that was begun before DEMO existed resumes with the settings that it had."""
    folder = run_path(config)
    stored = Run(folder).begun().get("settings")
    if stored and not config.data and "box_order" not in stored:
        config.out = str(folder)
        for name in DEMO.keys() - config.given:
            setattr(config, name, stored.get(name, getattr(Config, name)))


def check(config: Config) -> None:
    for name, lowest in LOWEST.items():
        value = getattr(config, name)
        if value is not None and not (math.isfinite(value) and value >= lowest):
            flag = name.replace("_", "-")
            raise Problem(f"--{flag} is {value}, and must be a number of at least {lowest}")
    check_tiles(config.tiles)
    if config.tag is not None and not re.fullmatch(r"[\w.-]{0,39}\w", config.tag):
        raise Problem("--tag goes into a folder's name: give up to 40 letters, digits and - _ .")
    if not 0 <= config.t1 <= config.t2 <= 1:
        raise Problem("--t1 and --t2 are shares of the run, and need 0 <= t1 <= t2 <= 1")
    if not all(0 <= share <= 1 for share in (config.nms, *config.pair_probability)):
        raise Problem("--nms and --pair-probability must be from 0 to 1")
    if not all(0 <= each <= 1 for each in (config.mosaic, config.flip, config.zoom)):
        raise Problem("--mosaic, --flip and --zoom must be from 0 to 1")
    if not all(0 <= beta < 1 for beta in config.betas):
        raise Problem("--betas must be from 0 to below 1")
    if config.uses_curriculum and config.global_batch % 2:
        need = "an even --batch-size x --accumulation"
        raise Problem(f"a pair shares a step, so --method {config.method} needs {need}")


def unused_flags(config: Config) -> dict[str, str]:
    """Each flag that is set, and would do nothing, with what it needs."""
    needs: dict[str, str] = {}
    if not config.uses_cpa:
        cpa_flags = ["single_path", "align_weight", "entropy_weight"]
        needs |= dict.fromkeys(cpa_flags, "--method cpa or both")
    elif config.single_path:
        needs["entropy_weight"] = "CPA's gate, which --single-path leaves out"
    if not config.uses_curriculum:
        curriculum_flags = ["t1", "t2", "pair_probability", "random_partners"]
        needs |= dict.fromkeys(curriculum_flags, "--method curriculum or both")
    elif config.pair_probability[0] == config.pair_probability[1]:
        needs |= dict.fromkeys(["t1", "t2"], "two different values of --pair-probability")
    if not any(config.pair_probability):
        needs["random_partners"] = "a --pair-probability above 0"
    if not config.lora:
        needs["lora_alpha"] = "--lora"
    if not config.fast and config.compile:
        needs["compile"] = "the fast path, which --no-fast turns off"

    unused = {}
    for name, need in needs.items():
        if name in config.given and getattr(config, name) != getattr(Config, name):
            unused[f"--{name.replace('_', '-')}"] = need
    return unused


def refuse_unused_flags(config: Config) -> None:
    """A study gives its flags to every method, and a run that has begun keeps its own."""
    if in_a_study() or (run_path(config) / "config.json").is_file():
        return
    for flag, need in unused_flags(config).items():
        raise Problem(f"{flag} would do nothing in this run: it needs {need}")


def check_tiles(n: int) -> None:
    if not 1 <= n <= MAX_TILES:
        raise Problem(f"--tiles is {n}, and must be from 1 to {MAX_TILES}")


def default_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """For a run's model and recipe."""
    model, recipe = settings["model"], settings.get("recipe", "paper")
    defaults = Config(**defaults_for(model, recipe, settings["lora"], settings["data"]))
    if model == "tiny":
        defaults.model = model
    return defaults.settings()


def defining_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that make a run what it is. A flag that is newer than the run counts as off."""
    settings = Config().settings() | settings
    defining = {key: value for key, value in settings.items() if key not in FREE_SETTINGS}
    defining["global_batch"] = settings["batch_size"] * settings["accumulation"]
    return defining


def non_default_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The defining ones, beyond method and seed, that are not its model's and recipe's defaults."""
    defaults = defining_settings(default_settings(settings))
    changed = {}
    for key, value in sorted(defining_settings(settings).items()):
        if value != defaults.get(key) and key not in ("method", "seed"):
            changed[key] = value
    return changed


def run_name(config: Config) -> str:
    """both-42, or both-42-tag=peak-epochs=2."""
    changed = non_default_settings(config.settings())
    if "model" in changed or (config.model == "tiny" and config.data):
        changed["model"] = Path(config.model).name

    name = f"{config.method}-{config.seed}"
    if config.tag:  # first, where a long name cannot lose it
        name += f"-tag={changed.pop('tag')}"
    for key, value in changed.items():
        text = re.sub(r"[^a-zA-Z0-9.-]+", "_", str(value)).strip("_")
        name += f"-{key}={text}"
    if len(name) > 120:
        name = f"{name[:110]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return name


def run_path(config: Config) -> Path:
    """A run that the user named keeps its folder. Any other gets a new one after an edit."""
    if config.out:
        return Path(config.out)
    folder = Path("runs" if config.data else "runs/demo") / run_name(config)
    return folder if config.tag else folder_for_todays_code(folder)
