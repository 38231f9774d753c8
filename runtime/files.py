"""Atomic writes, and reading with errors that name the file."""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from runtime.cli import Problem

MAX_FILE_BYTES = 2 * 1024**3
CACHE = Path(os.environ.get("CROSSVL_CACHE") or Path.home() / ".cache" / "crossvl")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def cannot_write(path: Path, error: Exception) -> Problem:
    advice = "if the disk is full, free some space and run the same command"
    return Problem(f"cannot write {path} ({error}); {advice}")


def is_unused(folder: Path) -> bool:
    folder = folder.resolve()  # photos/new/.. does not exist, and is photos
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def refuse_to_overwrite(output: Path, inputs: Iterable[Path]) -> None:
    target = output.resolve()  # data/new/../a.json does not exist, and is data/a.json
    if target.is_dir():
        raise Problem(f"{output}: it is a folder; give a file's name")
    if target.exists() and any(file.exists() and target.samefile(file) for file in inputs):
        raise Problem(f"{output}: it is one of this command's inputs; give another name")


@contextmanager
def atomic_write(path: Path, writer: object = "") -> Iterator[Path]:
    """Yields a scratch path for a file or a folder, which then takes `path`'s place by rename.
    Writers that may race for one path each give their own `writer`."""
    scratch = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}{writer}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(scratch)
        yield scratch
        if scratch.is_dir() and path.is_dir():  # whatever else it holds stays
            for file in sorted(scratch.iterdir(), key=lambda file: file.name == "config.json"):
                file.replace(path / file.name)
        else:
            scratch.replace(path)
    except (OSError, RuntimeError, SafetensorError) as error:  # each library's full disk
        raise cannot_write(path, error) from error
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def read_text(path: Path, errors: str = "strict") -> str:
    """Read UTF-8 or UTF-16, with or without a byte order mark."""
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeError as error:
        raise Problem(f"{path}: save it as UTF-8 ({error})") from error


def read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Problem(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GB")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Problem(f"{path}: not valid JSON ({error})") from error


def free_bytes(path: Path) -> int:
    """Return the free space on the disk where `path` is, or would be."""
    path = path.absolute()
    while not path.exists() and path != path.parent:
        path = path.parent
    return shutil.disk_usage(path).free
