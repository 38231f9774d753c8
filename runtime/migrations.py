"""Reading the runs and checkpoints that earlier releases stored."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

# These only stored and showed things, so format 1 let the runs of one experiment differ in them.
INCIDENTAL_FILES = {
    "cli.py", "files.py", "run_folder.py", "monitor.py", "pictures.py", "describe.py",
    "routing.py", "experiments.py", "layout.py", "formats.py", "demo.py",
}  # fmt: skip


def from_format_1(config: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had a hash for each file, and a list of the edits made during the run. Its data
    was read by version 1 of the readers."""
    code = config.pop("code")
    for file in INCIDENTAL_FILES:
        code.pop(file, None)
    for change in config.pop("code_changes"):
        if set(change["code_changed"]) - INCIDENTAL_FILES:
            code[f"edited after step {change['after_step']}"] = ""
    code_hash = hashlib.sha256(json.dumps(code, sort_keys=True).encode()).hexdigest()[:8]
    return {"code_hash": code_hash} | config | {"format": 2, "rules": 1}


def is_of_an_earlier_release(config: dict[str, Any]) -> bool:
    """Such a run's code hash differs from today's with no edit of the user's."""
    return "fast" not in config["settings"]


def settings_of_checkpoint(recorded: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return its run's flags. An old checkpoint has none, but its files show which CPA it had."""
    if "settings" in recorded:
        return recorded["settings"]
    if not (folder / "cpa.safetensors").is_file():
        return {"method": "baseline"}
    with safe_open(folder / "cpa.safetensors", "pt") as file:
        names = file.keys()
    return {"method": "cpa", "single_path": "linear.weight" in names}
