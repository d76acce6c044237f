"""From ATen to the IR. The names here are what a lowering is written with."""

from hexport.backend.errors import Unsupported
from hexport.backend.frontend.builder import Builder
from hexport.backend.frontend.registry import Role, aten, lowering_of, lowers, target_of
from hexport.backend.frontend.value import Frame, Operand, Value

__all__ = [
    "Builder", "Frame", "Operand", "Role", "Unsupported", "Value", "aten", "lowering_of", "lowers",
    "target_of",
]  # fmt: skip
