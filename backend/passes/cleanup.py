"""Removes what only the walk needed: marks of encodings, and chains of views."""

from hexport.backend.frontend.value import Value
from hexport.backend.ir import FLOAT, Node, Tensor, ops
from hexport.backend.passes.engine import Match, Rewriter, rewrite

_VIEWS = ops.Reshape, ops.Transpose


def _only_marks(g: Rewriter, cast: Node) -> bool:
    return cast.inputs[0].dtype == cast.output.dtype == FLOAT and not cast.inputs[0].name


@rewrite(Match(ops.Cast), when=_only_marks)
def absorb_encoding(g: Rewriter, cast: Node) -> Tensor | None:
    """conv -> Reshape -> Cast(encoding)  =>  conv(encoding) -> Reshape(encoding)"""
    source, encoding = cast.inputs[0], cast.output.encoding
    tensor: Tensor | None = source
    while tensor and tensor.encoding is None and not tensor.is_constant and g.uses[tensor] <= 1:
        tensor.encoding, view = encoding, g.producer(tensor, *_VIEWS)
        tensor = view.inputs[0] if view else None
    return source if encoding in (None, source.encoding) else None


@rewrite(Match(_VIEWS, Match(_VIEWS)), optional=True)
def merge_views(g: Rewriter, outer: Node, inner: Node) -> Tensor | None:
    """Transpose -> Reshape -> Transpose  =>  at most one Transpose"""
    g.producers[outer.output] = outer
    view = g.view(outer.output)
    if view.layout.repeats or view.tensor in (outer.output, inner.output):
        return None
    shares_transpose = g.uses[inner.output] > 1 and not view.layout.is_dense
    return None if shares_transpose and outer.op is ops.Reshape else view.stored()


def _fills_rows_of_a_transpose(g: Rewriter, select: Node) -> bool:
    condition, filler, x = select.inputs
    layout, fills_rows = g.view(x, sole=True).layout, condition.shape[-1] == filler.size == 1
    return fills_rows and x.shape == select.output.shape and not (layout.is_dense or layout.repeats)


@rewrite(Match(ops.Select), when=_fills_rows_of_a_transpose, optional=True)
def follow_layout(g: Rewriter, select: Node) -> Value:
    """where(c, 0, Transpose(x))  =>  Transpose(where(c', 0, x)), so that transposes can cancel."""
    condition, filler, x = select.inputs
    return g.where(g.value(condition), g.value(filler), g.view(x, sole=True)).encoded_as(select)
