"""Writes a recipe's encodings, and rounded weights, into a calibrated graph."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import torch

from hexport.backend.ir.encoding import ChannelEncoding
from hexport.backend.ir.graph import Graph, Node, Tensor
from hexport.backend.ir.interpreter import as_torch
from hexport.backend.ir.kinds import CHANNEL_AXES, CLAMPS, MOVES
from hexport.quantizer import outputs, rounding
from hexport.quantizer.schemes import Scheme
from hexport.quantizer.statistics import Moments, Statistics


def _as_matrix(weight: torch.Tensor, op: str) -> torch.Tensor:
    """Output channels, input channels, then the kernel's taps."""
    reads, writes = CHANNEL_AXES[op]
    return weight.movedim(writes, 0) if reads == writes else weight.movedim((writes, reads), (0, 1))


class Encoder:
    """Rounded weights are remembered: `auto` asks many times, and methods must share theirs."""

    def __init__(self, per_channel: bool, shares_weights: bool) -> None:
        self.per_channel, self.shares_weights = per_channel, shares_weights
        self._rounded: dict[Hashable, Tensor] = {}

    def _round(self, node: Node, scheme: Scheme, moments: Moments) -> Tensor:
        assert node.inputs[1].data is not None
        arranged = _as_matrix(as_torch(node.inputs[1].data), node.op)
        matrix, covariance = arranged.flatten(1), moments.covariance()
        is_matrix = matrix.shape[1] == arranged.shape[1] and node.op in ("FullyConnected", "Conv2d")
        power = None if covariance is None else covariance.diagonal()
        encoding = rounding.choose_encoding(matrix, scheme, self.per_channel, is_matrix, power)
        if covariance is None:
            rounded = rounding.round_to_nearest(matrix, encoding)
        else:
            rounded = rounding.round_with_feedback(matrix, encoding, covariance)
        reads, writes = CHANNEL_AXES[node.op]
        if isinstance(encoding, ChannelEncoding):
            encoding = replace(encoding, axis=writes, block_axis=reads)
        rounded = rounded.reshape(arranged.shape)
        restored = (
            rounded.movedim(0, writes)
            if reads == writes
            else rounded.movedim((0, 1), (writes, reads))
        )
        return Tensor.of(restored.numpy(), encoding)

    def _quantize_layer(self, node: Node, original: Node, scheme: Scheme, moments: Moments) -> None:
        weight, bias = original.inputs[1:]
        if weight.data is None or weight.encoding or not scheme.weight_bits:
            return
        exact = _as_matrix(as_torch(weight.data), node.op)
        identity: Hashable = weight
        if self.shares_weights:
            identity = weight.shape, hashlib.sha256(exact.contiguous().numpy().data).digest()
        key = identity, scheme.weight_bits, scheme.block_size
        if key not in self._rounded:
            self._rounded[key] = self._round(original, scheme, moments)
        node.inputs[1] = rounded = replace(self._rounded[key])
        if bias.data is None or node.op.startswith("Transpose"):
            return
        # Bias correction: cancel the mean shift that rounding gives each output channel.
        error = _as_matrix(as_torch(rounded.data), node.op) - exact  # type: ignore[arg-type]
        if moments.patches:
            shift = error.flatten(1) @ moments.patch_mean
        elif node.op == "DepthWiseConv2d":
            shift = error.flatten(1).sum(1) * moments.mean
        else:
            means = moments.mean.view(node.params.get("group", 1), -1, 1)
            by_input = error.reshape(len(means), -1, means.shape[1], error[0, 0].numel()).sum(-1)
            shift = (by_input @ means).flatten()
        node.inputs[2] = Tensor.of(bias.data - shift.nan_to_num(0, 0, 0).numpy())

    def encode(
        self, statistics: Statistics, scheme_of: Callable[[str], Scheme], has_fp16: bool
    ) -> Graph:
        """A copy of the calibrated graph, node for node. `scheme_of` takes a node's origin."""
        source, readers = statistics.graph, statistics.consumers
        graph, makers, wanted = source.copy(), source.producers(), dict[Node, int]()
        roomy, in_fp16 = outputs.widen(statistics, scheme_of, has_fp16)
        tail, statistics.encodings = set(statistics.tail), {}
        for original, node in zip(source.nodes[::-1], graph.nodes[::-1], strict=True):
            result = original.output
            read_as = max((wanted[user] for user in readers[result]), default=0)
            own = (node.origin and scheme_of(node.origin).activation_bits) or 0
            if own and node.op in CLAMPS and (layer := makers.get(original.inputs[0])):
                # It fuses with the layer before it, and must not narrow that layer's result.
                own = max(own, (layer.origin and scheme_of(layer.origin).activation_bits) or 0)
            if original in tail:
                own = 0 if original in in_fp16 else 16
            if node.op in MOVES or node.op == "Cast":  # It has no precision but its readers'.
                wanted[original] = 0 if node.needs_float else own if result.name else read_as
            else:
                wanted[original] = 0 if node.needs_float else own
            node.needs_float = not wanted[original]
            seen, bits = statistics.ranges.get(result), wanted[original] or read_as
            if seen and bits:
                # HTP needs a 16-bit second factor symmetric, and writing it so saves a conversion.
                symmetric = bits > 8 and any(_products(result, readers))
                node.output.encoding = roomy.get(result) or seen.encoding(bits, symmetric)
                statistics.encodings[result] = node.output.encoding
            if node.op in CHANNEL_AXES:
                moments = statistics.moments[statistics.key(original)]
                self._quantize_layer(node, original, scheme_of(node.origin), moments)
        return graph


def narrow_factors(
    graph: Graph, statistics: Statistics, scheme_of: Callable[[str], Scheme]
) -> None:
    """Convert keys and values to fewer bits as soon as they are made, where a scheme asks."""
    nodes = []
    for original, node in zip(statistics.graph.nodes, graph.nodes, strict=True):
        nodes.append(node)
        result, wide = node.output, node.output.encoding
        products = _products(original.output, statistics.consumers)
        widths = {product and scheme_of(product.origin).factor_bits for product in products}
        if wide and len(widths) == 1 and (bits := widths.pop()) and bits < wide.bits:
            node.outputs[0] = Tensor(result.shape, encoding=wide)
            result.encoding = statistics.ranges[original.output].encoding(bits)
            nodes.append(Node("Cast", [node.output], [result], origin=node.origin))
    graph.nodes = nodes


def _products(tensor: Tensor, readers: dict[Tensor, list[Node]]) -> Iterator[Node | None]:
    """For each reader, past any moves: itself if the tensor is its second factor, else None."""
    for node in readers[tensor]:
        if node.op in MOVES:
            yield from _products(node.output, readers)
        else:
            yield node if node.op == "MatMul" and node.inputs[0] is not tensor else None
