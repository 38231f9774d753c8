"""Fine-tune Florence-2 with CPA and the paired curriculum, select an epoch, and test it.

    python train.py --method both --seed 42                    # the demo: offline, on a CPU
    python train.py --method both --seed 42 --data MAVREC      # the paper's run
    python train.py --method cpa --data GROUND_DIR AERIAL_DIR  # your own data
    torchrun --nproc-per-node 8 train.py --method both --data MAVREC

Every flag is a field of `Config`, in config.py. After a kill, the same command resumes.
"""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from config import Config, keep_stored_defaults, read_config, refuse_unused_flags, run_path
from data import Dataset, Step, TrainingLoader, load_training_data
from evaluate import watch
from fast import speed_up_training
from model import make_model, weighted_loss
from readers.fingerprint import data_record
from reporting import terminal
from runtime.cli import MAIN_PROCESS, one_line_errors
from runtime.monitor import say_if_on_a_cpu, start_wandb, supervising
from runtime.parallel import RANK, WORLD_SIZE, autocast, use_device
from runtime.run_folder import Run
from select_checkpoint import describe_run, keep_checkpoint, select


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
    logged = []

    optimizer.zero_grad()
    for number, batch in enumerate(step.batches):
        # Dropout depends only on where we are, so resuming needs no saved random state.
        where = np.random.SeedSequence([config.seed, step.number, number, RANK])
        torch.manual_seed(int(where.generate_state(1)[0]))
        net.require_backward_grad_sync = number == len(step.batches) - 1  # DDP syncs once a step

        with autocast(device, config.precision):
            out = net(batch.to(device))
        loss, terms = weighted_loss(out, config.loss_weights, step.tokens, step.images)
        factor = 0 if step.is_idle else WORLD_SIZE  # DDP takes a mean, and we want the sum
        scaler.scale(loss * factor).backward()

        kept = {"loss": loss, **terms}
        kept |= {name: out[name] for name in ("weights", "aligned") if name in out}  # CPA's routing
        logged.append({name: value.detach() for name, value in kept.items()})

    scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(parameters, config.max_grad_norm)
    scaler.step(optimizer)  # skipped if a gradient is not finite
    scaler.update()
    return logged, grad_norm


def train(config: Config, run: Run, dataset: Dataset, device: torch.device) -> None:
    # The scaler is on in every precision: a power of two changes no fp32 result, and a gradient
    # that is not finite is then never applied.
    net = make_model(config, dataset).to(device)
    optimizer = make_optimizer(net.parameters(), config)
    scaler = torch.amp.GradScaler(device.type)
    state = {"net": net, "optimizer": optimizer, "scaler": scaler}

    loader = TrainingLoader(config, dataset, net.processor.tokenizer, device)
    curriculum = loader.curriculum
    run.plan(curriculum.total_steps, warmup_steps(config, curriculum.total_steps))
    terminal.say_plan(run, curriculum.passes, loader.notes(), device)
    done = run.start_or_resume(state)  # steps
    remaining = curriculum.total_steps - done
    if config.epochs == 0:  # the untuned model is scored as epoch 0
        keep_checkpoint(net.eval(), run, epoch=0)
    if remaining == 0:
        return

    wandb = start_wandb(run, resuming=done > 0)
    say_if_on_a_cpu(net, remaining * config.global_batch)
    loader.fill_cache()
    speed_up_training(net, loader.first_batch, loader.target_lengths(), remaining)
    ddp = DistributedDataParallel(net, gradient_as_bucket_view=True) if WORLD_SIZE > 1 else net

    with supervising(run, state, done, device, wandb) as (monitor, saver):
        for step in loader.steps(start=done):
            epoch = curriculum.epoch(step.number)
            lr = learning_rate(config, step.number, curriculum.total_steps)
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
            monitor.log_step(line, [] if step.is_idle else logged, step.views)

            if done % curriculum.steps_per_epoch == 0:
                net.eval()
                monitor.log_watch(done, epoch, watch(net, dataset))
                keep_checkpoint(net, run, epoch)
                net.train()
            saver.save_if_due(done)


@one_line_errors()
def main() -> None:
    config = read_config(sys.argv[1:])
    keep_stored_defaults(config)
    refuse_unused_flags(config)
    run = Run(run_path(config))
    with use_device(config.device) as device:
        dataset = load_training_data(config, run)
        with run.claim(config, data_record(dataset)) as is_finished:
            if not is_finished:
                train(config, run, dataset, device)
                select(run, dataset, device)
            describe_run(run, dataset, device)
    if MAIN_PROCESS:
        print(terminal.run_result(run))


if __name__ == "__main__":
    main()
