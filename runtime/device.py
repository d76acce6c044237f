"""Runs a .pte on an Android device, over adb."""

import contextlib
import hashlib
import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from hexport.backend.errors import DeviceError, InvalidInputError
from hexport.backend.formats import blob, files
from hexport.backend.qnn.library import is_newer
from hexport.backend.socs import Soc, find_soc
from hexport.runtime import buckets, contexts, pte, pte_edits, runners, tensors
from hexport.runtime.adb import HOME, Adb, explained, quoted, soc_of
from hexport.runtime.executor import check_inputs
from hexport.runtime.sdk import Sdk, runner_files

_VENDOR_SKELS = ("/vendor/lib/rfsa/adsp", "/vendor/dsp/cdsp", "/system/lib/rfsa/adsp", "/dsp")
_TIMED_OUT = (124, 137)


@dataclass(frozen=True)
class Latency:
    """In milliseconds, as the runner on the device measured it."""

    warm_up: float
    median: float
    p90: float

    @classmethod
    def of(cls, times: Sequence[float]) -> "Latency | None":
        if not times:
            return None
        median, p90 = np.percentile(times[1:] or times, [50, 90]).tolist()
        return cls(times[0], median, p90)


@dataclass(frozen=True)
class DeviceRun:
    outputs: list[torch.Tensor]
    latency: Latency | None
    pushed: list[str]
    """The files that the device did not already have."""


class Device:
    def __init__(
        self,
        serial: str | None = None,
        sdk: files.PathLike | None = None,
        runner: files.PathLike | None = None,
        soc: str | Soc | None = None,
    ) -> None:
        """`runner` is ExecuTorch's qnn_executor_runner. The default is the SDK's qnn-net-run."""
        self._adb = Adb(serial)
        self.serial = self._adb.serial
        self.soc = find_soc(soc) if soc else soc_of(self._adb)
        self._sdk, self._runner = Sdk.find(sdk), runner and runner_files(runner)

    def _require_fit(self, task: runners.Task) -> None:
        check_inputs(task.spec, task.inputs)
        ends = [task.spec.values[index] for index in (*task.spec.inputs, *task.spec.outputs)]
        if not all(isinstance(end, pte.TensorSpec) and not end.dynamic for end in ends):
            raise DeviceError("The runners take and give only tensors of fixed shape.")
        for call in contexts.qnn_calls(task.method, task.spec):
            if call.info.arch != self.soc.arch:
                raise DeviceError(
                    f"The file was built for HTP V{call.info.arch}, and {self.serial} has "
                    f"V{self.soc.arch}. Lower it again with soc={self.soc.name}."
                )
            if is_newer(call.info.qnn_version, self._sdk.version):
                raise DeviceError(
                    f"The file was compiled by QNN {call.info.qnn_version}, and the SDK is the "
                    f"older {self._sdk.version}. Use a newer SDK, or lower with this one."
                )

    def _choose_runner(self, task: runners.Task) -> runners.ExecutorRunner | runners.NetRunner:
        if self._runner:
            return runners.ExecutorRunner(task, self._runner)
        return runners.NetRunner(task, self._sdk.net_runner())

    def _install(
        self, paths: Sequence[Path], work: PurePosixPath
    ) -> tuple[list[PurePosixPath], list[str]]:
        """Files are kept by content and arrive by renaming, so runs can share them safely."""
        places = []
        for path in paths:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                places.append(HOME / "files" / digest[:24] / path.name)
        probes = (f"[ -f {quoted(place)} ] || echo {index}" for index, place in enumerate(places))
        missing = list(
            map(int, self._adb.check("; ".join(probes), "looking for our files").split())
        )
        for index in missing:
            arrival, place = work / "arriving", places[index]
            self._adb.push(paths[index], arrival)
            steps = [("chmod", 755, arrival), ("mkdir", "-p", place.parent), ("mv", arrival, place)]
            script = " && ".join(quoted(*step) for step in steps)
            self._adb.check(script, f"installing {place.name}")
        return places, [paths[index].name for index in missing]

    def _execute(
        self, command: str, libraries: Sequence[PurePosixPath], work: PurePosixPath, timeout: float
    ) -> str:
        folders = list(dict.fromkeys(str(library.parent) for library in libraries))
        skels = ";".join([*folders, *_VENDOR_SKELS])
        library_path = quoted("export", "LD_LIBRARY_PATH=" + ":".join(folders))
        limited = quoted("timeout", "-s", "KILL", f"{timeout:.0f}", "sh", "-c")
        steps = [
            quoted("cd", work),
            quoted("mkdir", runners.OUTPUTS),
            quoted("export", f"ADSP_LIBRARY_PATH={skels}"),
            f"{limited} {quoted(f'{library_path}; {command}')}",
        ]
        script = " && ".join(steps)
        status, said = self._adb.shell(script, timeout + 10, "running the model")
        if status in _TIMED_OUT:
            raise DeviceError(f"The runner did not finish in {timeout:g} s, and was stopped.")
        if status:
            failure = f"The runner failed with status {status}:\n{said[-1500:]}"
            raise DeviceError(explained(f"{failure}\nTry `hexport doctor`."))
        return said

    def _collect(
        self, names: list[str], spec: pte.TensorSpec, work: PurePosixPath, local: Path, said: str
    ) -> torch.Tensor:
        probes = (f"[ ! -f {quoted(work / name)} ] || echo {n}" for n, name in enumerate(names))
        found = self._adb.check("; ".join(probes), "looking for the outputs").split()
        if not found:
            failure = f"The runner exited 0, but wrote no {names[0]}. It said:\n{said[-1500:]}"
            raise DeviceError(explained(failure))
        self._adb.pull(work / names[int(found[0])], local / "output", spec.nbytes)
        data = (local / "output").read_bytes()
        if len(data) != spec.nbytes:
            raise DeviceError(
                f"{names[0]} has {len(data)} bytes, not {spec.nbytes}. Is the device's disk full?"
            )
        return tensors.from_bytes(data, spec.dtype, spec.shape)

    def run(
        self,
        source: files.PathLike | blob.Bytes,
        inputs: Sequence[Any],
        method: str = "forward",
        iterations: int = 10,
        timeout: float = 120,
    ) -> DeviceRun:
        """Runs once to warm up, then `iterations` times. The outputs are the first run's."""
        data = files.read(source)
        methods, given = pte.read(data), [tensors.as_tensor(x) for x in inputs]
        if method not in methods:
            raise InvalidInputError(f"There is no method {method!r}. The file has {list(methods)}.")
        table, runs = buckets.read(methods).get(method), list[DeviceRun]()

        def call(name: str, fitted: list[Any]) -> list[Any]:
            alone = pte_edits.for_one_method(data, methods)
            task = runners.Task(alone, methods, name, fitted, 1 + max(iterations, 0))
            self._require_fit(task)
            runs.append(self._run(task, self._choose_runner(task), max(timeout, 1)))
            return runs[0].outputs

        outputs = table.run(methods, given, call) if table else call(method, given)
        return replace(runs[0], outputs=outputs)

    def _run(
        self, task: runners.Task, runner: runners.ExecutorRunner | runners.NetRunner, timeout: float
    ) -> DeviceRun:
        # A folder of its own, so that no other run's outputs can be taken for this one's.
        work, libraries = HOME / "runs" / secrets.token_hex(8), self._sdk.libraries(self.soc.arch)
        with tempfile.TemporaryDirectory(prefix="hexport-") as folder:
            local = Path(folder)
            (model := local / runner.model[0]).write_bytes(runner.model[1])
            (staged := local / work.name).mkdir()
            for name, tensor in runner.inputs.items():
                (staged / name).write_bytes(tensors.to_bytes(tensor))
            (staged / runners.INPUT_LIST).write_text(f"{runner.line}\n" * task.runs)
            try:
                self._adb.check(quoted("mkdir", "-p", work.parent), "making a folder")
                self._adb.push(staged, work.parent)
                needed = [model, *runner.tools, *libraries]
                (remote, *installed), pushed = self._install(needed, work)
                command = runner.command(installed[: len(runner.tools)], remote)
                said = self._execute(command, installed, work, timeout)
                specs = (task.spec.values[index] for index in task.spec.outputs)
                wanted = zip(runner.outputs, specs, strict=True)
                outputs = [self._collect(*each, work, local, said) for each in wanted]
            finally:
                with contextlib.suppress(DeviceError):
                    self._adb.shell(quoted("rm", "-rf", work), timeout=5)
        return DeviceRun(outputs, Latency.of(runner.milliseconds(said)), pushed)
