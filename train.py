"""Fine-tune Florence-2 with CPA and the paired curriculum, select an epoch, and test it.

    python train.py --method both --seed 42                    # the demo: offline, on a CPU
    python train.py --method both --seed 42 --data MAVREC      # the paper's run
    python train.py --method cpa --data GROUND_DIR AERIAL_DIR  # your own data
    torchrun --nproc-per-node 8 train.py --method both --data MAVREC

Every flag is a field of `Config`, in config.py. After a kill, the same command resumes.
"""

import math
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import demo
from backbone import checkpoints
from backbone.augment import Augmentation
from backbone.tuning import fit_to_device
from config import Config, flags_in, read_config, run_path
from cpa import CPA, SinglePath
from curriculum import Curriculum
from data import BatchLoader, Step, check_for_training, load_dataset, subset
from decode.detector import recorded_settings
from decode.vocabulary import Vocabulary
from evaluate import PredictOptions, Predictor, coco_map
from model import CrossVL, weighted_loss
from readers.fingerprint import data_record
from readers.frames import Dataset, Frame, by_view
from readers.tiling import with_tiles
from reporting import model_card, routing_analysis, terminal
from runtime.cli import MAIN_PROCESS, one_line_errors, say, stop_requests
from runtime.monitor import Monitor
from runtime.parallel import (
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    RANK,
    WORLD_SIZE,
    autocast,
    barrier,
    broadcast,
    compute_dtype,
    gather,
    prefetch,
    use_device,
)
from runtime.run_folder import Run
from select_checkpoint import select


def warmup_steps(config: Config, total_steps: int) -> int:
    return min(config.warmup_steps, total_steps // 10)  # so that a small data set still trains


def learning_rate(config: Config, step: int, total_steps: int) -> float:
    """A linear warm-up, and then a cosine down to 0."""
    warmup = warmup_steps(config, total_steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.scheduler == "constant":
        return config.lr
    return config.lr * (1 + math.cos(math.pi * (step - warmup) / (total_steps - warmup))) / 2


def make_model(config: Config, dataset: Dataset) -> tuple[CrossVL, Any, Any]:
    """The network, its processor, and what to save of it: Florence-2, or its LoRA wrapper."""
    torch.manual_seed(config.seed)
    florence, processor = checkpoints.prepare(
        config.model, dataset.classes, config.image_size, config.max_length
    )
    florence.config.crossvl = config.for_checkpoint(dataset, recorded_settings(florence))
    to_save = florence
    if config.lora:
        to_save = checkpoints.add_lora(florence, config.lora, config.lora_alpha)
    if config.freeze == "vision":
        florence.model.vision_tower.requires_grad_(False)

    cpa = None
    if config.uses_cpa:  # made last, so that every method of one seed starts from the same weights
        width = florence.config.text_config.d_model
        cpa = SinglePath(width) if config.single_path else CPA(width)
        checkpoints.load_cpa(cpa, config.model)

    prompt = Vocabulary(processor.tokenizer, dataset.classes).prompt
    net = CrossVL(florence, cpa, prompt)
    return net.train(), processor, to_save


def make_optimizer(parameters: Iterable[nn.Parameter], config: Config) -> torch.optim.Optimizer:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return torch.optim.AdamW(
        trained, config.lr, config.betas, config.eps, config.weight_decay, fused=True
    )


def train_step(
    net: Any,
    step: Step,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    config: Config,
) -> tuple[list[dict[str, Tensor]], Tensor]:
    """One optimizer step, which never waits for the GPU.
    Returns what the log keeps of each micro-batch, and the gradient's norm."""
    parameters = optimizer.param_groups[0]["params"]
    device = parameters[0].device
    dtype = compute_dtype(config.precision, device)
    logged = []

    optimizer.zero_grad()
    for number, batch in enumerate(step.batches):
        # Dropout depends only on where we are, so resuming needs no saved random state.
        where = np.random.SeedSequence([config.seed, step.number, number, RANK])
        torch.manual_seed(int(where.generate_state(1)[0]))
        net.require_backward_grad_sync = number == len(step.batches) - 1  # DDP syncs once a step

        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            out = net(batch)
        loss, terms = weighted_loss(out, config.loss_weights, step.tokens, step.images)
        factor = 0 if step.stand_in else WORLD_SIZE  # DDP takes a mean, and we want the sum
        scaler.scale(loss * factor).backward()

        kept = {"loss": loss, **terms}
        kept |= {name: out[name] for name in ("weights", "aligned") if name in out}  # CPA's routing
        logged.append({name: value.detach() for name, value in kept.items()})

    scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(parameters, config.max_grad_norm)
    scaler.step(optimizer)  # skipped if a gradient is not finite
    scaler.update()
    return logged, grad_norm


def train(
    config: Config, run: Run, record: dict[str, Any], dataset: Dataset, device: torch.device
) -> None:
    # The model. The scaler is on in every precision: a power of two changes no fp32 result, and a
    # gradient that is not finite is then never applied.
    net, processor, to_save = make_model(config, dataset)
    net.to(device)
    optimizer = make_optimizer(net.parameters(), config)
    scaler = torch.amp.GradScaler(device.type)
    options = replace(PredictOptions.of_run(config.settings()), compile=False)  # for `watch`
    predictor = Predictor(net.florence, processor, options, config.cache, dataset.classes)

    # The data, and its order. With no chance of a pair, each epoch is a plain shuffle.
    frames = with_tiles(dataset.splits["train"], config.tiles)
    vocabulary, cache = predictor.detector.vocabulary, predictor.cache
    augmentation = Augmentation(
        frames, cache, config.mosaic, config.flip, config.zoom, config.max_length
    )
    loader = BatchLoader(frames, vocabulary, config.max_length, cache, augmentation)
    watched = subset(dataset.splits["val"], config.watch)
    steps_of_one_pass = math.ceil(len(frames) / config.global_batch)
    passes = math.ceil(max(1, config.min_steps) / max(1, config.epochs) / steps_of_one_pass)
    steps_per_epoch = passes * steps_of_one_pass
    curriculum = Curriculum(
        images=len(frames),
        pairs=loader.pairs,
        batch=config.global_batch,
        epochs=config.epochs * passes,
        seed=config.seed,
        t1=config.t1,
        t2=config.t2,
        chances=config.pair_probability if config.uses_curriculum else (0.0, 0.0),
        shuffle_partners=config.random_partners,
    )

    # The plan. A run of no epochs keeps epoch 0, the untuned model.
    total_steps = curriculum.total_steps
    warmup = warmup_steps(config, total_steps)
    epochs = list(range(1, config.epochs + 1)) if config.epochs else [0]
    kept_epochs = epochs[-config.keep :]
    record |= {"steps": total_steps, "warmup_steps": warmup, "kept_epochs": kept_epochs}
    say(terminal.run_plan(run, record, passes, device))
    all_frames = with_tiles(dataset.frames(), config.tiles)
    for note in loader.notes(len(all_frames)):
        say(f"note: {note}")

    def load_step(planned: tuple[int, list[int]]) -> Step:
        number, images = planned
        pairs_fit = config.batch_size > 1 and config.global_batch >= 2 * WORLD_SIZE
        return loader.step(number, images, config.batch_size, 2 if pairs_fit else 1, config.seed)

    # While other processes fill the frame cache, settle checkpointing and compile the model.
    if config.epochs:
        with loader.cache.filling(all_frames[LOCAL_RANK::LOCAL_WORLD_SIZE], config.workers):
            targets, _ = loader.draw(range(len(frames)), config.seed)
            fit_to_device(
                net,
                first=load_step(next(curriculum.steps())).batches[0],
                lengths=[len(target) for target in targets],
                dtype=compute_dtype(config.precision, device),
                loss_weights=config.loss_weights,
                checkpointing=config.gradient_checkpointing,
                compile=config.compile,
            )

    # Resume from the saved state, if there is one.
    state = {"net": net, "optimizer": optimizer, "scaler": scaler}
    done = run.start_or_resume(record, state)
    ddp = DistributedDataParallel(net, gradient_as_bucket_view=True) if WORLD_SIZE > 1 else net
    if config.epochs == 0 and MAIN_PROCESS:
        checkpoints.save(run.checkpoint(0), to_save, processor, net.cpa)

    # The loop. No step waits for the GPU.
    monitor = Monitor(run, done, total_steps, device, config.wandb)
    saved_at = time.monotonic()
    with stop_requests() as stop_signal, closing(monitor):
        for step in prefetch(load_step, curriculum.steps(start=done), config.workers):
            epoch = step.number // steps_per_epoch + 1
            lr = learning_rate(config, step.number, total_steps)
            optimizer.param_groups[0]["lr"] = lr
            logged, grad_norm = train_step(ddp, step, optimizer, scaler, config)
            done += 1

            line = {
                "step": done,
                "epoch": epoch,
                "lr": lr,
                "p_pair": curriculum.chance(step.number),
                "loss_scale": scaler.scale(torch.ones((), device=device)),  # get_scale() would wait
                "pair_share": step.pair_share,
                "grad_norm": grad_norm,
            }
            monitor.log_step(line, [] if step.stand_in else logged, step.views)

            if done % steps_per_epoch == 0:
                net.eval()
                monitor.log_watch(done, epoch, watch(net, predictor, watched, config.batch_size))
                net.train()
                if epoch in kept_epochs and MAIN_PROCESS:
                    checkpoints.save(run.checkpoint(epoch), to_save, processor, net.cpa)
                    model_card.write(run, epoch)

            # Save at the end, now and then, and when any process is asked to stop; but not just
            # after a skipped step, which may be the start of a divergence.
            stop = max(gather(stop_signal()))
            due = broadcast(time.monotonic() - saved_at >= 60 * config.save_minutes)
            if done == total_steps or ((stop or due) and monitor.last_step_was_taken()):
                run.save_state(done, state)
                saved_at = time.monotonic()
                if stop:
                    run.wait_for_save()
                    say(f"stopped and saved at step {done:,}; the same command resumes")
                    sys.exit(128 + stop)
    run.wait_for_save()


@torch.no_grad()
def watch(
    net: CrossVL, predictor: Predictor, frames: Sequence[Frame], batch_size: int
) -> dict[str, Any]:
    """The loss and mAP on a few validation frames. They are a sign of life, and select nothing."""
    detector, options = predictor.detector, predictor.options
    images = with_tiles(frames, detector.tiles)
    loader = BatchLoader(images, detector.vocabulary, detector.max_length, predictor.cache)
    mine = range(RANK, len(images), WORLD_SIZE)
    total = 0.0
    with autocast(net.florence.device, options.precision):
        for batch in loader.batches(mine, batch_size):
            total += net(batch)["detection"].sum().item()
    loss = sum(gather(total)) / sum(map(len, loader.targets))

    result: dict[str, Any] = {"images": len(frames), "val_loss": loss, "mAP": {}, "mAP50": {}}
    if math.isfinite(loss):
        for view, group in by_view(frames).items():
            scores = coco_map(group, predictor(group), detector.vocabulary.classes or [], "paper")
            result["mAP"][view] = scores["mAP"]
            result["mAP50"][view] = scores["mAP50"]
    return result


@one_line_errors()
def main() -> None:
    config = read_config(sys.argv[1:])
    run = Run(run_path(config))
    with use_device(config.device) as device:
        dataset = load_dataset(
            config.data or [demo.scenes()], config.limit, rules=run.rules(), classes=config.classes
        )
        check_for_training(dataset, needs_pairs=config.uses_curriculum)
        weights = checkpoints.fingerprint(config.model)
        record = {"settings": config.settings(), "weights": weights, "rules": run.rules()}
        record |= data_record(dataset)
        with run.locked():
            run.check(record, flags_in(sys.argv[1:]))
            result = broadcast(run.result())
            if result:
                say(f"{run.folder} is already finished")
                if run.made_by_other_code():
                    say("note: other code made it; to train today's code too, give a new --tag")
            else:
                train(config, run, record, dataset, device)
                barrier()  # wait for the main process to finish writing
                result = select(run, dataset, device)
                if MAIN_PROCESS and config.uses_cpa and not config.single_path:
                    routing_analysis.analyse(run, dataset, BatchLoader, device)  # for report.py
    if MAIN_PROCESS:
        print(terminal.run_result(run, result))


if __name__ == "__main__":
    main()
