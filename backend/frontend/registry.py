"""Which function lowers which ATen operator. Support, quantization and the docs all read this."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hexport.backend.compat.export import without_edge_wrapper
from hexport.backend.compat.pytorch import OpOverload

aten = torch.ops.aten


class Role(enum.Enum):
    """How an operator behaves in a quantized graph."""

    COMPUTE = "integer"
    """It runs on integer kernels, and its result has a range of its own."""
    MOVE = "as its input"
    """It only moves or picks elements of its first argument, whose range it shares."""
    FLOAT = "fp16"
    """It is a formula whose steps need floating point."""


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    role: Role
    keep_whole: bool


LOWERINGS: dict[Any, Lowering] = {}


def lowers[F: Callable[..., Any]](
    *targets: Any, role: Role = Role.COMPUTE, keep_whole: bool = False
) -> Callable[[F], F]:
    """Register `function(builder, *the operator's arguments)` for these operator overloads.

    The function returns a `Value`, or a sequence of them, or raises `Unsupported(reason)`.
    `keep_whole` asks ExecuTorch not to decompose the operator first.
    """

    def register(function: F) -> F:
        for target in targets:
            overload = getattr(target, "default", target)
            if not isinstance(overload, OpOverload):
                raise TypeError(f"{target} is not one overload. Name one, like aten.add.Tensor.")
            LOWERINGS[overload] = Lowering(function, role, keep_whole)
        return function

    return register


def target_of(node: torch.fx.Node) -> Any:
    """The node's operator, with ExecuTorch's edge wrapper taken off."""
    return without_edge_wrapper(node.target)


def lowering_of(node: torch.fx.Node) -> Lowering | None:
    return LOWERINGS.get(target_of(node)) if node.op == "call_function" else None
