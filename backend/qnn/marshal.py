"""Writes IR tensors and nodes as QNN's C structures."""

from typing import Any

import numpy as np

from hexport.backend.ir import AnyEncoding, Array, Encoding, Node, Tensor
from hexport.backend.qnn import abi
from hexport.backend.qnn.abi import Quantization, Role, ffi

_PARAM_TYPES = {
    bool: np.bool_,
    int: np.uint32,
    float: np.float32,
    list: np.uint32,
    tuple: np.uint32,
}


class Marshaller:
    """Owns the memory behind the structures that it writes."""

    def __init__(self, constants: dict[Tensor, Array] | None = None) -> None:
        self._constants = constants or {}
        self._memory: list[Any] = []
        self._count = 0

    def _new(self, kind: str, value: Any) -> Any:
        self._memory.append(ffi.new(kind, value))
        return self._memory[-1]

    def _buffer(self, array: Any, kind: str = "char[]") -> Any:
        self._memory.append(ffi.from_buffer(kind, np.ascontiguousarray(array)))
        return self._memory[-1]

    def _quantization(self, encoding: AnyEncoding | None) -> dict[str, Any]:
        if encoding is None:
            return {"defined": abi.UNDEFINED, "kind": abi.UNDEFINED}
        narrow = encoding.bits < 8
        if isinstance(encoding, Encoding):
            step = (encoding.scale, -encoding.zero_point)
            if narrow:
                return {"defined": 1, "kind": Quantization.NARROW, "narrow": (encoding.bits, step)}
            return {"defined": 1, "kind": Quantization.WHOLE, "whole": step}
        scales = encoding.scales.astype(np.float32)
        zeros = np.zeros_like(scales)
        steps = self._buffer(np.stack([scales, zeros], axis=1), "Step[]")
        if encoding.multipliers is not None:
            multipliers = self._buffer(encoding.multipliers.astype(np.uint8))
            blocks = encoding.multipliers.shape[1]
            fields = (encoding.axis, steps, blocks, encoding.bits, 0, multipliers)
            blockwise = self._new("Blockwise *", fields)
            return {"defined": 1, "kind": Quantization.BLOCKWISE, "blockwise": blockwise}
        if narrow:
            arrays = self._buffer(scales), self._buffer(zeros)
            channels = (encoding.bits, encoding.axis, len(scales), *arrays)
            return {"defined": 1, "kind": Quantization.NARROW_CHANNELS, "narrow_channels": channels}
        along_axis = (encoding.axis, len(scales), steps)
        return {"defined": 1, "kind": Quantization.CHANNELS, "channels": along_axis}

    def tensor(self, tensor: Tensor, role: Role = Role.INTERNAL) -> Any:
        self._count += 1
        fields = {
            "version": 2,
            "name": self._new("char[]", (tensor.name or f"t{self._count}").encode()),
            "role": role,
            "type": abi.PLAIN_TYPES[tensor.dtype] + (abi.FIXED_POINT if tensor.encoding else 0),
            "quantization": self._quantization(tensor.encoding),
            "rank": len(tensor.shape),
            "shape": self._new("u32[]", tensor.shape),
        }
        if tensor in self._constants:
            data = self._buffer(self._constants.pop(tensor))
            fields.update(role=Role.CONSTANT, data=data, size=len(data))
        return self._new("Tensor *", fields)

    def op(self, node: Node, name: str, struct_of: Any) -> Any:
        """`struct_of` gives the structure of each tensor, a parameter's included."""
        params = []
        for key, value in node.params.items():
            array = np.asarray(value, _PARAM_TYPES.get(type(value)))
            param: dict[str, Any] = {"name": self._new("char[]", key.encode())}
            if array.ndim:
                self._constants[listed := Tensor(array.shape, array.dtype)] = array
                param.update(is_tensor=1, tensor=struct_of(listed)[0])
            else:
                bits = int.from_bytes(array.tobytes(), "little")
                param["scalar"] = (abi.PLAIN_TYPES[array.dtype], bits)
            params.append(param)
        inputs, outputs = ([struct_of(t)[0] for t in side] for side in (node.inputs, node.outputs))
        fields = [
            1,
            *(self._new("char[]", word.encode()) for word in (name, "qti.aisw", node.op.name)),
            *(len(params), self._new("Param[]", params)),
            *(len(inputs), self._new("Tensor[]", inputs)),
            *(len(outputs), self._new("Tensor[]", outputs)),
        ]
        return self._new("Op *", fields)[0]
