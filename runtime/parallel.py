"""Where the work runs: the device, its precision, torchrun's processes, and loading threads."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch.nn.attention import sdpa_kernel

from decode.token_loop import ATTENTION_KERNELS
from runtime.cli import Problem

T = TypeVar("T")
U = TypeVar("U")
Precision = Literal["auto", "fp16", "bf16", "fp32"]

RANK = int(os.environ.get("RANK", 0))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
LOCAL_WORLD_SIZE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
ALLOTTED = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
# This process's share of the machine. Past 32, more would only hold more frames in memory.
CORES = max(1, min(32, ALLOTTED // LOCAL_WORLD_SIZE))

gather_group: Any = None


@contextmanager
def process_groups(device: torch.device) -> Iterator[None]:
    """The default group is for DDP, and `gather` gets one of its own.

    A thread of Gloo's frees a gather's tensors, and aborts the process if Python is exiting by
    then. It ends only with the last reference to its group, and libraries keep the default one.
    """
    global gather_group
    has_nccl = device.type == "cuda" and dist.is_nccl_available()  # Windows has none
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    gather_group = dist.new_group(backend="gloo")
    try:
        yield
    finally:
        dist.destroy_process_group(gather_group)
        gather_group = None
    dist.destroy_process_group()  # not after an error, when NCCL could wait for ever


def find_device(name: str) -> torch.device:
    """Return this process's device, or refuse one that torch cannot use."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{LOCAL_RANK}" if name == "cuda" else name)
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Problem(f"--device {name}: {str(error).splitlines()[0][:200]}") from error
    return device


@contextmanager
def use_device(name: str) -> Iterator[torch.device]:
    """Join the other processes, if there are any, and yield this one's device."""
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # so that fp32 means fp32 in convolutions too

    groups = process_groups(device) if WORLD_SIZE > 1 else nullcontext()
    with groups, sdpa_kernel(ATTENTION_KERNELS):
        yield device


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is the paper's fp16 on CUDA, and fp32 elsewhere. Weights stay fp32 either way."""
    if precision == "auto":
        precision = "fp16" if device.type == "cuda" else "fp32"
    return {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[precision]


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    dtype = compute_dtype(precision, device)
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device. Only a copy from pinned memory is sure not to wait for the GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_to_cpu(value: Any, wait: bool, copies: dict[Any, torch.Tensor] | None = None) -> Any:
    """A copy of each tensor in some dicts and lists; tied weights stay tied. Without `wait`, a
    GPU's copies may be read only once it has done all that came before them."""
    copies = {} if copies is None else copies
    if isinstance(value, dict):
        return {key: copy_to_cpu(item, wait, copies) for key, item in value.items()}
    if isinstance(value, list):
        return [copy_to_cpu(item, wait, copies) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    key = value.data_ptr(), value.shape
    if key not in copies:
        copies[key] = value.to("cpu", copy=True, non_blocking=value.is_cuda and not wait)
    return copies[key]


def gather(value: T) -> list[T]:
    """Every process's value, in order of rank. All of them wait here for each other."""
    values: list[Any] = [value] * WORLD_SIZE
    if WORLD_SIZE > 1:
        dist.all_gather_object(values, value, gather_group)
    return values


def broadcast(value: T) -> T:
    """Return the main process's value in every process."""
    return gather(value)[0]


def barrier() -> None:
    gather(None)


def prefetch(work: Callable[[T], U], items: Iterable[T], workers: int) -> Iterator[U]:
    """map(work, items), a few items ahead. Threads suffice, since Pillow releases the GIL."""
    if workers < 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        ahead: deque[Future[U]] = deque()
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > workers:
                yield ahead.popleft().result()
        for future in ahead:
            yield future.result()
