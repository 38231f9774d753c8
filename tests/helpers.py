"""Small models, small data sets, and ways to call the scripts."""

import copy
import importlib
import io
import json
import subprocess
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import Florence2Config, Florence2ForConditionalGeneration

import demo
from config import Config
from data import Step
from decode.pixels import normalize
from decode.processor import make_processor
from decode.scores import QUANTILES
from decode.vocabulary import BINS, Output, Vocabulary
from fast import FastDetector
from fast.training import FastTraining
from model import Batch, CrossVL, to_tokens
from readers.frames import Frame
from reporting.experiments import FIGURES
from runtime import pretrained
from runtime.code_hash import CODE_HASH
from runtime.run_folder import Run
from select_checkpoint import protocol
from train import make_optimizer, train_step

ROOT = Path(__file__).parent.parent
CLASSES = ["car", "traffic", "traffic light"]
QUICK = ["--model", "tiny", "--batch-size", "4", "--max-length", "32", "--watch", "2"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]


def call(script, *args):
    """Run a script's main() in this process, and return what it printed."""
    with patch("sys.argv", [f"{script}.py", *map(str, args)]), redirect_stdout(io.StringIO()) as out:
        try:
            importlib.import_module(script).main()
        except SystemExit as stop:
            if stop.code:
                raise
    return out.getvalue()


def refusal(function, *args):
    """The one line with which a script refuses."""
    with pytest.raises(SystemExit) as stop:
        function(*args)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def train(data, out, *flags, error_page=False):
    """The error page's plots would take a third of so short a run."""
    with nullcontext() if error_page else patch("select_checkpoint.explain"):
        return call("train", *QUICK, "--data", data, "--out", out, *flags)


def spawn(*args, cwd=ROOT):
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out


def small_florence(classes=CLASSES, dropout=0.0, seed=0):
    """Florence-2 with every feature of the real one: several stages, padded windows, and no zero
    bias to hide behind. At 64 px its first stage alone folds channel attention."""
    tokenizer = demo.make_tokenizer(classes)
    vision = {
        "depths": [1, 2], "embed_dim": [16, 48], "num_heads": [2, 4], "num_groups": [2, 4],
        "window_size": 6, "patch_size": [7, 3], "patch_stride": [4, 2], "patch_padding": [3, 1],
        "patch_prenorm": [False, True], "projection_dim": 32, "drop_path_rate": dropout,
    }  # fmt: skip
    text = {"model_type": "bart", "vocab_size": -(-len(tokenizer) // 64) * 64, "d_model": 32}
    text |= dict.fromkeys(["dropout", "attention_dropout", "activation_dropout"], dropout)
    for stack in ("encoder", "decoder"):
        text |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 48}
    torch.manual_seed(seed)
    config = Florence2Config(vision_config=vision, text_config=text, image_token_id=tokenizer.image_token_id)
    florence = Florence2ForConditionalGeneration(config)
    with torch.no_grad():
        for parameter in florence.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    processor = make_processor(tokenizer)
    return florence.eval(), processor


def save_florence(folder, florence, processor):
    florence.save_pretrained(folder)
    processor.save_pretrained(folder)


def random_boxes(rng, count, size, sides=(0.02, 0.3)):
    extent = rng.uniform(*sides, (count, 2))
    near = rng.uniform(0, 1 - extent)
    return np.hstack([near, near + extent]) * np.tile(size, 2)


def frame_with(boxes, labels, size=(640, 480), number=1, **more):
    boxes = np.array(boxes, dtype=float).reshape(-1, 4)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return Frame(
        number, f"{number}.png", size, boxes, np.array(labels, dtype=int), areas, np.zeros(len(boxes), bool), **more
    )


def random_examples(processor, counts, seed=0, size=64):
    """Pixels and targets for images with `counts` boxes."""
    rng, vocabulary = np.random.default_rng(seed), Vocabulary(processor.tokenizer, CLASSES)
    pixels = torch.from_numpy(rng.integers(256, size=(len(counts), size, size, 3), dtype=np.uint8))
    targets = [
        to_tokens(random_boxes(rng, n, (1, 1)), rng.integers(3, size=n), (1, 1), vocabulary, 1024)[0] for n in counts
    ]
    return pixels, targets


def batches_of(pixels, targets, size):
    return [Batch.of(pixels[i : i + size], targets[i : i + size]) for i in range(0, len(targets), size)]


def gradients(module):
    return {name: parameter.grad.clone() for name, parameter in module.named_parameters() if parameter.requires_grad}


def relative_error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


def save_image(path, size=(64, 48), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size).save(path)


def save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def coco_of(names, size=(64, 48), classes=("car", "person")):
    """Every image has one box of each class."""
    boxes = [(image, label) for image in range(1, len(names) + 1) for label in range(1, len(classes) + 1)]
    return {
        "images": [
            {"id": i, "file_name": name, "width": size[0], "height": size[1]} for i, name in enumerate(names, 1)
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(classes, 1)],
        "annotations": [
            {
                "id": n,
                "image_id": image,
                "category_id": label,
                "bbox": [8 * label, 6, 16, 12],
                "area": 192,
                "iscrowd": 0,
            }
            for n, (image, label) in enumerate(boxes, 1)
        ],
    }


def write_split(folder, names=("a.png", "b.png"), **options):
    for name in names:
        save_image(folder / name, seed=list(str(folder / name).encode()))
    return save_json(folder / "_annotations.coco.json", coco_of(names, **options))


MAVREC_CLIPS = {
    1: "Cortex_Park_crossroads_{0}",
    2: "Crossroad_campus_30Sec_{0}View_01",
    5: "Harbour_30Sec_{0}View_5",
    12: "sdu_30Sec_{0}View_6",
}


def write_mavrec(root, frames="labelled/{split}/{view}", test_frames="Test /Images/{view}", size=(320, 180)):
    """A replica of MAVREC's tree: four pairs a split, in opposite orders in the two views."""
    for number, split in enumerate(["train", "val", "test"]):
        for view, word in (("aerial", "drone"), ("ground", "ground")):
            names = [f"scene_{n}_{clip.format(word)}_{number + 1:06}.PNG" for n, clip in MAVREC_CLIPS.items()]
            names = names if view == "aerial" else names[::-1]
            folder = root / (test_frames if split == "test" else frames).format(split=split, view=view, word=word)
            for name in names:
                save_image(folder / name, size, seed=list(name.encode()))
            classes = ("car", "traffic_light") if view == "aerial" else ("traffic_light", "car")
            coco = coco_of(names, (600.0, 337) if split == "test" else size, classes)
            if split == "test":
                for image in coco["images"]:
                    image |= {"scene": int(image["file_name"].split("_")[1]), "frameID": number + 1}
                save_json(root / "Test " / "Annotations" / f"{view}_test_aligned_ids.json", coco)
            else:
                spelling = "valid" if (split, view) == ("val", "aerial") else split
                save_json(root / "labelled/supervised_annotations" / view / f"{view}_{spelling}.json", coco)
    return root


# The supplement's Table 4: mAP on validation and on test, at epochs 8, 9 and 10.
TABLE_4 = {
    ("baseline", 42): [(62.24, 59.36), (62.74, 56.91), (62.90, 56.36)],
    ("baseline", 123): [(62.94, 57.44), (64.53, 60.46), (58.19, 58.69)],
    ("baseline", 789): [(55.13, 59.02), (63.92, 59.17), (50.90, 57.32)],
    ("cpa", 42): [(63.76, 59.33), (63.62, 59.42), (63.64, 59.84)],
    ("cpa", 123): [(64.73, 61.71), (65.26, 62.00), (64.71, 62.01)],
    ("cpa", 789): [(63.10, 59.01), (64.45, 60.65), (64.24, 61.34)],
    ("curriculum", 42): [(65.80, 62.22), (66.80, 61.27), (69.92, 61.59)],
    ("curriculum", 123): [(59.10, 49.77), (56.33, 50.38), (55.35, 53.42)],
    ("curriculum", 789): [(64.11, 58.23), (63.93, 60.11), (63.72, 61.96)],
    ("both", 42): [(64.52, 58.89), (64.62, 59.62), (64.99, 61.84)],
    ("both", 123): [(64.42, 60.79), (66.14, 63.08), (66.81, 62.34)],
    ("both", 789): [(64.25, 58.93), (63.95, 59.01), (60.13, 58.81)],
}


def write_paper_runs(folder):
    """The supplement's Table 4 as twelve finished runs, selected by our protocol."""
    runs = []
    for (method, seed), rows in TABLE_4.items():

        def score(epoch, split, view, rows=rows):
            figures = dict.fromkeys(FIGURES) | {"mAP": rows[epoch - 8][split == "test"], "per_class": {}}
            return {"paper": figures, "scored": figures}

        runs.append(folder / f"{method}-{seed}")
        result = protocol([8, 9, 10], {"val": ["aerial"], "test": ["aerial"]}, score)
        save_json(runs[-1] / "result.json", result | {"label": ""})
        config = {
            "format": 2,
            "rules": 2,
            "settings": Config(method, seed, data=(str(folder / "MAVREC"),)).settings(),
            "data": {},
            "weights": "",
            "label": "",
        }
        save_json(
            runs[-1] / "config.json", config | {"kept_epochs": [8, 9, 10], "code_hash": CODE_HASH, "mavrec": True}
        )
        (runs[-1] / "log.jsonl").touch()
    return runs


BOXES = [("car", [8, 6, 24, 18]), ("person", [16, 6, 32, 18])]


def contents(loaded):
    return {
        (split, f.path.stem): [
            (loaded.classes[label], box.round(3).tolist()) for label, box in zip(f.labels, f.boxes, strict=True)
        ]
        for split, group in loaded.splits.items()
        for f in group
    }


def net_of(florence, processor, **settings):
    florence.config.crossvl = {"classes": CLASSES} | getattr(florence.config, "crossvl", {})
    return CrossVL(florence, processor, Config(**{"method": "baseline"} | settings)).to(florence.device).eval()


def make_net(cpa=True, dropout=0.0, lora=False, checkpointing=False, fast=True):
    """`net.fast` is its fast path."""
    florence, processor = small_florence(dropout=dropout)
    if lora:
        pretrained.add_lora(florence.requires_grad_(False), 4, 8)
        for name, parameter in florence.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.1)
    net = net_of(florence, processor, method="cpa" if cpa else "baseline")
    if cpa:
        net.cpa.estimator[2].p = dropout
    net.fast = FastTraining(net, fast, checkpointing)
    return net.train(), processor


def fast_detector(florence, processor, compile=False, **options):
    """As the commands have it."""
    detector = FastDetector(net_of(copy.copy(florence), processor), **options)
    detector.postprocess = None
    detector.compile = compile
    return detector


def plain_loss(net, pixels, targets):
    """The mean loss of a token, by transformers' own forward pass."""
    device = net.florence.device
    labels = pad_sequence([torch.tensor(target) for target in targets], batch_first=True, padding_value=-100).to(device)
    shifted = F.pad(labels[:, :-1], (1, 0), value=2).masked_fill(labels < 0, 1)
    ids = [net.florence.config.image_token_id] * ((pixels.shape[1] // 8) ** 2 + 1) + net.vocabulary.prompt
    ids = torch.tensor([ids] * len(pixels), device=device)
    logits = net.florence(input_ids=ids, pixel_values=normalize(pixels.to(device)), decoder_input_ids=shifted).logits
    return F.cross_entropy(logits.float().mT, labels)


def next_tokens(vocabulary, output):
    """The constraint, written the obvious way: what may follow `output`."""
    bins = range(vocabulary.first_bin, vocabulary.first_bin + BINS)
    if not output:
        return [vocabulary.bos]
    if vocabulary.eos in output:
        return [vocabulary.eos]
    into_box = sum(token in bins for token in output) % 4
    if into_box:
        return list(bins if into_box == 1 else range(output[-2], bins.stop))
    start = max(i for i, token in enumerate(output) if token in bins or token == vocabulary.bos) + 1
    name = output[start:]
    allowed = [other[len(name)] for other in vocabulary.names if other[: len(name)] == name and other != name]
    allowed += bins if name in vocabulary.names or output[-1] in bins else []
    return allowed + ([] if name else [vocabulary.eos])


def plain_generate(florence, processor, pixels, **options):
    inputs = processor(
        text=["<OD>"] * len(pixels), images=list(map(Image.fromarray, pixels.numpy())), return_tensors="pt"
    )
    out = florence.generate(**inputs.to(florence.device), **options, output_scores=True, return_dict_in_generate=True)
    rows = [row[: row.index(2) + 1] if 2 in row else row for row in out.sequences[:, 1:].tolist()]
    return rows, torch.stack(out.scores, 1).softmax(-1)


def plain_constrained(detector, processor, pixels):
    def rule(_, ids):
        return next_tokens(detector.net.vocabulary, ids[1:].tolist())

    return plain_generate(detector.net.florence, processor, pixels, prefix_allowed_tokens_fn=rule)


def generate(detector, pixels, rows=None):
    detector.batch_size = rows or len(pixels)
    return list(detector.generate(iter(pixels.numpy()), len(pixels)))


def detect(detector, pixels, sizes):
    return list(detector.stream(zip(pixels.numpy(), sizes, strict=True), len(pixels)))


def tokens_of(outputs):
    return [output.tokens for output in outputs]


def sure_of(vocabulary, tokens):
    """The output of a model that has no doubt."""
    bins = np.array(tokens)[:, None] - vocabulary.first_bin
    return Output(tokens, np.ones(len(tokens)), bins.repeat(QUANTILES, 1))


def run_step(net, batches, config, scaler=None, optimizer=None):
    lengths = [length for batch in batches for length in batch.lengths]
    step = Step(0, batches, len(lengths), sum(lengths))
    optimizer = optimizer or make_optimizer(net.parameters(), config)
    outputs, grad_norm = train_step(
        net, step, optimizer, scaler or torch.amp.GradScaler(net.florence.device.type), config
    )
    parts = {name: [out[name] for out in outputs] for name in outputs[0]}  # losses add up; images' values line up
    return {name: torch.cat(each) if each[0].ndim else sum(each) for name, each in parts.items()} | {
        "grad_norm": grad_norm
    }


def steps_of(folder):
    return [{k: v for k, v in line.items() if k != "images_per_second"} for line in Run(folder).read_log()]


def weights_of(folder, epoch):
    checkpoint = Run(folder).checkpoint(epoch)
    return {key: value for file in checkpoint.glob("*.safetensors") for key, value in load_file(file).items()}
