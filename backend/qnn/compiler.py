"""Drives Qualcomm's compiler. It may crash, so call it through `worker`."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hexport.backend.errors import QnnError
from hexport.backend.host import trim_heap
from hexport.backend.ir import HALF, Array, Graph, Node, Tensor
from hexport.backend.qnn.abi import Role, ffi
from hexport.backend.qnn.description import ContextInfo
from hexport.backend.qnn.library import configs, htp
from hexport.backend.qnn.marshal import Marshaller
from hexport.backend.qnn.system import describe
from hexport.backend.socs import Soc

_OPTIMIZATION, _VTCM, _HVX_THREADS = 1, 3, 6
_LEVEL, _DLBC = 3, 4
_ONE, _THREE = 0x3F800000, 0x40400000  # Optimization options take floats.
_SHARE_WEIGHTS = 1
_BASIC_PROFILE = 1
_CYCLES, _UNCOSTED, _TRAFFIC = 2006, 2017, (2011, 2012, 2013, 2016)


@dataclass(frozen=True)
class Estimate:
    """What the compiler expects one run to cost. It is a model, not a measurement."""

    cycles: int
    traffic_bytes: int
    uncosted_ops: int


@dataclass(frozen=True)
class Compiled:
    binary: Any
    """A bytearray, or a large one's memory map. Writing the file closes that."""
    size: int
    info: ContextInfo
    estimates: dict[str, Estimate]
    """By graph name. Empty for a chip that the compiler has no model of."""


@functools.lru_cache(maxsize=1)
def _device(soc: Soc) -> Any:
    """QNN validates against whichever device it created last, so only that one is kept."""
    return htp().create_device(soc)


def version() -> str:
    return htp().version


def validate(soc: Soc, node: Node, constants: dict[Tensor, Array | None]) -> str | None:
    """Why QNN refuses the node, or None. Acceptance is no promise that it will compile."""
    _device(soc)
    filled = {t: np.zeros(t.shape, t.dtype) if x is None else x for t, x in constants.items()}
    marshaller = Marshaller(filled)
    try:
        struct = marshaller.op(node, node.op.name, functools.cache(marshaller.tensor))
        htp().call("validate_op", htp().backend, struct)
    except QnnError as error:
        said = htp().messages
        return said[0].splitlines()[0].split(" in the node")[0] if said else str(error)
    return None


def _events(function: str, parent: Any) -> Iterator[tuple[int, int]]:
    """The compiler counts in signed 32 bits, so a figure past 2^31 arrives as one near 2^64."""
    ids, count, event = ffi.new("uint64_t **"), ffi.new("u32 *"), ffi.new("Event *")
    htp().call(function, parent, ids, count)
    for index in range(count[0]):
        htp().call("event", ids[0][index], event)
        yield event.type, event.value % 2**32 if event.value >= 2**63 else event.value
        yield from _events("sub_events", ids[0][index])


def _send(handle: Any, graph: Graph, constants: dict[Tensor, Array]) -> None:
    marshaller = Marshaller(constants)
    roles = dict.fromkeys(graph.inputs, Role.INPUT) | dict.fromkeys(graph.outputs, Role.OUTPUT)

    @functools.cache
    def struct_of(tensor: Tensor) -> Any:
        struct = marshaller.tensor(tensor, roles.get(tensor, Role.INTERNAL))
        htp().call("create_tensor", handle, struct)
        return struct

    for tensor in roles:
        struct_of(tensor)
    for index, node in enumerate(graph.nodes):
        htp().call("add_op", handle, marshaller.op(node, op_name(index, node), struct_of))


def _add_graph(
    context: Any, name: str, graph: Graph, constants: dict[Tensor, Array], soc: Soc, dlbc: bool
) -> Estimate | None:
    library = htp()
    options, _memory = configs([
        (_OPTIMIZATION, 0, _LEVEL, _THREE),
        (_VTCM, 0, soc.vtcm_mb),
        *([(_HVX_THREADS, 0, soc.hvx_threads)] if soc.hvx_threads else []),
        *([(_OPTIMIZATION, 0, _DLBC, _ONE)] if dlbc else []),
    ])  # fmt: skip
    handle = library.create("create_graph", context, name.encode(), options)
    _send(handle, graph, constants)
    trim_heap()  # QNN has its own copy of the constants now, and its peak is still to come.
    profile = library.create("create_profile", library.backend, _BASIC_PROFILE)
    try:
        library.call("finalize", handle, profile, ffi.NULL)
        events = dict(_events("events", profile))
    finally:
        library.call("free_profile", profile)
    if not events.get(_CYCLES):
        return None
    traffic = sum(events.get(event, 0) for event in _TRAFFIC)
    return Estimate(events[_CYCLES], traffic, events.get(_UNCOSTED, 0))


def op_name(index: int, node: Node) -> str:
    """What a device profile calls the node. ExecuTorch finds it by any name that is part of it."""
    return f"{node.origin or node.op}_Q{index:06}"


def compile_context(
    soc: Soc,
    graphs: dict[str, Graph],
    dlbc: bool,
    share_weights: bool,
    constants: list[Tensor],
    values: list[Array],
) -> Compiled:
    """Compile the graphs into one context binary. The constants' values are used up."""
    library, data = htp(), dict(zip(constants, values, strict=True))
    values.clear()
    options, _memory = configs([(_SHARE_WEIGHTS, 1, 1)] * (share_weights and len(graphs) > 1))
    context = library.create("create_context", library.backend, _device(soc), options)
    try:
        estimates = {n: _add_graph(context, n, g, data, soc, dlbc) for n, g in graphs.items()}
        size = ffi.new("uint64_t *")
        library.call("binary_size", context, size)
        binary = bytearray(size[0])
        library.call("get_binary", context, ffi.from_buffer(binary), len(binary), size)
        del binary[size[0] :]
    finally:
        library.free_context(context)
    halves = (t.dtype == HALF for graph in graphs.values() for t in graph.tensors())
    info = replace(describe(binary), uses_fp16=any(halves))
    for name, graph in graphs.items():
        # The stock runtime hands out results in the binary's order, whatever their names.
        if [t.name for t in info.graphs[name].outputs] != [t.name for t in graph.outputs]:
            raise QnnError("QNN reordered the outputs, so the runtime would mix them up")
    return Compiled(binary, len(binary), info, {n: cost for n, cost in estimates.items() if cost})
