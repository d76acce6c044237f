"""Asks a real NPU for clock speeds. The emulator has none to set."""

import contextlib
from collections.abc import Iterator

from hexport.backend.errors import QnnError
from hexport.backend.qnn.abi import ffi
from hexport.backend.qnn.library import htp

_DCVS_V3, _PERFORMANCE = 1, 0x10
_VOTES = {
    "burst": (0xA0, 40),
    "sustained_high_performance": (0x80, 100),
    "high_performance": (0x80, 100),
    "balanced": (0x70, 1000),
    "low_balanced": (0x60, 1000),
    "high_power_saver": (0x50, 1000),
    "power_saver": (0x40, 1000),
    "low_power_saver": (0x30, 1000),
}
"""The voltage corner and the sleep latency in microseconds that the stock runtime asks for."""


def request(client: int, mode: str) -> list[int]:
    """The words of a power configuration. Each group of settings follows a flag that enables it."""
    corner, latency = _VOTES[mode]
    scaling_off, sleep, clocks = [1, 0, _PERFORMANCE], [1, latency, 0, 0], [1, *[corner] * 3]
    return [_DCVS_V3, client, *scaling_off, *sleep, *clocks, *clocks]


@contextlib.contextmanager
def vote(mode: str) -> Iterator[None]:
    if mode not in _VOTES:
        yield
        return
    found, client = ffi.new("PowerApi **"), ffi.new("u32 *")
    htp().call("power_api", found)
    api = found[0]
    if status := api.create_vote(0, 0, client):
        raise QnnError(f"The NPU refused a client for its clocks (error {status & 0xFFFF}).")
    try:
        words = ffi.new("u32[32]", request(client[0], mode))
        if status := api.set_vote(client[0], ffi.new("u32 *[]", [words, ffi.NULL])):
            raise QnnError(f"The NPU refused the mode {mode} (error {status & 0xFFFF}).")
        yield
    finally:
        api.destroy_vote(client[0])
