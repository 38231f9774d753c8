"""The installed command: `crossvl train ...` is `python train.py ...`, and so for each script."""

import importlib
import sys
from pathlib import Path

SCRIPTS = ("train", "evaluate", "select_checkpoint", "detect", "data", "demo", "study", "report", "bench")


def main() -> None:
    name = sys.argv[1].replace("-", "_") if sys.argv[1:] else ""
    if name not in SCRIPTS:
        print(f"usage: crossvl {{{','.join(SCRIPTS)}}} [--help]")
        sys.exit(0 if name in ("_h", "__help") else 2)
    sys.path.insert(0, str(Path(__file__).parent))  # the scripts find each other before any `data` or `model` of yours
    sys.argv[:2] = [f"crossvl {name}"]
    importlib.import_module(name).main()


if __name__ == "__main__":
    main()
