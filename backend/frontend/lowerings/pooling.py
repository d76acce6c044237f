"""Average and maximum pooling, of one to three dimensions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hexport.backend.frontend import Builder, Role, Unsupported, Value, aten, lowers
from hexport.backend.frontend.lowerings.convolution import Ints, per_axis
from hexport.backend.frontend.lowerings.indexing import gather
from hexport.backend.frontend.lowerings.linear import bias_or_zeros
from hexport.backend.frontend.lowerings.reduction import amax, argmax, mean
from hexport.backend.frontend.lowerings.resampling import resample
from hexport.backend.frontend.lowerings.shape import take
from hexport.backend.ir import FLOAT, Operator, ops


@dataclass(frozen=True)
class _Window:
    """How a pool slides along one axis."""

    taps: int
    stride: int
    padding: int
    dilation: int
    size: int
    steps: int

    def clipped(self) -> _Window:
        """A lone window reads no more than there is, however far past the input it reaches."""
        if self.steps > 1 or self.dilation > 1:
            return self
        taps = min(self.taps - self.padding, self.size)
        stride = 1 if taps == self.size else min(self.stride, self.size)
        return replace(self, taps=taps, stride=stride, padding=0)

    @property
    def pads(self) -> list[int]:
        """Before and after; ceil_mode needs more after."""
        reach = (self.steps - 1) * self.stride + self.taps
        return [self.padding, max(reach - self.size - self.padding, 0)]

    def counts(self, with_padding: bool) -> list[int]:
        """What PyTorch divides each window by. What ceil_mode adds never counts."""
        if not with_padding:
            return [len(window) for window in self.positions()]
        padded = self.size + 2 * self.padding
        return [min(self.taps, padded - step * self.stride) for step in range(self.steps)]

    def positions(self) -> list[list[int]]:
        starts = (step * self.stride - self.padding for step in range(self.steps))
        spans = (range(s, s + self.taps * self.dilation, self.dilation) for s in starts)
        return [[position for position in span if 0 <= position < self.size] for span in spans]


def _result_shape(g: Builder) -> Sequence[int]:
    return tuple((g.expected if isinstance(g.expected, torch.Tensor) else g.expected[0]).shape)


def _windows(
    g: Builder, x: Value, count: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = 1
) -> list[_Window]:
    settings = (per_axis(values, count) for values in (kernel, stride or kernel, padding, dilation))
    sizes = x.shape[-count:], _result_shape(g)[-count:]
    return [_Window(*fields) for fields in zip(*settings, *sizes, strict=True)]


def _slide(g: Builder, op: Operator, x: Value, windows: Sequence[_Window], **params: Any) -> Value:
    """HTP pools over two axes, so one gains a dummy and three take two passes."""
    if len(windows) == 1:
        still = _Window(1, 1, 0, 1, 1, 1)
        return _slide(g, op, x.unsqueeze(-2), [still, *windows], **params).squeeze(-2)
    if len(windows) == 3:
        planes = _slide(g, op, x.transpose(-3, -4), windows[1:], **params).transpose(-3, -4)
        columns = planes.reshape(*planes.shape[:-2], -1)
        still = _Window(1, 1, 0, 1, columns.shape[-1], columns.shape[-1])
        pooled = _slide(g, op, columns, [windows[0], still], **params)
        return pooled.reshape(*pooled.shape[:-1], *planes.shape[-2:])
    if all(window.taps == 1 and window.steps == window.size for window in windows):
        return x
    steps = [window.steps for window in windows]
    images = x.reshape(-1, *x.shape[-3:]).movedim(1, -1)
    taps, channels = [window.taps for window in windows], images.shape[-1]
    params |= {"stride": [w.stride for w in windows], "pad_amount": [w.pads for w in windows]}
    if op is ops.DepthWiseConv2d:
        weights = g.constant(1 / math.prod(taps)).expand(*taps, 1, channels)
        bias = bias_or_zeros(g, None, channels)
        pooled = g.op(op, images, weights, bias, dilation=[1, 1], **params)
    else:
        pooled = g.op(op, images, filter_size=taps, **params)
    return pooled.movedim(-1, 1).reshape(*x.shape[:-2], *steps)


def _average_pool(
    count: int,
    g: Builder,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    if x.dtype != FLOAT:
        raise Unsupported("HTP has no exact integer pooling")
    windows = _windows(g, x, count, kernel, stride, padding)
    counted = [window.counts(count_include_pad) for window in windows]
    divisors = divisor or functools.reduce(np.multiply.outer, map(np.array, counted))
    windows = [window.clipped() for window in windows]
    correction = g.constant(math.prod(window.taps for window in windows) / divisors)
    # With padding, HTP's pool gives wrong values or crashes at some sizes. A convolution does not.
    if any(any(window.pads) for window in windows):
        return _slide(g, ops.DepthWiseConv2d, x, windows) * correction
    return _slide(g, ops.PoolAvg2d, x, windows, count_pad_for_edges=True) * correction


def _largest(g: Builder, x: Value, spans: Sequence[Sequence[Sequence[int]]]) -> list[Value]:
    """The maxima over any windows, and where they are. `spans` lists each axis's windows."""
    lead = x.rank - len(spans)
    place = g.constant(np.arange(math.prod(x.shape[lead:])).reshape(x.shape[lead:]))
    place = place.expand(*x.shape)
    for axis, windows in reversed(list(enumerate(spans, start=lead))):
        if not all(windows):
            raise Unsupported("a window lies wholly in the padding, and HTP has no infinity")
        taps = max(map(len, windows))
        table = [[*window, *[window[-1]] * (taps - len(window))] for window in windows]
        shape = (*x.shape[:axis], len(windows), taps, *x.shape[axis + 1 :])
        x, place = (take(g, value, axis, table).reshape(*shape) for value in (x, place))
        winner = argmax(g, x, axis + 1, keepdim=True)
        x, place = amax(g, x, axis + 1), gather(g, place, axis + 1, winner).squeeze(axis + 1)
    return [x, place]


def _max_pool(
    count: int,
    g: Builder,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Value | list[Value | None]:
    windows = _windows(g, x, count, kernel, stride, padding, dilation)
    results: list[Any]
    if 1 in g.used or x.dtype != FLOAT or any(window.dilation > 1 for window in windows):
        results = _largest(g, x, [window.positions() for window in windows])
    else:
        results = [_slide(g, ops.PoolMax2d, x, [window.clipped() for window in windows]), None]
    return results[0] if isinstance(g.expected, torch.Tensor) else [*results]


def _adaptive_spans(size: int, steps: int) -> list[range]:
    return [range(step * size // steps, -(-(step + 1) * size // steps)) for step in range(steps)]


@lowers(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d)
@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average_pool(g: Builder, x: Value, output_size: Sequence[int]) -> Value:
    count = len(output_size)
    sizes = list(zip(x.shape[-count:], output_size, strict=True))
    if set(output_size) == {1}:
        return mean(g, x, range(-count, 0), keepdim=True)
    if all(size % steps == 0 for size, steps in sizes):
        return _average_pool(count, g, x, [size // steps for size, steps in sizes])
    for dim, (size, steps) in enumerate(sizes, start=-count):
        spans = _adaptive_spans(size, steps)
        x = resample(g, x, dim, np.array([np.isin(range(size), s) / len(s) for s in spans]))
    return x


@lowers(
    aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d, role=Role.MOVE
)
def adaptive_max_pool(g: Builder, x: Value, output_size: Sequence[int]) -> Any:
    count = len(output_size)
    sizes = list(zip(x.shape[-count:], output_size, strict=True))
    if all(size % steps == 0 for size, steps in sizes):
        return _max_pool(count, g, x, [size // steps for size, steps in sizes])
    return _largest(g, x, [_adaptive_spans(size, steps) for size, steps in sizes])


for _count in (1, 2, 3):
    lowers(getattr(aten, f"avg_pool{_count}d"))(partial(_average_pool, _count))
    for _name in (f"max_pool{_count}d", f"max_pool{_count}d_with_indices"):
        lowers(getattr(aten, _name), role=Role.MOVE)(partial(_max_pool, _count))
