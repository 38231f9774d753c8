import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Before the project is imported: tests use a cache of their own, and never the user's data.
os.environ["CROSSVL_CACHE"] = tempfile.mkdtemp(prefix="crossvl-tests-")
os.environ.pop("MAVREC_ROOT", None)
os.environ["OMP_NUM_THREADS"] = "1"  # the models are small, so `pytest -n` uses the cores better


def pytest_unconfigure():
    shutil.rmtree(os.environ["CROSSVL_CACHE"], ignore_errors=True)


@pytest.fixture(scope="session")
def samples():
    """Real photos, exports and Florence-2's metadata, which the repository does not hold."""
    if not os.environ.get("CROSSVL_SAMPLES"):
        pytest.skip("CROSSVL_SAMPLES is not set")
    return Path(os.environ["CROSSVL_SAMPLES"])


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    import demo

    folder = tmp_path_factory.mktemp("data") / "scenes"
    demo.write_scenes(folder, (9, 3, 3))
    return folder


@pytest.fixture(scope="session")
def finished_run(scenes, tmp_path_factory):
    """A short run that tests may read, but not change."""
    from helpers import train

    folder = tmp_path_factory.mktemp("runs") / "both-42"
    train(scenes, folder, "--epochs", 4, error_page=True)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A model trained just enough that its outputs differ between images, in length too."""
    import torch
    from helpers import CLASSES, net_of, random_examples, small_florence

    from decode.loading import load_florence
    from model import Batch
    from runtime.pretrained import fit_processor

    florence, processor = small_florence()
    fit_processor(florence, processor, 32, 40)
    florence.config.crossvl = {"classes": CLASSES, "max_length": 40}
    pixels, targets = random_examples(processor, [1, 5, 0, 2, 12, 3], size=32)
    net = net_of(florence, processor)
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(120):
        optimizer.zero_grad()
        net(Batch.of(pixels, targets))["detection"].mean().backward()
        optimizer.step()
    folder = tmp_path_factory.mktemp("model") / "checkpoint"
    net.save(folder)
    return *load_florence(str(folder)), torch.cat([pixels, random_examples(processor, [0] * 3, 1, 32)[0]])


@pytest.fixture(autouse=True)
def notes(caplog):
    """`notes()` takes what the fast path has said. A test that leaves any fails, so that none can
    pass by falling back to the plain path."""
    from decode.fast_path import noted

    def take():
        said = [record.getMessage() for record in caplog.get_records("call") if record.name == "crossvl"]
        new = said[len(taken) :]
        taken.extend(new)
        return new

    taken = []
    noted.clear()
    yield take
    assert not take()


@pytest.fixture
def compiler(monkeypatch):
    """fast.compiling, as a new process has it."""
    import torch

    from fast import compiling

    monkeypatch.setattr(compiling, "failures", {})
    compiling.compiled.cache_clear()
    torch.compiler.reset()
    return compiling
