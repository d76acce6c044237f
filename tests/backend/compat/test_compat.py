"""Private names of other packages stay in `compat`, and a test names any that has moved."""

import ast
import importlib
from pathlib import Path

import pytest
import torch
from executorch.exir.dialects import _ops
from torch._subclasses import FakeTensorMode

from hexport.backend import compat
from hexport.backend.compat import export, pytorch

HOME = Path(compat.__file__).resolve().parent
SOURCE = [
    HOME.parents[1] / name
    for name in "backend partitioner quantizer runtime src test_models".split()
]
OURS = {"self", "cls", "lowered", "os", "aten", "dim_order_ops"}
"""After `aten` comes the name of an operator, which is public even with an underscore."""


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def private_names(path):
    yield from filter(is_private, map(".".join, imports(path)))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value).split(".")[-1] not in OURS and node.attr != "_replace":
                yield ast.unparse(node)
        if isinstance(node, ast.keyword) and is_private(node.arg or ""):
            yield node.arg


def test_no_private_name_is_used_elsewhere():
    files = [path for folder in SOURCE for path in folder.rglob("*.py") if path.parent != HOME]
    assert len(files) > 100
    assert not {path.name: found for path in files if (found := list(private_names(path)))}


@pytest.mark.parametrize(
    ("module", "name"), [pair for path in HOME.glob("*.py") for pair in imports(path)]
)
def test_an_imported_name_has_not_moved(module, name):
    assert hasattr(importlib.import_module(module), name or "__name__")


@pytest.fixture(scope="module")
def traced():
    """A tensor, and a node that stands for it."""
    x, node = torch.randn(2, 2), torch.fx.Graph().placeholder("x")
    node.meta["val"] = FakeTensorMode().from_tensor(x)
    return x, node


LINEAR = torch.ops.aten.linear.default
CHECKS = {
    "_schema": lambda x, node: pytorch.schema(LINEAR).arguments[1].name == "weight",
    "_can_decompose": lambda x, node: pytorch.is_composite(LINEAR),
    "_erased": lambda x, node: pytorch.is_erased(node) is False,
    "fake_mode": lambda x, node: pytorch.fake_mode(node.meta["val"]).from_tensor(x).shape == (2, 2),
    "lookup_tensor": lambda x, node: torch.equal(pytorch.real_tensors({0: node.meta["val"]})[0], x),
    "_op": lambda x, node: export.without_edge_wrapper(_ops.ops.edge.aten.linear.default) is LINEAR,
    "_check_ir_validity": lambda x, node: export.any_operator_config(),
    "_annotated": lambda x, node: export.annotation_of(node) is export.annotation_of(node),
}


@pytest.mark.parametrize("name", CHECKS)
def test_an_attribute_has_not_moved(name, traced):
    assert CHECKS[name](*traced)
