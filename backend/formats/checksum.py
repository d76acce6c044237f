"""A checksum of a whole .pte. It follows the last segment, where the stock runtime never reads."""

import struct
import zlib
from collections.abc import Iterable, Iterator

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.blob import Bytes

_TRAILER = struct.Struct("<I8s")  # The CRC-32 of all that comes before, and a mark.
_MARK = b"hexport2"


def _is_sealed(data: Bytes) -> bool:
    return len(data) > _TRAILER.size and bytes(data[-len(_MARK) :]) == _MARK


def verified(data: Bytes) -> memoryview:
    """The file without its trailer. One that has none is taken as it is."""
    if not _is_sealed(data):
        return memoryview(data)
    body = memoryview(data)[: -_TRAILER.size]
    if zlib.crc32(body) != _TRAILER.unpack_from(data, len(body))[0]:
        raise InvalidInputError("The .pte file is damaged: its checksum does not match.")
    return body


def sealed(pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    """The pieces of a file, and then its trailer."""
    total = 0
    for piece in pieces:
        total = zlib.crc32(piece, total)
        yield piece
    yield _TRAILER.pack(total, _MARK)


def with_checksum(data: Bytes) -> bytes:
    """The .pte, such that `hexport.load` notices damage anywhere in it. `lower` does this."""
    return b"".join(sealed([verified(data)]))
