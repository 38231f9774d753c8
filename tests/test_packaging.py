import tomllib

from helpers import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def test_a_clone_installs_what_the_package_does_and_pytest():
    lines = (ROOT / "requirements.txt").read_text("utf-8").splitlines()
    requirements = [line for line in lines if not line.startswith("#")]
    assert requirements == [*PYPROJECT["project"]["dependencies"], "pytest>=8.0", "pytest-xdist>=3.6"]


def test_the_package_holds_every_folder():
    folders = {f"crossvl.{file.parent.name}" for file in ROOT.glob("*/__init__.py")}
    assert set(PYPROJECT["tool"]["setuptools"]["packages"]) == {"crossvl", *folders}
