"""PT2E observers that choose parameters as `hexport.lower` does."""

from typing import Any

import torch
from torchao.quantization.pt2e import ObserverBase

from hexport.backend.analysis.bounds import Bounds
from hexport.backend.errors import InvalidInputError
from hexport.backend.ir.encoding import ChannelEncoding, Encoding
from hexport.quantizer import rounding
from hexport.quantizer.ranges import OutputRange, Range, SoftmaxRange
from hexport.quantizer.schemes import Scheme


class _Observer(ObserverBase):
    def __init__(
        self,
        dtype: torch.dtype,
        qscheme: Any,
        quant_min: int,
        quant_max: int,
        ch_axis: int = 0,
        **_: Any,
    ) -> None:
        super().__init__(dtype)
        self.qscheme, self.quant_min, self.quant_max, self.ch_axis = (
            qscheme,
            quant_min,
            quant_max,
            ch_axis,
        )


class ActivationObserver(_Observer):
    def __init__(self, softmax_dim: int | None = None, **settings: Any) -> None:
        """With `softmax_dim`, the tensor is read only by a softmax along that axis."""
        super().__init__(**settings)
        self.range = Range() if softmax_dim is None else SoftmaxRange(softmax_dim)
        self.batches = 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.range.observe(x)
        self.batches += 1
        return x

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.batches:
            raise InvalidInputError(
                "Run the prepared model on calibration data before converting it."
            )
        encoding = self.encoding()
        return torch.tensor([encoding.scale]), torch.tensor([encoding.zero_point])

    def encoding(self) -> Encoding:
        symmetric = self.qscheme == torch.per_tensor_symmetric
        return self.range.encoding(self.quant_max.bit_length(), symmetric)


class OutputObserver(ActivationObserver):
    def __init__(self, proved: Bounds, decibels: float, **settings: Any) -> None:
        super().__init__(**settings)
        self.range = self._output_range = OutputRange()
        self._room = proved, decibels

    def encoding(self) -> Encoding:
        return self._output_range.roomy(*self._room)


class WeightObserver(_Observer):
    def __init__(self, scheme: Scheme, **settings: Any) -> None:
        super().__init__(**settings)
        self.scheme = scheme
        self._latest: list[torch.Tensor] = []

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        self._latest = [weight.detach()]  # Weights are the same on every batch: look at them once.
        return weight

    def encoding(self, blocks: bool = False) -> Encoding | ChannelEncoding:
        matrix = self._latest[0].float().movedim(self.ch_axis, 0)
        per_channel = self.qscheme == torch.per_channel_symmetric
        return rounding.choose_encoding(
            matrix.reshape(len(matrix), -1), self.scheme, per_channel, blocks
        )

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        encoding = self.encoding()
        scales = torch.tensor(
            [encoding.scale] if isinstance(encoding, Encoding) else encoding.scales
        )
        return scales.float(), torch.zeros(len(scales), dtype=torch.int64)


class BlockObserver(WeightObserver):
    def convert(self, model: torch.fx.GraphModule, node: torch.fx.Node) -> None:
        """PT2E has no per-block form of its own, and lets an observer write its nodes."""
        weight, encoding = self._latest[0].float(), self.encoding(blocks=True)
        assert isinstance(encoding, ChannelEncoding) and encoding.multipliers is not None
        stored = torch.from_numpy(encoding.quantize(weight.flatten(1).numpy())).reshape(
            weight.shape
        )
        steps = torch.from_numpy(encoding.scales[:, None] * encoding.multipliers)
        block = [1, self.scheme.block_size, *weight.shape[2:]]
        with model.graph.inserting_before(node):
            operands = []
            for suffix, value in (("stored", stored), ("steps", steps)):
                model.register_buffer(f"{node.name}_{suffix}", value)
                operands.append(model.graph.get_attr(f"{node.name}_{suffix}"))
            arguments = operands[0], block, operands[1], None, torch.int8, *encoding.limits
            node.replace_all_uses_with(
                model.graph.call_function(torch.ops.torchao.dequantize_affine.default, arguments)
            )
        model.graph.erase_node(node)
