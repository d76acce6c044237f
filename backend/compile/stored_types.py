"""Gives every tensor its stored type, and converts where a producer and a consumer differ.

An operator runs on integer kernels if its tensors have encodings and QNN accepts it so. Otherwise
it runs in fp16. No table says what each chip supports: QNN is asked.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hexport.backend.errors import Unsupported
from hexport.backend.ir import ops, weights
from hexport.backend.ir.conversion import to_half
from hexport.backend.ir.definition import Operator
from hexport.backend.ir.encoding import AnyEncoding, ChannelEncoding, Encoding
from hexport.backend.ir.graph import BOOL, FLOAT, HALF, INT, Graph, Node, Tensor
from hexport.backend.ir.verifier import verify

Validator = Callable[[Node], str | None]
Known = dict[Tensor, Encoding]
Wanted = list[AnyEncoding | None]

_WIDE_ROW, _LARGE_OUTPUT = 4096, 2**19


class _Assigner:
    def __init__(self, graph: Graph, validate: Validator) -> None:
        self.validate, self.consumers = validate, graph.consumers()
        self.outputs = set(graph.outputs)
        self.nodes: list[Node] = []
        self.made: dict[Tensor, Tensor] = {tensor: tensor for tensor in graph.inputs}
        """Each tensor as its producer wrote it."""
        self.forms: dict[tuple[Tensor, AnyEncoding | None], Tensor] = {}
        self.clamped: set[Tensor] = set()
        """Their encodings do a clamp's work. The compiler loses it in a change of scale."""
        self.inputs = set(graph.inputs)
        self.moved_inputs: set[Tensor] = set()
        """Only moves lie between them and the graph's inputs. A join forgets to rescale them."""

    def emit(
        self, like: Node, op: Operator, inputs: list[Tensor], outputs: list[Tensor], **params: Any
    ) -> Tensor:
        for bound in params.keys() & {"min_value", "max_value"}:
            params[bound] = to_half(torch.tensor(params[bound])).item()
        node = Node(op, inputs, outputs, params, like.origin)
        if reason := self.validate(node):
            raise Unsupported(f"QNN refuses its {op}: {reason}")
        self.nodes.append(node)
        return node.output

    def convert(self, like: Node, source: Tensor, target: Tensor) -> Tensor:
        """Write `source` into `target`, whatever their two types."""
        if source.encoding and target.encoding:
            op = ops.Reshape if source.encoding == target.encoding else ops.Convert
            is_rescaled = op is ops.Convert and source.encoding.bits == target.encoding.bits
            if is_rescaled and source in self.clamped:
                return self.convert(like, self.convert(like, source, Tensor(source.shape)), target)
        elif source.encoding or target.encoding:
            op = ops.Dequantize if source.encoding else ops.Quantize
            real = target if source.encoding else source
            if real.dtype.kind != "f":
                return self.convert(like, self.convert(like, source, Tensor(source.shape)), target)
        elif source.dtype == target.dtype and source.dtype != np.int64:
            op = ops.Reshape
        else:
            op = ops.Cast
        return self.emit(like, op, [source], [target])

    def form(self, like: Node, tensor: Tensor, encoding: AnyEncoding | None) -> Tensor:
        """The tensor in that encoding, or in fp16 for None. Integers and bools are as they are."""
        made = self.made.get(tensor, tensor)
        if tensor.dtype != FLOAT or (made.encoding == encoding and made.dtype != FLOAT):
            return made
        if (made, encoding) not in self.forms:
            stored = made.is_constant and weights.stored_as(made, encoding)
            self.forms[made, encoding] = stored or self.convert(
                like, made, _stored(tensor, encoding)
            )
        return self.forms[made, encoding]

    def encoding(self, tensor: Tensor) -> Encoding | None:
        """The encoding in which a computed tensor is best read."""
        planned, made = tensor.encoding, self.made.get(tensor, tensor).encoding
        chosen = made if made and (not planned or made.bits == planned.bits) else planned
        if isinstance(chosen, Encoding) and isinstance(made, Encoding) and chosen.bits < made.bits:
            # A Convert to fewer bits cannot make the steps finer.
            chosen = replace(chosen, scale=max(chosen.scale, made.scale))
        return chosen.unsigned() if isinstance(chosen, Encoding) else None

    def result_encoding(self, node: Node) -> Encoding | None:
        """A result that only feeds a clamp is written in the clamp's encoding, which fuses them."""
        result, users = node.output, self.consumers[node.output]
        if len(users) == 1 and users[0].op.clamps and _does_clamp(users[0].output, users[0]):
            result = users[0].output
        return result.encoding if isinstance(result.encoding, Encoding) else None

    def add(self, node: Node) -> None:
        source = self.made.get(node.inputs[0], node.inputs[0])
        if node.op is ops.Cast:
            self.cast(node)
            return None
        if node.op.clamps and source.dtype != FLOAT and _does_clamp(source, node):
            self.made[node.output] = source
            self.clamped.add(source)
            return None
        refusal = None
        for wanted, result in self.choices(node):
            try:
                return self.place(node, wanted, result)
            except Unsupported as error:
                refusal = error
        assert refusal
        raise refusal

    def in_full_blocks(self, end: Node, source: Tensor) -> Tensor | None:
        """An output in a shape in which it is cheaper to convert, if there is one."""
        if end.output.dtype != FLOAT or source.dtype == FLOAT:
            return None
        if source.encoding and _is_wide_row(end.output):
            block = replace(source, shape=(1, 8, 4, source.size // 32))
            return self.emit(end, ops.Reshape, [source], [block])
        view = next((node for node in reversed(self.nodes) if node.output is source), None)
        if view and view.op is ops.Reshape and source.size >= _LARGE_OUTPUT:
            return view.inputs[0] if view.inputs[0].shape[3:] == (32,) else None
        return None

    def cast(self, node: Node) -> None:
        (tensor,), result = node.inputs, node.output
        source = self.made.get(tensor) or self.form(node, tensor, None)
        if result in self.outputs and (block := self.in_full_blocks(node, source)):
            real = self.convert(node, block, Tensor(block.shape, FLOAT))
            self.emit(node, ops.Reshape, [real], [result])
        elif result in self.outputs:
            self.convert(node, source, result)
        elif (tensor.dtype == result.dtype and (tensor.name or not result.encoding)) or (
            source.encoding and result.dtype == FLOAT and not result.encoding
        ):
            self.made[result] = source
        elif source.dtype == HALF and result.dtype == FLOAT:
            self.made[result] = source  # Its readers quantize it: a Reshape after that goes wrong.
        else:
            target = _stored(result, result.encoding)
            if (source.dtype, source.encoding) == (target.dtype, target.encoding):
                self.made[result] = source
            else:
                self.made[result] = self.convert(node, source, target)

    def place(self, node: Node, wanted: Wanted, result: Encoding | None) -> None:
        inputs = [self.form(node, t, e) for t, e in zip(node.inputs, wanted, strict=True)]
        outputs = [_stored(tensor, result) for tensor in node.outputs]
        needs_integers = (node.op.moves or node.op.picks) and not node.op.moves_flags
        if node.output.dtype == BOOL and needs_integers:
            first = int(node.op is ops.Select)
            inputs[first:] = [self.as_integers(node, tensor) for tensor in inputs[first:]]
            moved = replace(outputs[0], dtype=INT)
            self.emit(node, node.op, inputs, [moved], **node.params)
            self.convert(node, moved, outputs[0])
        else:
            self.emit(node, node.op, inputs, outputs, **node.params)
        self.made.update(zip(node.outputs, outputs, strict=True))
        only_moves = node.op.moves or node.op is ops.Concat
        if node.op.clamps or (only_moves and not self.clamped.isdisjoint(inputs)):
            self.clamped.add(outputs[0])
        if node.op.moves and (inputs[0] in self.inputs or inputs[0] in self.moved_inputs):
            self.moved_inputs.add(outputs[0])

    def as_integers(self, like: Node, tensor: Tensor) -> Tensor:
        if tensor.dtype != BOOL or tensor.is_constant:
            return replace(tensor, dtype=INT) if tensor.dtype == BOOL else tensor
        return self.convert(like, tensor, Tensor(tensor.shape, INT))

    def choices(self, node: Node) -> Iterator[tuple[Wanted, Encoding | None]]:
        """Encodings for the inputs and the result, best first. The last is all fp16."""
        first, unquantized = node.inputs[0], [None] * len(node.inputs)
        if node.op.moves:
            shared = self.encoding(first) or (first.is_constant and node.output.encoding)
            made = self.made.get(first, first)
            moves_halves_faster = node.op is ops.Transpose and made.dtype.itemsize == 2
            converts_first = node.needs_float and (moves_halves_faster or not made.encoding)
            stays_half = made.dtype == HALF or converts_first
            if isinstance(shared, Encoding) and shared.bits in (8, 16) and not stays_half:
                yield [shared, *unquantized[1:]], shared
        elif (
            node.op is ops.Concat
            and all(found := set(map(self.encoding, node.inputs)))
            and len(found) == 1
        ):
            yield [*found] * len(node.inputs), found.pop()
        elif not node.needs_float:
            yield from self.integer_choices(node)
        if node.op.weight_axes and isinstance(rounded := node.inputs[1].encoding, ChannelEncoding):
            if rounded.axis == node.weight_axes[1]:
                yield [None, rounded, None], None
        yield list(unquantized), None

    def integer_choices(self, node: Node) -> Iterator[tuple[Wanted, Encoding | None]]:
        computed = {t: self.encoding(t) for t in node.computed if t.dtype == FLOAT}
        read = {tensor: encoding for tensor, encoding in computed.items() if encoding}
        result = self.result_encoding(node)
        if node.op is ops.Add and result and len(read) == 1:
            # A mask has no range. Only as much of it matters as can move the sum.
            _, reach = _range_that_matters(node, read, result)
            # At 16 bits a round figure costs nothing, and lets the layers share one conversion.
            reach = reach if result.bits < 16 else 2 ** math.ceil(math.log2(reach))
            read = dict.fromkeys(computed, Encoding.covering(-reach, reach, result.bits)) | read
        if len(read) < len(computed) or not (result or (read and node.output.dtype != FLOAT)):
            return
        if result and not (result := node.op.encodes(node, read.get(node.inputs[0]), result)):
            return
        if node.op.copies_integers and result:
            yield [result if tensor.dtype == FLOAT else None for tensor in node.inputs], result
            return
        bits = result.bits if result else max(encoding.bits for encoding in read.values())
        same_width = {tensor: encoding.widened(bits) for tensor, encoding in read.items()}
        if node.op is ops.Concat and result:  # Only a clamp at zero survives its own rescaling.
            clamped = (t for t in read if read[t].zero_point and self.made.get(t) in self.clamped)
            moved = (t for t in read if self.made.get(t) in self.moved_inputs)
            same_width |= dict.fromkeys([*clamped, *moved], result)
            if any(tensor.shape[node.params["axis"]] == 1 for tensor in read):
                same_width = dict.fromkeys(read, result)  # A single row can go in unscaled.
        variants = [same_width]
        if node.op.is_layer and not node.op.normalizes and bits == 16 and node.inputs[1] in read:
            second = node.inputs[1]  # HTP multiplies by 8 bits, or from V73 by symmetric 16.
            narrow = {second: read[second].widened(8)}
            wide = {second: read[second].widened(16, symmetric=True)}
            variants = [same_width | e for e in ([wide, narrow], [narrow])[read[second].bits == 8]]
        for known in variants:
            for constants in _constant_encodings(node, known, result, bits):
                yield [(known | constants).get(tensor) for tensor in node.inputs], result


def _is_wide_row(tensor: Tensor) -> bool:
    return tensor.size == tensor.shape[-1] >= _WIDE_ROW and tensor.size % 32 == 0


def _stored(tensor: Tensor, encoding: AnyEncoding | None) -> Tensor:
    if tensor.dtype != FLOAT:
        return Tensor(tensor.shape, tensor.dtype)
    return Tensor(tensor.shape, encoding.dtype if encoding else HALF, encoding)


def _does_clamp(tensor: Tensor, clamp: Node) -> bool:
    """Whether the tensor's encoding can hold nothing that the clamp would change."""
    if not isinstance(tensor.encoding, Encoding):
        return False
    (low, high), (lowest, highest) = ops.clamp_limits(clamp), tensor.encoding.range
    slack = tensor.encoding.scale / 2
    return low - slack <= lowest and highest <= high + slack


def _constant_encodings(
    node: Node, known: Known, result: Encoding | None, bits: int
) -> Iterator[dict[Tensor, AnyEncoding]]:
    if not (node.op.weight_axes or node.op.normalizes) or node.inputs[0] not in known:
        constants = {t: t.data for t in node.inputs if t.dtype == FLOAT and t.is_constant}
        low, high = _range_that_matters(node, known, result)
        ends = {t: np.clip([d.min(), d.max()], low, high).tolist() for t, d in constants.items()}
        if np.isfinite(list(ends.values())).all():
            yield {t: Encoding.covering(low, high, bits) for t, (low, high) in ends.items()}
        return
    x, weight, bias = node.inputs
    if not bias.is_constant:
        return
    for encoding in _weight_encodings(node, known, bits):
        if weight.is_constant:
            encoding = weights.with_room_for_bias(encoding, bias.data, known[x].scale)
        yield {weight: encoding, bias: weights.bias_encoding(encoding, known[x].scale)}


def _weight_encodings(node: Node, known: Known, bits: int) -> Iterator[AnyEncoding]:
    weight = node.inputs[1]
    if not weight.is_constant:
        yield known[weight]
        return
    if node.op.weight_axes:
        axis, planned = node.weight_axes[1], weight.encoding
        if planned and getattr(planned, "axis", axis) == axis:
            yield planned
        yield weights.channel_encoding(weight.data, axis)
    for width in dict.fromkeys([bits, 8]):
        data = weight.data
        yield Encoding.covering(float(data.min()), float(data.max()), width, width > 8)


def _range_that_matters(node: Node, known: Known, result: Encoding | None) -> tuple[float, float]:
    """Past these bounds a constant saturates the result anyway, so a mask need not set a range."""
    if result and node.op.picks:
        return result.range
    if result and known and node.op.adds:
        reach = max(map(abs, result.range)) + max(map(abs, next(iter(known.values())).range))
        return -reach, reach
    return -math.inf, math.inf


def assign(graph: Graph, validate: Validator) -> Graph:
    assigner, reasons = _Assigner(graph, validate), dict[str, str]()
    for node in graph.nodes:
        try:
            assigner.add(node)
        except Unsupported as refusal:
            reasons |= graph.blame([node], str(refusal))
            assigner.made.update({t: _stored(t, t.encoding) for t in node.outputs})
    if reasons:
        return Graph(refusals=reasons)
    result = Graph(graph.inputs, graph.outputs, assigner.nodes)
    result.prune()
    verify(result)
    return result
