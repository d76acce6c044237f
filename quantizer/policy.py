"""The one policy for activations: which are quantized, to how many bits, and over what range.

`lower` writes its decision into the IR. `HtpQuantizer` writes the same into a PT2E graph.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from hexport.backend.ir import Encoding, Node, Tensor, ops
from hexport.quantizer import outputs
from hexport.quantizer.schemes import Scheme
from hexport.quantizer.statistics import Statistics

SchemeOf = Callable[[str], Scheme]
"""By a node's origin."""


class Width(NamedTuple):
    bits: int
    symmetric: bool
    narrowed: int | None
    """Keys and values are converted to fewer bits as soon as they are made, where a scheme asks."""


class Decision(NamedTuple):
    in_float: set[Node]
    encodings: dict[Tensor, Encoding]
    narrowed: dict[Tensor, Encoding]


def _products(tensor: Tensor, statistics: Statistics) -> Iterator[Node | None]:
    """For each reader, past any moves: itself if the tensor is its second factor, else None."""
    for node in statistics.consumers[tensor]:
        if node.op.moves:
            yield from _products(node.output, statistics)
        else:
            yield node if node.op is ops.MatMul and node.inputs[0] is not tensor else None


def widths(
    statistics: Statistics, scheme_of: SchemeOf, tail_in_fp16: Collection[Node] = ()
) -> tuple[set[Node], dict[Tensor, Width]]:
    """The nodes that run in fp16, and the tensors that are quantized. This needs no data."""

    def bits_of(node: Node | None) -> int:
        return (node and node.origin and scheme_of(node.origin).activation_bits) or 0

    wanted, found, tail = dict[Node, int](), dict[Tensor, Width](), set(statistics.tail)
    for node in reversed(statistics.graph.nodes):
        result, own = node.output, bits_of(node)
        read_as = max((wanted[user] for user in statistics.consumers[result]), default=0)
        if own and node.op.clamps:  # It fuses with the layer before it, and must not narrow that.
            own = max(own, bits_of(statistics.producers.get(node.inputs[0])))
        if own and node in tail:
            own = 0 if node in tail_in_fp16 else 16
        is_passive = (node.op.moves or node.op.converts) and not result.name
        wanted[node] = 0 if node.needs_float else read_as if is_passive else own
        if result in statistics.ranges and (bits := wanted[node] or read_as):
            products = list(_products(result, statistics))
            fewer, *others = {p and scheme_of(p.origin).factor_bits for p in products} or {None}
            # HTP needs a 16-bit second factor symmetric, and writing it so saves a conversion.
            narrowed = fewer if fewer and fewer < bits and not others else None
            found[result] = Width(bits, bits > 8 and any(products), narrowed)
    return {node for node, bits in wanted.items() if not bits}, found


def decide(statistics: Statistics, scheme_of: SchemeOf, has_fp16: bool) -> Decision:
    roomy, tail_in_fp16 = outputs.widen(statistics, scheme_of, has_fp16)
    (in_float, found), seen = widths(statistics, scheme_of, tail_in_fp16), statistics.ranges
    encodings = {t: roomy.get(t) or seen[t].encoding(w.bits, w.symmetric) for t, w in found.items()}
    # A zero point off the centre costs HTP a sum over the whole factor.
    narrowed = {t: seen[t].encoding(w.narrowed, True) for t, w in found.items() if w.narrowed}
    return Decision(in_float, encodings, narrowed)
