"""Reads what a context binary says about itself."""

from typing import Any

from hexport.backend.errors import InvalidInputError, QnnError
from hexport.backend.formats.blob import Bytes
from hexport.backend.ir import Tensor
from hexport.backend.qnn import abi
from hexport.backend.qnn.abi import ffi
from hexport.backend.qnn.description import ContextInfo, GraphInfo, end_of
from hexport.backend.qnn.library import system, text
from hexport.backend.qnn.releases import release

_INFO_VERSION = 3
_DTYPES = {code: dtype for dtype, code in abi.PLAIN_TYPES.items()}


def _tensor(struct: Any) -> Tensor:
    name, shape = text(struct.name), list(struct.shape[0 : struct.rank])
    if struct.type in _DTYPES:
        return end_of(name, shape, _DTYPES[struct.type])
    dtype = _DTYPES.get(struct.type - abi.FIXED_POINT)
    if dtype is None or struct.quantization.kind != abi.Quantization.WHOLE:
        raise InvalidInputError(f"Tensor {name} has a type that PyTorch lacks ({struct.type:#x}).")
    step = struct.quantization.whole
    return end_of(name, shape, dtype, step.scale, -step.offset)


def _graph(struct: Any) -> GraphInfo:
    inputs = [struct.inputs[index] for index in range(struct.input_count)]
    outputs = [struct.outputs[index] for index in range(struct.output_count)]
    htp = struct.htp or ffi.new("HtpGraphInfo *")
    return GraphInfo(
        [_tensor(tensor) for tensor in inputs],
        [_tensor(tensor) for tensor in outputs],
        {text(tensor.name): tensor.id for tensor in inputs + outputs},
        htp.spill_fill,
        htp.vtcm_mb >> 20 or htp.vtcm_mb,  # Some binaries hold it in bytes.
        bool(htp.dlbc),
    )


def describe(binary: Bytes) -> ContextInfo:
    library, found = system(), ffi.new("BinaryInfo **")
    handle = library.create("create")
    try:
        data = ffi.from_buffer(binary)
        try:
            library.call("describe", handle, data, len(data), found, ffi.new("uint64_t *"))
        except QnnError as error:
            raise InvalidInputError(f"This is no readable QNN context binary. {error}") from None
        info = found[0]
        if info.version != _INFO_VERSION:
            raise InvalidInputError(
                f"This context binary describes itself in format {info.version}, and hexport "
                f"reads format {_INFO_VERSION}. Compile it again with a current QNN."
            )
        graphs = [info.graphs[index] for index in range(info.graph_count)]
        arch = info.metadata[1] if info.metadata_size >= 8 else 0
        named = {text(graph.name): _graph(graph) for graph in graphs}
        return ContextInfo(release(text(info.build)), info.soc, arch, named)
    finally:
        library.call("free", handle)
