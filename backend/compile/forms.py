"""A node's form: what Qualcomm's faults have been seen to depend on, short of its exact shape.

That is its operator, its types, its parameters, its class of size, and the kind of node that feeds
it. `scripts/sweep.py` tries forms on the emulator, and lists those that never failed.
"""

import functools
from collections.abc import Iterator, Mapping
from importlib import resources

from hexport.backend.ir import ChannelEncoding, Node, Tensor, ops

CLEARED = resources.files(__package__).joinpath("cleared_forms.txt")
"""QNN's version on the first line, then a form on each."""

_SIZES = {"small": 10**5, "medium": 2**20}
_LONGEST_TOLD_APART = 7


@functools.cache
def cleared(qnn_version: str) -> frozenset[str]:
    version, *forms = CLEARED.read_text("utf-8").splitlines()
    return frozenset(forms if version == qnn_version else ())


def _type(tensor: Tensor) -> str:
    encoding = tensor.encoding
    name = f"q{encoding.bits}" if encoding else f"{tensor.dtype.kind}{tensor.dtype.itemsize * 8}"
    if isinstance(encoding, ChannelEncoding):
        name += "c" if encoding.multipliers is None else "b"
    return name if not tensor.is_constant else f"={name}"


def _types(node: Node) -> str:
    operands = node.inputs[:2] if node.op.weight_axes else node.inputs
    return f"{','.join(sorted(set(map(_type, operands))))}>{_type(node.output)}"


def _window(node: Node) -> Iterator[str]:
    x, params = node.inputs[0], node.params
    taps = params.get("filter_size") or node.inputs[1].shape[:-2]
    yield "k" + "x".join(str(n) if n <= _LONGEST_TOLD_APART else "n" for n in taps)
    yield "s" + "x".join(str(n) if n <= 2 else "n" for n in params["stride"])
    pads = params["pad_amount"]
    traits = {
        "padded": any(map(any, pads)),
        "lopsided": any(before != after for before, after in pads),
        "past-centre": any(2 * max(pad) > n for pad, n in zip(pads, taps, strict=True)),
        "dilated": max(params.get("dilation", [1])) > 1,
        "grouped": params.get("group", 1) > 1,
        "uncounted": params.get("count_pad_for_edges") is False and any(map(any, pads)),
        "shallow": x.shape[-1] <= ops.FEW_CHANNELS,
        "one-channel": x.shape[-1] == 1,
        "one-step": any(
            steps == 1 < n for steps, n in zip(node.output.shape[1:], taps, strict=False)
        ),
    }
    yield from (name for name, holds in traits.items() if holds)


def _parameters(node: Node) -> Iterator[str]:
    """Whole numbers and switches. Axes count from the last, and real numbers are left out."""
    x, result, params = node.inputs[0], node.output, node.params
    rank = len(x.shape)
    if node.op.slides or node.op is ops.TransposeConv2d:
        yield from _window(node)
        return
    if node.op in (ops.StridedSlice, ops.Pad, ops.Tile):
        changed = (axis for axis in range(rank) if x.shape[axis] != result.shape[axis])
        yield from (f"axis{axis - rank}" for axis in changed)
    axes = params.get("axes", [params.get("axis")])
    yield from (f"axis{axis - rank}" for axis in axes if axis is not None)
    yield from (f"{name}{params[name]}" for name in ("mode", "padding_mode") if name in params)
    yield from (name for name, value in params.items() if value is True and name != "keep_dims")
    if "perm" in params:
        yield "".join(map(str, params["perm"]))
    partial = {tensor.size > 1 for tensor in node.inputs if tensor.size < result.size}
    traits = {
        "rank5": max(rank, len(result.shape)) > 4,
        "stepped": "ranges" in params and params["ranges"][:, 2].max() > 1,
        "repeated": len(set(node.inputs)) < len(node.inputs),
        "broadcast": True in partial and node.op.elementwise,
        "new-depth": node.op is ops.Reshape and x.shape[-1] != result.shape[-1],
    }
    yield from (name for name, holds in traits.items() if holds)


def _size(node: Node) -> str:
    computed = (t for t in (*node.inputs, *node.outputs) if not t.is_constant)
    largest = max(tensor.size * tensor.dtype.itemsize for tensor in computed)
    return next((name for name, limit in _SIZES.items() if largest < limit), "large")


def _feeder(tensor: Tensor, producers: Mapping[Tensor, Node]) -> str:
    node = producers.get(tensor)
    if node is None:
        return "input"
    if node.op is ops.Reshape or (node.op.converts and node.inputs[0] not in producers):
        return _feeder(node.inputs[0], producers)
    if node.op.weight_axes or node.op is ops.MatMul:
        return "layer"
    if node.op.joins:
        return "join"
    return "move" if node.op.rearranges else "arithmetic"


def forms_of(node: Node, producers: Mapping[Tensor, Node]) -> set[str]:
    """One for each kind of node that feeds it."""
    own = f"{node.op} {_types(node)} ({' '.join(_parameters(node))}) {_size(node)}"
    feeders = {_feeder(t, producers) for t in node.computed} or {"input"}
    return {f"{own} after {feeder}" for feeder in feeders}
