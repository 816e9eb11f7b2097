"""Imports run one way, and only adapters and integrations import a framework."""

import ast
import graphlib
from pathlib import Path

import pytest

from tests.expect import python

ROOT = Path(__file__).parent.parent
FRAMEWORKS = {"torch", "tensorflow", "keras", "jax", "jaxlib", "lightning", "pytorch_lightning"}
FRAMEWORKS |= {"transformers"}
MAY_IMPORT = {
    "backends": {"backends", *FRAMEWORKS},
    "spec": {"spec", "backends"},
    "enforce": {"enforce", "spec", "backends"},
    "observe": {"observe", "spec", "backends"},
    "data": {"data", "enforce", "observe", "spec", "backends"},
    "training": {"training", "enforce", "observe", "spec", "backends"},
    "infer": {"infer", "enforce", "observe", "spec", "backends"},
}
MAY_IMPORT["integrations"] = {"the public names", "integrations", *MAY_IMPORT, *FRAMEWORKS}


def imported_by(source):
    """The layers and frameworks that `source` imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), "Imports are absolute."
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                first, second, *_ = [*name.split("."), "the public names"]
                if first == "tensor_contracts" or first in FRAMEWORKS:
                    yield first if first in FRAMEWORKS else second


def test_imports_are_found_in_every_form():
    source = "import os, torch.nn\ndef f():\n  from tensor_contracts import data, contract"
    assert set(imported_by(source)) == {"torch", "data", "contract"}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_layer_imports_only_what_lies_beneath_it(layer):
    folder = ROOT / "backends" if layer == "backends" else ROOT / "contracts" / layer
    found = {(f.name, name) for f in folder.rglob("*.py") for name in imported_by(f.read_bytes())}
    assert found and not {(file, name) for file, name in found if name not in MAY_IMPORT[layer]}


def imports_between_modules():
    """For each of our modules, those that it imports, also in functions and for type checking."""
    files = {}
    for folder, package in (
        ("contracts", "tensor_contracts"),
        ("backends", "tensor_contracts.backends"),
    ):
        for file in (ROOT / folder).rglob("*.py"):
            parts = file.relative_to(ROOT / folder).with_suffix("").parts
            files[".".join((package, *parts)).removesuffix(".__init__")] = file
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in files else node.module for name in names}
    return {module: imported & files.keys() for module, imported in graph.items()}


def test_there_is_no_import_cycle():
    graph = imports_between_modules()
    assert "tensor_contracts.spec.parser" in graph["tensor_contracts.spec.structures"]
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the modules of a cycle


def test_declaring_a_contract_imports_no_framework_and_checking_numpy_only_that():
    python("""
        import sys
        heavy = {"numpy", "torch", "tensorflow", "keras", "jax", "jaxtyping", "beartype", "tqdm"}
        import tensor_contracts as tc
        f = tc.contract("torch.float32[b] | np.float64[b] finite")(lambda x: x)
        assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
        import numpy as np
        f(f(np.ones(2)))
        assert heavy & sys.modules.keys() == {"numpy"}
        from tensor_contracts import *
        assert heavy & sys.modules.keys() == {"numpy", "tqdm"}
    """)
