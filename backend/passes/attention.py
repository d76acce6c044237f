"""Keeps attention as one operator, however the model wrote it, and then gives it HTP's best shape.

Computed a head at a time, the scores stay in VTCM from the first product to the second, heads
overlap on the vector and matrix units, and the transposes that gather them into a batch disappear.
"""

import itertools
import math

from hexport.backend.frontend.layout import joined
from hexport.backend.frontend.value import Value
from hexport.backend.ir import Node, Shape, Tensor, ops
from hexport.backend.passes.engine import Match, Rewriter, rewrite

_FEWEST_QUERIES = 16
_SCORING = Match(
    lambda op: op.elementwise or op in (ops.Softmax, ops.MatMul), sole=True, past_views=True
)


def _chain(g: Rewriter, last: Node) -> list[tuple[Node, int]]:
    """The nodes from the first product to the last, each with its input of scores. Or none."""
    chain = [(last, 0)]
    while len(chain) == 1 or chain[0][0].op is not ops.MatMul:
        scores = chain[0][0].inputs[chain[0][1]]
        layout, found = g.view(scores, sole=True).layout, _SCORING.behind(g, scores)
        if not found or not layout.is_dense or layout.repeats:
            return []
        full = [t for t in found[0].computed if (t.size, t.dtype) == (scores.size, scores.dtype)]
        if not full and found[0].op is not ops.MatMul:
            return []
        chain.insert(0, (found[0], found[0].inputs.index(full[0]) if full else 0))
    return chain


def _weights_shape(steps: list[Node]) -> Shape:
    """Any batch axes, then heads, queries and keys."""
    shape = next((step.output.shape for step in steps if step.op is ops.Softmax), ())
    return (*[1] * (3 - len(shape)), *shape)


def _ends_attention(g: Rewriter, last: Node) -> bool:
    steps = [step for step, _ in _chain(g, last)]
    if last.params["transpose_in0"] or not any(step.op is ops.Softmax for step in steps):
        return False
    shape = _weights_shape(steps)
    is_whole = math.prod(last.output.shape[:-2]) == math.prod(shape[:-2])
    return is_whole and steps[0].output.shape[-2:] == last.inputs[0].shape[-2:] == shape[-2:]


def _views_behind(g: Rewriter, tensor: Tensor) -> list[Node]:
    view = g.sole_producer(tensor, ops.Reshape, ops.Transpose, ops.Tile)
    return [*_views_behind(g, view.inputs[0]), view] if view else []


def _repeats(g: Rewriter, shared: Tensor) -> list[Node]:
    """The views that hand keys or values to each head of their group."""
    return list(itertools.dropwhile(lambda view: view.op is not ops.Tile, _views_behind(g, shared)))


@rewrite(Match(ops.MatMul, _SCORING), when=lambda g, last, _: _ends_attention(g, last))
def recognize_attention(g: Rewriter, last: Node, _: Node) -> Tensor:
    """softmax(q @ k + mask) @ v  =>  Attention(q, k, v, mask), whatever is done to the scores."""
    (first, _position), *later = _chain(g, last)
    for_keys, for_values = _repeats(g, first.inputs[1]), _repeats(g, last.inputs[1])
    steps = [*for_keys, *for_values, first]
    for step, position in later:
        steps += [*_views_behind(g, step.inputs[position]), step]
        if position and step.op.commutes:  # HTP fuses a mask that comes second with the softmax.
            step.inputs.reverse()
    keys = for_keys[0].inputs[0] if for_keys else first.inputs[1]
    inputs = [first.inputs[0], keys, for_values[0].inputs[0] if for_values else last.inputs[1]]
    known = {*inputs, *(step.output for step in steps)}
    inputs += dict.fromkeys(t for step in steps for t in step.inputs if t not in known)
    *batch, heads, _queries, _keys = _weights_shape(steps)
    key_heads = max(keys.size // math.prod((*batch, *first.inputs[1].shape[-2:])), 1)
    params = {"heads": heads, "key_heads": key_heads}
    g.add(Node(ops.Attention, inputs, last.outputs, params, last.origin, steps=steps))
    return last.output


@rewrite(Match(ops.Attention))
def expand_attention(g: Rewriter, attention: Node) -> Tensor:
    """Attention(q, k, v)  =>  its steps, on all the heads at once."""
    for step in attention.steps:
        g.add(step)
    return attention.output


def _operands(g: Rewriter, product: Node, batch: tuple[int, ...]) -> list[Value]:
    """Both factors as [batch, heads, rows, columns]."""
    factors = []
    for index, tensor in enumerate(product.inputs):
        value = g.view(tensor)
        value = value.transpose() if product.params[f"transpose_in{index}"] else value
        matrix = value.shape[-2:]
        factors.append(value.expand(*product.output.shape[:-2], *matrix).reshape(*batch, *matrix))
    return factors


def _head(value: Value, index: int) -> Value:
    """Heads that share keys and values are runs of one axis, and each run is picked alone."""
    for run in [joined(value.layout.axes[1])[0]] if value.shape[1] > 1 else []:
        inner = value.shape[1] // run.size
        groups = value.reshape(value.shape[0], run.size, inner, *value.shape[2:])
        return _head(groups.select(1, index // inner), index % inner)
    return value


def _has_heads_to_split(g: Rewriter, attention: Node) -> bool:
    return attention.params["heads"] > 1 and attention.output.shape[-2] >= _FEWEST_QUERIES


@rewrite(Match(ops.Attention), when=_has_heads_to_split, optional=True)
def split_heads(g: Rewriter, attention: Node) -> Value:
    """Attention(q, k, v)  =>  concat(softmax(q[h] @ k[h] + mask) @ v[h] for each head h)"""
    *steps, last = attention.steps
    for step in steps:
        g.add(step)
    (first, _), *middle, _ = _chain(g, last)
    *outer, heads, queries, keys = _weights_shape(steps)
    batch = math.prod(outer), heads
    (query, key), value = _operands(g, first, batch), _operands(g, last, batch)[1]
    if key.tensor.encoding and key.tensor.encoding.bits == 8 and not key.layout.repeats:
        # One transpose of all the keys costs less in 8 bits than one for each head.
        key = g.value(key.reshape(batch[0], 1, -1, keys).stored()).reshape(*key.shape)

    def multiply(like: Node, a: Tensor, b: Value) -> Tensor:
        flip = not b.is_constant and b.layout.storage_order()[-1] != 3
        b = b.transpose() if flip else b
        return g.again(like, a, b.stored(), transpose_in0=False, transpose_in1=flip)

    def share(tensor: Tensor, step: Node, index: int) -> Tensor:
        whole = g.view(tensor).expand(*step.output.shape).reshape(*batch, queries, keys)
        return _head(whole, index).compact().stored()

    results = []
    for index in range(heads):
        scores = multiply(first, _head(query, index).stored(), _head(key, index))
        for step, place in middle:
            operands = (
                scores if t is step.inputs[place] else share(t, step, index) for t in step.inputs
            )
            scores = g.again(step, *operands, **{"axis": 3} if step.op is ops.Softmax else {})
        results.append(multiply(last, scores, _head(value, index)))
    merged = g.emit(ops.Concat, *results, encoding=last.output.encoding, axis=3)
    return g.value(merged).reshape(batch[0], queries, heads, -1).transpose(1, 2)
