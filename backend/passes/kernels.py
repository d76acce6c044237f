"""Restates a convolution along the width: for packed columns, without spreading, or in pieces."""

import functools
import operator
from dataclasses import dataclass, replace

import numpy as np

from hexport.backend.analysis import costs
from hexport.backend.frontend.value import Value
from hexport.backend.ir import FLOAT, ChannelEncoding, Node, Tensor, ops, weights
from hexport.backend.passes.engine import Match, Rewriter, anything, constant, rewrite


@dataclass(frozen=True)
class Packed:
    """A convolution that reads and writes so many columns as one, with that many more channels."""

    layer: Node
    read: int
    written: int

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """For each column written and each tap, the one read, from the start of a packed column."""
        params, taps = self.layer.params, np.arange(self.layer.inputs[1].shape[1])
        before, columns = params["pad_amount"][1][0], np.arange(self.written)[:, None]
        if self.layer.op is ops.TransposeConv2d:
            return (columns + before - taps) / params["stride"][1]
        return columns * params["stride"][1] - before + taps * params.get("dilation", [1, 1])[1]

    @property
    def stride(self) -> float:
        step = self.layer.params["stride"][1]
        step = 1 / step if self.layer.op is ops.TransposeConv2d else step
        return float(step * self.written / self.read)

    @functools.cached_property
    def span(self) -> range:
        """The packed columns that the first one written reads. Those before 0 are padding."""
        whole = self.offsets[self.offsets % 1 == 0] // self.read
        return range(int(whole.min(initial=0)), int(whole.max(initial=0)) + 1)

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        height, _, inputs, outputs = self.layer.inputs[1].shape
        return height, len(self.span), self.read * inputs, self.written * outputs

    def _parameters(self) -> tuple[Tensor, Tensor]:
        (_, weight, bias), first = self.layer.inputs, self.span.start
        old, (height, width, *_) = weight.data, self.kernel_shape
        kernel = np.zeros(
            (height, width, self.read, old.shape[2], self.written, old.shape[3]), FLOAT
        )
        for (column, tap), offset in np.ndenumerate(self.offsets):
            if offset % 1 == 0:
                place, within = divmod(int(offset), self.read)
                kernel[:, place - first, within, :, column] = old[:, tap]
        packed, encoding = weights.constant(kernel.reshape(self.kernel_shape)), weight.encoding
        if isinstance(encoding, ChannelEncoding):
            encoding = replace(encoding, scales=np.tile(encoding.scales, self.written))
        packed.encoding = encoding
        return packed, weights.constant(np.tile(bias.data, self.written))

    def emit(self, g: Rewriter) -> Value:
        """The layer's result, with the last packed column cut back to size."""
        layer, step, span = self.layer, int(self.stride), self.span
        (batch, height, width, _), params = layer.inputs[0].shape, layer.params
        x = g.view(layer.inputs[0]).reshape(batch, height, width // self.read, -1)
        count = -(-layer.output.shape[2] // self.written)
        missing = (count - 1) * step + span.stop - x.shape[2]
        x = x.narrow(2, 0, x.shape[2] + min(missing, 0))
        window = {
            "stride": [params["stride"][0], step],
            "pad_amount": [params["pad_amount"][0], [-span.start, max(missing, 0)]],
            "dilation": [params.get("dilation", [1])[0], 1],
        }
        dense = replace(layer, op=ops.Conv2d)
        result = g.value(g.again(dense, x.stored(), *self._parameters(), **window, group=1))
        result = result.reshape(*layer.output.shape[:2], -1, layer.output.shape[3])
        return result.narrow(2, 0, layer.output.shape[2])


def can_be_packed(layer: Node) -> bool:
    _, weight, bias = layer.inputs
    by_output = getattr(weight.encoding, "axis", 3) == 3 and not costs.is_in_blocks(weight)
    return (
        weight.is_constant and bias.is_constant and by_output and layer.params.get("group", 1) == 1
    )


def _spreads_one_row(g: Rewriter, layer: Node) -> bool:
    is_row = layer.inputs[0].shape[1] == layer.output.shape[1] == layer.inputs[1].shape[0] == 1
    return is_row and layer.params["stride"][0] == 1 and can_be_packed(layer)


@rewrite(Match(ops.TransposeConv2d), when=_spreads_one_row, optional=True)
def spread_by_channels(g: Rewriter, layer: Node) -> Value:
    """A transposed convolution of stride n  =>  a plain one that writes n steps side by side."""
    return Packed(layer, 1, layer.params["stride"][1]).emit(g)


def _is_slow_for_its_width(g: Rewriter, layer: Node) -> bool:
    is_wide = layer.inputs[1].shape[1] > costs.WIDEST_FAST_KERNEL
    is_plain = layer.params["stride"][1] == 1 and not any(layer.params["pad_amount"][1])
    return is_wide and is_plain and not layer.output.encoding and not layer.inputs[1].encoding


@rewrite(
    Match((ops.Conv2d, ops.DepthWiseConv2d), anything, constant, constant),
    when=_is_slow_for_its_width,
    optional=True,
)
def split_wide_kernel(g: Rewriter, layer: Node) -> Value:
    """In fp16, a kernel of 21 columns  =>  the sum of those of 8, 8 and 5."""
    (x, weight, bias), gap = layer.inputs, layer.params.get("dilation", [1, 1])[1]
    terms, taps = [], weight.shape[1]
    for first in range(0, taps, costs.WIDEST_FAST_KERNEL):
        count = min(costs.WIDEST_FAST_KERNEL, taps - first)
        read = g.slice(x, 2, first * gap, layer.output.shape[2] + (count - 1) * gap)
        offset = weights.constant(bias.data * (first == 0))
        terms.append(g.value(g.again(layer, read, g.slice(weight, 1, first, count), offset)))
    return functools.reduce(operator.add, terms)
