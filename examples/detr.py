"""CrossVL on another model: fine-tune a transformers detector, such as DETR, as train.py does.

    pip install timm torchvision
    python examples/detr.py --data PHOTOS --method cpa
    python examples/detr.py --data MAVREC --model SenseTime/deformable-detr --image-size 800

The data, the curriculum, CPA, the training step, the scorer and the selection all come from the
root's files. The figures go beside the run's folder, where report.py finds them.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import supervision as sv
import torch
import tyro
from torch import Tensor, nn
from torchvision.ops import box_convert
from transformers import AutoImageProcessor, AutoModelForObjectDetection

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the root's files

from config import Config, Method, check
from cpa import CPA
from data import Step, load_training_data, make_curriculum, subset
from decode.loading import quiet_transformers
from decode.names import labels_for
from evaluate import score
from readers.augment import Augmentation, Variant, change_pixels
from readers.fingerprint import as_text
from readers.frames import Frame, by_view
from readers.images import FrameCache
from reporting import pictures, results, routing_analysis, terminal
from runtime.cli import Problem, one_line_errors, progress
from runtime.files import is_unused, write_json
from runtime.parallel import Precision, copy_to_cpu, find_device, prefetch
from runtime.run_folder import Run
from select_checkpoint import protocol
from train import learning_rate, make_optimizer, train_step


@dataclass
class Options:
    """Fine-tune a transformers detector, select an epoch on validation, and test it."""

    data: tuple[str, ...]  # a folder or data.yaml, or a ground folder and an aerial one
    method: Method = "baseline"  # as in train.py
    seed: int = 42
    model: str = "facebook/detr-resnet-50"  # a hub name or a folder
    out: str | None = None  # a new folder; by default runs/MODEL-METHOD-SEED
    limit: int | None = None  # use this many images of each split, for a quick trial
    epochs: int = 10  # 0 scores the model untuned
    batch_size: int = 4
    image_size: int = 416  # small, for a CPU; small objects need 800 or more
    lr: float = 1e-4
    freeze: Literal["nothing", "vision"] = "vision"  # vision freezes the backbone
    mosaic: float = 0.0  # these three are train.py's augmentations
    flip: float = 0.5
    zoom: float = 0.3
    precision: Precision = "auto"  # of training; auto is fp16 on CUDA and fp32 elsewhere
    device: str = "auto"


@dataclass
class Batch:
    pixels: Tensor  # RGB from 0 to 255, [B, H, W, 3]
    truth: Sequence[Variant] = ()  # each image's boxes and labels, in training

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.pixels.to(device), self.truth)


@quiet_transformers()
def load_detr(name: str, classes: list[str]) -> Any:
    """With a head for our classes. A class that the model knows by name keeps its weights."""
    old = AutoModelForObjectDetection.from_pretrained(name)
    new = AutoModelForObjectDetection.from_pretrained(
        name, id2label=dict(enumerate(classes)), ignore_mismatched_sizes=True
    )
    old_names = [old.config.id2label[row] for row in range(old.config.num_labels)]
    for key, weight in new.state_dict().items():
        if "class" in key and len(weight) in (len(classes), len(classes) + 1):
            pretrained = old.state_dict()[key]
            weight[:] = pretrained.mean(0)
            weight[len(classes) :] = pretrained[-1]  # "no object", if the head has such a row
            for row, label in enumerate(labels_for(old_names, classes)):
                if label >= 0:
                    weight[label] = pretrained[row]
    return new


class Net(nn.Module):
    """What model.py's `CrossVL` is to Florence-2."""

    def __init__(self, config: Config, classes: list[str]) -> None:
        super().__init__()
        self.detr = load_detr(config.model, classes)
        size = {"height": config.image_size, "width": config.image_size}
        self.processor = AutoImageProcessor.from_pretrained(config.model, size=size)
        self.images = FrameCache(config.image_size)
        self.cpa: Any = CPA(self.detr.config.d_model) if config.uses_cpa else None
        if config.freeze == "vision":
            self.detr.model.backbone.requires_grad_(False)

    def forward(self, batch: Batch) -> dict[str, Any]:
        device = batch.pixels.device
        labels = []
        for each in batch.truth:
            boxes = box_convert(torch.tensor(each.boxes).float().to(device), "xyxy", "cxcywh")
            labels.append({"boxes": boxes, "class_labels": torch.tensor(each.labels).to(device)})
        images = self.processor(list(batch.pixels.permute(0, 3, 1, 2)), return_tensors="pt")
        pixels = images.pixel_values.contiguous(memory_format=torch.channels_last)  # it is faster
        outputs = self.detr(pixels, labels=labels or None)

        out = {"outputs": outputs}
        if labels:  # train_step takes sums, and DETR's loss is a mean
            out["detection"] = outputs.loss * len(labels)
        if self.cpa is not None:  # V is the encoder's image tokens, and T the decoder's queries
            queries = outputs.last_hidden_state
            mask = torch.ones_like(queries[..., 0], dtype=torch.bool)
            out |= self.cpa(outputs.encoder_last_hidden_state, queries, mask)
        return out


def train(net: Net, config: Config, frames: list[Frame]) -> dict[int, Any]:
    """Returns the weights of the last epochs, among which one is selected."""
    augmentation = Augmentation(frames, net.images, config.mosaic, config.flip, config.zoom)
    curriculum = make_curriculum(config, frames)
    optimizer = make_optimizer(net.parameters(), config)
    scaler = torch.amp.GradScaler(net.detr.device.type)

    def load(planned: tuple[int, list[int]]) -> Step:
        number, chosen = planned[0], [frames[image] for image in planned[1]]
        variants = augmentation.draw([config.seed, number], chosen)
        pixels = net.images.batch(chosen)
        batch: Any = Batch(change_pixels(pixels, augmentation.apply(variants, pixels)), variants)
        return Step(number, [batch], images=len(chosen), tokens=len(chosen))

    kept = {} if config.epochs else {0: net.state_dict()}
    steps = prefetch(load, curriculum.steps(), config.workers)
    for step in progress(steps, "training", total=curriculum.total_steps):
        optimizer.param_groups[0]["lr"] = learning_rate(config, step.number, curriculum.total_steps)
        train_step(net.train(), step, optimizer, scaler, config)
        epoch = curriculum.epoch(step.number)
        if epoch < curriculum.epoch(step.number + 1) and epoch > config.epochs - config.keep:
            kept[epoch] = copy_to_cpu(net.state_dict(), wait=True)
    return kept


@torch.no_grad()
def forward_passes(net: Net, frames: Sequence[Frame]) -> Iterator[Any]:
    for frame in progress(frames, "detecting"):
        yield net.eval()(Batch(net.images.batch([frame])).to(net.detr.device))["outputs"]


def detect(net: Net, frames: Sequence[Frame], threshold: float = 0) -> list[sv.Detections]:
    """DETR needs no NMS."""
    detections = []
    for frame, outputs in zip(frames, forward_passes(net, frames), strict=True):
        sizes = [frame.size[::-1]]  # height and width
        (found,) = net.processor.post_process_object_detection(outputs, threshold, sizes)
        detections.append(sv.Detections.from_transformers(found))
    return detections


@one_line_errors()
def main() -> None:
    options = tyro.cli(Options)
    config = Config(**asdict(options), accumulation=1)
    check(config)
    name = f"{Path(config.model).name}-{config.method}-{config.seed}"
    if config.limit:
        name += f"-partial-limit={config.limit}"
    out = Path(config.out or f"runs/{name}")
    if not is_unused(out):
        raise Problem(f"{out}: it already holds files; give --out a new folder")
    dataset = load_training_data(config, Run(out))
    torch.manual_seed(config.seed)
    net = Net(config, dataset.classes).to(find_device(config.device))
    kept = train(net, config, dataset.splits["train"])

    def score_epoch(epoch: int, split: str, view: str) -> dict[str, Any]:
        net.load_state_dict(kept[epoch])
        frames = by_view(dataset.splits[split])[view]
        figures = score(frames, detect(net, frames), dataset.classes)
        return figures | {"split": split, "view": view}

    # Equal scores would rank DETR's weak guesses with its best, so `scored` selects the epoch.
    splits = [split for split in dataset.splits if split != "train"]
    views = {split: list(by_view(dataset.splits[split])) for split in splits}
    result = protocol(list(kept), views, cache(score_epoch), kind="scored")
    net.load_state_dict(kept[result["epoch"]])
    seen = dataset.seen | {frame.origin for frame in dataset.splits["train"]}
    net.detr.config.crossvl = {"trained_on": as_text(seen)}  # so a later run holds out none of them
    net.detr.save_pretrained(out)
    net.processor.save_pretrained(out)
    write_json(out / "scores.json", result | {"settings": asdict(options)})
    for split in views:
        write_json(out.with_name(f"{out.name}-{split}.json"), result[split][views[split][0]])
    print(f"selected epoch {result['epoch']}, which is saved in {out}")
    print(terminal.score_table(terminal.by_split_and_view(result)))

    shown = subset(dataset.splits[splits[-1]], pictures.COLUMNS * len(views["val"]))
    confident = detect(net, shown, threshold=0.5)
    pictures.save(pictures.sheet(shown, confident, dataset.classes), out / "detections.png")
    if net.cpa is not None:
        frames = dataset.splits["val"]
        routing = routing_analysis.measure(net.cpa, frames, forward_passes(net, frames))
        write_json(out / "routing.json", routing, indent=None)
        print(results.routing({config.method: {config.seed: routing}}).markdown())


if __name__ == "__main__":
    main()
