"""Gives rotary embeddings a form that cuts and moves nothing.

Models write them head by head, as `x * cos + cat(-second half, first half) * sin`. Here each half
comes from a layer of its own, with all the heads side by side.
"""

from hexport.backend.frontend.value import Value
from hexport.backend.ir import Node, Tensor, ops
from hexport.backend.passes.engine import Match, Rewriter, anything, constant, rewrite, scalar

_PRODUCT = Match(ops.Multiply, sole=True, past_views=True)
_HALF = Match(ops.StridedSlice, sole=True, past_views=True)
_SWAPPED = Match(
    ops.Concat, Match(ops.Multiply, _HALF, scalar, sole=True, past_views=True), _HALF,
    sole=True, past_views=True,
)  # fmt: skip
_LAYER = Match(ops.FullyConnected, anything, constant, constant, past_views=True)


def _by_tables(g: Rewriter, scaling: Node, total: Node, *products: Node) -> bool:
    is_whole = all(each.output.size == scaling.output.size for each in products)
    return is_whole and all(
        0 < n.inputs[1].size < n.output.size and n.inputs[1] in n.computed for n in products
    )


@rewrite(
    Match(ops.Multiply, Match(ops.Add, _PRODUCT, _PRODUCT, sole=True, past_views=True), scalar),
    when=_by_tables,
    optional=True,
)
def scale_tables(g: Rewriter, scaling: Node, total: Node, *products: Node) -> Value | None:
    """(x * cos + y * sin) * s  =>  x * (cos * s) + y * (sin * s), which all the layers share."""
    if any(node.output.encoding for node in (scaling, total, *products)):
        return None
    factor, terms = scaling.inputs[1].data.item(), []
    for term, product in zip(total.inputs, products, strict=True):
        scaled = g.again(product, product.inputs[0], (g.view(product.inputs[1]) * factor).stored())
        terms.append(g.view(term).over(g.value(scaled)).stored())
    return g.view(scaling.inputs[0]).over(g.value(g.again(total, *terms)))


def _swaps_halves(g: Rewriter, x: Tensor, join: Node, negated: Node, *slices: Node) -> bool:
    half, source = x.shape[-1] // 2, g.view(x).tensor
    cuts = [tuple(each.params["ranges"][-1]) for each in slices]
    is_of_x = all(
        g.view(n.inputs[0]).tensor is source and n.output.size * 2 == x.size for n in slices
    )
    is_joined = join.output.shape[-1] == x.shape[-1] and join.output.size == x.size
    is_swap = cuts == [(half, 2 * half, 1), (0, half, 1)] and negated.inputs[1].data.item() == -1
    return is_of_x and is_joined and is_swap and join.params["axis"] == len(join.output.shape) - 1


def _has_a_row_for_each_token(product: Node, layer: Node) -> bool:
    (x, table), tokens = product.inputs, layer.output.size // layer.output.shape[-1]
    serves_all_heads = tokens == 1 or table.shape in (x.shape, (*x.shape[:-2], 1, x.shape[-1]))
    return serves_all_heads and table.size == tokens * table.shape[-1] == tokens * x.shape[-1]


def _is_rotary(
    g: Rewriter, total: Node, plain: Node, layer: Node, crossed: Node, *swap: Node
) -> bool:
    nodes = total, plain, crossed, *swap
    is_in_order = all(g.view(t).layout.is_dense for node in nodes for t in node.inputs)
    is_exact = not any(t.encoding for node in (layer, *nodes) for t in (*node.inputs, node.output))
    is_alike = plain.output.shape == crossed.output.shape and total.output.size == layer.output.size
    by_token = all(_has_a_row_for_each_token(product, layer) for product in (plain, crossed))
    return (
        is_in_order
        and is_exact
        and is_alike
        and by_token
        and _swaps_halves(g, plain.inputs[0], *swap)
    )


_PLAIN = Match(ops.Multiply, _LAYER, sole=True, past_views=True)
_CROSSED = Match(ops.Multiply, _SWAPPED, sole=True, past_views=True)


@rewrite(Match(ops.Add, _PLAIN, _CROSSED, either_way=True), when=_is_rotary, optional=True)
def split_rotary(
    g: Rewriter, total: Node, plain: Node, layer: Node, crossed: Node, *_: Node
) -> Value:
    """cat(a, b) * cos + cat(-b, a) * sin  =>  cat(a * cos - b * sin, b * cos + a * sin)"""
    (source, *parameters), half = layer.inputs, plain.output.shape[-1] // 2
    *tokens, heads = *layer.output.shape[:-1], layer.output.shape[-1] // (2 * half)

    def of_layer(side: int) -> Value:
        rows = (
            g.value(t)
            .reshape(heads, 2, half, -1)
            .select(1, side)
            .reshape(heads * half, *t.shape[1:])
            for t in parameters
        )
        return g.value(g.again(layer, source, *(each.stored() for each in rows)))

    def of_table(product: Node, side: int) -> Value:
        table = g.view(product.inputs[1]).reshape(*tokens, 2 * half).narrow(-1, side * half, half)
        return g.concat([g.value(table.stored())] * heads, -1)

    a, b = of_layer(0), of_layer(1)
    halves = (  # With the tables second, HTP's estimate for a layer is a tenth higher.
        of_table(plain, 0) * a - of_table(crossed, 0) * b,
        of_table(plain, 1) * b + of_table(crossed, 1) * a,
    )
    return g.concat([each.reshape(1, -1, heads, half) for each in halves], 3)
