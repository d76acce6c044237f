"""Runs a context binary in this process: on the emulator on x86-64, or else on the NPU."""

import contextlib
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from hexport.backend.errors import InvalidInputError, QnnError
from hexport.backend.formats import blob
from hexport.backend.host import is_emulated
from hexport.backend.ir.encoding import Array
from hexport.backend.qnn import power
from hexport.backend.qnn.abi import Role, ffi
from hexport.backend.qnn.description import ContextInfo, GraphInfo
from hexport.backend.qnn.library import htp
from hexport.backend.qnn.marshal import Marshaller
from hexport.backend.qnn.releases import is_newer
from hexport.backend.qnn.system import describe
from hexport.backend.socs import Soc


@functools.cache
def _device(soc: Soc | None) -> Any:
    return htp().create_device(soc)


def _free(handle: Any, binary: Any) -> None:
    """`binary` is only held until now, in case QNN still points into it."""
    with htp().lock:
        htp().free_context(handle)


class _LoadedGraph:
    def __init__(self, context: Any, name: str, info: GraphInfo) -> None:
        self.handle = htp().create("find_graph", context, name.encode())
        self._marshaller = Marshaller()
        self.inputs, self.outputs = (
            ffi.new("Tensor[]", [self._marshaller.tensor(tensor, role)[0] for tensor in tensors])
            for tensors, role in ((info.inputs, Role.INPUT), (info.outputs, Role.OUTPUT))
        )
        self.structs = [*self.inputs, *self.outputs]
        for struct, tensor in zip(self.structs, info.inputs + info.outputs, strict=True):
            struct.id = info.ids[tensor.name]
            struct.size = tensor.size * tensor.dtype.itemsize


class Context:
    """A loaded context binary. It is freed by `close`, or when it is collected."""

    def __init__(self, binary: blob.Bytes, performance_mode: str = "default") -> None:
        self.info: ContextInfo = describe(binary)
        library, handle, data = htp(), ffi.new("Handle *"), ffi.from_buffer(binary)
        if is_newer(self.info.qnn_version, library.version):
            raise QnnError(
                f"This was compiled by QNN {self.info.qnn_version}, and the libraries here are "
                f"the older {library.version}. Point HEXPORT_QNN_LIBS at newer ones."
            )
        emulated = Soc("", self.info.soc_id, self.info.arch, 0) if is_emulated() else None
        resources = contextlib.ExitStack()
        self.close = weakref.finalize(self, resources.close)
        with library.lock:
            target = library.backend, _device(emulated)
            library.call("load_context", *target, ffi.NULL, data, len(data), handle, ffi.NULL)
            resources.callback(_free, handle[0], data)
            self._graphs = {n: _LoadedGraph(handle[0], n, g) for n, g in self.info.graphs.items()}
            if not emulated:
                resources.enter_context(
                    power.vote(library.power_api(), performance_mode, self.info.arch)
                )

    def run(self, name: str, inputs: Mapping[str, Array]) -> list[Array]:
        """The inputs may be of any shape and type that has the right bytes."""
        info, graph, library = self.info.graphs[name], self._graphs[name], htp()
        arrays = [np.ascontiguousarray(inputs[tensor.name]) for tensor in info.inputs]
        outputs = [np.empty(tensor.shape, tensor.dtype) for tensor in info.outputs]
        with library.lock:
            if not self.close.alive:
                raise InvalidInputError("This model was closed.")
            for struct, x in zip(graph.structs, arrays + outputs, strict=True):
                if struct.size != x.nbytes:
                    raise InvalidInputError(
                        f"A delegate needs {struct.size} bytes, not {x.nbytes}."
                    )
                struct.data = ffi.cast("void *", x.ctypes.data)
            ends = graph.inputs, len(graph.inputs), graph.outputs, len(graph.outputs)
            library.call("execute", graph.handle, *ends, ffi.NULL, ffi.NULL)
        return outputs


def run_once(binary: blob.Bytes, name: str, inputs: Mapping[str, Array]) -> list[Array]:
    context = Context(binary)
    try:
        return context.run(name, inputs)
    finally:
        context.close()
