"""Gives a graph's last layers, and all that follows them, room beyond what calibration saw.

They run in 16 bits, over all that they can be proved to give where that costs no accuracy. What
16 bits cannot serve, such as scores beside boxes, runs in fp16.
"""

from collections.abc import Callable

from hexport.backend.analysis.values import result_bounds
from hexport.backend.ir import HALF_MAX, Bounds, Encoding, Node, Tensor
from hexport.quantizer.ranges import HEADROOM, OutputRange
from hexport.quantizer.schemes import Scheme
from hexport.quantizer.statistics import Statistics

_LEAST_ROOM = 4
_SMALL_LAYER = 2**16
"""In multiplications. Its cost in fp16 is next to nothing."""


def precision_to_keep(scheme: Scheme) -> float:
    """In dB: well above what the scheme's weights allow."""
    return 75 if scheme.weight_bits == 16 else 60


def _needs_fp16(node: Node, seen: OutputRange, proved: Bounds, scheme: Scheme) -> bool:
    spare, peak = seen.affordable(precision_to_keep(scheme)), max(map(abs, seen.extremes))
    if node.op.fixed_steps:
        return 0 < spare.high - spare.low < 1
    if spare.low <= proved.low and proved.high <= spare.high:
        return False
    is_small = 0 < node.multiplications <= _SMALL_LAYER
    is_cramped = spare.high - spare.low < 2 * _LEAST_ROOM * peak
    return (is_small or is_cramped) and 0 < peak * _LEAST_ROOM < HALF_MAX


def widen(
    statistics: Statistics, scheme_of: Callable[[str], Scheme], has_fp16: bool
) -> tuple[dict[Tensor, Encoding], set[Node]]:
    """The encodings of the tail's tensors, and those of its nodes that are to run in fp16."""
    known, encodings, in_fp16 = dict[Tensor, Bounds](), dict[Tensor, Encoding](), set[Node]()
    halves: set[Tensor] = set()

    def bounds_of(tensor: Tensor) -> Bounds:
        if tensor in known or tensor.is_constant:
            return known.get(tensor) or statistics.values[tensor].bounds
        low, high = statistics.extremes(tensor)
        return Bounds(low * HEADROOM, high * HEADROOM)

    for node in statistics.tail:
        operands = node.inputs[:1] if node.op.weight_axes or node.op.normalizes else node.inputs
        proved = known[node.output] = result_bounds(node, list(map(bounds_of, operands)))[0]
        seen, scheme = statistics.ranges.get(node.output), scheme_of(node.origin)
        follows_fp16 = has_fp16 and not halves.isdisjoint(node.inputs)
        if node.needs_float or not scheme.activation_bits or follows_fp16:
            needs_fp16 = True
        elif not isinstance(seen, OutputRange):
            continue
        else:  # Without fp16, the CPU takes the node: worth it only to save a quiet part.
            may_leave = has_fp16 or (seen.quiet_size is not None and not node.op.is_layer)
            needs_fp16 = may_leave and _needs_fp16(node, seen, proved, scheme)
        if needs_fp16:
            in_fp16.add(node)
            halves.add(node.output)
        if isinstance(seen, OutputRange):
            encodings[node.output] = seen.roomy(proved, precision_to_keep(scheme))
            known[node.output] = proved if needs_fp16 else Bounds(*encodings[node.output].range)
    return encodings, in_fp16
