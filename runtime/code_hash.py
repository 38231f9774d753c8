"""One hash of the method's code, so that a fork is never averaged with its original."""

import ast
import hashlib
from pathlib import Path

METHOD_FILES = (
    "train.py",
    "readers/augment.py",
    "readers/tiling.py",
    "runtime/pretrained.py",
    "decode/*.py",
)
# What those import counts too, such as model.py or a file that a fork adds, unless it lies here.
NOT_METHOD = ("fast", "readers", "reporting", "runtime")


def without_remarks(source: bytes) -> str:
    """Return the code without comments or docstrings, in one fixed layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            docstring = ast.get_docstring(node)
            if docstring is not None:
                del node.body[0]
    return ast.unparse(tree).replace('"', "'")  # Python releases choose different quotes


def imported_files(file: Path, root: Path) -> list[Path]:
    """A package counts as all its files. If both data.py and data/ exist, only data.py counts."""
    names = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    files: list[Path] = []
    for name in {name.partition(".")[0] for name in names}.difference(NOT_METHOD):
        files += list(root.glob(f"{name}.py")) or root.glob(f"{name}/**/*.py")
    return files


def hash_method(root: Path) -> str:
    waiting = [file for pattern in METHOD_FILES for file in root.glob(pattern)]
    files = set()
    while waiting:
        file = waiting.pop()
        if file not in files and file.stem.isidentifier():  # and not an editor's lock or backup
            files.add(file)
            waiting += imported_files(file, root)

    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(without_remarks(file.read_bytes()).encode())
    return digest.hexdigest()[:8]


# At import, so that an edit made while a run loads its data is not taken for the run's code.
CODE_HASH = hash_method(Path(__file__).parents[1])
