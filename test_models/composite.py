"""A model made of modules that were lowered one by one, and the helpers that it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from hexport.test_models.activations import Relu
from hexport.test_models.arithmetic import Add
from hexport.test_models.convolutions import Conv2dSequential

__all__ = ["CompositeDelegateModule", "capture_program", "quantize_module"]

_IMAGE, _FEATURES = (1, 1, 3, 3), (1, 2, 3, 3)


@dataclass
class CapturedProgram:
    exported_program: ExportedProgram


def capture_program(module: nn.Module, inputs: tuple[Tensor, ...]) -> CapturedProgram:
    """The module in ExecuTorch's edge dialect, ready for `to_backend`."""
    from executorch.exir import to_edge

    return CapturedProgram(to_edge(torch.export.export(module, inputs)).exported_program())


def quantize_module(
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    precision: str = "8a8w",
    calibration: Sequence[tuple[Tensor, ...]] = (),
) -> nn.Module:
    """PT2E from start to end. With no `calibration`, noise like the inputs stands in for data."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from hexport.quantizer import HtpQuantizer

    prepared = prepare_pt2e(torch.export.export(module, inputs).module(), HtpQuantizer(precision))
    state = [(buffer, buffer.clone()) for buffer in module.buffers()]
    noise = (
        tuple(torch.randn_like(x) if x.is_floating_point() else x for x in inputs)
        for _ in range(32)
    )
    with torch.no_grad():
        for batch in calibration or [inputs, *noise]:
            prepared(*batch)
        for buffer, initial in state:  # Calibration must not leave its traces in a cache.
            buffer.copy_(initial)
    return convert_pt2e(prepared)


class _Wiring(nn.Module):
    """Two convolutions, their sum, and a ReLU."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def _call(self, index: int, *inputs: Tensor) -> Tensor:
        result = self.parts[index](*inputs)
        return result if isinstance(result, Tensor) else result[0]

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self._call(3, self._call(2, self._call(0, x), self._call(1, y)))


class CompositeDelegateModule(_Wiring):
    def __init__(
        self,
        compiler_specs: Any,
        partitioner_type: Callable[[Any], Any],
        capture_method: Callable[..., Any],
        lowered_method: Callable[..., ExportedProgram],
        quantize_method: Callable[..., nn.Module] | None = None,
    ) -> None:
        """For example: `compile_specs(soc), HtpPartitioner, capture_program, to_backend`."""
        originals = [Conv2dSequential(), Conv2dSequential(), Add(), Relu()]
        delegates = []
        for part, shapes in zip(
            originals, ([_IMAGE], [_IMAGE], [_FEATURES] * 2, [_FEATURES]), strict=True
        ):
            inputs = tuple(map(torch.randn, shapes))
            module = quantize_method(part.eval(), inputs) if quantize_method else part.eval()
            edge = capture_method(module, inputs).exported_program
            lowered = lowered_method(edge, partitioner_type(compiler_specs))
            delegates.append(lowered.graph_module.get_submodule("lowered_module_0"))
        super().__init__(delegates)
        self._originals = originals  # A plain list, so that export leaves their weights out.

    def get_random_input(self) -> tuple[Tensor, Tensor]:
        return torch.randn(_IMAGE), torch.randn(_IMAGE)

    def get_reference_module(self) -> nn.Module:
        return _Wiring(self._originals)
