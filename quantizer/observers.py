"""PT2E observers that feed the policy's ranges, and then write its decision into the graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantize, ObserverBase

from hexport.backend.errors import InvalidInputError
from hexport.backend.frontend.lowerings.quantization import DEQUANTIZE, QUANTIZE
from hexport.backend.ir import ChannelEncoding, Encoding, Tensor, weights
from hexport.quantizer import rounding
from hexport.quantizer.module_ranges import ModuleRanges
from hexport.quantizer.ranges import OutputRange
from hexport.quantizer.schemes import Scheme

_UNCALIBRATED = "Run the prepared model on calibration data before converting it."


def carrier(bits: int) -> torch.dtype:
    """PyTorch has no arithmetic on uint16, so 16-bit values are carried in int32."""
    return torch.uint8 if bits == 8 else torch.int32


class _Observer(ObserverBase):
    def __init__(self, dtype: torch.dtype, qscheme: Any, ch_axis: int = 0, **limits: Any) -> None:
        super().__init__(dtype)
        self.qscheme, self.ch_axis = qscheme, ch_axis
        self.quant_min, self.quant_max = limits["quant_min"], limits["quant_max"]


class ActivationObserver(_Observer):
    def __init__(self, place: Callable[[], tuple[ModuleRanges, Tensor, list[int]]], **spec: Any):
        """PT2E deep-copies any argument but a function, and the ranges hold the whole graph."""
        super().__init__(**spec)
        (self.shared, self.tensor, self.order), self.batches = place(), 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        stored = x.permute(self.order) if x.dim() == len(self.order) else x
        is_whole = x.numel() == self.tensor.size
        self.shared.observe(self.tensor, stored.reshape(self.tensor.shape) if is_whole else stored)
        self.batches += 1
        return x

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For one step of training."""
        seen = self.shared.statistics.ranges[self.tensor]
        bits, symmetric, narrowed = self.shared.widths[self.tensor]
        encoding = seen.encoding(narrowed) if narrowed else seen.encoding(bits, symmetric)
        if not isinstance(seen, OutputRange):
            seen.fade()
        return torch.tensor([encoding.scale]), torch.tensor([encoding.zero_point])

    def convert(self, model: GraphModule, node: Node) -> None:
        if not self.batches:
            raise InvalidInputError(_UNCALIBRATED)
        decision, result = self.shared.decision, node.all_input_nodes[0]
        with model.graph.inserting_before(node):
            for each in (
                e[self.tensor] for e in (decision.encodings, decision.narrowed) if self.tensor in e
            ):
                settings = each.scale, each.zero_point, *each.limits, carrier(each.bits)
                for step in (QUANTIZE[0], DEQUANTIZE[0]):
                    result = model.graph.call_function(step, (result, *settings))
        node.replace_all_uses_with(result)
        model.graph.erase_node(node)


class FakeQuantizeActivation(FakeQuantize):
    def convert(self, model: GraphModule, node: Node) -> None:
        self.activation_post_process.convert(model, node)


class WeightObserver(_Observer):
    def __init__(self, scheme: Scheme, **settings: Any) -> None:
        super().__init__(**settings)
        self.scheme = scheme
        self._latest: list[torch.Tensor] = []

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        self._latest = [weight.detach()]  # Weights are the same on every batch: look at them once.
        return weight

    def encoding(self, blocks: bool = False) -> Encoding | ChannelEncoding:
        if not self._latest:
            raise InvalidInputError(_UNCALIBRATED)
        matrix = self._latest[0].float().movedim(self.ch_axis, 0)
        per_channel = self.qscheme == torch.per_channel_symmetric
        return rounding.choose_encoding(matrix.flatten(1), self.scheme, per_channel, blocks)

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        encoding = self.encoding()
        steps = [encoding.scale] if isinstance(encoding, Encoding) else encoding.scales
        scales = torch.tensor(steps)
        return scales.float(), torch.zeros(len(scales), dtype=torch.int64)


class BlockObserver(WeightObserver):
    def convert(self, model: GraphModule, node: Node) -> None:
        """PT2E has no per-block form of its own, and lets an observer write its nodes."""
        encoding, weight = self.encoding(blocks=True), self._latest[0].float()
        assert isinstance(encoding, ChannelEncoding) and encoding.multipliers is not None
        stored = weights.quantized(weight.flatten(1), encoding).view(weight.shape)
        steps = torch.from_numpy(encoding.scales[:, None] * encoding.multipliers)
        block = [1, self.scheme.block_size, *weight.shape[2:]]
        with model.graph.inserting_before(node):
            operands = []
            for suffix, value in (("stored", stored), ("steps", steps)):
                model.register_buffer(f"{node.name}_{suffix}", value)
                operands.append(model.graph.get_attr(f"{node.name}_{suffix}"))
            arguments = operands[0], block, operands[1], None, torch.int8, *encoding.limits
            dequantize = torch.ops.torchao.dequantize_affine.default
            node.replace_all_uses_with(model.graph.call_function(dequantize, arguments))
        model.graph.erase_node(node)
