"""The quantize and dequantize nodes that PT2E leaves. They become encodings, not operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from hexport.backend.frontend import Builder, Operand, Role, Unsupported, Value, lowers
from hexport.backend.frontend.lowerings.arithmetic import clamp
from hexport.backend.ir import FLOAT, ChannelEncoding, Encoding, ops

quantized = torch.ops.quantized_decomposed
marks = partial(lowers, role=Role.MOVE)

QUANTIZE = (quantized.quantize_per_tensor.default, quantized.quantize_per_tensor.tensor)
DEQUANTIZE = (quantized.dequantize_per_tensor.default, quantized.dequantize_per_tensor.tensor)
DEQUANTIZE_WEIGHTS = (
    quantized.dequantize_per_channel.default,
    torch.ops.torchao.dequantize_affine.default,
)


def _bits(low: int, high: int) -> int:
    return next(bits for bits in (4, 8, 16, 32) if high - low < 2**bits)


def _held(x: Value) -> torch.Tensor:
    """Quantized weights, in their own narrow type."""
    if not (constant := x.stored().constant):
        raise Unsupported("HTP needs a tensor with several scales to be constant")
    return constant.held().reshape(x.shape)


def _number(g: Builder, operand: Operand) -> Any:
    return g.constant(operand).array("a scale and a zero point").item()


def _encoding(g: Builder, scale: Operand, zero_point: Operand, low: int, high: int) -> Encoding:
    return Encoding(_bits(low, high), _number(g, scale), _number(g, zero_point), low < 0)


@marks(*QUANTIZE)
def quantize(
    g: Builder, x: Value, scale: Operand, zero_point: Operand, low: int, high: int, dtype: Any
) -> Value:
    """The result still holds real numbers, so only `dequantize` or a delegate's edge may use it."""
    encoding = _encoding(g, scale, zero_point, low, high)
    if encoding.bits not in (8, 16):
        raise Unsupported(f"HTP has no {encoding.bits}-bit activations")
    if high - low < 2**encoding.bits - 2:
        ends = ((end - encoding.zero_point) * encoding.scale for end in (low, high))
        x = clamp(g, x, *ends)
    return x.apply(ops.Cast, encoding=encoding.unsigned())


@marks(*DEQUANTIZE)
def dequantize(
    g: Builder,
    x: Value,
    scale: Operand,
    zero_point: Operand,
    low: int,
    high: int,
    *_: Any,
    **__: Any,
) -> Value:
    encoding = _encoding(g, scale, zero_point, low, high)
    if x.is_constant:
        # A constant that was quantized in the graph still holds its real numbers.
        return g.constant(encoding.quantize(x.array()) if x.dtype == FLOAT else _held(x), encoding)
    if x.dtype == FLOAT:
        if x.tensor.encoding != encoding.unsigned():
            raise Unsupported("it is dequantized with other parameters than it was quantized with")
        return x
    source = g.producers.get(x.tensor)
    if source and source.inputs[0].name and source.inputs[0].dtype == encoding.dtype:
        source.inputs[0].encoding = encoding  # An integer input of the delegate itself.
        read = g.emit(ops.Cast, *source.inputs, dtype=FLOAT, encoding=encoding.unsigned())
        return Value(g, read, x.layout)
    if encoding.bits > 8:
        raise Unsupported("fp16 cannot hold these integers on their way to being dequantized")
    real = (x - encoding.zero_point) * encoding.scale
    return real.apply(ops.Cast, encoding=encoding.unsigned())


@marks(quantized.dequantize_per_channel)
def dequantize_channels(
    g: Builder,
    x: Value,
    scales: Value,
    zero_points: Value | None,
    axis: int,
    low: int,
    high: int,
    *_: Any,
    **__: Any,
) -> Value:
    encoding = ChannelEncoding(_bits(low, high), scales.array().astype(FLOAT), x.axis(axis))
    if zero_points is None or not zero_points.array().any():
        return g.constant(_held(x), encoding)
    # HTP has no zero point for each channel, so these weights will be rounded again.
    offsets = zero_points.array().reshape(encoding.steps(x.shape).shape)
    return g.constant(encoding.dequantize(_held(x).numpy() - offsets))


@marks(torch.ops.torchao.dequantize_affine)
def dequantize_blocks(
    g: Builder,
    x: Value,
    block: Sequence[int],
    scales: Value,
    zero_points: Value | None,
    dtype: torch.dtype,
    low: int | None = None,
    high: int | None = None,
    *_: Any,
    **__: Any,
) -> Value:
    stored, counts = _held(x), np.array(x.shape) // block
    split = np.stack([counts, block], axis=1).ravel().tolist()
    spread = np.stack([counts, np.ones_like(counts)], axis=1).ravel().tolist()
    offsets = 0 if zero_points is None else zero_points.array().reshape(spread)
    steps = scales.array().reshape(counts[0], -1)
    four_bits = low is not None and high is not None and _bits(low, high) == 4
    if four_bits and block[0] == 1 and not np.any(offsets) and counts[1:].prod() == counts[1]:
        encoding = ChannelEncoding.blockwise(steps, axis=0, block_axis=1)
        if np.allclose(encoding.scales[:, None] * encoding.multipliers, steps, rtol=1e-3):
            return g.constant(stored, encoding)
    # These are not HTP's kind of block, and 8 bits a channel lose less than forcing them to be.
    real = (stored.int().numpy().reshape(split) - offsets) * steps.reshape(spread)
    return g.constant(real.reshape(x.shape).astype(FLOAT))


def encoding_of(node: torch.fx.Node) -> Encoding | None:
    """The encoding that a dequantize node reads, if its parameters are plain numbers."""
    scale, zero_point, low, high = node.args[1:5]
    if not (isinstance(scale, float) and isinstance(zero_point, int)):
        return None
    encoding = _encoding(Builder(), scale, zero_point, low, high)  # type: ignore[arg-type]
    return encoding.unsigned() if encoding.bits in (8, 16) else None
