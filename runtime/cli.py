"""What all commands share: results on stdout, progress on stderr, and errors in one line."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from tyro.conf import DisallowNone

Switch = DisallowNone[bool | None]  # --flag or --no-flag; with neither, the program chooses
MAIN_PROCESS = os.environ.get("RANK", "0") == "0"  # under torchrun, only it prints and writes
STOP_FILE = "CROSSVL_STOP_FILE"  # the variable that names a file by which study.py stops its runs
OUT_OF_MEMORY = (
    "out of memory: run the same command with a smaller batch. In training, halve --batch-size "
    "and --eval-batch-size and double --accumulation; the run resumes from its last saved state"
)


class Problem(Exception):
    """An error that the user can fix. Its message names the file or the flag, and the cause."""


def interrupt_on(file: str) -> None:
    """Act as Ctrl-C does once the file exists. On Windows, a process cannot signal another."""
    while not os.path.exists(file):
        time.sleep(0.2)
    signal.raise_signal(signal.SIGINT)


def in_a_study() -> bool:
    return STOP_FILE in os.environ


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Wraps each command's main(). A fault in the code keeps its traceback."""
    gc.freeze()  # the collector need not walk torch's modules again, which saves a second
    logging.getLogger("crossvl").handlers = [SayHandler()]
    if in_a_study():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
        threading.Thread(target=interrupt_on, args=[os.environ[STOP_FILE]], daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (Problem, OSError, FloatingPointError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))
    except MemoryError:
        sys.exit(f"error: {OUT_OF_MEMORY}")
    except RuntimeError as error:
        if "out of memory" in str(error) or "allocate memory" in str(error):
            sys.exit(f"error: {OUT_OF_MEMORY}")
        if "gloo/transport/tcp/pair" in str(error):  # a closed connection, however it is worded
            sys.exit("error: another process of this job has stopped; see its message")
        raise


@contextmanager
def or_a_note(what: str) -> Iterator[None]:
    """Turn any error into a note, so that an optional step never costs the user a result."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())
        say(f"note: {what} failed, which changes no result ({type(error).__name__}: {cause})")


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Holds back Ctrl-C and SIGTERM, so that a loop can finish its step and save before it stops.
    Yields a function that gives the signal's number, or 0 while none has come."""
    received = 0

    def receive(number: int, _frame: object) -> None:
        nonlocal received
        received = number

    def stop_signal() -> int:
        return received

    previous_sigint = signal.signal(signal.SIGINT, receive)
    previous_sigterm = signal.signal(signal.SIGTERM, receive)
    try:
        yield stop_signal
    finally:
        signal.signal(signal.SIGINT, previous_sigint)
        signal.signal(signal.SIGTERM, previous_sigterm)


def say(message: str) -> None:
    if MAIN_PROCESS:
        tqdm.write(message, file=sys.stderr)


class SayHandler(logging.Handler):
    """Prints the notes of decode/, which is a library and so only logs them."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> Any:
    return tqdm(
        items,
        description,
        disable=not MAIN_PROCESS,
        leave=False,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 30,  # a log file gets a line now and then
        maxinterval=60,
        dynamic_ncols=True,
        **options,
    )


def first_few(items: Sequence[object], most: int = 5) -> str:
    text = ", ".join(map(str, items[:most]))
    if len(items) > most:
        text += f" and {len(items) - most:,} more"
    return text


def two_decimals(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def table(rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """Align the first `labels` columns to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for column, cell in enumerate(row):
            justify = cell.ljust if column < labels else cell.rjust
            cells.append(justify(widths[column]))
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
