"""Runs the IR in PyTorch, in real numbers: for folding, range checks and calibration."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hexport.backend.ir.encoding import Array
from hexport.backend.ir.graph import FLOAT, HALF_MAX, HALF_TINY, Graph, Node, Tensor
from hexport.backend.ir.kinds import CONVERSIONS

Kernel = Callable[..., Any]
Hook = Callable[[Node, list[torch.Tensor]], Sequence[torch.Tensor]]


def as_torch(data: Array) -> torch.Tensor:
    """A view of the data, which must not be written to."""
    if data.flags.writeable:
        return torch.from_numpy(data)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return torch.from_numpy(data)


def to_half(real: Array) -> Array:
    """Masks become the most negative finite number, and epsilons the smallest positive one."""
    data = as_torch(real)
    if data.numel() == 1 and 0 < abs(data.item()) < HALF_TINY:
        data = data.sign() * HALF_TINY
    half = data.to(
        torch.float16, memory_format=torch.contiguous_format, copy=True
    )  # Sent as it is.
    return half.clamp_(-HALF_MAX, HALF_MAX).numpy()


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _flat(pad_amount: Any) -> list[int]:
    return [int(amount) for pair in reversed(pad_amount) for amount in pair]


def _unambiguous(x: torch.Tensor) -> torch.Tensor:
    """With one channel, strides fit two layouts, and PyTorch's convolution has read wild memory."""
    return x.flatten().view(x.shape) if x.shape[1] == 1 else x


def _convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    stride: list[int],
    pad_amount: Any,
    dilation: Any = 1,
    group: int = 1,
) -> Any:
    x, weight = map(_unambiguous, (x.movedim(-1, 1), weight.movedim((-1, -2), (0, 1))))
    padding = [before for before, _ in pad_amount]
    if any(before != after for before, after in pad_amount):
        x, padding = F.pad(x, _flat(pad_amount)), [0] * len(stride)
    groups = x.shape[1] // weight.shape[1]
    convolve = F.conv2d if len(stride) == 2 else F.conv3d
    return convolve(x, weight, bias, stride, padding, dilation, groups).movedim(1, -1)


def _convolve_transposed(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, stride: Any, pad_amount: Any
) -> Any:
    full = F.conv_transpose2d(x.movedim(-1, 1), weight.movedim((-2, -1), (0, 1)), None, stride)
    return F.pad(full, [-amount for amount in _flat(pad_amount)]).movedim(1, -1) + bias


def _max_pool(x: torch.Tensor, filter_size: Any, stride: Any, pad_amount: Any) -> Any:
    x = F.pad(x, [0, 0, *_flat(pad_amount)], value=-torch.inf)
    return F.max_pool2d(x.movedim(-1, 1), filter_size, stride).movedim(1, -1)


def _average_pool(
    x: torch.Tensor, filter_size: Any, stride: Any, pad_amount: Any, count_pad_for_edges: bool
) -> Any:
    def pool(image: torch.Tensor) -> torch.Tensor:
        padded = F.pad(image.movedim(-1, 1), _flat(pad_amount))
        return F.avg_pool2d(padded, filter_size, stride).movedim(1, -1)

    return pool(x) if count_pad_for_edges else pool(x) / pool(torch.ones_like(x[:1, ..., :1]))


def _matmul(
    a: torch.Tensor, b: torch.Tensor, transpose_in0: bool = False, transpose_in1: bool = False
) -> Any:
    return (a.mT if transpose_in0 else a) @ (b.mT if transpose_in1 else b)


def _gather(x: torch.Tensor, index: torch.Tensor, axis: int) -> Any:
    return x.index_select(int(axis), index.flatten().clamp(0, x.shape[axis] - 1))


def _scatter(x: torch.Tensor, index: torch.Tensor, updates: torch.Tensor, axis: int) -> Any:
    return x.scatter(axis, index.long(), updates)


def _pad(x: torch.Tensor, scheme: int, pad_amount: Any) -> Any:
    return F.pad(x, _flat(pad_amount))


def _space_to_depth(x: torch.Tensor, block_size: list[int]) -> Any:
    blocks = x.unflatten(2, (-1, block_size[1])).unflatten(1, (-1, block_size[0]))
    return blocks.transpose(2, 3)


def _grid_sample(
    x: torch.Tensor, grid: torch.Tensor, align_corners: bool, mode: int, padding_mode: int
) -> Any:
    modes = ("bilinear", "nearest")[mode], ("zeros", "border", "reflection")[padding_mode]
    return F.grid_sample(x.movedim(-1, 1), grid, *modes, align_corners).movedim(1, -1)


def _divide(a: torch.Tensor, b: torch.Tensor) -> Any:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _resize(mode: str, x: torch.Tensor, size: Any, align_corners: bool, **_: bool) -> Any:
    corners = align_corners if mode == "bilinear" else None
    return F.interpolate(x.movedim(-1, 1), size, mode=mode, align_corners=corners).movedim(1, -1)


_ELEMENTWISE: dict[str, Kernel] = {
    "Abs": torch.abs, "Atan": torch.atan, "Ceil": torch.ceil, "Cos": torch.cos, "Exp": torch.exp,
    "Floor": torch.floor, "Log": torch.log, "Neg": torch.neg, "Round": torch.round,
    "Rsqrt": torch.rsqrt, "Sign": torch.sign, "Sin": torch.sin, "SquareRoot": torch.sqrt,
    "Add": torch.add, "Subtract": torch.sub, "Multiply": torch.mul, "Divide": _divide,
    "Maximum": torch.maximum, "Minimum": torch.minimum, "Power": torch.pow, "Select": torch.where,
    "Equal": torch.eq, "NotEqual": torch.ne, "Less": torch.lt, "LessEqual": torch.le,
    "Greater": torch.gt, "GreaterEqual": torch.ge, "And": torch.logical_and,
    "Or": torch.logical_or, "Xor": torch.logical_xor, "Not": torch.logical_not,
}  # fmt: skip

KERNELS: dict[str, Kernel] = {f"ElementWise{name}": f for name, f in _ELEMENTWISE.items()} | {
    "Argmax": lambda x, axis, keep_dims: x.argmax(axis),
    "Argmin": lambda x, axis, keep_dims: x.argmin(axis),
    **dict.fromkeys(CONVERSIONS, lambda x: x),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv2d": _convolve,
    "Conv3d": _convolve,
    "CumulativeSum": lambda x, axis, exclusive, reverse: x.cumsum(axis),
    "DepthWiseConv2d": _convolve,
    "Elu": F.elu,
    "FullyConnected": F.linear,
    "Gather": _gather,
    "GatherElements": lambda x, index, axis: x.gather(axis, index.long()),
    "Gelu": F.gelu,
    "GridSample": _grid_sample,
    "GroupNorm": lambda x, gain, bias, group, epsilon: F.group_norm(
        x.movedim(-1, 1), group, gain, bias, epsilon
    ).movedim(1, -1),
    "HardSwish": F.hardswish,
    "LayerNorm": lambda x, gain, bias, axes, epsilon: F.layer_norm(
        x, gain.shape, gain, bias, epsilon
    ),
    "LogSoftmax": lambda x, axis: x.log_softmax(axis),
    "MatMul": _matmul,
    "Pad": _pad,
    "PoolAvg2d": _average_pool,
    "PoolMax2d": _max_pool,
    "Prelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "ReduceMax": lambda x, axes, keep_dims: x.amax(axes),
    "ReduceMean": lambda x, axes, keep_dims: x.mean(axes),
    "ReduceMin": lambda x, axes, keep_dims: x.amin(axes),
    "ReduceSum": lambda x, axes, keep_dims: x.sum(axes),
    "Relu": torch.relu,
    "ReluMinMax": lambda x, min_value, max_value: x.clamp(min_value, max_value),
    "Reshape": lambda x: x,
    "ResizeBilinear": partial(_resize, "bilinear"),
    "ResizeNearestNeighbor": partial(_resize, "nearest"),
    "RmsNorm": lambda x, gain, bias, axes, epsilon: F.rms_norm(x, gain.shape, gain, epsilon) + bias,
    "ScatterElements": _scatter,
    "ScatterNd": lambda x, index, updates: x.index_put(index.long().unbind(-1), updates),
    "Sigmoid": torch.sigmoid,
    "Softmax": lambda x, axis, beta=1.0: (x * beta).clamp_(min=-3e38).softmax(axis),
    "SpaceToDepth": _space_to_depth,
    "StridedSlice": lambda x, ranges: x[tuple(slice(*bounds) for bounds in ranges.tolist())],
    "Tanh": torch.tanh,
    "Tile": lambda x, multiples: x.repeat(multiples),
    "TopK": lambda x, k: x.topk(k),
    "Transpose": lambda x, perm: x.permute(perm),
    "TransposeConv2d": _convolve_transposed,
}
"""QNN's operators, for the parameters that hexport emits. Results are reshaped and cast after."""


def evaluate(node: Node, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if node.op not in KERNELS:
        # A user's lowering may emit any operator; only the emulator knows them all.
        from hexport.backend.compile.emulation import emulate

        return emulate(node, inputs)
    size = {"size": node.output.shape[1:3]} if node.op.startswith("Resize") else {}
    results = KERNELS[node.op](*inputs, **node.params, **size)
    if isinstance(results, torch.Tensor):
        results = [results]
    return [
        result.reshape(tensor.shape).to(torch_dtype(tensor.dtype))
        for result, tensor in zip(results, node.outputs, strict=True)
    ]


def fold(node: Node) -> list[Array]:
    inputs = [as_torch(tensor.data) for tensor in node.inputs if tensor.data is not None]
    return [result.numpy() for result in evaluate(node, inputs)]


def _convert(source: Tensor, target: Tensor, value: torch.Tensor) -> torch.Tensor:
    """A Cast at the edge of a graph with integer inputs or outputs."""
    if source.dtype != FLOAT and source.encoding:
        return as_torch(source.encoding.dequantize(value.numpy()))
    assert target.encoding
    return as_torch(target.encoding.quantize(value.numpy()))


@torch.no_grad()
def run(graph: Graph, inputs: Sequence[torch.Tensor], step: Hook = evaluate) -> list[torch.Tensor]:
    """`step` computes each node, and may watch or disturb it."""
    values = {t: x.reshape(t.shape) for t, x in zip(graph.inputs, inputs, strict=True)}
    last_use = {tensor: node for node in graph.nodes for tensor in node.inputs}
    kept = set(graph.outputs)
    for node in graph.nodes:
        arguments = [values[t] if t.data is None else as_torch(t.data) for t in node.inputs]
        if any(t.encoding and t.dtype != FLOAT for t in (node.inputs[0], node.output)):
            values[node.output] = _convert(node.inputs[0], node.output, arguments[0])
        else:
            values.update(zip(node.outputs, step(node, arguments), strict=True))
        for tensor in node.inputs:
            if last_use[tensor] is node and tensor not in kept:
                values.pop(tensor, None)
    return [values[tensor] for tensor in graph.outputs]
