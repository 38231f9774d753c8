"""Imports flow one way."""

import ast
from graphlib import TopologicalSorter

import pytest
from helpers import ROOT

FILES = [*ROOT.glob("*.py"), *(file for init in ROOT.glob("*/__init__.py") for file in init.parent.glob("*.py"))]
MODULES = {".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file for file in FILES}


def imports_of(module):
    """Of ours, wherever in the file they stand."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = ".".join(filter(None, [module.split(".")[0] if node.level else "", node.module]))
            names |= {f"{source}.{each.name}" if f"{source}.{each.name}" in MODULES else source for each in node.names}
    return names & MODULES.keys()


@pytest.mark.parametrize("node_of", [lambda name: name, lambda name: name.split(".")[0]], ids=["files", "folders"])
def test_no_import_runs_in_a_circle(node_of):
    graph = {}
    for module in MODULES:
        graph.setdefault(node_of(module), set()).update(set(map(node_of, imports_of(module))) - {node_of(module)})
    order = list(TopologicalSorter(graph).static_order())  # raises at a circle
    assert order.index("cpa") < order.index("model") < order.index("fast") < order.index("train")
