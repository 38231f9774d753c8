"""A run on disk, and what makes it safe to kill, to start twice and to resume."""

import json
import os
import pickle
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from decode.loading import find_checkpoint
from runtime.checkpoints import fingerprint
from runtime.cli import MAIN_PROCESS, Problem, first_few, say
from runtime.code_hash import CODE_HASH
from runtime.files import atomic_write, cannot_write, free_bytes, read_json, remove, write_json
from runtime.migrations import from_format_1, is_of_an_earlier_release
from runtime.parallel import broadcast, copy_to_cpu

FORMAT = 2
SCORE_FILES = re.compile(r"((val|test)-(aerial|ground|main)(\.predictions)?|routing)\.json")
WRITER = ThreadPoolExecutor(1)
LIBRARIES = ("torch", "transformers", "supervision", "pycocotools", "hotcoco", "numpy", "pillow")


def shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


def differing_keys(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))


def folder_for_todays_code(folder: Path) -> Path:
    """Return `folder`, or a sibling named by today's code hash if other code made the run in it. An
    unfinished run of an earlier release keeps its folder, so that it resumes after an upgrade."""
    beside = folder.with_name(f"{folder.name}-code={CODE_HASH}")
    run = Run(folder)
    if Run(beside).config_file.is_file():
        return beside
    if not run.config_file.is_file() or run.config()["code_hash"].endswith(CODE_HASH):
        return folder
    if run.state_file.is_file() and is_of_an_earlier_release(run.config()):
        return folder
    return beside


class Run:
    """Every process reads the folder, and only the main one writes to it.

    `record` is what goes into config.json: the settings, and hashes of the data and weights.
    `parts` are what goes into state.pt: the net, the optimizer and the scaler, by name.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_file = folder / "config.json"
        self.log_file = folder / "log.jsonl"
        self.state_file = folder / "state.pt"
        self.result_file = folder / "result.json"
        self.record: dict[str, Any] = {}
        self.saving: Future[None] | None = None

    def config(self) -> dict[str, Any]:
        config = read_json(self.config_file) if self.config_file.is_file() else {}
        if not isinstance(config, dict) or "format" not in config:
            raise Problem(f"{self.folder}: not a run's folder; it has no config.json from train.py")
        if config["format"] == 1:
            config = from_format_1(config)
        if config["format"] != FORMAT:
            cause = f"its format is {config['format']}, and this version reads 1 to {FORMAT}"
            raise Problem(f"{self.folder}: {cause}")
        return config

    def result(self) -> dict[str, Any] | None:
        return read_json(self.result_file) if self.result_file.is_file() else None

    def checkpoint(self, epoch: int) -> Path:
        return self.folder / f"epoch-{epoch:02}"

    def selected(self) -> Path:
        return Path(find_checkpoint(str(self.folder)))

    def own_files(self) -> list[Path]:
        return [self.config_file, self.log_file, self.state_file, self.result_file]

    def begun(self) -> dict[str, Any]:
        """Return the run's config.json, or an empty dict if it has not begun."""
        with suppress(Problem):
            return self.config()
        return {}

    def read_log(self) -> list[dict[str, Any]]:
        """Skip any line that a copy or a full disk has cut short."""
        lines = []
        for line in self.log_file.read_bytes().splitlines() if self.log_file.is_file() else []:
            with suppress(ValueError):
                lines.append(json.loads(line))
        return lines

    def made_by_other_code(self) -> bool:
        return self.config()["code_hash"] != CODE_HASH

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system holds the lock, so a job that is killed gives it up. On a disk
        with no such locks the file itself is the lock, and it can outlive a job on another node."""
        lock = FileLock(self.folder / ".lock", timeout=0)
        if MAIN_PROCESS:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                cause = "another job is writing this run; wait, or give --out"
                advice = f"If that job was killed, delete {lock.lock_file}"
                raise Problem(f"{self.folder}: {cause}. {advice}") from None
        try:
            yield
        finally:
            if self.saving:
                wait([self.saving])
            lock.release()

    @contextmanager
    def claim(self, config: Any, data: dict[str, Any]) -> Iterator[bool]:
        """Lock the folder for the run that a `Config` and a record of the data describe.
        Yields whether it is finished already."""
        self.record = {"settings": config.settings(), "weights": fingerprint(config.model), **data}
        with self.locked():
            self.check(config)
            finished = broadcast(self.result() is not None)
            if finished:
                say(f"{self.folder} is already finished")
                if self.made_by_other_code():
                    say("note: other code made it; to train today's code too, give a new --tag")
            elif self.folder.name.endswith(f"-code={CODE_HASH}"):
                earlier = self.folder.name.removesuffix(f"-code={CODE_HASH}")
                say(f"note: the code has changed since {earlier}, which stays as it is")
            yield finished

    def check(self, config: Any) -> None:
        """Refuse a folder that holds anything but this same run."""
        if not any(self.folder.glob("[!.]*")):
            return
        advice = "give --out a new folder"
        if not self.config_file.is_file():
            raise Problem(f"{self.folder}: it holds files that are not a run's; {advice}")

        stored, record = self.config(), self.record
        defaults_may_differ = self.result() is not None and self.made_by_other_code()
        changes = config.changes_from(stored["settings"], flags_only=defaults_may_differ)
        for part in differing_keys(stored["data"], record["data"]):
            # Training never reads the test split, which may be mended or downloaded meanwhile.
            was_scored = self.result() and part in stored["data"].keys() & record["data"].keys()
            if was_scored or not part.startswith("test"):
                changes.append(f"the {part.removesuffix(' main')} data differs")
        if stored["weights"] != record["weights"]:
            changes.append("the model's weights differ")
        if changes:
            advice = f"undo that to continue it, or {advice}"
            raise Problem(f"{self.folder} holds another run ({first_few(changes)}); {advice}")

    def plan(self, steps: int, warmup_steps: int) -> None:
        """A run of no epochs keeps epoch 0, the untuned model."""
        settings = self.record["settings"]
        epochs = list(range(1, settings["epochs"] + 1)) or [0]
        kept_epochs = epochs[-settings["keep"] :]
        self.record |= {"steps": steps, "warmup_steps": warmup_steps, "kept_epochs": kept_epochs}

    def start_or_resume(self, parts: dict[str, Any]) -> int:
        """Restore `parts` from the saved state, if there is one, and bring the folder's other
        files back to that moment. Returns the number of steps that are done."""
        state = self.load_state(parts) if self.state_file.is_file() else {}
        if not MAIN_PROCESS:
            return state.get("step", 0)
        record = self.record
        checkpoints = [self.checkpoint(epoch) for epoch in record["kept_epochs"]]
        self.check_room(len(checkpoints), list(parts["net"].parameters()))

        stored = self.config() if state else {"code_hash": CODE_HASH}
        code_hash = stored["code_hash"]
        if not code_hash.endswith(CODE_HASH):
            say("note: the code has changed since this run was saved; it resumes with the new code")
            code_hash += f"+{CODE_HASH}"  # so it is averaged with the runs of neither
        is_the_same = state and (code_hash, record["data"]) == (stored["code_hash"], stored["data"])
        for checkpoint in checkpoints:  # what else lies in them is the user's
            if not is_the_same:
                for file in checkpoint.glob("scores/*"):
                    if SCORE_FILES.fullmatch(file.name):
                        file.unlink()
            if not state:
                remove(checkpoint / "config.json")  # so it is no checkpoint until it is saved again

        versions = {library: version(library) for library in LIBRARIES}
        config = {"format": FORMAT, **record, "code_hash": code_hash, "versions": versions}
        write_json(self.config_file, config)
        with self.log_file.open("ab") as log:  # the steps since the last save are to run again
            saved = self.log_file.read_bytes()[: state.get("log_bytes", 0)]
            log.truncate(saved.rfind(b"\n") + 1)
        return state.get("step", 0)

    def load_state(self, parts: dict[str, Any]) -> dict[str, Any]:
        try:
            state = torch.load(self.state_file, "cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            advice = "delete it to start the run over"
            raise Problem(f"{self.state_file}: it cannot be read ({error}); {advice}") from error
        if shapes(state["net"]) != shapes(parts["net"].state_dict()):
            cause = "the model's layers have changed since it was saved"
            raise Problem(f"{self.folder}: {cause}; undo that edit to resume, or give a new --tag")
        for name, part in parts.items():
            part.load_state_dict(state[name])
        return state

    def check_room(self, checkpoints: int, parameters: list[torch.nn.Parameter]) -> None:
        weight_bytes = sum(parameter.nbytes for parameter in parameters)
        trained_bytes = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
        state_bytes = weight_bytes + 2 * trained_bytes  # with Adam's two moments
        needed = checkpoints * weight_bytes + 2 * state_bytes  # while one state replaces another
        needed -= sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())
        free = free_bytes(self.folder)
        if needed > free:
            raise Problem(
                f"{self.folder}: the run needs {needed / 1e9:.1f} GB more, and the disk has "
                f"{free / 1e9:.1f} GB free; free some space, or give --out on another disk"
            )

    def log(self, line: dict[str, Any]) -> None:
        if not MAIN_PROCESS:
            return
        line = json.loads(json.dumps(line), parse_constant=lambda _: None)  # JSON has no NaN
        try:
            with self.log_file.open("a", encoding="utf-8") as log:
                log.write(json.dumps(line) + "\n")
        except OSError as error:
            raise cannot_write(self.log_file, error) from error

    def save_state(self, step: int, parts: dict[str, Any]) -> None:
        """Training waits only for a copy in memory, which a thread then writes."""
        if not MAIN_PROCESS:
            return
        self.wait_for_save()
        state = copy_to_cpu({name: part.state_dict() for name, part in parts.items()}, wait=True)
        state["step"] = step
        with self.log_file.open("ab") as log:
            state["log_bytes"] = log.tell()
        self.saving = WRITER.submit(self.write_state, state)

    def write_state(self, state: dict[str, Any]) -> None:
        with atomic_write(self.state_file) as scratch:  # and synced, to outlast a power cut
            with self.log_file.open("ab") as log:
                os.fsync(log.fileno())
            with scratch.open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())

    def wait_for_save(self) -> None:
        """Wait for the writing thread, and raise its error if it had one."""
        if self.saving:
            self.saving.result()

    def finish(self, result: dict[str, Any]) -> None:
        write_json(self.result_file, result)
        remove(self.state_file)
