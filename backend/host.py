"""What differs between the hosts. Qualcomm's libraries need Linux, and reading files does not."""

import ctypes
import os
import platform
from collections.abc import Callable

from hexport.backend.errors import QnnError


def can_load_qnn() -> bool:
    return platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64")


def is_emulated() -> bool:
    """Whether graphs run on Qualcomm's emulator, as they do on x86-64, and not on an NPU."""
    return can_load_qnn() and platform.machine() == "x86_64"


def require_linux() -> None:
    if not can_load_qnn():
        way = "WSL 2" if platform.system() == "Windows" else "an x86-64 Linux container"
        raise QnnError(f"Qualcomm's compiler and emulator need Linux, so run this in {way}.")


def trim_heap() -> None:
    """Give the holes in glibc's heap back to the system."""
    if can_load_qnn():
        ctypes.CDLL(None).malloc_trim(0)


def after_fork(in_child: Callable[[], None]) -> None:
    if platform.system() != "Windows":
        os.register_at_fork(after_in_child=in_child)
