"""Finds and opens Qualcomm's libraries, and turns their status codes into errors."""

import functools
import importlib.util
import os
import platform
import re
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hexport.backend.errors import QnnError
from hexport.backend.host import is_emulated, require_linux
from hexport.backend.qnn import abi
from hexport.backend.qnn.abi import ffi
from hexport.backend.qnn.releases import release
from hexport.backend.socs import Soc

_PACKAGE = "onnxruntime_qnn"
_API_MAJOR = 2
_LOG_ERRORS = 1
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_FROM_HEAP = 2**25
"""Where glibc's own thresholds settle. Setting either stops it from adjusting them."""
_SDK_FOLDERS = {"x86_64": "x86_64-linux-clang", "aarch64": "aarch64-oe-linux-gcc11.2"}
_MEANINGS = {
    1000: "not supported",
    1001: "out of memory",
    1002: "the graph could not be built or run",
    1003: "the system reported a fault",
    1007: "the NPU could not be reached",
    1008: "the libraries do not match each other or this chip",
    3110: "the operator is not valid for HTP",
    6005: "the operator is not valid for HTP",
    14001: "the device configuration was refused",
    30010: "the context binary is not valid",
}


def library_folder() -> Path:
    require_linux()
    if folder := os.environ.get("HEXPORT_QNN_LIBS"):
        installed = Path(folder, _PACKAGE)  # As `pip install --target` leaves it.
        return installed if installed.is_dir() else Path(folder)
    if sdk := os.environ.get("QNN_SDK_ROOT"):
        return Path(sdk, "lib", _SDK_FOLDERS[platform.machine()])
    package = importlib.util.find_spec(_PACKAGE)
    if package is None or package.origin is None:
        raise QnnError("Qualcomm's libraries are missing. Run: pip install onnxruntime-qnn==2.7.0")
    return Path(package.origin).parent


def text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace")) if pointer else ""


def configs(options: Sequence[Sequence[int]]) -> tuple[Any, list[Any]]:
    """A null-ended list of HTP's own options, and the memory that must outlive its use."""
    customs = [ffi.new("u32[32]", list(words)) for words in options]
    entries = [ffi.new("Config *", {"custom": custom}) for custom in customs]
    return ffi.new("Config *[]", [*entries, ffi.NULL]), [customs, entries]


class Library:
    """One of Qualcomm's shared libraries, with its functions by name."""

    def __init__(self, file: str, entry: str, kind: str, table: dict[str, tuple[int, str]]) -> None:
        path = (library_folder() / file).resolve()  # It finds what it needs beside its real self.
        providers = ffi.new(f"{kind} ***")
        try:
            # It is never unloaded, since its threads may outlive the interpreter's clean-up.
            self._library = ffi.dlopen(str(path), os.RTLD_NOW | os.RTLD_NODELETE)
            status = getattr(self._library, entry)(providers, ffi.new("u32 *"))
        except (OSError, AttributeError) as error:
            raise QnnError(
                f"Cannot load {path}: {error}. Point HEXPORT_QNN_LIBS at a folder of QNN "
                "libraries, or unset it and QNN_SDK_ROOT to use the installed ones."
            ) from error
        if status:
            raise QnnError(f"{path} offers no QNN interface (QNN error {status & 0xFFFF}).")
        self.provider = providers[0][0]
        self.functions = {
            name: ffi.cast(f"Status (*)({arguments})", self.provider.slots[slot])
            for name, (slot, arguments) in table.items()
        }
        self.messages: deque[str] = deque(maxlen=64)

    def call(self, function: str, *arguments: Any) -> None:
        self.messages.clear()
        if status := self.functions[function](*arguments) & 0xFFFF:
            meaning = _MEANINGS.get(status, "the request failed")
            causes = "; ".join(list(dict.fromkeys(self.messages))[:3])
            raise QnnError(
                f"QNN could not {function.replace('_', ' ')}: {meaning} (error {status})"
                + (f": {causes}" if causes else "")
            )

    def create(self, function: str, *arguments: Any) -> Any:
        """Call a function whose last argument receives a new handle."""
        handle = ffi.new("Handle *")
        self.call(function, *arguments, handle)
        return handle[0]


class Htp(Library):
    """The HTP compiler and runtime."""

    def __init__(self) -> None:
        super().__init__("libQnnHtp.so", "QnnInterface_getProviders", "Provider", abi.HTP_FUNCTIONS)
        if self.provider.core.major != _API_MAJOR:
            raise QnnError(
                f"{library_folder()} has QNN API {self.provider.core.major}, "
                f"and hexport knows only API {_API_MAJOR}."
            )
        build = ffi.new("char **")
        self.call("build_id", build)
        self.version = release(text(build[0]))
        self.lock, self._libc = threading.RLock(), ffi.dlopen(None)
        self._callback = ffi.callback(abi.LOG_CALLBACK, self._record)
        self._log = self.create("create_log", self._callback, _LOG_ERRORS)
        self.backend = self.create("create_backend", self._log, ffi.NULL)

    def _record(self, pattern: Any, level: int, time: int, arguments: Any) -> None:
        line = ffi.new("char[512]")
        self._libc.vsnprintf(line, len(line), pattern, arguments)
        self.messages.append(re.sub(r"^.*(<E>|ERROR:)\s*", "", text(line).strip()))

    def create_device(self, soc: Soc | None) -> Any:
        """The chip to compile for or emulate; None for the one in this machine."""
        # QNN releases disagree on whether the id is the second word or the third.
        options, _memory = configs([(0, soc.id, soc.id)] if soc else [])
        return self.create("create_device", self._log, options)

    def power_api(self) -> Any:
        found = ffi.new("PowerApi **")
        self.call("power_api", found)
        return found[0]

    def free_context(self, handle: Any) -> None:
        """The emulator reads a graph just after freeing it, so that memory must still be mapped.

        It only ever runs in a child process, whose allocator is ours to set.
        """
        if is_emulated():
            self._libc.mallopt(_TRIM_THRESHOLD, -1)
        self.call("free_context", handle, ffi.NULL)
        if is_emulated():
            self._libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_FROM_HEAP)
            self._libc.mallopt(_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)


_opening = threading.Lock()
_open_htp = functools.cache(Htp)


def htp() -> Htp:
    with _opening:
        return _open_htp()


@functools.cache
def system() -> Library:
    entry = "QnnSystemInterface_getProviders"
    return Library("libQnnSystem.so", entry, "SystemProvider", abi.SYSTEM_FUNCTIONS)
