import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Before the project is imported: tests use a cache of their own, and never the user's data.
os.environ["CROSSVL_CACHE"] = tempfile.mkdtemp(prefix="crossvl-tests-")
os.environ.pop("MAVREC_ROOT", None)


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
    train(scenes, folder, "--epochs", 4)
    return folder
