"""Writes the policy's decision, and rounded weights, into a copy of a calibrated graph."""

import hashlib
from collections.abc import Hashable
from dataclasses import replace

import torch

from hexport.backend.ir import ChannelEncoding, Graph, Node, Tensor, interpreter, ops, weights
from hexport.quantizer import rounding
from hexport.quantizer.moments import LayerInputs, Moments
from hexport.quantizer.policy import Decision, SchemeOf
from hexport.quantizer.schemes import Scheme

_TAKE_BLOCKS = ops.FullyConnected, ops.Conv2d


def _channel_axes(layer: Node) -> tuple[int, ...]:
    """The output channels, and then the input channels if they are others."""
    return tuple(dict.fromkeys(reversed(layer.weight_axes)))


def _by_channel(weight: torch.Tensor, layer: Node) -> torch.Tensor:
    """Output channels, input channels, then the kernel's taps."""
    return weight.movedim(_channel_axes(layer), (0, 1)[: len(_channel_axes(layer))])


def _mean_shift(layer: Node, error: torch.Tensor, moments: Moments) -> torch.Tensor:
    """What the error in the weights adds to each output channel, on average."""
    if moments.patches:
        return error.flatten(1) @ moments.patch_mean
    if layer.op is ops.DepthWiseConv2d:
        return error.flatten(1).sum(1) * moments.mean
    means = moments.mean.view(layer.params.get("group", 1), -1, 1)
    by_input = error.flatten(2).sum(-1) if error.dim() > 2 else error
    return (by_input.reshape(len(means), -1, means.shape[1]) @ means).flatten()


class Encoder:
    """Rounded weights are remembered: `auto` asks many times, and methods must share theirs."""

    def __init__(self, per_channel: bool, shares_weights: bool, inputs: LayerInputs) -> None:
        self.per_channel, self.shares_weights, self.inputs = per_channel, shares_weights, inputs
        self._rounded: dict[Hashable, Tensor] = {}
        self._with_bias: dict[Hashable, list[Tensor]] = {}
        self.alike: dict[Node, Node] = {}
        """Layers that have the weights and the inputs of another, and so its rounding."""

    def _round(self, layer: Node, exact: torch.Tensor, scheme: Scheme) -> Tensor:
        matrix, covariance = exact.flatten(1), self.inputs[layer].covariance()
        is_matrix = matrix.shape[1] == exact.shape[1] and layer.op in _TAKE_BLOCKS
        power = None if covariance is None else covariance.diagonal()
        by_row = rounding.choose_encoding(matrix, scheme, self.per_channel, is_matrix, power)
        encoding = by_row
        if isinstance(encoding, ChannelEncoding):
            encoding = replace(encoding, axis=layer.weight_axes[1], block_axis=layer.weight_axes[0])
        if encoding.bits > 8:  # So fine a grid needs no care, and the integers would be large.
            return replace(layer.inputs[1], encoding=encoding)
        if covariance is not None:
            matrix = rounding.round_with_feedback(matrix, by_row, covariance)
        stored, axes = weights.quantized(matrix, by_row).view(exact.shape), _channel_axes(layer)
        return weights.constant(stored.movedim((0, 1)[: len(axes)], axes), encoding)

    def _quantize_layer(self, layer: Node, scheme: Scheme) -> list[Tensor]:
        """Its weights, and a bias that cancels the mean shift that rounding them gives."""
        weight, bias = layer.inputs[1:]
        if known := self._with_bias.get((layer, scheme.weight_bits, scheme.block_size)):
            return [replace(tensor) for tensor in known]
        exact = _by_channel(interpreter.value_of(weight), layer)
        identity: Hashable = weight
        if self.shares_weights:
            identity = weight.shape, hashlib.sha256(exact.contiguous().numpy().data).digest()
        key = identity, scheme.weight_bits, scheme.block_size
        if key not in self._rounded:
            self._rounded[key] = self._round(layer, exact, scheme)
        rounded = replace(self._rounded[key])
        if not bias.is_constant or layer.op is ops.TransposeConv2d or scheme.weight_bits == 16:
            return [rounded]
        error = _by_channel(interpreter.value_of(rounded), layer).sub_(exact)
        shift = _mean_shift(layer, error, self.inputs[layer]).nan_to_num(0, 0, 0)
        both = [rounded, weights.constant(bias.data - shift.numpy())]
        self._with_bias[layer, scheme.weight_bits, scheme.block_size] = list(map(replace, both))
        return both

    def encode(self, exact: Graph, decision: Decision, scheme_of: SchemeOf) -> Graph:
        """Unless the decision narrows some tensors, the copy is node for node."""
        graph, narrowing = exact.copy(), {}
        for original, node in zip(exact.steps, graph.steps, strict=True):
            result, weight = node.output, original.inputs[1] if node.op.weight_axes else None
            node.needs_float = original in decision.in_float
            result.encoding = decision.encodings.get(original.output, result.encoding)
            if original.output in decision.narrowed:
                narrowing[node] = decision.narrowed[original.output]
            is_exact = weight and weight.is_constant and not weight.encoding
            if is_exact and scheme_of(node.origin).weight_bits:
                changed = self._quantize_layer(
                    self.alike.get(original, original), scheme_of(node.origin)
                )
                node.inputs[1 : 1 + len(changed)] = changed
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            graph.nodes.append(node)
            if node in narrowing:
                result, node.outputs[0] = node.output, replace(node.output)
                result.encoding = narrowing[node]
                graph.nodes.append(Node(ops.Cast, [node.output], [result], origin=node.origin))
        return graph
