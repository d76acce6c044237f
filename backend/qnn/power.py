"""Asks a real NPU for clock speeds, as the stock runtime does. The emulator has none to set."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hexport.backend.errors import QnnError
from hexport.backend.qnn.abi import ffi

_DCVS_V3, _RPC_LATENCY, _RPC_POLLING = 1, 2, 3
_PERFORMANCE, _TURBO = 0x10, 0x80
_FIRST_ARCH_THAT_POLLS = 69
_VOTES = {
    "burst": (0xA0, 40),
    "sustained_high_performance": (_TURBO, 100),
    "high_performance": (_TURBO, 100),
    "balanced": (0x70, 1000),
    "low_balanced": (0x60, 1000),
    "high_power_saver": (0x50, 1000),
    "power_saver": (0x40, 1000),
    "low_power_saver": (0x30, 1000),
}
"""The voltage corner, and the sleep latency in microseconds."""


def rpc_settings(mode: str, arch: int) -> dict[str, int]:
    """In microseconds, under the names that Qualcomm's tools have for them."""
    if mode not in _VOTES:
        return {}
    polling = {"rpc_polling_time": 9999 if _VOTES[mode][0] >= _TURBO else 0}
    return {"rpc_control_latency": 100} | (polling if arch >= _FIRST_ARCH_THAT_POLLS else {})


def _clocks(client: int, mode: str) -> list[int]:
    """Each group of settings follows a flag that enables it."""
    corner, latency = _VOTES[mode]
    scaling_off, sleep, clocks = [1, 0, _PERFORMANCE], [1, latency, 0, 0], [1, *[corner] * 3]
    return [_DCVS_V3, client, *scaling_off, *sleep, *clocks, *clocks]


@contextlib.contextmanager
def vote(api: Any, mode: str, arch: int) -> Iterator[None]:
    """`api` is QNN's `PowerApi`."""
    if mode not in _VOTES:
        yield
        return
    client = ffi.new("u32 *")
    if status := api.create_vote(0, 0, client):
        raise QnnError(f"The NPU refused a client for its clocks (error {status & 0xFFFF}).")

    def send(*settings: Any) -> int:
        words = [ffi.new("u32[32]", list(each)) for each in settings]
        return int(api.set_vote(client[0], ffi.new("u32 *[]", [*words, ffi.NULL]))) & 0xFFFF

    try:
        if status := send(_clocks(client[0], mode)):
            raise QnnError(f"The NPU refused the mode {mode} (error {status}).")
        # A driver that lacks these is only slower, so a refusal is no error.
        send(*zip((_RPC_LATENCY, _RPC_POLLING), rpc_settings(mode, arch).values(), strict=False))
        yield
    finally:
        api.destroy_vote(client[0])
