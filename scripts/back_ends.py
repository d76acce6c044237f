"""Each way to lower a model that the benchmark compares. Imports precede the clock."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from workloads import Batch, Workload

SOC = "QCS9100"
Lower = Callable[[Workload, str], bytes]


def _quantized(work: Workload, quantizer: Any) -> torch.nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(
        torch.export.export(work.model, work.calibration[0]).module(), quantizer
    )
    with torch.no_grad():
        for batch in work.calibration:
            prepared(*batch)
    return convert_pt2e(prepared)


def hexport_lower(**settings: Any) -> Lower:
    from hexport import lower

    def run(work: Workload, scheme: str) -> bytes:
        floor = {} if scheme == "auto" else {"min_sqnr": None}
        example = work.calibration[0]
        return lower(work.model, example, SOC, scheme, work.calibration, **floor, **settings).buffer

    return run


def from_pixels() -> Lower:
    """The file takes other inputs than the model, so run it with --no-accuracy."""
    from hexport import ImageInput

    return hexport_lower(image_input=ImageInput((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


def hexport_route() -> Lower:
    from executorch.exir import to_edge_transform_and_lower

    from hexport.backend import compile_specs
    from hexport.partitioner import HtpPartitioner
    from hexport.quantizer import HtpQuantizer

    def run(work: Workload, scheme: str) -> bytes:
        partitioner = HtpPartitioner(compile_specs(SOC))
        model = work.model if scheme == "fp16" else _quantized(work, HtpQuantizer(scheme))
        exported = torch.export.export(model, work.calibration[0])
        return (
            to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch().buffer
        )

    return run


def incumbent() -> Lower:
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils
    from torchao.quantization.pt2e import MinMaxObserver

    def run(work: Workload, scheme: str) -> bytes:
        model, chip = work.model, QcomChipset[SOC]
        if scheme != "fp16":
            quantizer = QnnQuantizer(soc_model=chip)
            quantizer.set_default_quant_config(
                QuantDtype[f"use_{scheme}"],
                is_conv_per_channel=True,
                is_linear_per_channel=True,
                act_observer=MinMaxObserver,
            )
            model = _quantized(work, quantizer)
        options = utils.generate_htp_compiler_spec(use_fp16=scheme == "fp16")
        specs = utils.generate_qnn_executorch_compiler_spec(soc_model=chip, backend_options=options)
        edge = utils.to_edge_transform_and_lower_to_qnn(model, work.calibration[0], specs)
        return edge.to_executorch().buffer

    return run


def onnx_runtime() -> Lower:
    """Gives the context binary, not a .pte."""
    import onnxruntime
    import onnxruntime_qnn
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers import qnn

    from hexport.backend.qnn.library import library_folder
    from hexport.backend.socs import find_soc

    class Reader(quantization.CalibrationDataReader):
        def __init__(self, batches: list[Batch]) -> None:
            self.feeds = ({f"x{i}": x.numpy() for i, x in enumerate(batch)} for batch in batches)

        def get_next(self) -> Any:
            return next(self.feeds, None)

    def compile_in(folder: Path, work: Workload, scheme: str) -> bytes:
        path, example = folder / "model.onnx", work.calibration[0]
        names = [f"x{index}" for index in range(len(example))]
        torch.onnx.export(
            work.model, example, path, input_names=names, opset_version=21, verbose=False
        )
        if scheme != "fp16":
            kind = quantization.QuantType["QUInt8" if scheme == "8a8w" else "QUInt16"]
            weights = quantization.QuantType.QInt8
            config = qnn.get_qnn_qdq_config(
                path,
                Reader(work.calibration),
                activation_type=kind,
                weight_type=weights,
                per_channel=True,
            )
            quantization.quantize(path, path := folder / "quantized.onnx", config)
        soc, options = find_soc(SOC), onnxruntime.SessionOptions()
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", str(folder / "context.onnx"))
        devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == "QNNExecutionProvider"]
        options.add_provider_for_devices(devices, {
            "backend_path": str(library_folder() / "libQnnHtp.so"),
            "soc_model": str(soc.id),
            "vtcm_mb": str(soc.vtcm_mb),
            "htp_graph_finalization_optimization_mode": "3",
            "offload_graph_io_quantization": "0",
        })  # fmt: skip
        onnxruntime.InferenceSession(path, options)
        return next(folder.glob("*.bin")).read_bytes()

    def run(work: Workload, scheme: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return compile_in(Path(folder), work, scheme)

    onnxruntime.register_execution_provider_library(
        "QNNExecutionProvider", onnxruntime_qnn.get_library_path()
    )
    return run


SIDES: dict[str, Callable[[], Lower]] = {
    "hexport": hexport_lower,
    "route": hexport_route,
    "incumbent": incumbent,
    "onnxruntime": onnx_runtime,
    "plain": functools.partial(hexport_lower, rewrites=False),
    "tuned": functools.partial(hexport_lower, tune=True),
    "pixels": from_pixels,
    "thorough": functools.partial(hexport_lower, thorough=True),
}
