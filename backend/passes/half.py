"""Finds what fp16 would get wrong, and rescales it or hands it to the CPU.

fp16 ends at 65504, loses whole numbers past 2048, and on HTP has no infinity or NaN.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.compile.precision import to_half
from hexport.backend.errors import RefusedError
from hexport.backend.ir import reference
from hexport.backend.ir.graph import BOOL, FLOAT, HALF_MAX, HALF_TINY, INT, Graph, Node, Tensor
from hexport.backend.ir.kinds import (
    CLAMPS,
    COMPARISONS,
    ELEMENTWISE,
    MASK_CARRIERS,
    MOVES,
    MULTIPLY,
    PERIODIC,
    STEPS,
)
from hexport.backend.passes.rescaling import rescale

_EXACT_INTEGERS = 2048
_SMALLEST_PRECISE = 2.0**-14
_WIDEST_ANGLE = 64
_GOOD_ENOUGH_DB = 30

_CHEAP = ELEMENTWISE | MOVES | {"Concat", "CumulativeSum"}
_FORGET_MASKS = (
    COMPARISONS
    | CLAMPS
    | {"Softmax", "Sigmoid", "Tanh", "ElementWiseExp", "ElementWiseMaximum", "ElementWiseMinimum"}
    | {"ReduceMax", "ReduceMin", "PoolMax2d", "Argmax", "Argmin", "TopK"}
)


def _peak(value: torch.Tensor) -> float:
    peak = max(-value.min().item(), value.max().item())
    return math.inf if math.isnan(peak) else peak


def _constant_peak(tensor: Tensor) -> float:
    is_real = tensor.data is not None and tensor.dtype == FLOAT
    return _peak(reference.as_torch(tensor.data)) if is_real else 0.0  # type: ignore[arg-type]


def _blame(graph: Graph, nodes: Iterable[Node], reason: str) -> dict[str, str]:
    return graph.blame(nodes, reason)


def _chain(graph: Graph, last: Node) -> tuple[list[Node], bool]:
    """The node and the cheap nodes that lead to it, and whether that is all of its ancestry."""
    needed, chain, whole = set(last.inputs), [last], True
    for node in reversed(graph.nodes[: graph.nodes.index(last)]):
        if node.origin and not needed.isdisjoint(node.outputs):
            if node.op in _CHEAP:
                chain.append(node)
                needed.update(node.inputs)
            else:
                whole = False
    return chain, whole


def mask_tensors(graph: Graph) -> dict[Tensor, list[Node]]:
    """The tensors that hold a constant past fp16, and the nodes that brought it there."""
    found: dict[Tensor, list[Node]] = {}
    for node in graph.nodes:
        if node.op in MASK_CARRIERS - _FORGET_MASKS:
            found |= {t: [] for t in node.inputs if _constant_peak(t) > HALF_MAX}
            if held := [found[tensor] for tensor in node.inputs if tensor in found]:
                found[node.output] = [*dict.fromkeys(n for nodes in held for n in nodes), node]
    return found


def _escaping_masks(graph: Graph, masks: dict[Tensor, list[Node]]) -> dict[str, str]:
    """A mask may be cut down to fp16 only if something like a softmax swallows it."""
    guilty = [node for tensor in graph.outputs for node in masks.get(tensor, ())]
    for node in graph.nodes:
        if node.op not in MASK_CARRIERS | _FORGET_MASKS:
            for tensor in node.inputs:
                if tensor in masks or (
                    node.op in ELEMENTWISE and _constant_peak(tensor) > HALF_MAX
                ):
                    guilty += [*masks.get(tensor, ()), node]
    return _blame(graph, guilty, "a constant past fp16's 65504 would reach the result")


def _inexact_integers(graph: Graph) -> dict[str, str]:
    """Integers of any size may come at run time, so none may be rounded and then magnified."""
    unbounded = {
        tensor for tensor in graph.inputs if tensor.dtype.kind == "i" and tensor.dtype.itemsize > 1
    }
    guilty: list[Node] = []
    for node in graph.nodes:
        if unbounded.isdisjoint(node.inputs[:1] if node.op in MOVES else node.inputs):
            continue
        if any(tensor.dtype == FLOAT and tensor in unbounded for tensor in node.inputs):
            small = any(
                t.data is not None and abs(t.data).max() < _EXACT_INTEGERS for t in node.inputs
            )
            if node.op in STEPS or node.op in PERIODIC or (node.op in COMPARISONS and not small):
                guilty += _chain(graph, node)[0]
        if node.op in _CHEAP and node.output.dtype != BOOL:
            unbounded.update(node.outputs)
    return _blame(graph, guilty, "it needs its integers exact, and fp16 rounds them past 2048")


def _vanishing_epsilons(graph: Graph) -> dict[str, str]:
    producers, guilty = graph.producers(), []
    for node in graph.nodes:
        if node.op == "ElementWiseLog" and (source := producers.get(node.inputs[0])):
            floors = [source.params.get("min_value", 1), *map(_constant_peak, source.inputs)]
            if any(0 < floor < HALF_TINY for floor in floors):
                guilty += [source, node]
    return _blame(graph, guilty, "the epsilon under this logarithm is too small for fp16")


@dataclass
class _Trial:
    """One exact run of a graph on the example inputs."""

    peaks: dict[Tensor, float] = field(default_factory=dict)
    steps: dict[Node, torch.Tensor] = field(default_factory=dict)
    lost: set[Tensor] = field(default_factory=set)
    """Tensors that hold numbers too small for fp16 where that may matter."""

    def __call__(self, node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            results = reference.evaluate(node, inputs)
        except (RuntimeError, IndexError) as error:
            raise RefusedError({node.origin: f"it failed on the example: {error}"}) from None
        tensor, result = node.output, results[0]
        if tensor.dtype == FLOAT and not tensor.encoding:
            known = self.peaks.get(node.inputs[0]) if node.op in ("Reshape", "Transpose") else None
            self.peaks[tensor] = _peak(result) if known is None else known
            if 0 < self.peaks[tensor] < _SMALLEST_PRECISE * 16:
                self.lost.add(tensor)
        if node.op in _MAGNIFY_SMALL and (inputs[-1].abs() < _SMALLEST_PRECISE).any():
            self.lost.add(node.inputs[-1])
        if node.op in STEPS:
            self.steps[node] = result
        return results


_MAGNIFY_SMALL = {"ElementWiseLog", "ElementWiseRsqrt", "ElementWiseDivide"}


def _in_half(
    graph: Graph, inputs: Sequence[torch.Tensor], exact: _Trial
) -> tuple[list[torch.Tensor], list[Node]]:
    """The outputs if every tensor is rounded, and the roundings that then go the other way."""
    flipped = []

    def rounded(value: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(to_half(value.nan_to_num().numpy())).float()

    def step(node: Node, values: list[torch.Tensor]) -> list[torch.Tensor]:
        if node.op in _CHEAP:
            values = [
                rounded(v) if t.data is not None and t.dtype == FLOAT else v
                for t, v in zip(node.inputs, values, strict=True)
            ]
        results = reference.evaluate(node, values)
        if node in exact.steps and not torch.equal(results[0], exact.steps[node]):
            flipped.append(node)
        return [rounded(results[0]), *results[1:]] if node.output in exact.peaks else results

    return reference.run(graph, inputs, step), flipped


def check(graph: Graph) -> None:
    """Raise RefusedError for what is unsafe on any input."""
    reasons = _escaping_masks(graph, mask_tensors(graph))
    if reasons := reasons | _inexact_integers(graph) | _vanishing_epsilons(graph):
        raise RefusedError(reasons)


def try_out(
    graph: Graph, inputs: Sequence[torch.Tensor], may_rescale: bool = True
) -> list[torch.Tensor]:
    """Run the graph. Rescale it, or raise RefusedError, where fp16 fails on these inputs."""
    exact = _Trial()
    outputs, peaks = reference.run(graph, inputs, exact), exact.peaks
    reasons: dict[str, str] = {}
    for node in graph.nodes:
        if node.op in PERIODIC and peaks.get(node.inputs[0], 0) > _WIDEST_ANGLE:
            reasons |= _blame(
                graph, _chain(graph, node)[0], "fp16 is too coarse for angles this large"
            )
        if (
            node.op == "Cast"
            and node.inputs[0].dtype == INT
            and peaks.get(node.output, 0) > _EXACT_INTEGERS
        ):
            reasons |= _blame(
                graph, [node], "the example has integers past 2048, which fp16 rounds"
            )
    if reasons:
        raise RefusedError(reasons)
    masks = mask_tensors(graph)
    if may_rescale and rescale(graph, {t: peak for t, peak in peaks.items() if t not in masks}):
        return try_out(graph, inputs, may_rescale=False)
    past = {tensor for tensor, peak in peaks.items() if peak > HALF_MAX}
    large = {tensor for tensor, peak in peaks.items() if peak > _EXACT_INTEGERS}
    odd = {
        t
        for node in graph.nodes
        if node.op == MULTIPLY
        for t in node.inputs
        if 0 < _constant_peak(t) < _SMALLEST_PRECISE
    }
    # A mask that only comes from constants was found safe without running anything.
    scaled_by_mask = any(node.op == MULTIPLY and node.inputs[1] in masks for node in graph.nodes)
    if not (large - masks.keys() or exact.lost or exact.steps or odd or scaled_by_mask):
        return outputs
    rounded, flipped = _in_half(graph, inputs, exact)
    for node in flipped:
        chain, whole = _chain(graph, node)
        if whole:  # After a real layer, a few flips are the ordinary noise of fp16.
            raise RefusedError(
                _blame(graph, chain, "on the example, fp16 rounds to other integers")
            )
    overflows = not past.isdisjoint(graph.outputs)
    if overflows or any(
        sqnr(a, b) < _GOOD_ENOUGH_DB for a, b in zip(outputs, rounded, strict=True)
    ):
        for suspects, reason in (
            (past - masks.keys(), "on the example, its values are past fp16's 65504 or not finite"),
            (exact.lost | odd, "on the example, its values are too small for fp16"),
            (
                large - masks.keys(),
                "on the example, its values are too large for fp16 to tell apart",
            ),
            (masks.keys(), "it multiplies by a constant past fp16's 65504"),
        ):
            touching = [
                n for n in graph.nodes if any(t in suspects for t in (*n.inputs, *n.outputs))
            ]
            if reasons := _blame(graph, touching, reason):
                raise RefusedError(reasons)
    return outputs
