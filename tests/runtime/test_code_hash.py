import pytest

from runtime.code_hash import hash_method

SOURCE = '''"""A module."""


class Pathway:
    def forward(self, x):
        """A docstring."""
        return x * 2  # a comment
'''


@pytest.mark.parametrize(
    "file, old, new, same",
    [
        ("cpa.py", "a comment", "another comment", True),
        ("cpa.py", "A module.", "Other words.", True),
        ("cpa.py", '"""A docstring."""', "", True),
        ("cpa.py", "Pathway:", 'Pathway:\n    """New."""', True),
        ("cpa.py", "x * 2", "(\n  x*2\n)", True),
        ("cpa.py", "\n", "\r\n", True),
        ("cpa.py", '"""A module', '\ufeff"""A module', True),
        ("cpa.py", "x * 2", "x * 3", False),
        ("data.py", "x * 2", "x * 3", False),
        ("adapter.py", "x * 2", "x * 3", False),
        ("mine/inner/layers.py", "x * 2", "x * 3", False),
        ("readers/augment.py", "x * 2", "x * 3", False),
        ("fast/layers.py", "x * 2", "x * 3", True),
        ("data/convert.py", "x * 2", "x * 3", True),
        ("scratch.py", "x * 2", "x * 3", True),
        ("select_checkpoint.py", "x * 2", "x * 3", False),
        ("decode/._detector.py", "x * 2", "\0", True),
        ("decode/tiles copy.py", "x * 2", "x * 3", True),
        ("report.py", "x * 2", "x * 3", True),
    ],
)
def test_only_an_edit_to_the_methods_code_changes_the_hash(tmp_path, file, old, new, same):
    (tmp_path / "train.py").write_text("import data, model, select_checkpoint\nfrom fast import layers")
    (tmp_path / "data.py").touch()
    (tmp_path / "model.py").write_text("import adapter, train\nfrom cpa import CPA\nimport mine.inner")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_bytes(SOURCE.encode())
    before = hash_method(tmp_path)
    (tmp_path / file).write_bytes(SOURCE.replace(old, new).encode())
    assert (hash_method(tmp_path) == before) == same
