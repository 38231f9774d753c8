"""Counts the kernels and CUDA graphs that the host launches, or on a CPU torch's operators."""

from collections.abc import Callable
from functools import partial

from torch.profiler import profile

from benchmark import detection, training, workload
from benchmark.workload import Case
from config import Config
from runtime.cli import say

BOXES = 8  # in the shorter of two outputs, whose difference leaves the token loop alone


def launches(work: Callable[[], object], config: Config, show_costliest: bool) -> int:
    work()  # to warm up
    with profile() as profiler:
        workload.timed(work, config.device)
    on_gpu = config.device.startswith("cuda")
    if show_costliest:
        order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        say(profiler.key_averages().table(order, row_limit=25))
    if on_gpu:
        return sum("Launch" in event.name for event in profiler.events())
    return sum(event.cpu_parent is None for event in profiler.events())


def of_a_step(side: str, case: Case, config: Config) -> dict[str, float]:
    return {"launches": launches(training.make_step(side, case, config)[1], config, side == "ours")}


def of_a_token(side: str, case: Case, config: Config) -> dict[str, float]:
    """One step of the token loop writes a token for each of the case's images."""
    net, detect = detection.make_side(side, case, config)
    images, _ = workload.make_examples(case, net)
    counts = []
    for boxes in (BOXES, 2 * BOXES):
        locations = [net.vocabulary.first_bin] * 4 * boxes
        target = [net.vocabulary.bos, *net.vocabulary.names[0], *locations, net.vocabulary.eos]
        work = partial(detect, images, [target] * len(images))
        counts.append(launches(work, config, side == "ours" and boxes > BOXES))
    return {"launches": (counts[1] - counts[0]) / (4 * BOXES)}
