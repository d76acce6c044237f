"""A delegate's bytes: the stock runtime's header, a context binary, and our description."""

import secrets
import struct
import zlib

from hexport.backend.errors import InvalidInputError, LoweringError

Bytes = bytes | bytearray | memoryview

LARGEST_IN_MEMORY = 2**26

_MAGIC = 0x5678ABCD
HEADER_SIZE = 256
_STOCK = struct.Struct("<IqQ")  # Magic, signature, length.
_OURS = struct.Struct("<8sI")  # In the stock header's padding: a mark, and the binary's CRC-32.
_MARK = b"hexport1"
_DESCRIBED = struct.Struct("<II")  # After that: the description's length, and its CRC-32.


def header(binary: Bytes, description: bytes = b"") -> bytes:
    if len(binary) >= 2**32:
        raise LoweringError("A context binary must be under 4 GiB. Lower max_context_mb.")
    # The stock runtime takes delegates of one signature to be one, and frees them together.
    stock = _STOCK.pack(_MAGIC, secrets.randbits(63), len(binary))
    described = _DESCRIBED.pack(len(description), zlib.crc32(description))
    return (stock + _OURS.pack(_MARK, zlib.crc32(binary)) + described).ljust(HEADER_SIZE, b"\0")


def wrap(binary: Bytes, description: bytes = b"") -> bytes:
    return b"".join([header(binary, description), binary, description])


def is_wrapped(blob: Bytes) -> bool:
    return len(blob) >= HEADER_SIZE and _STOCK.unpack_from(blob)[0] == _MAGIC


def has_checksum(blob: Bytes) -> bool:
    return is_wrapped(blob) and _OURS.unpack_from(blob, _STOCK.size)[0] == _MARK


def unwrap(blob: Bytes) -> memoryview:
    """The context binary, checked as far as its header allows. A bare one is returned as it is."""
    if not is_wrapped(blob):
        return memoryview(blob)
    length = _STOCK.unpack_from(blob)[2]
    binary = memoryview(blob)[HEADER_SIZE : HEADER_SIZE + length]
    if len(binary) != length:
        raise InvalidInputError(f"A context binary is cut short: {len(binary)} of {length} bytes.")
    mark, checksum = _OURS.unpack_from(blob, _STOCK.size)
    if mark == _MARK and checksum != zlib.crc32(binary):
        raise InvalidInputError("A context binary is damaged: its checksum does not match.")
    return binary


def description(blob: Bytes) -> memoryview:
    """It follows the binary, where the stock runtime never reads. Older files have none."""
    if not has_checksum(blob):
        return memoryview(b"")
    length, checksum = _DESCRIBED.unpack_from(blob, _STOCK.size + _OURS.size)
    found = memoryview(blob)[HEADER_SIZE + _STOCK.unpack_from(blob)[2] :][:length]
    if zlib.crc32(found) != checksum:
        raise InvalidInputError("A context's description is damaged: its checksum does not match.")
    return found
