"""Catches Qualcomm's compiler when it accepts a graph and then computes it wrongly.

That has been seen only on unusual shapes. The emulator is slow, so a small graph is run whole,
and of a large one only the unusual convolutions and pools.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.compile.simulation import Simulator
from hexport.backend.errors import QnnError
from hexport.backend.ir import reference
from hexport.backend.ir.graph import FLOAT, HALF, Graph, Node, Tensor
from hexport.backend.ir.kinds import CHANNEL_AXES, DISCONTINUOUS
from hexport.backend.passes.windows import is_unusual
from hexport.backend.qnn import context, worker
from hexport.backend.qnn.library import is_emulated

_SMALL_GRAPH, _SMALL_NODE = 4e7, 4e8
_AGREES_DB, _WRONG_DB = 25, 18


def _work(node: Node) -> float:
    """Roughly, in multiplications."""
    if node.op in CHANNEL_AXES:
        return (
            node.output.size * node.inputs[1].size / node.output.shape[-1]
            + node.inputs[1].size * 16
        )
    return node.output.size * (node.inputs[0].shape[-1] if node.op == "MatMul" else 16)


def is_affordable(graph: Graph) -> bool:
    known = all(node.op in reference.KERNELS for node in graph.nodes)
    return (
        is_emulated()
        and known
        and sum(map(_work, graph.nodes)) + graph.weight_bytes <= _SMALL_GRAPH
    )


def unusual_parts(graph: Graph) -> list[Graph]:
    """Each unusual node as a graph of its own."""
    parts = []
    for node in graph.nodes:
        if is_emulated() and is_unusual(node) and _work(node) <= _SMALL_NODE:
            part = Graph([t for t in node.inputs if t.data is None], node.outputs, [node]).copy()
            for index, tensor in enumerate([*part.inputs, *part.outputs]):
                tensor.name = f"end_{index}"
            parts.append(part)
    return parts


def _noise(tensor: Tensor) -> torch.Tensor:
    if tensor.dtype not in (FLOAT, HALF) and not tensor.encoding:
        return torch.zeros(tensor.shape, dtype=reference.torch_dtype(tensor.dtype))
    low, high = getattr(tensor.encoding, "range", (0.25, 1.0))
    return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)) * (high - low) + low


def agreement(
    graph: Graph, binary: bytearray, name: str, inputs: Sequence[torch.Tensor] | None
) -> float:
    """In dB, between the emulator and what the graph should give."""
    reals, arrays = [], {}
    for tensor, x in zip(graph.inputs, inputs or map(_noise, graph.inputs), strict=True):
        stored = (x.float() if x.is_floating_point() else x).numpy(force=True).reshape(tensor.shape)
        if tensor.encoding and x.is_floating_point():
            stored = tensor.encoding.quantize(stored)
        arrays[tensor.name] = stored = stored.astype(tensor.dtype)
        reals.append(_real(stored, tensor))
    try:
        expected = Simulator(graph)(reals)
    except (RuntimeError, IndexError):  # Made-up integers can be a zero divisor.
        return math.inf
    try:
        results = worker.call(context.run_once, binary, name, arrays)
    except QnnError:
        return -math.inf
    pairs = zip(expected, map(_real, results, graph.outputs), graph.outputs, strict=True)
    return min(_agreement(*pair) for pair in pairs)


def _real(stored: np.ndarray, tensor: Tensor) -> torch.Tensor:
    real = tensor.encoding.dequantize(stored) if tensor.encoding else stored
    return torch.from_numpy(np.array(real, FLOAT if real.dtype == HALF else None))


def _agreement(expected: torch.Tensor, actual: torch.Tensor, tensor: Tensor) -> float:
    # Where fp16 ends, or a result is next to nothing, the two may differ with no fault.
    compared = expected.float().abs() < 6e4
    expected, actual = expected[compared].float(), actual[compared].float()
    close = expected.allclose(actual, rtol=0, atol=2e-3)
    return math.inf if close else sqnr(expected, actual)


def culprit(graph: Graph, agreement_after: Callable[[int], float]) -> int | None:
    """The first node that is plainly wrong though its inputs are right.

    `agreement_after(n)` measures the first n nodes. Errors that grow slowly are only rounding.
    """
    good, bad, before = 0, len(graph.nodes), math.inf
    if agreement_after(bad) >= _WRONG_DB:
        return None
    while bad - good > 1:
        middle = (good + bad) // 2
        if (found := agreement_after(middle)) >= _WRONG_DB:
            good, before = middle, found
        else:
            bad = middle
    node = graph.nodes[good]
    amplifies = node.op in DISCONTINUOUS and any(
        t.dtype.kind == "f" or t.encoding for t in node.inputs
    )
    return good if before >= _AGREES_DB and not amplifies else None
