"""Keeps strided convolutions and pools to the forms that HTP computes correctly.

It gives wrong values or crashes where windows leave the end of the input unread, where a stride
skips over a window of one, where a padded kernel is as large as its input, and in a depthwise
convolution of one channel.
"""

from dataclasses import replace

from hexport.backend.frontend.value import Value
from hexport.backend.ir import Node, Operator, Tensor, ops, resized
from hexport.backend.passes.engine import Match, Rewriter, rewrite


def _padded(g: Rewriter, x: Value, pads: list[list[int]], op: Operator) -> Value:
    """By concatenation, since the compiler would fold a Pad back in."""
    for axis, amounts in enumerate(pads, start=1):
        ends = (x.narrow(axis, index, 1) for index in (0, x.shape[axis] - 1))
        fills = ends if op is ops.PoolMax2d else [g.constant(0.0)] * 2
        before, after = (
            f.expand(*resized(x.shape, axis, n)) for f, n in zip(fills, amounts, strict=True)
        )
        encoding, x = x.tensor.encoding, g.concat([before, x, after], axis)
        x.tensor.encoding = encoding
    return x


def _taps(node: Node) -> list[int]:
    """How far the window reaches along each axis."""
    taps = node.params.get("filter_size") or node.inputs[1].shape[:-2]
    return ops.reach(taps, node.params.get("dilation"))


def _is_overpadded(node: Node) -> bool:
    taps, pads = _taps(node), node.params["pad_amount"]
    is_whole = tuple(taps) == node.inputs[0].shape[1:-1] and any(map(any, pads))
    past_window = any(max(pad) >= count for pad, count in zip(pads, taps, strict=True))
    return node.op is not ops.PoolAvg2d and (is_whole or past_window)


def _is_plain(node: Node) -> bool:
    taps, strides = _taps(node), node.params["stride"]
    is_square = len(set(taps)) == len(set(strides)) == 1 and len(taps) == 2
    is_deep = node.inputs[0].shape[-1] > ops.FEW_CHANNELS
    is_usual = is_square and is_deep and strides[0] <= max(taps[0], 2)
    # A pool's own padding is right only around an odd window, and there not at every stride.
    before = [pad[0] for pad in node.params["pad_amount"]]
    is_centred = [2 * amount + 1 for amount in before] == taps and max(strides) <= 2
    if node.op is ops.PoolMax2d and any(map(any, node.params["pad_amount"])) and not is_centred:
        return False
    return (max(strides) == 1 or is_usual) and not _is_overpadded(node)


@rewrite(Match(lambda op: op.slides), when=lambda g, node: not _is_plain(node))
def plain_windows(g: Rewriter, node: Node) -> Tensor:
    """The same windows, over an input that is padded, cut or thinned to just what they read."""
    x, taps = g.value(node.inputs[0]), _taps(node)
    strides, pads = list(node.params["stride"]), [list(pair) for pair in node.params["pad_amount"]]
    if _is_overpadded(node) or node.op not in (ops.Conv2d, ops.PoolAvg2d):
        x, pads = _padded(g, x, pads, node.op), [[0, 0] for _ in pads]
    for index, steps in enumerate(node.output.shape[1:-1]):
        axis, pad = index + 1, pads[index]
        if taps[index] == 1:
            x, strides[index] = x.narrow(axis, 0, steps, strides[index]), 1
            continue
        read = (steps - 1) * strides[index] + taps[index] - pad[0]
        x, pad[1] = x.narrow(axis, 0, min(read, x.shape[axis])), max(read - x.shape[axis], 0)
        strides[index] = strides[index] if steps > 1 else 1
    if node.op is ops.DepthWiseConv2d and x.shape[-1] == 1:
        node = replace(node, op=ops.Conv2d)
    return g.again(node, x.stored(), *node.inputs[1:], stride=strides, pad_amount=pads)


def _is_a_padded_line(g: Rewriter, view: Node, conv: Node) -> bool:
    batch, *sizes, _ = conv.output.shape
    is_line = batch == min(sizes) == 1 and any(map(any, conv.params["pad_amount"]))
    return is_line and (conv.needs_float or not conv.output.encoding)


@rewrite(
    Match((ops.Reshape, ops.Transpose), Match((ops.Conv2d, ops.DepthWiseConv2d))), _is_a_padded_line
)
def fence_padded_line(g: Rewriter, view: Node, conv: Node) -> Tensor:
    """The compiler turns a padded fp16 row or column, and merges that wrongly with a view of it."""
    return g.again(view, g.emit(ops.Maximum, conv.output, conv.output))


@rewrite(Match(ops.Pad), when=lambda g, pad: any(pad.params["pad_amount"][-1]))
def pad_depth(g: Rewriter, pad: Node) -> Value:
    """The compiler merges a Pad of the last axis with its neighbours, and then gets it wrong."""
    x = g.value(pad.inputs[0]).unsqueeze(0)
    return _padded(g, x, pad.params["pad_amount"], pad.op).encoded_as(pad)
