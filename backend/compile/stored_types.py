"""Gives every tensor its stored type, and converts where a producer and a consumer differ.

An operator runs on integer kernels if its tensors have encodings and QNN accepts it so. Otherwise
it runs in fp16. No table says what each chip supports: QNN is asked.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hexport.backend.compile import weights
from hexport.backend.errors import RefusedError, Unsupported
from hexport.backend.ir.encoding import AnyEncoding, ChannelEncoding, Encoding
from hexport.backend.ir.graph import (
    BOOL,
    FLOAT,
    HALF,
    HALF_MAX,
    INT,
    Graph,
    Node,
    Tensor,
)
from hexport.backend.ir.interpreter import to_half
from hexport.backend.ir.kinds import (
    ADD,
    CHANNEL_AXES,
    CLAMPS,
    MOVES,
    NORMS,
    PICKS,
    SELECT,
    SUBTRACT,
    clamp_limits,
)

Validator = Callable[[Node], str | None]
Wanted = list[AnyEncoding | None]


def _fixed_encoding(op: str, bits: int) -> Encoding | None:
    """HTP's kernels for these functions have their output encodings built in."""
    if op == "Tanh":
        return Encoding(bits, 2.0 ** (1 - bits), 2 ** (bits - 1))
    return Encoding(bits, 2.0**-bits) if op == "Sigmoid" or (op, bits) == ("Softmax", 16) else None


def _widened(encoding: Encoding, bits: int, symmetric: bool = False) -> Encoding:
    if encoding.bits == bits and (not symmetric or encoding.zero_point == 2 ** (bits - 1)):
        return encoding
    return Encoding.covering(*encoding.range, bits, symmetric)


def _fails_in_16_bits(node: Node, x: Encoding | None, result: Encoding) -> bool:
    """A softmax of scores that hardly differ, or a long sum by depth after a softmax or a slice."""
    if node.op == "Softmax" and x:
        return x.range[1] - x.range[0] < _NARROWEST_16_BIT_SCORES
    shape = node.inputs[0].shape
    by_depth = node.op in _SUMS and len(shape) - 1 in node.params["axes"]
    return by_depth and shape[-1] > _DEEPEST_16_BIT_SUM and max(map(abs, result.range)) < HALF_MAX


def _within_accumulator(node: Node, x: Encoding, result: Encoding) -> Encoding:
    """HTP's 16-bit sums and means overflow if their steps are far from their operand's."""
    if node.op == "ReduceMean" and result.scale > x.scale:
        return x
    count = node.inputs[0].size // node.output.size
    finest = x.scale * (1 / 16 if node.op == "ReduceMean" else count / 2**15)
    return replace(result, scale=max(result.scale, finest))


class _Assigner:
    def __init__(self, graph: Graph, validate: Validator) -> None:
        self.validate, self.consumers, self.outputs = (
            validate,
            graph.consumers(),
            set(graph.outputs),
        )
        self.nodes: list[Node] = []
        self.made: dict[Tensor, Tensor] = {tensor: tensor for tensor in graph.inputs}
        """Each tensor as its producer wrote it."""
        self.forms: dict[tuple[Tensor, AnyEncoding | None], Tensor] = {}
        self.clamped: set[Tensor] = set()
        """Their encodings do a clamp's work. The compiler loses it in a change of scale."""

    def emit(
        self, like: Node, op: str, inputs: list[Tensor], outputs: list[Tensor], **params: Any
    ) -> Tensor:
        for bound in params.keys() & {"min_value", "max_value"}:
            params[bound] = to_half(np.array([params[bound]], FLOAT)).item()
        node = Node(op, inputs, outputs, params, like.origin)
        if reason := self.validate(node):
            raise Unsupported(f"QNN refuses its {op}: {reason}")
        self.nodes.append(node)
        return node.output

    def convert(self, like: Node, source: Tensor, target: Tensor) -> Tensor:
        """Write `source` into `target`, whatever their two types."""
        if source.encoding and target.encoding:
            op = "Reshape" if source.encoding == target.encoding else "Convert"
            if (
                op == "Convert"
                and source in self.clamped
                and source.encoding.bits == target.encoding.bits
            ):
                return self.convert(like, self.convert(like, source, Tensor(source.shape)), target)
        elif source.encoding or target.encoding:
            op = "Dequantize" if source.encoding else "Quantize"
            real = target if source.encoding else source
            if real.dtype.kind != "f":
                return self.convert(like, self.convert(like, source, Tensor(source.shape)), target)
        elif source.dtype == target.dtype and source.dtype != np.int64:
            op = "Reshape"
        else:
            op = "Cast"
        return self.emit(like, op, [source], [target])

    def form(self, like: Node, tensor: Tensor, encoding: AnyEncoding | None) -> Tensor:
        """The tensor in that encoding, or in fp16 for None. Integers and bools are as they are."""
        made = self.made.get(tensor, tensor)
        if tensor.dtype != FLOAT or (made.encoding == encoding and made.dtype != FLOAT):
            return made
        if (made, encoding) not in self.forms:
            if made.data is None:
                result = self.convert(like, made, _stored(tensor, encoding))
            elif encoding:
                result = Tensor.of(weights.stored_as(made.data, encoding), encoding)
            else:
                result = Tensor.of(to_half(made.data))
            self.forms[made, encoding] = result
        return self.forms[made, encoding]

    def encoding(self, tensor: Tensor) -> Encoding | None:
        """The encoding in which a computed tensor is best read."""
        planned, made = tensor.encoding, self.made.get(tensor, tensor).encoding
        chosen = made if made and (not planned or made.bits == planned.bits) else planned
        return chosen.unsigned() if isinstance(chosen, Encoding) else None

    def result_encoding(self, node: Node) -> Encoding | None:
        """A result that only feeds a clamp is written in the clamp's encoding, which fuses them."""
        result, users = node.output, self.consumers[node.output]
        if len(users) == 1 and users[0].op in CLAMPS and _does_clamp(users[0].output, users[0]):
            result = users[0].output
        return result.encoding if isinstance(result.encoding, Encoding) else None

    def add(self, node: Node) -> None:
        source = self.made.get(node.inputs[0], node.inputs[0])
        if node.op == "Cast":
            self.cast(node)
            return None
        if node.op in CLAMPS and source.dtype != FLOAT and _does_clamp(source, node):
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

    def cast(self, node: Node) -> None:
        (tensor,), result = node.inputs, node.output
        source = self.made.get(tensor) or self.form(node, tensor, None)
        if result in self.outputs:
            self.convert(node, source, result)
        elif tensor.dtype == result.dtype and (tensor.name or not result.encoding):
            self.made[result] = source
        else:
            target = _stored(result, result.encoding)
            if (source.dtype, source.encoding) == (target.dtype, target.encoding):
                self.made[result] = source
            else:
                self.made[result] = self.convert(node, source, target)

    def place(self, node: Node, wanted: Wanted, result: Encoding | None) -> None:
        inputs = [self.form(node, t, e) for t, e in zip(node.inputs, wanted, strict=True)]
        outputs = [_stored(tensor, result) for tensor in node.outputs]
        if node.output.dtype == BOOL and node.op in MOVES | PICKS and node.op not in _MOVE_BOOLS:
            first = int(node.op == SELECT)
            inputs[first:] = [self.as_integers(node, tensor) for tensor in inputs[first:]]
            moved = self.emit(
                node, node.op, inputs, [Tensor(node.output.shape, INT)], **node.params
            )
            self.convert(node, moved, outputs[0])
        else:
            self.emit(node, node.op, inputs, outputs, **node.params)
        self.made.update(zip(node.outputs, outputs, strict=True))
        only_moves = node.op in MOVES or node.op == "Concat"
        if node.op in CLAMPS or (only_moves and not self.clamped.isdisjoint(inputs)):
            self.clamped.add(outputs[0])

    def as_integers(self, like: Node, tensor: Tensor) -> Tensor:
        if tensor.dtype != BOOL:
            return tensor
        if tensor.data is not None:
            return Tensor.of(tensor.data.astype(INT))
        return self.convert(like, tensor, Tensor(tensor.shape, INT))

    def choices(self, node: Node) -> Iterator[tuple[Wanted, Encoding | None]]:
        """Encodings for the inputs and the result, best first. The last is all fp16."""
        first, unquantized = node.inputs[0], [None] * len(node.inputs)
        if node.op in MOVES:
            shared = self.encoding(first) or (first.data is not None and node.output.encoding)
            made = self.made.get(first, first)
            stays_half = made.dtype == HALF or (node.needs_float and not made.encoding)
            if isinstance(shared, Encoding) and shared.bits in (8, 16) and not stays_half:
                yield [shared, *unquantized[1:]], shared
        elif (
            node.op == "Concat"
            and len(found := set(map(self.encoding, node.inputs))) == 1
            and all(found)
        ):
            yield [*found] * len(node.inputs), found.pop()
        elif not node.needs_float:
            yield from self.integer_choices(node)
        if node.op in CHANNEL_AXES and isinstance(
            rounded := node.inputs[1].encoding, ChannelEncoding
        ):
            if rounded.axis == CHANNEL_AXES[node.op][1]:
                yield [None, rounded, None], None
        yield list(unquantized), None

    def integer_choices(self, node: Node) -> Iterator[tuple[Wanted, Encoding | None]]:
        computed = {t: self.encoding(t) for t in node.inputs if t.dtype == FLOAT and t.data is None}
        read = {tensor: encoding for tensor, encoding in computed.items() if encoding}
        result = self.result_encoding(node)
        if node.op == ADD and result and len(read) == 1:
            # A mask has no range. Only as much of it matters as can move the sum.
            reach = _range_that_matters(node, list(read.values()), result)
            read = dict.fromkeys(computed, Encoding.covering(*reach, result.bits)) | read
        if len(read) < len(computed) or not (result or (read and node.output.dtype != FLOAT)):
            return
        bits = result.bits if result else max(encoding.bits for encoding in read.values())
        if node.op == "Softmax" and result and result.range[1] < _LEAST_8_BIT_PEAK:
            bits = 16
        result = _fixed_encoding(node.op, bits) or result
        same_width = {tensor: _widened(encoding, bits) for tensor, encoding in read.items()}
        if (
            node.op.startswith("Scatter") and result
        ):  # These copy integers, whatever they stand for.
            yield [result if tensor.dtype == FLOAT else None for tensor in node.inputs], result
            return
        if (
            node.op == "Concat" and result
        ):  # It keeps only a clamp at zero through its own rescaling.
            same_width |= {
                t: result
                for t, e in read.items()
                if e.zero_point and self.made.get(t) in self.clamped
            }
        if (
            bits == 16
            and result
            and _fails_in_16_bits(node, same_width.get(node.inputs[0]), result)
        ):
            return
        if node.op in _SUMS and result and bits == 16:
            result = _within_accumulator(node, same_width[node.inputs[0]], result)
        variants = [same_width]
        if node.op in ("MatMul", *CHANNEL_AXES) and bits == 16 and node.inputs[1] in read:
            second = node.inputs[1]  # HTP multiplies by 8 bits, or from V73 by symmetric 16.
            narrow = {second: _widened(read[second], 8)}
            wide = {second: _widened(read[second], 16, symmetric=True)}
            variants = [same_width | e for e in ([wide, narrow], [narrow])[read[second].bits == 8]]
        for known in variants:
            for constants in _constant_encodings(node, known, result, bits):
                yield [(known | constants).get(tensor) for tensor in node.inputs], result


_SUMS = {"ReduceMean", "ReduceSum"}
_NARROWEST_16_BIT_SCORES, _DEEPEST_16_BIT_SUM = 1.0, 128
_MOVE_BOOLS = {"Reshape", "Transpose", "Concat"}
_LEAST_8_BIT_PEAK = 0.1
"""HTP's 8-bit softmax is off by 0.002, however fine the steps of its result."""


def _stored(tensor: Tensor, encoding: AnyEncoding | None) -> Tensor:
    if tensor.dtype != FLOAT:
        return Tensor(tensor.shape, tensor.dtype)
    return Tensor(tensor.shape, encoding.dtype if encoding else HALF, encoding)


def _does_clamp(tensor: Tensor, clamp: Node) -> bool:
    """Whether the tensor's encoding can hold nothing that the clamp would change."""
    if not isinstance(tensor.encoding, Encoding):
        return False
    (low, high), (lowest, highest) = clamp_limits(clamp), tensor.encoding.range
    slack = tensor.encoding.scale / 2
    return low - slack <= lowest and highest <= high + slack


def _constant_encodings(
    node: Node, known: dict[Tensor, Encoding], result: Encoding | None, bits: int
) -> Iterator[dict[Tensor, AnyEncoding]]:
    constants = {t: t.data for t in node.inputs if t.dtype == FLOAT and t.data is not None}
    if node.op not in (*CHANNEL_AXES, *NORMS) or node.inputs[0] not in known:
        low, high = _range_that_matters(node, list(known.values()), result)
        ends = {t: np.clip([d.min(), d.max()], low, high).tolist() for t, d in constants.items()}
        if np.isfinite(list(ends.values())).all():
            yield {
                tensor: Encoding.covering(low, high, bits) for tensor, (low, high) in ends.items()
            }
        return
    x, weight, bias = node.inputs
    if bias.data is None:
        return
    for encoding in _weight_encodings(node, known, bits):
        if weight.data is not None:
            encoding = weights.with_room_for_bias(encoding, bias.data, known[x].scale)
        yield {weight: encoding, bias: weights.bias_encoding(encoding, known[x].scale)}


def _weight_encodings(
    node: Node, known: dict[Tensor, Encoding], bits: int
) -> Iterator[AnyEncoding]:
    weight = node.inputs[1]
    if weight.data is None:
        yield known[weight]
        return
    if node.op in CHANNEL_AXES:
        axis, planned = CHANNEL_AXES[node.op][1], weight.encoding
        if planned and getattr(planned, "axis", axis) == axis:
            yield planned
        yield weights.channel_encoding(weight.data, axis)
    for width in dict.fromkeys([bits, 8]):
        yield Encoding.covering(
            float(weight.data.min()), float(weight.data.max()), width, width > 8
        )


def _range_that_matters(
    node: Node, others: Sequence[Encoding], result: Encoding | None
) -> tuple[float, float]:
    """Past these bounds a constant saturates the result anyway, so a mask need not set a range."""
    if result and node.op in PICKS:
        return result.range
    if result and others and node.op in (ADD, SUBTRACT):
        reach = max(map(abs, result.range)) + max(map(abs, others[0].range))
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
        raise RefusedError(reasons)
    result = Graph(graph.inputs, graph.outputs, assigner.nodes)
    result.prune()
    result.verify()
    return result
