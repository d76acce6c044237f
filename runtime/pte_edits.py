"""Changes to a .pte that ExecuTorch has written."""

import io
import mmap
import tempfile
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from hexport.backend.formats import blob, checksum
from hexport.backend.formats.blob import Bytes
from hexport.backend.formats.flatbuffer import Table
from hexport.backend.host import trim_heap
from hexport.runtime.pte import EXTENDED_HEADER, SHARED_BUFFER, MethodSpec

_ALIGNMENT = 256

Contexts = Mapping[bytes, tuple[Any, bytes]]
"""A binary and its description, by the bytes that stand in for them."""


def _pieces(data: bytearray, contexts: Contexts) -> Iterator[Bytes]:
    header_end, base = 8 + EXTENDED_HEADER.size, EXTENDED_HEADER.unpack_from(data, 8)[3]
    places, growth = [], 0
    for segment in Table(data).tables(4):
        start, size = base + segment.number(0, "Uint64"), segment.number(1, "Uint64")
        if growth:
            segment.field(0, "uint64")[0] += growth
        if size == blob.HEADER_SIZE and (found := contexts.get(bytes(data[start : start + size]))):
            segment.field(1, "uint64")[0] += (added := sum(map(len, found)))
            places.append((start, *found, -added % _ALIGNMENT))
            growth += added + places[-1][-1]
    np.frombuffer(data, "uint64", 1, header_end)[0] += growth  # The size of all the segments.
    done = 0
    for start, binary, description, padding in places:
        header = blob.header(binary, description)
        yield from (data[done:start], header, binary, description, bytes(padding))
        if isinstance(binary, mmap.mmap):
            binary.close()
        done = start + blob.HEADER_SIZE
    yield data[done:]


def with_contexts(data: Bytes, contexts: Contexts) -> bytes:
    """The finished file, with each empty delegate given its binary. Those are used up.

    A large file passes through the disk, so that it and its parts are never both in memory.
    """
    is_large = sum(len(binary) for binary, _ in contexts.values()) > blob.LARGEST_IN_MEMORY
    with tempfile.TemporaryFile() if is_large else io.BytesIO() as file:
        for piece in checksum.sealed(_pieces(bytearray(data), contexts) if contexts else [data]):
            file.write(piece)
        file.seek(0)
        trim_heap()
        return file.read()


def _with_state_sizes(data: Bytes, sizes: Mapping[str, int]) -> bytearray:
    changed = bytearray(checksum.verified(data))
    for plan in Table(changed).tables(1):
        if plan.text(0) in sizes:
            plan.array(8, "int64")[SHARED_BUFFER] = sizes[plan.text(0)]
    return changed


def requiring_shared_state(data: Bytes, followers: Collection[str]) -> Bytes:
    """Have these methods fail to load unless they are given another method's planned memory.

    They ask for no room for the state. A runtime that shares memory sizes it for the largest need.
    """
    return _with_state_sizes(data, dict.fromkeys(followers, 0)) if followers else data


def for_one_method(data: Bytes, methods: Mapping[str, MethodSpec]) -> Bytes:
    """Undo `requiring_shared_state`, for a runner that only ever loads one method."""
    sizes = {name: m.buffer_sizes[SHARED_BUFFER] for name, m in methods.items() if m.shares_state}
    return _with_state_sizes(data, sizes) if len(sizes) > 1 else data
