"""A rough model of HTP's cycles, fitted to the compiler's estimates of small graphs.

HTP works on blocks of 8 rows, 8 columns of bytes or 4 of halves, and 32 channels. It pays for a
whole block however little of it is filled.
"""

import math
from collections.abc import Iterable, Sequence

from hexport.backend.ir import Node, Shape, Tensor

BLOCK_HEIGHT, BLOCK_DEPTH = 8, 32
WIDEST_FAST_KERNEL = 8

_PRODUCTS_A_CYCLE = {8: 16384, 16: 8192, 0: 2048}
"""By the bits of the activations, which are 0 in fp16."""
_WEIGHT_BYTES_A_CYCLE, _VECTOR_BYTES_A_CYCLE, _COPIED_BYTES_A_CYCLE = 30, 32, 20
_COPY_OVERHEAD, _FASTEST_VECTOR_BYTES = 2000, 128
_SLOW_KERNEL = 5


def bits_of(node: Node) -> int:
    """Of the integers that it computes in, or 0 for fp16."""
    encodings = (tensor.encoding for tensor in (node.output, *node.computed))
    return 0 if node.needs_float else next((each.bits for each in encodings if each), 0)


def _rounded_up(size: int, block: int) -> int:
    return -(-size // block) * block


def nearest(sizes: Iterable[int], wanted: int) -> int:
    return min(sizes, key=lambda size: abs(math.log(size / wanted)))


def _in_blocks(shape: Shape, bits: int) -> int:
    """How many elements the blocks that hold it have room for."""
    *outer, height, width, depth = 1, 1, *shape
    blocks = BLOCK_HEIGHT, 8 if bits == 8 else 4, BLOCK_DEPTH
    return math.prod([*outer, *map(_rounded_up, (height, width, depth), blocks, strict=True)])


def _bytes(shape: Shape, bits: int) -> int:
    return _in_blocks(shape, bits) * (1 if bits == 8 else 2)


def vector_work(shape: Shape, bits: int) -> float:
    return _bytes(shape, bits) / _VECTOR_BYTES_A_CYCLE


def reshaping(before: Shape, after: Shape, bits: int) -> float:
    copied = _bytes(before, bits) + _bytes(after, bits)
    return 0 if before == after else _COPY_OVERHEAD + copied / _COPIED_BYTES_A_CYCLE


def streaming(weight_bytes: float) -> float:
    return weight_bytes / _WEIGHT_BYTES_A_CYCLE


def limits(nodes: Sequence[Node]) -> dict[str, float]:
    """The cycles that each of HTP's units needs for finished nodes, if no block had room left."""
    constants = {n.inputs[1] for n in nodes if n.op.weight_axes and n.inputs[1].is_constant}
    streamed = sum(t.size * (t.encoding.bits / 8 if t.encoding else 2) for t in constants)
    computing = (n for n in nodes if not n.op.rearranges and not n.multiplications)
    touched = (max(t.size * t.dtype.itemsize for t in (*n.computed, n.output)) for n in computing)
    return {
        "multiplying": sum(n.multiplications / _PRODUCTS_A_CYCLE[bits_of(n)] for n in nodes),
        "weights": streaming(streamed),
        "vectors": sum(touched) / _FASTEST_VECTOR_BYTES,
    }


def convolution(kernel: Shape, result: Shape, bits: int, is_dilated: bool = False) -> float:
    height, width, inputs, _ = kernel
    products = _in_blocks(result, bits) * height * width * _rounded_up(inputs, BLOCK_DEPTH)
    cycles = max(products / _PRODUCTS_A_CYCLE[bits], vector_work(result, bits) / 2)
    cycles *= _SLOW_KERNEL if width > WIDEST_FAST_KERNEL and bits != 16 else 1
    cycles += 6 * vector_work(result, bits) if is_dilated and not bits else 0
    return cycles + streaming(math.prod(kernel) * (1 if bits else 2))


def is_in_blocks(weight: Tensor) -> bool:
    """Whether runs of its channels have scales of their own, which ties it to its shape."""
    return getattr(weight.encoding, "multipliers", None) is not None
