"""A delegate's bytes in a .pte: the stock runtime's header, then a context binary."""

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


def header(binary: Bytes) -> bytes:
    if len(binary) >= 2**32:
        raise LoweringError("A context binary must be under 4 GiB. Lower max_context_mb.")
    # The stock runtime takes delegates of one signature to be one, and frees them together.
    stock = _STOCK.pack(_MAGIC, secrets.randbits(63), len(binary))
    return (stock + _OURS.pack(_MARK, zlib.crc32(binary))).ljust(HEADER_SIZE, b"\0")


def wrap(binary: Bytes) -> bytes:
    return header(binary) + binary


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
