"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

from hexport.backend.frontend import Builder, Unsupported, Value, aten, lowers
from hexport.backend.frontend.lowerings.activation import softmax
from hexport.backend.frontend.lowerings.comparison import is_minus_infinity
from hexport.backend.frontend.lowerings.linear import matmul
from hexport.backend.frontend.lowerings.reduction import all_
from hexport.backend.frontend.lowerings.shape import repeat_interleave
from hexport.backend.ir.graph import BOOL, FLOAT


@lowers(aten._safe_softmax, keep_whole=True)
def safe_softmax(g: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    """A row that is masked throughout gives zeros."""
    g.needs_float = True
    empty_rows = all_(g, is_minus_infinity(g, x.to(FLOAT)), dim, keepdim=True)
    g.needs_float = False
    return g.where(empty_rows, 0.0, softmax(g, x, dim))


@lowers(aten.scaled_dot_product_attention, keep_whole=True)
def attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise Unsupported("attention with dropout is random")
    if enable_gqa:
        group = query.shape[-3]
        key, value = (repeat_interleave(g, x, group // x.shape[-3], -3) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = matmul(g, query * scale, key.transpose())
    if is_causal:
        mask = g.constant(np.tri(*scores.shape[-2:], dtype=bool))
    if mask is not None:
        scores += g.where(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask
    return matmul(g, safe_softmax(g, scores, -1), value)
