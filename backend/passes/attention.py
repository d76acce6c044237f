"""Keeps attention as one operator, however the model wrote it, until its shape is chosen."""

import itertools
import math

from hexport.backend.ir import Node, Shape, Tensor, ops
from hexport.backend.passes.engine import Match, Rewriter, rewrite

_SCORING = Match(
    lambda op: op.elementwise or op in (ops.Softmax, ops.MatMul), sole=True, past_views=True
)


def steps_to(g: Rewriter, last: Node) -> list[tuple[Node, int]]:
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


def weights_shape(steps: list[Node]) -> Shape:
    """Any batch axes, then heads, queries and keys."""
    shape = next((step.output.shape for step in steps if step.op is ops.Softmax), ())
    return (*[1] * (3 - len(shape)), *shape)


def _ends_attention(g: Rewriter, last: Node) -> bool:
    steps = [step for step, _ in steps_to(g, last)]
    if last.params["transpose_in0"] or not any(step.op is ops.Softmax for step in steps):
        return False
    shape = weights_shape(steps)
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
    (first, _position), *later = steps_to(g, last)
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
    *batch, heads, _queries, _keys = weights_shape(steps)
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
