"""Padding, which crops where an amount is negative."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hexport.backend.frontend import Builder, Frame, Role, Value, aten, lowers
from hexport.backend.frontend.lowerings.shape import take
from hexport.backend.ir import FLOAT, ops, resized

_NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad_axis(g: Builder, x: Value, dim: int, before: int, after: int, value: float = 0) -> Value:
    dim = x.axis(dim)
    if before < 0 or after < 0:
        padded = pad_axis(g, x, dim, max(before, 0), max(after, 0), value)
        return padded.narrow(dim, max(-before, 0), x.shape[dim] + before + after)
    if not before and not after:
        return x
    if value or x.dtype != FLOAT or not x.size:
        filler = g.constant(value).to(x.dtype)
        first, last = (filler.expand(*resized(x.shape, dim, n)) for n in (before, after))
        return g.concat([first, x, last], dim)
    frame = Frame(x, [dim])
    x, axis = frame.enter(x), frame.axis(dim)
    amounts = [[before, after] if index == axis else [0, 0] for index in range(x.rank)]
    return frame.leave(g.op(ops.Pad, x, scheme=0, pad_amount=amounts))


@lowers(aten.pad, keep_whole=True)
def pad(
    g: Builder, x: Value, amounts: Sequence[int], mode: str = "constant", value: float | None = None
) -> Value:
    for index, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = -1 - index
        if mode == "constant":
            x = pad_axis(g, x, dim, before, after, value or 0)
            continue
        positions, grown = np.arange(x.shape[dim]), (max(before, 0), max(after, 0))
        kept = slice(max(-before, 0), min(after, 0) or None)
        if mode == "circular":  # PyTorch crops before it wraps, but after it reflects.
            positions, kept = positions[kept], slice(None)
        x = take(g, x, dim, np.pad(positions, grown, _NUMPY_MODES[mode])[kept])
    return x


@lowers(aten.constant_pad_nd)
def constant_pad(g: Builder, x: Value, amounts: Sequence[int], value: float = 0) -> Value:
    return pad(g, x, amounts, "constant", value)


@lowers(
    aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d,
    role=Role.MOVE, keep_whole=True,
)  # fmt: skip
def reflection_pad(g: Builder, x: Value, amounts: Sequence[int]) -> Value:
    return pad(g, x, amounts, "reflect")


@lowers(
    aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d,
    role=Role.MOVE, keep_whole=True,
)  # fmt: skip
def replication_pad(g: Builder, x: Value, amounts: Sequence[int]) -> Value:
    return pad(g, x, amounts, "replicate")
