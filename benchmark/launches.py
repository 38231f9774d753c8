"""What the host launches for a training step and for a token, and where their time goes.

On a GPU a launch is a kernel or a whole CUDA graph. On a CPU it is a call to one of torch's
operators, and what the compiler has fused is not counted there.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

from benchmark import detection, training, workload
from benchmark.workload import Case, Setup

COSTLIEST = 25
BOXES = 8  # in the shorter of two outputs, whose difference leaves the token loop alone


def trace(work: Callable[[], object], device: torch.device) -> tuple[int, Counter[str]]:
    """Return the number of launches and each kernel's milliseconds, after a round to warm up."""
    work()
    with profile() as profiler:
        workload.timed(work, device)
    launches = 0
    milliseconds: Counter[str] = Counter()
    for event in profiler.events():
        if device.type != "cuda":
            launches += event.cpu_parent is None
            milliseconds[event.name] += event.self_cpu_time_total / 1000
        elif event.device_type == DeviceType.CUDA:
            milliseconds[event.name] += event.device_time_total / 1000
        else:
            launches += "LaunchKernel" in event.name or "GraphLaunch" in event.name
    return launches, milliseconds


def of_a_step(side: str, case: Case, setup: Setup) -> dict[str, Any]:
    launches, milliseconds = trace(training.make_step(side, case, setup)[1], setup.device)
    return {"launches": launches, "costliest": milliseconds.most_common(COSTLIEST)}


def of_a_token(side: str, case: Case, setup: Setup) -> dict[str, Any]:
    """Profile one step of the token loop, which writes a token for each of the case's images."""
    net, detect = detection.make_side(side, case, setup)
    images, _ = workload.make_examples(case, net)
    traces = []
    for boxes in (BOXES, 2 * BOXES):
        locations = [net.vocabulary.first_bin] * 4 * boxes
        target = [net.vocabulary.bos, *net.vocabulary.names[0], *locations, net.vocabulary.eos]
        traces.append(trace(partial(detect, images, [target] * len(images)), setup.device))

    (few, short), (many, long) = traces
    tokens = 4 * BOXES
    costliest = [(name, time / tokens) for name, time in (long - short).most_common(COSTLIEST)]
    return {"launches": round((many - few) / tokens, 1), "costliest": costliest}
