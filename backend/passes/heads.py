"""Computes attention a head at a time.

The scores then stay in VTCM from the first product to the second, heads overlap on the vector and
matrix units, and the transposes that gather them into a batch disappear. Keys and values that heads
share are never repeated, and a cache is never joined to its new rows as a whole.
"""

import math
from dataclasses import replace

from hexport.backend.frontend.layout import Layout, joined
from hexport.backend.frontend.value import Value
from hexport.backend.ir import Encoding, Node, Tensor, ops
from hexport.backend.passes.attention import steps_to, weights_shape
from hexport.backend.passes.engine import Match, Rewriter, constant, rewrite

_FEWEST_QUERIES = 16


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


def _shared_by(value: Value) -> int:
    """How many heads in a row are one and the same."""
    last = joined(value.layout.axes[1])[-1:]
    return last[0].size if last and not last[0].stride else 1


def _parts(g: Rewriter, whole: Value, dim: int) -> list[Value]:
    """What was joined along the axis to make it: a cache and its new rows, or rotary halves."""
    narrowing = g.producer(whole.tensor, ops.Cast)
    join = g.producer(narrowing.inputs[0] if narrowing else whole.tensor, ops.Concat)
    stored = Layout.dense(whole.tensor.shape).axes
    if not join or joined(whole.layout.axes[dim]) != [*stored[join.params["axis"]]]:
        return [whole]
    if any(t.is_constant or t.dtype != whole.dtype for t in join.inputs):
        return [whole]
    parts = []
    for tensor in join.inputs:
        layout = whole.layout.shortened(dim, tensor.shape[join.params["axis"]])
        if narrowing and tensor.encoding != whole.tensor.encoding:
            tensor = g.again(narrowing, tensor)
        parts.append(Value(g, tensor, layout).over(g.view(tensor)))
    return parts


def _joined_head(g: Rewriter, whole: Value, index: int, dim: int) -> Value:
    return g.joined([_head(part, index) for part in _parts(g, whole, dim)], dim, whole.tensor)


def _is_one_hot(g: Rewriter, select: Node) -> bool:
    found = Match(ops.Equal, constant, past_views=True, either_way=True).behind(g, select.inputs[0])
    if not found or [tensor.size for tensor in found[0].computed] != [1]:
        return False
    (places,) = (tensor.data for tensor in found[0].inputs if tensor.is_constant)
    return len(set(places.flat)) == places.size


def _written(g: Rewriter, whole: Value, dim: int) -> tuple[Value, Value, Value] | None:
    """For a cache with one row replaced: flags for where, the new row, and the old cache."""
    narrowing = g.producer(whole.tensor, ops.Cast)
    select = g.producer(narrowing.inputs[0] if narrowing else whole.tensor, ops.Select)
    if not select or select.inputs[2].shape != whole.tensor.shape or not _is_one_hot(g, select):
        return None
    spread = [whole.over(g.view(t).expand(*whole.tensor.shape)) for t in select.inputs]
    where, row, past = spread[0].compact(), spread[1].compact(), spread[2]
    if where.size != where.shape[dim] or row.shape[dim] > 1 or row.tensor.is_constant:
        return None
    row = spread[1].narrow(dim, 0, 1)
    if narrowing:
        row = replace(row, tensor=g.again(narrowing, row.tensor))
    return where.reshape(1, 1, 1, -1), row, past


def _cache_join(g: Rewriter, transpose: Node) -> Node | None:
    """The node that puts these rows after those of an input, if they are many."""
    for join in g.readers[transpose.output]:
        if join.op is ops.Concat and len(join.output.shape) == 4 and join.params["axis"] > 1:
            past = g.producer(join.inputs[0], ops.Cast)
            is_long = transpose.output.shape[join.params["axis"]] >= _FEWEST_QUERIES
            if past and past.inputs[0].name and is_long and join.output.shape[1] > 1:
                return join
    return None


@rewrite(Match(ops.Transpose), when=_cache_join, optional=True)
def new_rows_by_head(g: Rewriter, transpose: Node) -> Tensor:
    """Transpose(keys)  =>  concat(keys[h] for each head h), each narrowed before it is moved."""
    join = _cache_join(g, transpose)
    assert join
    encoding, order = join.output.encoding, (0, 1, join.params["axis"], 5 - join.params["axis"])
    by_token = g.view(transpose.inputs[0]).permute(*transpose.params["perm"]).permute(*order)
    heads = [_joined_head(g, by_token, index, 3) for index in range(by_token.shape[1])]
    narrow = [g.op(ops.Cast, head, encoding=encoding).permute(*order) for head in heads]
    return g.op(ops.Concat, *narrow, axis=1, encoding=encoding).tensor


class _Heads:
    def __init__(self, g: Rewriter, attention: Node) -> None:
        self.g, self.last = g, attention.steps[-1]
        (self.first, _), *self.middle, _ = steps_to(g, self.last)
        *outer, self.count, self.queries, self.keys = weights_shape(attention.steps)
        self.batch = math.prod(outer), self.count
        self.query, self.key = _operands(g, self.first, self.batch)
        self.value = _operands(g, self.last, self.batch)[1]
        self.group = math.gcd(*map(_shared_by, (self.key, self.value))) if self.queries == 1 else 1
        """For one token, the heads that share keys and values are the rows of one product."""
        key, is_whole = self.key, len(_parts(g, self.key, 3)) == 1
        if (
            key.tensor.encoding
            and key.tensor.encoding.bits == 8
            and is_whole
            and not key.layout.repeats
        ):
            # One transpose of all the keys costs less in 8 bits than one for each head.
            self.key = g.value(key.reshape(self.batch[0], 1, -1, self.keys).stored()).reshape(
                *key.shape
            )

    def _multiply(self, like: Node, a: Tensor, b: Value) -> Tensor:
        flip = not b.is_constant and b.layout.storage_order()[-1] != 3
        b = b.transpose() if flip else b
        return self.g.again(like, a, b.stored(), transpose_in0=False, transpose_in1=flip)

    def _rows(self, whole: Value, index: int) -> Value:
        if self.group == 1:
            return _head(whole, index)
        return whole.narrow(1, index, self.group).transpose(1, 2)

    def _share(self, tensor: Tensor, step: Node, index: int) -> Tensor:
        whole = self.g.view(tensor).expand(*step.output.shape)
        return (
            self._rows(whole.reshape(*self.batch, self.queries, self.keys), index)
            .compact()
            .stored()
        )

    def _scores(self, index: int) -> Tensor:
        g, first = self.g, self.first
        if self.queries == 1 and (written := _written(g, self.key, 3)):
            query = self._rows(self.query, index).stored()
            new, old = (g.value(self._multiply(first, query, _head(x, index))) for x in written[1:])
            return g.where(written[0], new, old).encoded_as(first).stored()
        if self.queries == 1:  # Joining the keys then costs less than joining the scores.
            keys = _joined_head(g, self.key, index, 3)
            return self._multiply(first, self._rows(self.query, index).stored(), keys)
        query = _joined_head(g, self.query, index, 3).stored()
        pieces = (_head(part, index) for part in _parts(g, self.key, 3))
        parts = [g.value(self._multiply(first, query, each)) for each in pieces]
        return g.joined(parts, 3, first.output).stored()

    def _mixed(self, weights: Tensor, index: int) -> Tensor:
        g, last = self.g, self.last
        are_shares = self.queries == 1 and self.middle[-1][0].op is ops.Softmax
        if not are_shares or not (written := _written(g, self.value, 2)):
            return self._multiply(last, weights, _joined_head(g, self.value, index, 2))
        where, row, past = written
        old, new = (
            g.where(where, *x).stored() for x in ((0.0, g.value(weights)), (g.value(weights), 0.0))
        )
        old.encoding = new.encoding = weights.encoding
        new = g.emit(ops.ReduceMax, new, axes=[3], keep_dims=True, encoding=weights.encoding)
        terms = [self._multiply(last, w, _head(x, index)) for w, x in ((old, past), (new, row))]
        held, wanted = self.value.tensor.encoding, last.output.encoding
        if isinstance(held, Encoding) and wanted:  # The two may cancel, so each can be the larger.
            terms[0].encoding = terms[1].encoding = held.widened(wanted.bits)
        return g.emit(ops.Add, *terms, encoding=last.output.encoding)

    def result(self, index: int) -> Tensor:
        """Of the group that starts at this head, side by side."""
        g, scores = self.g, self._scores(index)
        for step, place in self.middle:
            own = step.inputs[place]
            operands = (scores if t is own else self._share(t, step, index) for t in step.inputs)
            scores = g.again(step, *operands, **{"axis": 3} if step.op is ops.Softmax else {})
        mixed = self._mixed(scores, index)
        return g.value(mixed).reshape(self.batch[0], 1, self.queries, -1).stored()


def _has_heads_to_split(g: Rewriter, attention: Node) -> bool:
    heads, is_long = attention.params["heads"], attention.output.shape[-2] >= _FEWEST_QUERIES
    return heads > 1 and (is_long or attention.params["key_heads"] < heads)


@rewrite(Match(ops.Attention), when=_has_heads_to_split, optional=True)
def split_heads(g: Rewriter, attention: Node) -> Value:
    """Attention(q, k, v)  =>  concat(softmax(q[h] @ k[h] + mask) @ v[h] for each head h)"""
    for step in attention.steps[:-1]:
        g.add(step)
    heads = _Heads(g, attention)
    results = [g.value(heads.result(index)) for index in range(0, heads.count, heads.group)]
    merged = g.joined(results, 3, attention.output)
    return merged.reshape(heads.batch[0], heads.queries, heads.count, -1).transpose(1, 2)
