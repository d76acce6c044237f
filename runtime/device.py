"""Runs a .pte on an Android device, over adb."""

import contextlib
import hashlib
import math
import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from hexport.backend.errors import DeviceError, InvalidInputError
from hexport.backend.formats import blob, files
from hexport.backend.socs import Soc, find_soc
from hexport.runtime import buckets, pte, pte_edits, runners, tensors
from hexport.runtime.adb import HOME, Adb, explained, quoted, soc_of
from hexport.runtime.executor import check_inputs
from hexport.runtime.fit import require_fit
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
    def of(cls, times: Sequence[float]) -> Latency | None:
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
    later: list[list[torch.Tensor]] = field(default_factory=list)
    """The outputs of the calls after the first."""


def _in_turn(*commands: Sequence[object]) -> str:
    return " && ".join(quoted(*words) for words in commands)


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

    def describe(self) -> dict[str, str]:
        """Its make and its software, and nothing that tells one such device from another."""
        names = "ro.product.model", "ro.soc.model", "ro.build.version.release", "ro.build.id"
        found = {name: self._adb.shell(quoted("getprop", name))[1] for name in names}
        runner = self._runner[0].name if self._runner else "qnn-net-run"
        return found | {"sdk": self._sdk.version, "runner": runner}

    def _runner_for(self, task: runners.Task) -> runners.Runner:
        for inputs in task.calls:
            check_inputs(task.spec, inputs)
        require_fit(task.spec, self.soc, self._sdk.version)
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
            self._adb.check(_in_turn(*steps), f"installing {place.name}")
        return places, [paths[index].name for index in missing]

    def _execute(
        self,
        command: list[Any],
        libraries: Sequence[PurePosixPath],
        work: PurePosixPath,
        timeout: float,
    ) -> str:
        folders = list(dict.fromkeys(str(library.parent) for library in libraries))
        skels = ";".join([*folders, *_VENDOR_SKELS])
        paths = f"LD_LIBRARY_PATH={':'.join(folders)}", f"ADSP_LIBRARY_PATH={skels}"
        # Older Android's `timeout` signals only its own child, and `env` becomes the runner.
        limited = "timeout", "-s", "KILL", f"{timeout:.0f}", "env", *paths, *command
        script = _in_turn(("cd", work), ("mkdir", runners.OUTPUTS), limited)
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
        stored = tensors.from_bytes(data, spec.dtype, [math.prod(spec.shape)])
        return tensors.in_dim_order(stored, spec.shape, spec.dim_order)

    def run(
        self,
        source: files.PathLike | blob.Bytes,
        inputs: Sequence[Any],
        method: str = "forward",
        iterations: int = 10,
        timeout: float = 120,
        then: Sequence[Sequence[Any]] = (),
    ) -> DeviceRun:
        """One process calls the method on `inputs`, from fresh state, and `then` on each of those.

        It repeats the last call `iterations` times, only to time it.
        """
        data = files.read(source)
        methods = pte.read(data)
        if method not in methods:
            raise InvalidInputError(f"There is no method {method!r}. The file has {list(methods)}.")
        calls = [[tensors.as_tensor(x) for x in given] for given in (inputs, *then)]
        table, shapes = buckets.read(methods).get(method), buckets.ends_of(methods)
        picked = [table.pick(shapes, given) if table else (method, given) for given in calls]
        if len(names := {name for name, _ in picked}) > 1:
            raise DeviceError(
                f"These calls need the buckets {', '.join(sorted(names))}, and a runner loads only "
                "one method in a process."
            )
        alone, fitted = pte_edits.for_one_method(data, methods), [given for _, given in picked]
        task = runners.Task(alone, methods, names.pop(), fitted, max(iterations, 0))
        result = self._run(task, self._runner_for(task), max(timeout, 1))
        if not table:
            return result
        ends = zip(calls, [result.outputs, *result.later], strict=True)
        first, *later = (table.cropped(shapes, *each) for each in ends)
        return replace(result, outputs=first, later=later)

    def _run(self, task: runners.Task, runner: runners.Runner, timeout: float) -> DeviceRun:
        # A folder of its own, so that no other run's outputs can be taken for this one's.
        work, libraries = HOME / "runs" / secrets.token_hex(8), self._sdk.libraries(self.soc.arch)
        with tempfile.TemporaryDirectory(prefix="hexport-") as folder:
            local = Path(folder)
            (model := local / runner.model[0]).write_bytes(runner.model[1])
            (staged := local / work.name).mkdir()
            for name, content in runner.files.items():
                (staged / name).write_bytes(content)

            def outputs_of(call: int) -> list[torch.Tensor]:
                specs = enumerate(task.spec.values[index] for index in task.spec.outputs)
                where = work / runners.OUTPUTS, local, said
                return [self._collect(runner.output_names(call, n), s, *where) for n, s in specs]

            try:
                self._adb.check(quoted("mkdir", "-p", work.parent), "making a folder")
                self._adb.push(staged, work.parent)
                needed = [model, *runner.tools, *libraries]
                (remote, *installed), pushed = self._install(needed, work)
                tools = installed[: len(runner.tools)]
                said = self._execute(runner.command(tools, remote), installed, work, timeout)
                first, *later = map(outputs_of, range(len(task.calls)))
                if script := runner.timing_script(tools):
                    _, said = self._adb.shell(f"{quoted('cd', work)} && {script}")
            finally:
                with contextlib.suppress(DeviceError):
                    self._adb.shell(quoted("rm", "-rf", work), timeout=5)
        return DeviceRun(first, Latency.of(runner.milliseconds(said)), pushed, later)
