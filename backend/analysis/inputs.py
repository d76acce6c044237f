"""What a program's inputs and state can be, told from their examples and from how they are used."""

from collections.abc import Callable, Mapping, Sequence

import torch

from hexport.backend.analysis.values import MASKED, Facts, Trait, Values
from hexport.backend.ir import ANY, BOOL, FLAG, FLOAT, Bounds, Graph, Node, Operator, Tensor, ops
from hexport.backend.ir.conversion import Tensors

MARGIN = 32
"""How many times larger or smaller than its example a real input may be."""

_LEAST_MASK_FACTOR = 100
_LEAST_LASTING_GAIN = 0.9
"""State that fades faster than this on each call forgets its rounding errors too."""

Consumers = Mapping[Tensor, Sequence[Node]]


def _downstream(start: Tensor, consumers: Consumers, passes: Callable[..., bool]) -> list[Node]:
    """The readers of the tensor, and of what the operators that pass it on make of it."""
    found = dict.fromkeys(consumers[start])
    pending = list(found)
    for node in pending:
        if passes(node.op) and node.output.dtype != BOOL:
            fresh = [reader for reader in consumers[node.output] if reader not in found]
            found |= dict.fromkeys(fresh)
            pending += fresh
    return pending


def masks_or_weights(tensor: Tensor, consumers: Consumers) -> bool:
    """Whether an input that has only been 0 or 1 is used as a mask is, and not as a number."""
    readers = _downstream(tensor, consumers, lambda op: op.elementwise or op.rearranges)
    if any(node.op.periodic for node in readers):
        return False
    own, pending, weights, tests, counts = {tensor}, [tensor], False, False, False
    for source in pending:
        for node in consumers[source]:
            others = [t for t in node.inputs if t not in own]
            sizes = [float(abs(t.data).max()) for t in others if t.is_constant]
            only_flips = node.op in (ops.Add, ops.Subtract, ops.Multiply) and sizes == [1]
            picks = node.op.moves and node.inputs[0] is source
            if only_flips or picks or node.op in (ops.Cast, ops.Concat):
                pending += [] if node.output in own else [node.output]
                own.add(node.output)
            elif node.op in (ops.Multiply, ops.MatMul) and others:
                is_masking = not sizes or (others[0].size == 1 and sizes[0] >= _LEAST_MASK_FACTOR)
                weights, counts = weights or is_masking, counts or not is_masking
            elif node.op.compares:
                tests = True
            elif node.op not in (ops.ReduceSum, ops.CumulativeSum):
                counts = True
    return weights or (tests and not counts)


def _is_index(tensor: Tensor, consumers: Consumers) -> bool:
    """Whether it picks among a tensor's elements, so that a valid input is a small number."""
    readers = _downstream(tensor, consumers, _shifts)
    derived = {tensor, *(node.output for node in readers if _shifts(node.op))}
    return any(node.index in derived for node in readers) or any(each.limits for each in derived)


def _shifts(op: Operator) -> bool:
    return op.rearranges or op.adds or op in (ops.Multiply, ops.Select, ops.Cast)


def nears_32_bits(seen: Tensors) -> bool:
    return any(x.double().abs().max() * MARGIN >= 2**31 for x in seen)


def facts_of(
    tensor: Tensor, dtype: torch.dtype, seen: Tensors, usage: Values, consumers: Consumers
) -> Facts:
    """`seen` are the input's examples, if any. `usage` is the graph's facts with none given."""
    if tensor.dtype == BOOL:
        return Facts(FLAG, Trait.COUNTED)
    is_real = tensor.dtype.kind == "f"
    if is_real and tensor in usage.to_softmax and any(x.min() <= MASKED for x in seen):
        return Facts(ANY, Trait.MASK)
    is_binary = all(((x == 0) | (x == 1)).all() for x in seen) and tensor.size > 1
    if is_binary and (not is_real or any(x.any() for x in seen)):
        if masks_or_weights(tensor, consumers):
            return Facts(FLAG, Trait.COUNTED)
    if usage[tensor].has(Trait.MASK):
        return Facts(ANY, Trait.MASK)
    if is_real:
        are_whole = bool(seen) and all(x.max() > 1 and (x == x.round()).all() for x in seen)
        return Facts(ANY, Trait.GIVEN | Trait.POSITION.where(tensor.size == 1 or are_whole))
    limits = torch.iinfo(dtype)
    is_wide = limits.bits > 32 and (nears_32_bits(seen) or not _is_index(tensor, consumers))
    return Facts(Bounds(limits.min, limits.max, 1), Trait.COUNTED | Trait.WIDE.where(is_wide))


def declared(tensor: Tensor, low: float, high: float) -> Facts:
    if tensor.dtype.kind == "f":
        return Facts(Bounds(low, high), Trait.GIVEN | Trait.POSITION.where(tensor.size == 1))
    is_wide = max(-low, high) >= 2**31
    return Facts(Bounds(low, high, 1), Trait.COUNTED | (Trait.WIDE if is_wide else Trait.NONE))


def accumulation(before: Tensor, after: Tensor, nodes: Sequence[Node]) -> list[Node]:
    """The nodes through which state adds to itself, or none if it is replaced or soon fades."""
    gains, grows = {before: 1.0}, set[Tensor]()
    for node in nodes:
        op, carried = node.op, [t for t in node.data_operands if t in gains]
        if not carried or node.output.dtype != FLOAT:
            continue
        gain = max(gains[tensor] for tensor in carried)
        if node.op is ops.Multiply and node.inputs[1].is_constant:
            gain *= float(abs(node.inputs[1].data).max())
        elif not (op.moves or op.picks or op.clamps or op.adds or op.converts):
            continue
        gains[node.output] = gain
        if node.op in (ops.Add, ops.Subtract, ops.Multiply) or not grows.isdisjoint(carried):
            grows.add(node.output)
    if after not in grows or gains[after] < _LEAST_LASTING_GAIN:
        return []
    return Graph(nodes=[node for node in nodes if node.output in gains]).needed_for([after])
