"""How users point at parts of a model: by module path, module type or operator."""

from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from hexport.backend.compat.pytorch import OpOverload, OpOverloadPacket
from hexport.backend.errors import InvalidInputError, did_you_mean
from hexport.backend.frontend.program import innermost_module
from hexport.backend.frontend.registry import target_of

Selector = Any
"""A module's path or class, an operator such as `torch.ops.aten.gelu`, or the name of either."""

UNIT = "hexport_unit"
"""In `node.meta`: the unit that the node was part of before hexport decomposed it."""


def selector_name(selector: Selector) -> str:
    if isinstance(selector, type):
        return f"{selector.__module__}.{selector.__qualname__}"
    if isinstance(selector, str | OpOverload | OpOverloadPacket):
        return str(selector)
    raise InvalidInputError(
        f"{selector!r} is not a module's path, a module's class, or an operator from torch.ops."
    )


def names_of(node: Node) -> list[str]:
    """Every name that selects the node, from the most general to the most particular."""
    names = []
    for path, kind in node.meta.get("nn_module_stack", {}).values():
        kind = selector_name(kind)
        steps = path.split(".")  # A ModuleList is on the path, but is never called.
        names += [".".join(steps[:depth]) for depth in range(1, len(steps))]
        names += [kind.rsplit(".", 1)[-1], kind, path]
    names = list(dict.fromkeys(names))
    operators = [target_of(node), node.meta.get("original_aten")]
    for target in (op for op in operators if isinstance(op, OpOverload)):
        names += [str(target.overloadpacket), str(target)]
    ancestors = list(node.meta.get("from_node") or ())
    for ancestor in ancestors:  # What ExecuTorch decomposed to get this node.
        ancestors += ancestor.from_node
        if ancestor.target.startswith("aten."):
            names += [ancestor.target.rpartition(".")[0], ancestor.target]
    return [*names, unit_of(node).rpartition(":")[2], unit_of(node)]


def unit_of(node: Node) -> str:
    """`module.path:aten.op`, which selects one kind of operator directly in one module."""
    operator = getattr(target_of(node), "overloadpacket", "")
    return node.meta.get(UNIT) or f"{innermost_module(node)}:{operator}"


def selects(selector: Selector, node: Node) -> bool:
    return selector_name(selector) in names_of(node)


def require_matches(selectors: Iterable[Selector], nodes: Iterable[Node], option: str) -> None:
    """A selector that matches nothing is a slip, and would silently do nothing."""
    wanted = [selector_name(selector) for selector in selectors]
    known = {name for node in nodes for name in names_of(node)} if wanted else set()
    for name in wanted:
        if name not in known:
            hint = did_you_mean(name, known)
            raise InvalidInputError(f"{option} names {name!r}, which is not in the model.{hint}")
