"""CrossVL on another model: fine-tune a transformers detector, such as DETR, as train.py does.

    pip install timm torchvision
    python examples/detr.py --data PHOTOS --method cpa
    python examples/detr.py --data MAVREC --model SenseTime/deformable-detr --image-size 800

The data, curriculum, CPA, training step, scorer and selection all come from the root's files.
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import supervision as sv
import torch
import tyro
from transformers import AutoImageProcessor, AutoModelForObjectDetection
from transformers.image_transforms import corners_to_center_format

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the root's files

import data
from config import Config, Method, check
from cpa import CPA
from decode.loading import quiet_transformers
from decode.names import labels_for
from evaluate import score
from readers.augment import Augmentation, Variant, change_pixels
from readers.frames import Frame, by_view
from readers.images import FrameCache
from readers.seen import images_seen
from reporting import experiments, results, routing_analysis, tables, terminal
from runtime.cli import Problem, one_line_errors, progress
from runtime.files import is_unused, write_json
from runtime.parallel import Precision, copy_to_cpu, find_device, prefetch
from runtime.run_folder import Run
from select_checkpoint import draw_results, protocol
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
    flip: float = 0.5  # these two are train.py's augmentations
    zoom: float = 0.3
    precision: Precision = "auto"  # of training; auto is fp16 on CUDA and fp32 elsewhere
    device: str = "auto"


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


class Net(torch.nn.Module):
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

    def batch(self, pixels: torch.Tensor, truth: Sequence[Variant] = ()) -> Any:
        """Of pixels from 0 to 255 [B, H, W, 3] and, in training, each image's boxes."""
        batch = self.processor(pixels.permute(0, 3, 1, 2), do_resize=False, return_tensors="pt")
        batch["truth"] = truth
        return batch

    def forward(self, batch: Any) -> dict[str, Any]:
        pixels = batch.pixel_values.to(self.detr.device, memory_format=torch.channels_last)
        labels = []
        for each in batch.truth:
            boxes = pixels.new_tensor(corners_to_center_format(each.boxes))
            labels.append({"boxes": boxes, "class_labels": pixels.new_tensor(each.labels).long()})
        outputs = self.detr(pixels, labels=labels or None)

        out = {"outputs": outputs}
        if labels:  # train_step takes sums, and DETR's loss is a mean
            out["detection"] = outputs.loss * len(labels)
        if self.cpa is not None:  # V is the encoder's image tokens, and T the decoder's queries
            queries = outputs.last_hidden_state
            mask = torch.ones_like(queries[..., 0], dtype=torch.bool)
            out |= self.cpa(outputs.encoder_last_hidden_state, queries, mask)
        return out

    @torch.no_grad()
    def detect(self, frame: Frame) -> sv.Detections:
        outputs = self.eval()(self.batch(self.images.batch([frame])))["outputs"]
        found = self.processor.post_process_object_detection(outputs, 0, [frame.size[::-1]])
        return sv.Detections.from_transformers(found[0])  # DETR needs no NMS


def train(net: Net, config: Config, frames: list[Frame]) -> dict[int, Any]:
    """Returns the weights of the last epochs, among which one is selected."""
    augmentation = Augmentation(frames, net.images, flip=config.flip, zoom=config.zoom)
    curriculum = data.make_curriculum(config, frames)
    optimizer = make_optimizer(net.parameters(), config)
    scaler = torch.amp.GradScaler(net.detr.device.type)

    def load(planned: tuple[int, list[int]]) -> data.Step:
        number, chosen = planned[0], [frames[image] for image in planned[1]]
        truth, pixels = augmentation.draw([config.seed, number], chosen), net.images.batch(chosen)
        batch = net.batch(change_pixels(pixels, augmentation.apply(truth, pixels)), truth)
        return data.Step(number, [batch], images=len(chosen), tokens=len(chosen))

    kept = {} if config.epochs else {0: net.state_dict()}
    steps = prefetch(load, curriculum.steps(), config.workers)
    for step in progress(steps, "training", total=curriculum.total_steps):
        optimizer.param_groups[0]["lr"] = learning_rate(config, step.number, curriculum.total_steps)
        train_step(net.train(), step, optimizer, scaler, config)
        epoch = curriculum.epoch(step.number)
        if epoch < curriculum.epoch(step.number + 1) and epoch > config.epochs - config.keep:
            kept[epoch] = copy_to_cpu(net.state_dict(), wait=True)
    return kept


@one_line_errors()
def main() -> None:
    settings = asdict(tyro.cli(Options))
    config = Config(**settings, accumulation=1)
    check(config)
    out = Path(config.out or f"runs/{Path(config.model).name}-{config.method}-{config.seed}")
    if not is_unused(out):
        raise Problem(f"{out}: it already holds files; give --out a new folder")
    dataset = data.load_training_data(config, Run(out))
    torch.manual_seed(config.seed)
    net = Net(config, dataset.classes).to(find_device(config.device))
    kept = train(net, config, dataset.splits["train"])

    @cache
    def detect(epoch: int, split: str, view: str) -> list[sv.Detections]:
        net.load_state_dict(kept[epoch])
        return list(map(net.detect, progress(by_view(dataset.splits[split])[view], "detecting")))

    def score_epoch(epoch: int, split: str, view: str) -> dict[str, Any]:
        frames = by_view(dataset.splits[split])[view]
        figures = score(frames, detect(epoch, split, view), dataset.classes)
        return figures | {"split": split, "view": view, "label": dataset.label}

    # Equal scores would rank DETR's weak guesses with its best, so `scored` selects the epoch.
    result = protocol(list(kept), dataset.scored_views(), score_epoch, kind="scored")
    best = result["epoch"]
    net.load_state_dict(kept[best])
    net.detr.config.crossvl = images_seen(dataset, config.epochs)  # no later run tests on them
    net.detr.save_pretrained(out)
    net.processor.save_pretrained(out)
    write_json(out / "scores.json", result | {"settings": settings})
    for split, views in dataset.scored_views().items():  # report.py finds these
        write_json(out.with_name(f"{out.name}-{split}.json"), result[split][views[0]])
    print(f"selected epoch {best}, which is saved in {out}")
    print(terminal.score_table(experiments.by_split_and_view(result)))
    draw_results(out, best, dataset, partial(detect, best), threshold=0.5)
    if net.cpa is not None:
        frames = dataset.splits["val"]
        routing = routing_analysis.measure(net.cpa, frames, map(net.detect, frames))
        print(tables.as_markdown(results.routing(config.method, config.seed, routing)))


if __name__ == "__main__":
    main()
