"""A script in a process of its own, without the seconds that importing torch and transformers take.

The process is forked from a server that has imported those libraries, and none of our code.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path

LIBRARIES = [
    "transformers.models.florence2.modeling_florence2",
    "transformers.models.florence2.processing_florence2",
    "transformers.models.bart.modeling_bart",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.processing_auto",
    "torch._dynamo",
    "matplotlib.figure",
    "matplotlib.backends.backend_pdf",
    "supervision",
    "scipy.stats",
]
METHOD = "forkserver" if os.name == "posix" else "spawn"


def run_script(argv, cwd, environment, folder):
    for descriptor in (1, 2):
        os.dup2(os.open(f"{folder}/{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    sys.path.insert(0, str(cwd))
    runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")


class Forked:
    """As much of subprocess.Popen as the tests use."""

    def __init__(self, *argv, cwd=Path(__file__).parents[1], env=()):
        context = multiprocessing.get_context(METHOD)
        context.set_forkserver_preload(LIBRARIES)
        self.folder = tempfile.TemporaryDirectory()
        arguments = list(map(str, argv)), cwd, os.environ | dict(env), self.folder.name
        self.process = context.Process(target=run_script, args=arguments)
        self.process.start()

    def poll(self):
        return self.process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def communicate(self, timeout=600):
        self.process.join(timeout)
        with self.folder as folder:
            return Path(folder, "1").read_text("utf-8"), Path(folder, "2").read_text("utf-8")


def two_ranks(*argv):
    """Two processes, with the environment that torchrun would give them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return [Forked(*argv, env=env | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
