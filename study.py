"""The paper's study from one command: every method and seed, then selection and the report.

    python study.py                               # the demo: 4 methods x 3 seeds
    python study.py --data MAVREC                 # any flag of train.py is passed on
    python study.py --experiments all --seeds 42  # the ablations too

Finished runs are skipped and killed ones resume, so run it again until it is done.
"""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from config import read_config, run_name, run_path, unused_flags
from reporting.lineup import METHODS
from runtime.cli import Problem, first_few, one_line_errors
from runtime.jobs import run_all, slots

EXPERIMENTS = {
    "baseline": "--method baseline",
    "cpa": "--method cpa",
    "curriculum": "--method curriculum",
    "both": "--method both",
    "single-path": "--method cpa --single-path",
    "lora": "--method baseline --lora 16",
    "early-schedule": "--method both --t1 0.2 --t2 0.5",
    "late-schedule": "--method both --t1 0.5 --t2 0.8",
    "zero-shot": "--method baseline --epochs 0",
    "random-partners": "--method curriculum --random-partners",
    "other-sign": "--method cpa --entropy-weight=-0.01",
}
LISTED = "; ".join(f"{name} ({flags})" for name, flags in EXPERIMENTS.items())
HERE = Path(__file__).parent


@dataclass
class Options:
    """Train each experiment with each seed, and write a report. Other flags go to train.py."""

    experiments: Annotated[tuple[str, ...], tyro.conf.arg(help=f"all, or {LISTED}")] = METHODS
    seeds: tuple[int, ...] = (42, 123, 789)
    out: Path | None = None  # the folder that holds the runs; by default runs, or runs/demo
    jobs: int | None = None  # runs at a time; by default one for each GPU, or two on the CPU


def script(name: str, *arguments: object) -> list[str]:
    return [sys.executable, str(HERE / name), *map(str, arguments)]


@one_line_errors()
def main() -> None:
    options, flags = tyro.cli(Options, return_unknown_args=True)
    names = list(EXPERIMENTS) if "all" in options.experiments else options.experiments
    for name in names:
        if name not in EXPERIMENTS:
            raise Problem(f"no experiment is called {name}; there are {', '.join(EXPERIMENTS)}")
    if any(flag.split("=")[0] in ("--method", "--seed") for flag in flags):
        raise Problem("a study takes --experiments and --seeds in place of --method and --seed")
    if not names or not options.seeds or (options.jobs is not None and options.jobs < 1):
        raise Problem("a study needs at least one experiment, one seed and one job")

    # A finished run goes to train.py too, which checks that it is this run and returns at once.
    out = options.out or run_path(read_config([*flags, "--method", "baseline"])).parent
    commands = {}
    unused = []  # each run's
    for seed in options.seeds:
        for name in names:
            arguments = [*flags, *EXPERIMENTS[name].split(), "--seed", str(seed)]
            config = read_config(arguments)
            folder = out / run_name(config)
            commands[folder] = script("train.py", *arguments, "--out", folder)
            unused.append({} if folder.exists() else unused_flags(config))
    for flag, need in unused[0].items():
        if all(flag in each for each in unused):
            raise Problem(f"{flag} would do nothing in any run of this study: it needs {need}")
    out.mkdir(parents=True, exist_ok=True)
    failed = run_all(commands, slots(options.jobs))

    finished = [folder for folder in commands if folder not in failed]
    if finished:
        for command in (script("select_checkpoint.py", *finished), script("report.py", out)):
            status = subprocess.run(command).returncode
            if status:
                sys.exit(status)
    if failed:
        logs = "and each has a .log file beside it"
        raise Problem(f"{len(failed)} runs failed, {logs}: {first_few(failed)}")


if __name__ == "__main__":
    main()
