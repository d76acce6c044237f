"""Keeps loaded contexts on the emulator, in a child process.

The emulator reads memory that it has freed, writes outside its own on a graph that it gets wrong,
and loses its threads in a fork. None of that may reach the user's process.
"""

import contextlib
import itertools
import pickle
import weakref
from collections import deque
from collections.abc import Mapping

from hexport.backend.errors import InvalidInputError, QnnError
from hexport.backend.formats import blob
from hexport.backend.host import is_emulated
from hexport.backend.ir.encoding import Array
from hexport.backend.progress import emulating
from hexport.backend.qnn import worker
from hexport.backend.qnn.context import Context
from hexport.backend.qnn.description import ContextInfo, from_json
from hexport.backend.qnn.system import describe

_emulator = worker.Worker("Qualcomm's emulator")
_numbers = itertools.count()
_dropped: deque[int] = deque()
"""The collector can run in the middle of a request, so it only leaves a number here."""
_loaded: dict[int, Context] = {}
"""In the child."""


def _load(number: int, binary: blob.Bytes) -> ContextInfo:
    _loaded[number] = Context(binary)
    return _loaded[number].info


def _run(number: int, name: str, inputs: Mapping[str, Array]) -> list[Array] | None:
    return _loaded[number].run(name, inputs) if number in _loaded else None


def _free(numbers: list[int]) -> None:
    for number in _loaded.keys() & numbers:
        _loaded.pop(number).close()


def _free_dropped() -> None:
    numbers = []
    with contextlib.suppress(IndexError):
        while True:
            numbers.append(_dropped.pop())
    if numbers:
        _emulator.call(_free, numbers)


class EmulatedContext:
    """A context holds no state, so after a fork or a crash it is simply loaded again."""

    def __init__(self, binary: blob.Bytes) -> None:
        self._binary, self._number = binary, next(_numbers)
        self._drop = weakref.finalize(self, _dropped.append, self._number)
        self.info = self._load()

    def _load(self) -> ContextInfo:
        _free_dropped()
        try:
            return _emulator.call(_load, self._number, pickle.PickleBuffer(self._binary))
        except QnnError:
            _emulator.stop()  # A load that fails leaves QNN pointing at what it has freed.
            raise

    def run(self, name: str, inputs: Mapping[str, Array]) -> list[Array]:
        if not self._drop.alive:
            raise InvalidInputError("This model was closed.")
        request = _run, self._number, name, inputs
        with emulating():
            while (outputs := _emulator.call(*request, timeout=None)) is None:
                self._load()
        return outputs

    def close(self) -> None:
        self._drop()
        _free_dropped()


def describe_blob(data: blob.Bytes) -> ContextInfo:
    """Bytes with no checksum are read in a child, where damage can do no harm."""
    binary = blob.unwrap(data)
    if stored := from_json(blob.description(data)):
        return stored
    if blob.has_checksum(data):
        return describe(binary)
    try:
        return worker.call(describe, pickle.PickleBuffer(binary))
    except worker.WorkerDiedError as error:
        raise InvalidInputError(f"A context binary is damaged: {error}.") from None


def open_blob(data: blob.Bytes, performance_mode: str = "default") -> Context | EmulatedContext:
    binary, is_checked = blob.unwrap(data), blob.has_checksum(data)
    try:
        if is_emulated():
            return EmulatedContext(binary)
        if not is_checked:
            EmulatedContext(binary).close()
    except worker.WorkerDiedError as error:
        if is_checked:
            raise
        raise InvalidInputError(f"A context binary is damaged: {error}.") from None
    return Context(binary, performance_mode)
