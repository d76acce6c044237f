"""Chooses the encodings of weights and biases."""

from dataclasses import replace

import numpy as np
import torch

from hexport.backend.ir.encoding import AnyEncoding, Array, ChannelEncoding, Encoding
from hexport.backend.ir.interpreter import as_torch, torch_dtype

_SMALLEST_SCALE = 1e-12
_BIAS_STEPS = 2**30  # Half of int32, which leaves the accumulator room for the products.


def magnitudes(weight: Array, axis: int) -> Array:
    """The largest magnitude in each slice along `axis`."""
    data, others = as_torch(weight), [index for index in range(weight.ndim) if index != axis]
    return torch.maximum(data.amax(others), -data.amin(others)).numpy() if others else abs(weight)


def channel_encoding(weight: Array, axis: int, bits: int = 8) -> ChannelEncoding:
    largest = magnitudes(weight, axis)
    # A dead channel takes a live one's scale: a tiny scale would make its bias overflow.
    largest = np.where(largest > 0, largest, largest.max() or 1)
    return ChannelEncoding(bits, np.maximum(largest / (2 ** (bits - 1) - 1), _SMALLEST_SCALE), axis)


def with_room_for_bias(weights: AnyEncoding, bias: Array, input_scale: float) -> AnyEncoding:
    """Coarsen the weights just enough that the bias fits the 32-bit accumulator."""
    needed = (np.abs(bias) / (input_scale * _BIAS_STEPS)).astype(np.float32)
    if isinstance(weights, Encoding):
        if needed.max() <= weights.scale:
            return weights
        return replace(weights, scale=float(needed.max()))
    if (needed <= weights.scales).all():
        return weights
    return replace(weights, scales=np.maximum(weights.scales, needed))


def bias_encoding(weights: AnyEncoding, input_scale: float) -> AnyEncoding:
    if isinstance(weights, Encoding):
        return Encoding(32, weights.scale * input_scale, signed=True)
    return ChannelEncoding(32, weights.scales * np.float32(input_scale), 0)


def stored_as(real: Array, encoding: AnyEncoding) -> Array:
    """`encoding.quantize(real)`, on all cores."""
    if encoding.bits > 16 or isinstance(encoding, Encoding):
        return encoding.quantize(real)
    steps = as_torch(real) / as_torch(encoding.steps(real.shape).astype(np.float32))
    return steps.round_().clamp_(*encoding.limits).to(torch_dtype(encoding.dtype)).numpy()
