"""Computes attention one head at a time.

A head's scores then stay in VTCM from the first product to the second, heads overlap on the
vector and matrix units, and the transposes that gather heads into a batch disappear.
"""

import math

from hexport.backend.frontend.layout import joined
from hexport.backend.frontend.value import Value
from hexport.backend.ir.graph import Node, Tensor
from hexport.backend.ir.kinds import ELEMENTWISE
from hexport.backend.passes.engine import Rewriter

_FEWEST_QUERIES = 16


def _chain(g: Rewriter, last: Node) -> list[tuple[Node, int]] | None:
    """The nodes from the first product to the last, each with its input of scores."""
    chain = [(last, 0)]
    while len(chain) == 1 or chain[0][0].op != "MatMul":
        node, position = chain[0]
        scores = g.view(node.inputs[position], sole=True)
        source = g.sole_producer(scores.tensor, "MatMul", "Softmax", *ELEMENTWISE)
        if not source or not scores.layout.is_dense or scores.layout.repeats:
            return None
        full = [
            i
            for i, t in enumerate(source.inputs)
            if t.size == scores.size and t.data is None and t.dtype == scores.dtype
        ]
        if not full and source.op != "MatMul":
            return None
        chain.insert(0, (source, full[0] if full else 0))
    return chain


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


def split_heads(g: Rewriter, node: Node) -> Value | None:
    """softmax(q @ k + mask) @ v  =>  concat(softmax(q[h] @ k[h] + mask) @ v[h] for each head h)"""
    chain = node.op == "MatMul" and not node.params["transpose_in0"] and _chain(g, node)
    softmax = next((step for step, _ in chain or () if step.op == "Softmax"), None)
    if not chain or not softmax or len(softmax.output.shape) < 3:
        return None
    (first, _), *middle, _ = chain
    *outer, heads, queries, keys = softmax.output.shape
    batch = math.prod(outer), heads
    shapes = first.output.shape[-2:], node.inputs[0].shape[-2:]
    if set(shapes) != {(queries, keys)} or heads == 1 or queries < _FEWEST_QUERIES:
        return None
    if math.prod(node.output.shape[:-2]) != math.prod(batch):
        return None
    (query, key), value = _operands(g, first, batch), _operands(g, node, batch)[1]
    if key.tensor.encoding and key.tensor.encoding.bits == 8 and not key.layout.repeats:
        # One transpose of all the keys costs less in 8 bits than one for each head.
        key = g.value(key.reshape(batch[0], 1, -1, keys).stored()).reshape(*key.shape)

    def multiply(like: Node, a: Tensor, b: Value) -> Tensor:
        shape = (*a.shape[:-1], b.shape[-1])
        flip = not b.is_constant and b.layout.storage_order()[-1] != 3
        b = b.transpose() if flip else b
        return g.again(like, a, b.stored(), shape=shape, transpose_in0=False, transpose_in1=flip)

    results = []
    for index in range(heads):
        scores = multiply(first, _head(query, index).stored(), _head(key, index))
        for step, position in middle:
            operands = [
                scores
                if place == position
                else _head(
                    g.view(t).expand(*step.output.shape).reshape(*batch, queries, keys), index
                )
                .compact()
                .stored()
                for place, t in enumerate(step.inputs)
            ]
            axis = {"axis": 3} if step.op == "Softmax" else {}
            scores = g.again(step, *operands, shape=scores.shape, **axis)
        results.append(multiply(node, scores, _head(value, index)))
    shape = (*results[0].shape[:-1], heads * value.shape[-1])
    merged = g.emit("Concat", results, shape, encoding=node.output.encoding, axis=3)
    return g.value(merged).reshape(batch[0], queries, heads, -1).transpose(1, 2)
