"""Finds which input each axis of an output follows, where the buckets' shapes leave that open."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from hexport.backend.compat.pytorch import pytree
from hexport.backend.frontend.program import results_of
from hexport.lowering.capture import Captured, Inputs, run_eagerly
from hexport.runtime.buckets import Axis, varying_axes


def _output_shapes(captured: Captured) -> list[tuple[int, ...]]:
    nodes = {node.name: node for node in captured.exported.graph.nodes}
    found = (nodes.get(name) for name in captured.exported.graph_signature.user_outputs)
    return [tuple(results_of(n)[0].shape) if n and results_of(n) else () for n in found]


def _shapes_when_cut(captured: Captured, axes: Sequence[Axis], length: int) -> list[Any] | None:
    """Of the outputs, with these axes of the example cut short. None if the model refuses that."""
    assert captured.inputs
    flat, nesting = pytree.tree_flatten((captured.inputs.args, captured.inputs.kwargs))
    for position, axis in axes:
        flat[position] = flat[position].narrow(axis, 0, length)
    try:
        outputs = run_eagerly(captured.model, Inputs(*pytree.tree_unflatten(flat, nesting)), {})
    except Exception:  # The model's way of saying that these axes go with others.
        return None
    return [x.shape if isinstance(x, torch.Tensor) else () for x in pytree.tree_leaves(outputs)]


def followed_axes(buckets: Sequence[Captured]) -> list[tuple[int, int, int, int]]:
    """Rows of an output, counted from the end, its axis, and the input and axis that it follows."""
    given = [[tuple(getattr(x, "shape", ())) for x in b.inputs.flat] for b in buckets if b.inputs]
    results = varying_axes([_output_shapes(bucket) for bucket in buckets])
    rows: dict[Any, Any] = {}
    for sizes, axes in varying_axes(given).items():
        if len(axes) == 1 or sizes not in results:
            continue
        largest, by_number = buckets[sizes.index(max(sizes))], defaultdict(list)
        for position, axis in axes:
            by_number[axis - len(given[0][position])].append((position, axis))
        # Alone, then with the same axis of the other inputs, as a mask goes with its tokens.
        for group in itertools.chain(([axis] for axis in axes), by_number.values()):
            if rows.keys() >= set(results[sizes]) or len(group) == len(axes):
                continue
            shapes = _shapes_when_cut(largest, group, min(sizes)) or []
            for output, axis in results[sizes] if shapes else ():
                if shapes[output][axis] == min(sizes):
                    rows.setdefault((output, axis), (output - len(shapes), axis, *group[0]))
    return list(rows.values())
