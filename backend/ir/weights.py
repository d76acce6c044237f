"""Constants: how they are made, derived from one another, and encoded.

A large one is never copied to be kept. It is derived from the model's own whenever it is read.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hexport.backend.ir import interpreter, ops
from hexport.backend.ir.conversion import kind_of, rounded, to_half, torch_dtype
from hexport.backend.ir.encoding import AnyEncoding, Array, ChannelEncoding, Encoding
from hexport.backend.ir.graph import FLOAT, HALF, Constant, Node, Tensor, resized

_LARGEST_KEPT = 2**14
_SLAB = 2**21
"""In elements. Working a slab at a time keeps the temporaries of a large table small."""
_SMALLEST_SCALE = 1e-12
_BIAS_STEPS = 2**30  # Half of int32, which leaves the accumulator room for the products.


def constant(data: Array | torch.Tensor, held_in: AnyEncoding | None = None) -> Tensor:
    """With `held_in`, the data are integers that stand for real numbers."""
    held = torch.atleast_1d(torch.as_tensor(data))
    kind = FLOAT if held_in else kind_of(held.dtype)
    return Tensor(tuple(held.shape), kind, held_in, Constant(lambda: held, held_in))


def _derived(like: Tensor, make: Callable[[], Any], held_in: AnyEncoding | None = None) -> Tensor:
    made = make() if like.size <= _LARGEST_KEPT else None
    return replace(like, constant=Constant(make if made is None else lambda: made, held_in))


def _followed(encoding: AnyEncoding | None, move: Node) -> AnyEncoding | None:
    """A constant's encoding after a node that only moves its elements, if it still has one."""
    if not isinstance(encoding, ChannelEncoding):
        return encoding
    before, after, axis = move.inputs[0].shape, move.output.shape, encoding.axis
    blocks = encoding.multipliers
    is_sliced = move.op is ops.StridedSlice
    if is_sliced and resized(before, axis, after[axis]) == after:
        kept = slice(*move.params["ranges"][axis])
        blocks = None if blocks is None else blocks[kept]
        return replace(encoding, scales=encoding.scales[kept], multipliers=blocks)

    def follow(axis: int) -> int | None:
        if move.op is ops.Transpose:
            return int(move.params["perm"].index(axis))
        place = before[axis], math.prod(before[:axis])
        places = [(size, math.prod(after[:index])) for index, size in enumerate(after)]
        return places.index(place) if move.op is ops.Reshape and place in places else None

    moved, block_axis = follow(axis), 0 if blocks is None else follow(encoding.block_axis)
    if moved is None or block_axis is None:
        return None
    return replace(encoding, axis=moved, block_axis=block_axis)


def folded(node: Node) -> list[Tensor]:
    """The results of a node whose operands are all constant."""
    source, result, kernel = node.inputs[0], node.output, node.op.kernel
    assert source.constant
    (held, held_in, _), encoding = source.constant, _followed(source.encoding, node)
    only_copies = node.op.rearranges and node.op.moves and node.op is not ops.Pad
    if kernel and only_copies and (not held_in or (encoding and held_in is source.encoding)):
        like, held_in = replace(result, encoding=encoding), held_in and encoding
        return [_derived(like, lambda: kernel(held(), **node.params).reshape(like.shape), held_in)]
    results = interpreter.evaluate(node, list(map(interpreter.value_of, node.inputs)))
    first, *others = map(constant, results)
    return [replace(first, encoding=encoding if node.op.moves else result.encoding), *others]


def scaled(weight: Tensor, axis: int, factors: Array) -> Tensor:
    """The weights with each slice along `axis` multiplied, on the same grid where there is one."""
    assert weight.constant
    spread = torch.from_numpy(factors.astype(FLOAT)).view(-1, *[1] * (len(weight.shape) - 1 - axis))
    old, is_uniform = weight.encoding, factors.min() == factors.max() > 0
    new: AnyEncoding | None = None
    if isinstance(old, ChannelEncoding) and (old.axis == axis or is_uniform):
        ratios = np.where(factors == 0, 1, abs(factors)) if old.axis == axis else factors[0]
        new = replace(old, scales=(old.scales * ratios).astype(FLOAT))
    elif isinstance(old, Encoding) and is_uniform:
        new = replace(old, scale=old.scale * float(factors[0]))
    like = Tensor(weight.shape, encoding=new)
    if new and weight.constant.encoding is old and factors.min() > 0:
        return _derived(like, weight.constant.held, new)
    return _derived(like, lambda: interpreter.value_of(weight) * spread)


def mapped(weight: Tensor, axis: int, function: Callable[[torch.Tensor], torch.Tensor]) -> Tensor:
    """With each line along the axis replaced. `function` takes and gives lines as rows."""
    assert weight.constant and not weight.encoding
    held, length = weight.constant.held, function(torch.zeros(1, weight.shape[axis])).shape[1]
    like = Tensor(resized(weight.shape, axis, length))

    def make() -> torch.Tensor:
        result = torch.empty(like.shape)
        for rows, target in slabs(
            *(torch.atleast_2d(x.movedim(axis, -1)) for x in (held(), result))
        ):
            target.copy_(function(rows.float()))
        return result

    return _derived(like, make)


def slabs(*tensors: torch.Tensor) -> Any:
    """Tensors of one length, cut alike along their first axis."""
    rows = max(_SLAB * len(tensors[0]) // tensors[0].numel(), 1)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def steps_of(encoding: AnyEncoding, shape: tuple[int, ...]) -> torch.Tensor:
    steps = encoding.scale if isinstance(encoding, Encoding) else encoding.steps(shape)
    dtype = torch.float64 if encoding.bits > 16 else torch.float32
    return torch.as_tensor(steps).to(dtype).expand(shape)


def quantized(real: torch.Tensor, encoding: AnyEncoding) -> torch.Tensor:
    """The nearest integers."""
    stored = torch.empty(real.shape, dtype=torch_dtype(encoding.dtype))
    zero_point = encoding.zero_point if isinstance(encoding, Encoding) else 0
    for part, steps, target in slabs(real, steps_of(encoding, tuple(real.shape)), stored):
        target.copy_((part / steps).round_().add_(zero_point).clamp_(*encoding.limits))
    return stored


def stored_as(tensor: Tensor, encoding: AnyEncoding | None) -> Tensor:
    """Real numbers in that encoding, or in fp16. What is already held so is passed on untouched."""
    assert tensor.constant
    held, held_in, _ = tensor.constant

    def make() -> torch.Tensor:
        real = interpreter.value_of(tensor) if held_in else held()
        return quantized(real, encoding) if encoding else to_half(real)

    like = Tensor(tensor.shape, encoding.dtype if encoding else HALF, encoding)
    if isinstance(encoding, Encoding) and not held_in and tensor.size > _SLAB:
        shortcut = Constant(make, encoding, lambda: rounded(held().float(), encoding))
        return replace(like, constant=shortcut)
    return _derived(like, held if encoding and encoding == held_in else make, encoding)


def magnitudes(weight: Array, axis: int) -> Array:
    """The largest magnitude in each slice along `axis`."""
    data, others = torch.from_numpy(weight), [n for n in range(weight.ndim) if n != axis]
    return torch.maximum(data.amax(others), -data.amin(others)).numpy() if others else abs(weight)


def channel_encoding(weight: Array, axis: int, bits: int = 8) -> ChannelEncoding:
    largest = magnitudes(weight, axis)
    # A dead channel takes a live one's scale: a tiny scale would make its bias overflow.
    largest = np.where(largest > 0, largest, largest.max() or 1)
    return ChannelEncoding(bits, np.maximum(largest / (2 ** (bits - 1) - 1), _SMALLEST_SCALE), axis)


def with_room_for_bias(weights: AnyEncoding, bias: Array, input_scale: float) -> AnyEncoding:
    """Coarsen the weights just enough that the bias fits the 32-bit accumulator."""
    steps = _BIAS_STEPS // (16 if weights.bits == 4 else 1)  # HTP shifts 4 bits up to fill a byte.
    needed = (np.abs(bias) / (input_scale * steps)).astype(np.float32)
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
