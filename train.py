"""Fine-tune Florence-2 with CPA and the paired curriculum, select an epoch on validation, and test it.

    python train.py --method both --seed 42                    # the built-in demo: offline, on the CPU, in minutes
    python train.py --method both --seed 42 --data MAVREC      # the paper's run (or set MAVREC_ROOT)
    python train.py --method cpa --data GROUND_DIR AERIAL_DIR  # your own data
    torchrun --nproc-per-node 8 train.py --method both --data MAVREC

Every flag is a field of `Config`, in config.py. After a kill, the same command carries on.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import checkpoints
import data
import demo
import tiles
from batches import Examples, Step
from cli import LEADER, Problem, one_line_errors, say
from config import Config, read_config, run_path
from cpa import CPA, BatchCPA, SinglePath
from curriculum import p_pair
from dataset import Data, by_view, find_pairs, subset
from evaluate import Predictor
from frames import prefetch
from layout import MAVREC_NAME
from model import CrossVL
from monitor import Monitor
from parallel import RANK, WORLD, autocast, gather, processes
from run_folder import Run, stop_requests
from select_checkpoint import as_text, select


def learning_rate(step: int, steps: int, warmup: int, config: Config) -> float:
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.scheduler == "constant":
        return config.lr
    return config.lr * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def pair_chance(step: int, steps: int, config: Config) -> float:
    first, last = config.pair_probability
    return last + (first - last) * p_pair(step / steps, config.t1, config.t2) if config.uses_curriculum else 0.0


def make_optimizer(parameters: Iterable[nn.Parameter], config: Config) -> torch.optim.Optimizer:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return torch.optim.AdamW(trained, config.lr, config.betas, config.eps, config.weight_decay, fused=True)


def train_step(
    net: nn.Module, step: Step, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, config: Config
) -> dict[str, Tensor]:
    """One optimizer step. It returns this process's part of each loss, and never waits for the GPU."""
    parameters = optimizer.param_groups[0]["params"]
    weights = {"detection": 1.0, "align": config.align_weight, "entropy": config.entropy_weight}
    # Each loss is a mean over the whole step, so how the step is split changes nothing.
    counts = {"detection": step.tokens, "align": step.images, "entropy": step.images}
    share = 1.0 if step.views else 0.0  # a process with no image runs a stand-in, only to join the reduction
    sums: dict[str, Any] = defaultdict(float)
    per_image = defaultdict(list)

    optimizer.zero_grad()
    for number, batch in enumerate(step.batches):
        # Dropout depends only on where we are, so a resumed run needs no saved random state.
        torch.manual_seed(np.random.SeedSequence([config.seed, step.number, number, RANK]).generate_state(1)[0])
        more = number + 1 < len(step.batches)
        with net.no_sync() if more and isinstance(net, DistributedDataParallel) else nullcontext():
            with autocast(parameters[0].device, config.precision):
                out = net(batch)
            losses = {name: share * out[name].sum() / counts[name] for name in weights if name in out}
            loss = sum(weights[name] * value for name, value in losses.items())
            scaler.scale(loss * WORLD).backward()  # DDP averages over processes, and we want their sum
        for name, value in (losses | {"loss": loss}).items():
            sums[name] += value.detach()
        for name in out.keys() & {"weights", "aligned"}:
            per_image[name].append(out[name].detach())

    scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(parameters, config.max_grad_norm)
    scaler.step(optimizer)  # skipped if a gradient is not finite
    scaler.update()
    return {**sums, **{name: torch.cat(parts) for name, parts in per_image.items()}, "grad_norm": grad_norm}


def train(config: Config, run: Run, loaded: Data, device: torch.device) -> None:
    # The model. Every method of one seed starts from the same weights, since CPA is made last.
    torch.manual_seed(config.seed)
    florence, processor = checkpoints.prepare(config.model, loaded.classes, config.image_size, config.max_length)
    label = " ".join(["[demo]"] * loaded.demo + [f"[partial: {config.limit} images a split]"] * bool(config.limit))
    florence.config.crossvl = {"classes": loaded.classes, "label": label} | {
        name: getattr(config, name) for name in ("max_length", "tiles", "nms")
    }
    to_save = checkpoints.add_lora(florence, config.lora, config.lora_alpha) if config.lora else florence
    form = {"paper": CPA, "single-path": SinglePath, "batch": BatchCPA}[config.cpa_form]
    cpa = form(florence.config.text_config.d_model) if config.uses_cpa else None
    options = {"batch_size": config.eval_batch_size, "workers": config.workers, "precision": config.precision}
    predict = Predictor.of(florence.to(device), processor, loaded.classes, config.cache, **options)
    vocabulary = predict.detector.vocabulary
    net = CrossVL(florence, cpa, vocabulary.prompt, config.gradient_checkpointing, config.compile).to(device).train()
    optimizer = make_optimizer(net.parameters(), config)
    # On in every precision: a power of two changes no fp32 result, and a gradient that is not finite is never applied.
    scaler = torch.amp.GradScaler(device.type)

    # The schedule.
    examples = Examples(tiles.cut(loaded.splits["train"], config.tiles), vocabulary, config.max_length, predict.loader)
    steps = config.epochs * math.ceil(len(examples.frames) / config.global_batch)
    warmup = min(config.warmup_steps, steps // 10)
    kept = list(range(1, config.epochs + 1))[-config.keep :] or [0]
    watched = subset(loaded.splits["val"], config.watch)
    say(
        f"{label} {config.method}, seed {config.seed}: {config.model} on {WORLD} x {device.type}, into {run.folder}".strip()
    )
    why = "" if warmup == config.warmup_steps else ", a tenth of the run"
    say(f"{config.epochs} epochs, {steps:,} steps of {config.global_batch} images; warm-up is {warmup} steps{why}")
    for note in examples.notes(sum(map(len, loaded.splits.values())) * len(tiles.windows(config.tiles))):
        say(f"note: {note}")

    # The run's folder, and the state to carry on from.
    parts: dict[str, Any] = {"net": net, "optimizer": optimizer, "scaler": scaler}
    record = {"settings": config.settings(), "label": label, "data": data.fingerprint(loaded), "kept_epochs": kept}
    record["mavrec"] = all(MAVREC_NAME.search(frame.name) for frame in loaded.splits["val"])
    done = run.begin(record | {"classes": loaded.classes, "steps": steps, "warmup_steps": warmup}, parts)
    wrapped = DistributedDataParallel(net, broadcast_buffers=False, gradient_as_bucket_view=True) if WORLD > 1 else net
    if not config.epochs and LEADER:
        checkpoints.save(run.checkpoint(0), to_save, processor, cpa)

    with stop_requests() as signals, closing(Monitor(run, done, steps, config.wandb)) as monitor:
        saved_at = time.monotonic()
        for epoch in range(1, config.epochs + 1):
            order = examples.order(
                epoch, config.global_batch, config.seed, lambda n: pair_chance(n, steps, config), config.random_partners
            )
            remaining = [(number, places) for number, places in order if number >= done]
            for step in prefetch(lambda item: examples.step(*item, config.batch_size), remaining, config.workers):
                lr = optimizer.param_groups[0]["lr"] = learning_rate(step.number, steps, warmup, config)
                out = train_step(wrapped, step, optimizer, scaler, config)
                chance = pair_chance(step.number, steps, config)
                taken = monitor.step(step, out, epoch=epoch, lr=lr, p_pair=chance, loss_scale=scaler.get_scale())
                done += 1

                if step.number == remaining[-1][0]:
                    monitor.watch(net, predict, watched, done, epoch)
                    if epoch in kept and LEADER:
                        checkpoints.save(run.checkpoint(epoch), to_save, processor, cpa)
                stop = max(gather(max(signals, default=0)))
                # A state is never saved on a skipped step, which may be the start of a divergence.
                if done == steps or (taken and (stop or time.monotonic() - saved_at >= 60 * config.save_minutes)):
                    run.save_state(done, parts)
                    saved_at = time.monotonic()
                if stop and taken:
                    say(f"stopped and saved at step {done:,} of {steps:,}; the same command carries on")
                    sys.exit(128 + stop)


def load_data(config: Config) -> Data:
    """Every check that needs no model."""
    loaded = data.load(config.data or [demo.scenes()], config.limit)
    where = " ".join(config.data) or f"the demo's drawn scenes, not MAVREC ({demo.scenes()})"
    for split in ("train", "val"):
        if split not in loaded.splits:
            raise Problem(
                f"{where}: no {split} split; it needs annotations with `{split}` in their folder's or file's name"
            )
    view, frames = next(iter(by_view(loaded.splits["val"]).items()))
    if not any(len(frame.boxes) for frame in frames):
        raise Problem(f"{where}: the {view} validation images have no box, so they cannot select an epoch")
    pairs = find_pairs(loaded.splits["train"])
    if config.uses_curriculum and not pairs:
        raise Problem(
            f"{where}: no ground image has an aerial partner, which --method {config.method} needs; use baseline or cpa"
        )
    counts = ", ".join(f"{len(frames):,} {split}" for split, frames in loaded.splits.items())
    say(f"data: {where}\n{counts} images; {len(pairs):,} training pairs; {len(loaded.classes)} classes")
    for note in loaded.notes:
        say(f"note: {note}")
    return loaded


@one_line_errors()
def main() -> None:
    config = read_config()
    run = Run(run_path(config))
    with processes(config.device) as device:
        loaded = load_data(config)
        with run.locked():
            run.check(config.settings(), data.fingerprint(loaded))
            result = gather(run.result())[0]
            if result:
                say(f"{run.folder} is already finished")
            else:
                train(config, run, loaded, device)
                gather(None)  # wait for the first process to finish writing
                result = select(run, loaded, device)
    if LEADER:
        print(as_text(run, result))


if __name__ == "__main__":
    main()
