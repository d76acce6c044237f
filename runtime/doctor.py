"""Checks the host and a device, and says how to mend each fault."""

import functools
import importlib.metadata
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hexport.backend.errors import DeviceError, HexportError, QnnError
from hexport.backend.formats import files
from hexport.backend.host import can_load_qnn, is_emulated
from hexport.backend.ir import Graph, Node, Operator, Tensor
from hexport.backend.qnn import compiler, library, worker
from hexport.backend.qnn.releases import is_newer
from hexport.backend.socs import DEFAULT_SOC, Soc, find_soc
from hexport.runtime import adb as bridge
from hexport.runtime.adb import HOME, soc_of
from hexport.runtime.sdk import Sdk, runner_files

_PACKAGES = {"torch": "2.16", "executorch": "1.7.0", "torchao": "0.18"}
_LEAST_FREE_KB = 200_000
_DEVICE_PROBES = {
    "64-bit Android": (
        "getprop ro.product.cpu.abi | grep arm64",
        "Qualcomm's libraries need an arm64 device.",
    ),
    "FastRPC library": (
        "ls /vendor/lib64/libcdsprpc.so",
        "Without libcdsprpc.so nothing reaches the NPU. "
        "An app must also name it in <uses-native-library>.",
    ),
    "working folder": (
        f"mkdir -p {HOME} && cd {HOME} && echo exit >probe$$ && chmod 755 probe$$ "
        "&& ./probe$$ && rm probe$$ && pwd",
        f"The shell must write and run files in {HOME}. Remove it if root made it.",
    ),
    "free space": (
        f"set -- $(df -k {HOME} | tail -n 1); echo $4 kB; [ $4 -gt {_LEAST_FREE_KB} ]",
        f"Free some space, for example with `adb shell rm -r {HOME}`.",
    ),
}


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str
    """What was found, or the fault and its remedy."""

    def __str__(self) -> str:
        return f"{'ok  ' if self.ok else 'FAIL'}  {self.check}: {self.detail}"


def _attempt(check: str, probe: Callable[[], object]) -> Finding:
    try:
        return Finding(check, True, str(probe()))
    except HexportError as error:
        return Finding(check, False, str(error))


def _package(name: str, wanted: str) -> str:
    found = next((d.version for d in importlib.metadata.distributions(name=name)), "missing")
    if not found.startswith(wanted):
        raise HexportError(
            f"it is {found}, and hexport needs {wanted}. Run: pip install '{name}=={wanted}.*'"
        )
    return found


def _compiler() -> str:
    source, result = Tensor((4,), name="input_0"), Tensor((4,), name="output_0")
    graph = Graph([source], [result], [Node(Operator("Relu"), [source], [result])])
    request: Any = find_soc(DEFAULT_SOC), {"forward": graph}, False, False, [], []
    size = worker.call(compiler.compile_context, *request).size
    return f"a trial graph compiles, to {size:,} bytes"


def host() -> Iterator[Finding]:
    for name, wanted in _PACKAGES.items():
        yield _attempt(name, functools.partial(_package, name, wanted))
    if not can_load_qnn():
        yield Finding("QNN libraries", True, "none here: this host can only drive a device")
        return
    folder = library.library_folder
    found = _attempt("QNN libraries", lambda: f"{worker.call(compiler.version)} in {folder()}")
    yield found
    if found.ok:
        yield _attempt("compiler", _compiler)
    if found.ok and not is_emulated():
        yield _attempt("NPU", _npu)


def _npu() -> str:
    folder = library.library_folder()
    if not any(Path("/dev").glob("*rpc*")):
        raise QnnError("there is no FastRPC device in /dev. Install the board's FastRPC driver.")
    if str(folder) not in os.environ.get("ADSP_LIBRARY_PATH", ""):
        raise QnnError(
            f"the NPU cannot find its skel. Run: export ADSP_LIBRARY_PATH={bridge.quoted(folder)}"
        )
    return "FastRPC and the skel's path are in place"


def _probe(adb: bridge.Adb, script: str, remedy: str) -> str:
    status, said = adb.shell(script)
    if status:
        raise DeviceError(f"{said}. {remedy}".lstrip(". "))
    return said


def _sdk_version(sdk: Sdk) -> str:
    ours = worker.call(compiler.version) if can_load_qnn() else ""
    if is_newer(ours, sdk.version):
        raise DeviceError(
            f"it is {sdk.version}, too old for files compiled by {ours}. Get a newer SDK, or lower "
            "with this one by setting QNN_SDK_ROOT."
        )
    return sdk.version


def device(
    serial: str | None, sdk: files.PathLike | None, runner: files.PathLike | None, soc: str | None
) -> Iterator[Finding]:
    try:
        adb = bridge.Adb(serial)
    except DeviceError as error:
        yield Finding("device", False, str(error))
        return
    yield Finding("device", True, adb.serial)

    def chip() -> Soc:
        return find_soc(soc) if soc else soc_of(adb)

    yield (known := _attempt("SoC", lambda: f"{chip().name}, HTP V{chip().arch}"))
    for check, (script, remedy) in _DEVICE_PROBES.items():
        yield _attempt(check, functools.partial(_probe, adb, script, remedy))
    yield _attempt("SDK", lambda: _sdk_version(Sdk.find(sdk)))
    if known.ok:
        yield _attempt("stub and skel", lambda: Sdk.find(sdk).libraries(chip().arch)[-1])
    yield _attempt(
        "runner", lambda: (runner_files(runner) if runner else Sdk.find(sdk).net_runner())[0]
    )
