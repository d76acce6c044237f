"""Batch, layer, RMS, group and instance norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hexport.backend.frontend import Builder, Frame, Unsupported, Value, aten, lowers
from hexport.backend.frontend.lowerings.arithmetic import rsqrt
from hexport.backend.frontend.lowerings.reduction import mean, var
from hexport.backend.ir import Operator, ops

Optional = Value | None


def _affine(x: Value, gain: Optional, bias: Optional, shape: Sequence[int]) -> Value:
    x = x if gain is None else x * gain.reshape(*shape)
    return x if bias is None else x + bias.reshape(*shape)


def _per_channel(x: Value) -> list[int]:
    return [-1, *[1] * (x.rank - 2)]


def _norm(g: Builder, op: Operator, x: Value, **params: Any) -> Value:
    """The norm alone. A rewrite folds a constant gain and bias into it, or into a neighbour."""
    gain, bias = (g.constant(fill).expand(x.shape[-1]) for fill in (1.0, 0.0))
    return g.op(op, x, gain, bias, **params)


def _over_last_axes(g: Builder, op: Operator, x: Value, shape: Sequence[int], eps: float) -> Value:
    flat = x.reshape(*x.shape[: -len(shape)] or [1], math.prod(shape))
    frame = Frame(flat, [-1], last=True)
    rows = _norm(g, op, frame.enter(flat), axes=[frame.axis(-1)], epsilon=float(eps))
    return frame.leave(rows).reshape(*x.shape)


def _statistics(g: Builder, x: Value, dims: Sequence[int], eps: float) -> list[Value]:
    spread = var(g, x, dims, correction=0, keepdim=True)
    return [mean(g, x, dims, keepdim=True), rsqrt(g, spread + eps)]


@lowers(aten.layer_norm)
def layer_norm(
    g: Builder,
    x: Value,
    shape: Sequence[int],
    gain: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return _affine(_over_last_axes(g, ops.LayerNorm, x, shape, eps), gain, bias, shape)


@lowers(aten.native_layer_norm)
def native_layer_norm(
    g: Builder, x: Value, shape: Sequence[int], gain: Optional, bias: Optional, eps: float
) -> list[Value]:
    normalized = layer_norm(g, x, shape, gain, bias, eps)
    return [normalized, *_statistics(g, x, range(-len(shape), 0), eps)]


@lowers(aten.rms_norm, keep_whole=True)
def rms_norm(
    g: Builder, x: Value, shape: Sequence[int], gain: Optional = None, eps: float | None = None
) -> Value:
    eps = torch.finfo(g.expected.dtype).eps if eps is None else eps
    return _affine(_over_last_axes(g, ops.RmsNorm, x, shape, eps), gain, None, shape)


@lowers(aten.group_norm)
def group_norm(
    g: Builder,
    x: Value,
    groups: int,
    gain: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    images = x.reshape(*x.shape[:2], -1, x.shape[-1] if x.rank > 2 else 1).movedim(1, -1)
    normalized = _norm(g, ops.GroupNorm, images, group=groups, epsilon=float(eps))
    return _affine(normalized.movedim(-1, 1).reshape(*x.shape), gain, bias, _per_channel(x))


@lowers(aten.native_group_norm)
def native_group_norm(
    g: Builder,
    x: Value,
    gain: Optional,
    bias: Optional,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> list[Value]:
    statistics = _statistics(g, x.reshape(batch, groups, -1), [-1], eps)
    return [group_norm(g, x, groups, gain, bias, eps), *(value.squeeze(-1) for value in statistics)]


@lowers(aten.batch_norm)
def batch_norm(
    g: Builder,
    x: Value,
    gain: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Value:
    shape = _per_channel(x)
    if running_mean is None or running_var is None:
        channels = x.movedim(1, 0)
        normalized = _over_last_axes(g, ops.LayerNorm, channels, channels.shape[1:], eps)
        return _affine(normalized.movedim(0, 1), gain, bias, shape)
    if training:
        raise Unsupported("in training mode it updates its statistics; call model.eval()")
    scale = _affine(rsqrt(g, running_var + eps), gain, None, [-1])
    return _affine(x, scale, _affine(-running_mean * scale, None, bias, [-1]), shape)


@lowers(aten._native_batch_norm_legit_no_training)
def inference_batch_norm(g: Builder, x: Value, *arguments: Any) -> list[Optional]:
    gain, bias, running_mean, running_var, momentum, eps = arguments
    result = batch_norm(g, x, gain, bias, running_mean, running_var, False, momentum, eps)
    return [result, None, None]


@lowers(aten._native_batch_norm_legit.no_stats)
def stateless_batch_norm(g: Builder, x: Value, *arguments: Any) -> list[Optional]:
    gain, bias, training, momentum, eps = arguments
    return [batch_norm(g, x, gain, bias, None, None, training, momentum, eps), None, None]


@lowers(aten.instance_norm, keep_whole=True)
def instance_norm(g: Builder, x: Value, gain: Optional, bias: Optional, *arguments: Any) -> Value:
    running_mean, running_var, use_input_stats, momentum, eps, _ = arguments
    if use_input_stats and running_mean is None:
        return group_norm(g, x, x.shape[1], gain, bias, eps)
    return batch_norm(g, x, gain, bias, running_mean, running_var, use_input_stats, momentum, eps)
