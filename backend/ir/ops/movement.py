"""Operators that move elements, or resample them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from hexport.backend.ir.bounds import Bounds, either, or_zero, unchanged
from hexport.backend.ir.definition import DATA, INDEX, define
from hexport.backend.ir.graph import Node, Shape, resized

move = partial(define, bounds=unchanged, moves=True, carries_mask=True, proportional=True)
_rearrangement = partial(move, rearranges=True)
_pick = partial(define, picks=True, carries_mask=True, proportional=True)


def padded(x: torch.Tensor, pad_amount: Any, value: float = 0) -> torch.Tensor:
    """Along its last axes. Negative amounts crop."""
    return F.pad(x, [int(amount) for pair in reversed(pad_amount) for amount in pair], value=value)


def _slices(ranges: Any) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in ranges.tolist())


def _to_depth(x: torch.Tensor, block_size: list[int]) -> torch.Tensor:
    blocks = x.unflatten(2, (-1, block_size[1])).unflatten(1, (-1, block_size[0]))
    return blocks.transpose(2, 3)


def _deepened(x: Shape, block_size: list[int]) -> Shape:
    height, width = block_size
    return x[0], x[1] // height, x[2] // width, x[3] * height * width


def _to_space(x: torch.Tensor, block_size: list[int], mode: int) -> torch.Tensor:
    """Only mode 1, which is PyTorch's order, and only square blocks."""
    return F.pixel_shuffle(x.movedim(3, 1), block_size[0]).movedim(1, 3)


def _spread_out(x: Shape, block_size: list[int], mode: int) -> Shape:
    height, width = block_size
    return x[0], x[1] * height, x[2] * width, x[3] // height // width


def _gather(x: torch.Tensor, index: torch.Tensor, axis: int) -> torch.Tensor:
    return x.index_select(int(axis), index.flatten().clamp(0, x.shape[axis] - 1))


def _resize(mode: str, node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    corners = node.params["align_corners"] if mode == "bilinear" else None
    image, size = inputs[0].movedim(-1, 1), node.output.shape[1:3]
    return [F.interpolate(image, size, mode=mode, align_corners=corners).movedim(1, -1)]


def _grid_sample(
    x: torch.Tensor, grid: torch.Tensor, align_corners: bool, mode: int, padding_mode: int
) -> torch.Tensor:
    modes = ("bilinear", "nearest")[mode], ("zeros", "border", "reflection")[padding_mode]
    return F.grid_sample(x.movedim(-1, 1), grid, *modes, align_corners).movedim(1, -1)


Reshape = _rearrangement("Reshape", lambda x: x, views=True, moves_flags=True, keeps_channels=True)
Transpose = _rearrangement(
    "Transpose", lambda x, perm: x.permute(perm), parameters=("perm",),
    shape=lambda x, perm: tuple(x[axis] for axis in perm), views=True, moves_flags=True,
)  # fmt: skip
StridedSlice = _rearrangement(
    "StridedSlice", lambda x, ranges: x[_slices(ranges)], parameters=("ranges",),
    shape=lambda x, ranges: tuple(len(range(*bounds)) for bounds in ranges.tolist()),
)  # fmt: skip
Tile = _rearrangement(
    "Tile", lambda x, multiples: x.repeat(multiples), parameters=("multiples",), joins=True,
    shape=lambda x, multiples: tuple(n * times for n, times in zip(x, multiples, strict=True)),
)  # fmt: skip
Pad = _rearrangement(
    "Pad", lambda x, scheme, pad_amount: padded(x, pad_amount), parameters=("scheme", "pad_amount"),
    shape=lambda x, scheme, pad_amount: tuple(map(sum, pad_amount, x, strict=True)),
    bounds=lambda _, x: either(x, Bounds(0, 0, 1)), joins=True,
)  # fmt: skip
SpaceToDepth = _rearrangement("SpaceToDepth", _to_depth, shape=_deepened, parameters=["block_size"])
DepthToSpace = _rearrangement(
    "DepthToSpace", _to_space, shape=_spread_out, parameters=("block_size", "mode")
)
Concat = _pick(
    "Concat", lambda *parts, axis: torch.cat(parts, axis), lambda _, *parts: either(*parts),
    lambda *parts, axis: resized(parts[0], axis, sum(part[axis] for part in parts)),
    operands=None, parameters=("axis",), rearranges=True, joins=True, moves_flags=True,
)  # fmt: skip

_lookup = partial(move, operands=(DATA, INDEX), parameters=("axis",))
Gather = _lookup("Gather", _gather, shape=lambda x, at, axis: (*x[:axis], *at, *x[axis + 1 :]))
GatherElements = _lookup(
    "GatherElements", lambda x, at, axis: x.gather(axis, at.long()), shape=lambda x, at, axis: at
)
_scatter = partial(
    _pick, bounds=lambda _, x, at, new: either(x, new), shape=lambda x, *_, **__: x,
    operands=(DATA, INDEX, DATA), copies_integers=True,
)  # fmt: skip
ScatterElements = _scatter(
    "ScatterElements", lambda x, at, new, axis: x.scatter(axis, at.long(), new), parameters=["axis"]
)
ScatterNd = _scatter("ScatterNd", lambda x, at, new: x.index_put(at.long().unbind(-1), new))

_RESIZING = "align_corners", "half_pixel_centers"
ResizeNearestNeighbor = move(
    "ResizeNearestNeighbor", evaluate=partial(_resize, "nearest"), parameters=_RESIZING
)
ResizeBilinear = define(
    "ResizeBilinear", evaluate=partial(_resize, "bilinear"), parameters=_RESIZING,
    bounds=lambda _, x: Bounds(x.low, x.high), proportional=True,
)  # fmt: skip
GridSample = define(
    "GridSample", _grid_sample, or_zero, lambda x, grid, **_: (*grid[:3], x[3]), (DATA, DATA),
    parameters=("align_corners", "mode", "padding_mode"), discontinuous=True,
)  # fmt: skip
