"""Recognizes operators that a model, or a decomposition, has spelled out step by step.

The whole operator is faster, and its steps (a cube, a square) would overflow fp16.
"""

from typing import Any

import numpy as np
import torch

from hexport.backend.frontend.value import Value
from hexport.backend.ir import interpreter
from hexport.backend.ir.graph import FLOAT, Node, Tensor
from hexport.backend.ir.kinds import ADD, DIVIDE, ELEMENTWISE, MULTIPLY, SUBTRACT
from hexport.backend.passes.engine import Rewriter, Rule

_TAILS = np.geomspace(8, 6e4, 32)
_PROBE = np.concatenate([-_TAILS, np.linspace(-8, 8, 1025), _TAILS]).astype(FLOAT)
_ACTIVATIONS = {
    op: interpreter.KERNELS[op](torch.from_numpy(_PROBE)) for op in ("Gelu", "HardSwish")
}
_TOLERANCE = 1e-3  # GELU's tanh form is within 5e-4 of the exact one.


def recognize_activations() -> Rule:
    """0.5 * x * (1 + tanh(...))  =>  Gelu(x), told by its values so that any spelling matches."""
    curves: dict[Tensor, tuple[Tensor, torch.Tensor]] = {}
    probe = torch.from_numpy(_PROBE)

    def rule(g: Rewriter, node: Node) -> Tensor | None:
        if node.op not in ELEMENTWISE or node.op == "Cast" or node.op in _ACTIVATIONS:
            return None
        if any(t.data is not None and t.size > 1 for t in node.inputs):
            return None
        known = {t: curves.get(t, (t, probe)) for t in node.inputs if t.data is None}
        root = next(iter(known.values()))[0]
        if root.dtype != FLOAT or any(start is not root for start, _ in known.values()):
            return None
        values = [
            known[t][1] if t.data is None else interpreter.as_torch(t.data).reshape(1)
            for t in node.inputs
        ]
        curve = interpreter.KERNELS[node.op](*values, **node.params)
        for op, expected in _ACTIVATIONS.items():
            if curve.dtype == expected.dtype and curve.allclose(expected, 1e-6, _TOLERANCE):
                g.needs_float = False
                return g.emit(op, [root], root.shape, encoding=node.output.encoding)
        curves[node.output] = root, curve
        return None

    return rule


def _mean_of_last_axis(g: Rewriter, tensor: Tensor) -> Tensor | None:
    mean = g.producer(g.view(tensor).tensor, "ReduceMean")
    if mean and mean.params["axes"] == [len(mean.output.shape) - 1]:
        return mean.inputs[0]
    return None


def _same(g: Rewriter, first: Tensor, second: Tensor) -> bool:
    a, b = g.view(first), g.view(second)
    return a.tensor is b.tensor and a.layout.is_dense and b.layout.is_dense


def recognize_norm(g: Rewriter, node: Node) -> Value | None:
    """x * rsqrt(mean(x * x) + eps)  =>  RmsNorm(x), or LayerNorm if x was centred first."""
    if node.op not in (MULTIPLY, DIVIDE):
        return None
    x, factor = node.inputs
    root = g.producer(g.view(factor).tensor, ROOTS[node.op])
    shifted = root and g.producer(root.inputs[0], ADD)
    epsilon = shifted.inputs[1].data if shifted else None
    if not shifted or epsilon is None or epsilon.size > 1 or factor.shape != (*x.shape[:-1], 1):
        return None
    squares = _mean_of_last_axis(g, shifted.inputs[0])
    square = squares and g.producer(g.view(squares).tensor, MULTIPLY)
    if not squares or not square or squares.shape[-1] != x.shape[-1]:
        return None
    in_order = g.view(squares).layout.is_dense and g.view(factor).layout.is_dense
    if not in_order or not all(_same(g, operand, x) for operand in square.inputs):
        return None
    op, centred = "RmsNorm", g.producer(x, SUBTRACT)
    if centred and (whole := _mean_of_last_axis(g, centred.inputs[1])):
        if _same(g, whole, centred.inputs[0]) and centred.inputs[1].shape == factor.shape:
            op, x = "LayerNorm", centred.inputs[0]
    g.needs_float, channels = False, x.shape[-1]
    operands = [x, Tensor.of(np.ones(channels, FLOAT)), Tensor.of(np.zeros(channels, FLOAT))]
    params: dict[str, Any] = {"axes": [len(x.shape) - 1], "epsilon": float(epsilon.item())}
    return g.value(g.emit(op, operands, x.shape, encoding=node.output.encoding, **params))


ROOTS = {MULTIPLY: "ElementWiseRsqrt", DIVIDE: "ElementWiseSquareRoot"}
"""The root that a norm multiplies or divides by."""
