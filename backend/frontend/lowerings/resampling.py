"""Resizing and sampling. PyTorch itself supplies the weights, so every mode agrees with it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hexport.backend.frontend import Builder, Role, Unsupported, Value, aten, lowers
from hexport.backend.frontend.lowerings.linear import linear
from hexport.backend.frontend.lowerings.padding import pad_axis
from hexport.backend.frontend.lowerings.reduction import total
from hexport.backend.frontend.lowerings.shape import take
from hexport.backend.ir import FLOAT, Array, Operator, ops, resized

_GRID_MODES = 2  # Bilinear and nearest; HTP has no bicubic.


def resample(g: Builder, x: Value, dim: int, weights: Array) -> Value:
    """Each output position along `dim` is the inputs weighted by one row of `weights`."""
    if np.isin(weights, (0, 1)).all():
        return take(g, x, dim, weights.argmax(axis=1))
    return linear(g, x.movedim(dim, -1), g.constant(weights)).movedim(-1, dim)


def _weights(resize: Callable[[torch.Tensor], torch.Tensor], x: Value, axis: int) -> Array:
    """What `resize` does along one spatial axis, found by resizing unit impulses."""
    size = x.shape[axis]
    # The other axes are two long: PyTorch's antialiasing misreads an axis of one.
    shapes = (resized((1, size, *[other] * (x.rank - 2)), axis, size) for other in (1, 2))
    impulses = torch.eye(size).reshape(next(shapes)).expand(next(shapes))
    response = resize(impulses.contiguous())[0].movedim(axis - 1, 0)
    return response.reshape(*response.shape[:2], -1)[..., 0].numpy()


def _upsample(target: Any, mode: str, g: Builder, x: Value, *arguments: Any) -> Value:
    if x.dtype != FLOAT and mode != "nearest":
        raise Unsupported("HTP interpolates only real numbers")
    size, axes = tuple(g.expected.shape[2:]), range(2, x.rank)
    corners = bool(arguments[1]) if mode != "nearest" else False
    factors = arguments[-1] if arguments[0] is None else None

    def along(axis: int, impulses: torch.Tensor) -> Any:
        def only(values: Sequence[float], other: float) -> list[float]:
            return [value if a == axis else other for a, value in zip(axes, values, strict=True)]

        wanted = (None, only(factors, 1.0)) if factors else (only(size, 2), None)
        return target(impulses, wanted[0], *([] if mode == "nearest" else [corners]), wanted[1])

    weights = [_weights(partial(along, axis), x, axis) for axis in axes]
    if x.rank == 4 and x.dtype == FLOAT and mode in ("nearest", "bilinear"):
        centred = mode != "nearest" and not corners
        params: dict[str, Any] = {"align_corners": corners, "half_pixel_centers": centred}
        op = ops.ResizeBilinear if mode == "bilinear" else ops.ResizeNearestNeighbor
        if all(_is_native(op, matrix, corners) for matrix in weights):
            shape = (x.shape[0], *size, x.shape[1])
            return g.op(op, x.movedim(1, -1), shape=shape, **params).movedim(-1, 1)
    for axis, matrix in zip(axes, weights, strict=True):
        x = resample(g, x, axis, matrix)
    return x


def _is_native(op: Operator, weights: Array, corners: bool) -> bool:
    """Whether HTP's own operator has these weights. It knows only the sizes, not the factors."""
    steps, size = weights.shape
    if op is ops.ResizeNearestNeighbor:  # At other ratios, its rounding can pick another pixel.
        return steps % size == 0 and (weights.argmax(1) == np.arange(steps) * size // steps).all()
    plain = F.interpolate(torch.eye(size)[None], steps, mode="linear", align_corners=corners)
    return steps > 1 and np.allclose(weights, plain[0].T.numpy(), atol=1e-5)


for _mode, _role, _names in (
    ("nearest", Role.MOVE, [f"upsample_nearest{n}d" for n in (1, 2, 3)]),
    ("nearest", Role.MOVE, [f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)]),
    ("bilinear", Role.COMPUTE, ["upsample_bilinear2d", "_upsample_bilinear2d_aa"]),
    ("linear", Role.COMPUTE, ["upsample_linear1d", "upsample_trilinear3d"]),
    ("bicubic", Role.COMPUTE, ["upsample_bicubic2d", "_upsample_bicubic2d_aa"]),
):
    for _name in _names:
        _target = getattr(aten, _name).vec
        lowers(_target, role=_role, keep_whole=True)(partial(_upsample, _target, _mode))


@lowers(aten.grid_sampler, aten.grid_sampler_2d, role=Role.FLOAT, keep_whole=True)
def grid_sample(g: Builder, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    if x.rank != 4 or mode >= _GRID_MODES:
        raise Unsupported("HTP samples only images, bilinearly or by nearest neighbour")
    params: dict[str, Any] = {"align_corners": corners, "mode": mode, "padding_mode": padding}
    return g.op(ops.GridSample, x.movedim(1, -1), grid, **params).movedim(-1, 1)


@lowers(aten.affine_grid_generator, role=Role.FLOAT, keep_whole=True)
def affine_grid(g: Builder, theta: Value, size: Sequence[int], corners: bool) -> Value:
    rows, columns = theta.shape[1:]
    base = aten.affine_grid_generator(torch.eye(rows, columns)[None], [1, *size[1:]], corners)
    points = g.constant(F.pad(base.reshape(-1, rows), (0, 1), value=1.0))
    return linear(g, theta, points).transpose().reshape(*g.expected.shape)


def _patch_positions(size: Sequence[int], *geometry: Any) -> Array:
    """For each tap and patch, the flat pixel that it reads, or one past the last for padding."""
    pixels = math.prod(size)
    numbered = torch.arange(1.0, pixels + 1, dtype=torch.float64).reshape(1, 1, *size)
    return ((aten.im2col(numbered, *geometry).long() - 1) % (pixels + 1)).numpy().ravel()


@lowers(aten.im2col, role=Role.MOVE, keep_whole=True)
def im2col(g: Builder, x: Value, *geometry: Any) -> Value:
    pixels = pad_axis(g, x.reshape(*x.shape[:-2], -1), -1, 0, 1)
    return take(g, pixels, -1, _patch_positions(x.shape[-2:], *geometry)).reshape(*g.expected.shape)


@lowers(aten.col2im)
def col2im(g: Builder, x: Value, size: Sequence[int], *geometry: Any) -> Value:
    positions, taps = _patch_positions(size, *geometry), math.prod(geometry[0])
    sources = np.full((taps, math.prod(size) + 1), len(positions))
    sources[np.arange(len(positions)) // x.shape[-1], positions] = np.arange(len(positions))
    columns = pad_axis(g, x.reshape(-1, len(positions)), -1, 0, 1)
    layers = take(g, columns, -1, sources[:, :-1]).reshape(-1, taps, math.prod(size))
    return total(g, layers, 1).reshape(*g.expected.shape)
