"""Reading and writing users' files."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.blob import Bytes

PathLike = str | os.PathLike[str]
MAX_FILE_BYTES = 32 * 2**30


def read(source: PathLike | Bytes, limit: int = MAX_FILE_BYTES) -> Bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return source
    path = Path(source)
    if not path.is_file():
        raise InvalidInputError(f"There is no file {path}.")
    if path.stat().st_size > limit:
        raise InvalidInputError(f"{path} is over the limit of {limit / 2**20:,.0f} MiB.")
    return path.read_bytes()


def is_zip(data: Bytes) -> bool:
    return bytes(data[:4]) == b"PK\x03\x04"


def require_folder_of(path: PathLike) -> None:
    if not (folder := Path(path).resolve().parent).is_dir():
        raise InvalidInputError(f"Cannot write {path}: there is no folder {folder}.")


def write(path: PathLike, data: Bytes) -> None:
    """All or nothing: after an interrupt or a full disk, the old file is still whole."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():  # A device or a pipe cannot be replaced.
        target.write_bytes(data)
        return
    require_folder_of(path)
    temporary = target.with_name(f".hexport-{secrets.token_hex(8)}")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read_text(path: PathLike, limit: int) -> str:
    try:
        return bytes(read(path, limit)).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path} is not UTF-8 text ({error.reason}). Save it so.") from None


@contextlib.contextmanager
def staged_for(folder: Path) -> Iterator[str]:
    """A scratch folder for a library to save into. Each file is then written whole to `folder`."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        yield scratch
        for saved in filter(Path.is_file, Path(scratch).iterdir()):
            write(folder / saved.name, saved.read_bytes())
