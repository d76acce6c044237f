"""The two programs that can run a model on a device: what each is told, and what it leaves."""

import csv
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import torch

from hexport.backend.errors import DeviceError, QnnError
from hexport.backend.formats import blob
from hexport.backend.formats.specs import Options
from hexport.backend.qnn.power import rpc_settings
from hexport.runtime import contexts, pte, tensors
from hexport.runtime.adb import quoted
from hexport.runtime.sdk import EXTENSIONS

OUTPUTS = "outputs"
_INPUT_LIST, _CONFIG, _HTP_CONFIG = "input_list.txt", "config.json", "htp.json"
_CAST = ("dim_order_ops::_to_dim_order_copy", "out")
_OWN_BUILD = "Build ExecuTorch's qnn_executor_runner, and give its path with --runner."


class NeedsRunnerError(DeviceError):
    """qnn-net-run cannot run the file, and ExecuTorch's own runner can."""


@dataclass(frozen=True)
class Task:
    """Calls of one method, which one process makes in order."""

    data: blob.Bytes
    methods: dict[str, pte.MethodSpec]
    method: str
    calls: Sequence[Sequence[torch.Tensor]]
    repeats: int = 0
    """How often the last call is made again, only to be timed."""

    @property
    def spec(self) -> pte.MethodSpec:
        return self.methods[self.method]

    @property
    def options(self) -> list[Options]:
        own = (each for each in self.spec.delegates if each.backend == contexts.QNN)
        return [Options.from_specs(delegate.specs) for delegate in own]

    def staged(self, inputs: Sequence[Sequence[tuple[str, bytes]]]) -> dict[str, bytes]:
        """The files of each call's inputs, and their list, where each name follows its label."""
        files, lines = dict[str, bytes](), []
        for call, given in enumerate(inputs):
            named = {f"input_{call}_{position}.raw": pair for position, pair in enumerate(given)}
            files |= {name: raw for name, (_, raw) in named.items()}
            lines.append(" ".join(label + name for name, (label, _) in named.items()) + "\n")
        return files | {_INPUT_LIST: "".join(lines + lines[-1:] * self.repeats).encode()}


class Runner(Protocol):
    tools: list[Path]
    model: tuple[str, blob.Bytes]
    files: dict[str, bytes]
    """For the folder in which it runs."""

    def command(self, tools: Sequence[PurePosixPath], model: PurePosixPath) -> list[Any]: ...

    def timing_script(self, tools: Sequence[PurePosixPath]) -> str | None:
        """What prints the timings, if the command itself does not."""

    def milliseconds(self, said: str) -> list[float]: ...

    def output_names(self, call: int, position: int) -> list[str]:
        """Those that the output may have, under `OUTPUTS`."""


class ExecutorRunner:
    """ExecuTorch's qnn_executor_runner, which runs any .pte whose back ends it has linked."""

    def __init__(self, task: Task, tools: list[Path]) -> None:
        self.task, self.tools, self.model = task, tools, ("model.pte", task.data)
        if not task.spec.inputs:
            raise DeviceError("qnn_executor_runner writes no outputs for a method with no inputs.")
        linked = b"".join(tool.read_bytes() for tool in tools)
        for backend in sorted({each.backend for each in task.spec.delegates} - {contexts.QNN}):
            if backend.encode() not in linked:  # A back end registers itself under that name.
                raise DeviceError(
                    f"The file needs {backend}, and {tools[0].name} was built without it. Lower "
                    'with fallback="portable" (--fallback portable), or link it into the runner.'
                )
        orders = [task.spec.values[index].dim_order for index in task.spec.inputs]
        stored = (zip(call, orders, strict=True) for call in task.calls)
        raws = ([tensors.to_bytes(x.permute(order)) for x, order in call] for call in stored)
        self.files = task.staged([[("", raw) for raw in call] for call in raws])

    def command(self, tools: Sequence[PurePosixPath], model: PurePosixPath) -> list[Any]:
        """Its own iterations would advance a model's state unseen, so each call is a line."""
        shares = ["--shared_buffer"] * any(each.shared_buffer for each in self.task.options)
        return [
            tools[0], "--model_path", model, "--input_list_path", _INPUT_LIST,
            "--output_folder_path", OUTPUTS, "--iteration", 1, "--warm_up", 0,
            "--method_index", list(self.task.methods).index(self.task.method), *shares,
        ]  # fmt: skip

    def timing_script(self, tools: Sequence[PurePosixPath]) -> None:
        return None

    def milliseconds(self, said: str) -> list[float]:
        return list(map(float, re.findall(r"(?<!Total )\b1 inference took ([\d.]+) ms", said)))

    def output_names(self, call: int, position: int) -> list[str]:
        return [f"output_{call}_{position}.raw"]


def _whole_delegate(task: Task) -> tuple[contexts.QnnCall, dict[int, int]]:
    """The method's one call, and the input behind each value that it takes."""
    spec = task.spec
    try:
        calls = list(contexts.qnn_calls(task.method, spec))
    except QnnError:
        raise NeedsRunnerError(
            "The file is from hexport 0.1.0 or another tool, and so does not describe its context. "
            f"Lower it again, or run this on Linux. Or: {_OWN_BUILD}"
        ) from None
    sources = {value: position for position, value in enumerate(spec.inputs)}
    for step, subject, arguments in spec.instructions[:-1]:  # An input's cast can be done here.
        if step == pte.Step.KERNEL and spec.operators[subject] == _CAST and arguments[0] in sources:
            sources[arguments[-1]] = sources[arguments[0]]
    only_casts = len(sources) == len(spec.inputs) + len(spec.instructions) - 1
    for call in calls if only_casts and len(calls) == 1 else ():
        has_no_state = len(call.inputs) == len(call.info.graphs[task.method].inputs)
        is_fed = call.inputs.keys() <= sources.keys() and call.outputs.keys() >= set(spec.outputs)
        if is_fed and has_no_state and spec.instructions[-1].step == pte.Step.DELEGATE:
            return call, sources
    raise NeedsRunnerError(
        f"qnn-net-run can run only a model that is wholly one delegate. {_OWN_BUILD}"
    )


def _configuration(options: Options) -> dict[str, bytes]:
    """It knows nothing of a compile spec, and would time the NPU in a mode of its own."""
    mode = options.performance_mode
    core = {"core_id": 0, "perf_profile": mode} | rpc_settings(mode, options.soc.arch)
    extensions = {"shared_library_path": EXTENSIONS, "config_file_path": _HTP_CONFIG}
    contents = {
        _CONFIG: {"backend_extensions": extensions},
        _HTP_CONFIG: {"devices": [{"pd_session": options.protection_domain, "cores": [core]}]},
    }
    return {name: json.dumps(content).encode() for name, content in contents.items()}


class NetRunner:
    """Qualcomm's qnn-net-run, which runs one bare context and needs nothing built."""

    def __init__(self, task: Task, tools: list[Path]) -> None:
        self.task, self.tools, (self._call, sources) = task, tools, _whole_delegate(task)
        self.model: tuple[str, blob.Bytes] = "context.bin", blob.unwrap(self._call.delegate.data)

        def entry(call: Sequence[torch.Tensor], value: int) -> tuple[str, bytes]:
            spec, x = task.spec.values[value], call[sources[value]]
            raw = tensors.to_bytes(x.to(getattr(torch, spec.dtype)).permute(spec.dim_order))
            return f"{self._call.inputs[value].name}:=", raw

        inputs = [[entry(call, value) for value in self._call.inputs] for call in task.calls]
        self.files = task.staged(inputs) | _configuration(self._call.options)

    def command(self, tools: Sequence[PurePosixPath], model: PurePosixPath) -> list[Any]:
        lists = (_INPUT_LIST if name == self.task.method else "__" for name in self._graphs)
        return [
            tools[0], "--backend", "libQnnHtp.so", "--retrieve_context", model,
            "--input_list", ",".join(lists), "--output_dir", OUTPUTS, "--config_file", _CONFIG,
            "--profiling_level", "basic", "--use_native_input_files", "--use_native_output_files",
        ]  # fmt: skip

    @property
    def _graphs(self) -> list[str]:
        return list(self._call.info.graphs)

    def timing_script(self, tools: Sequence[PurePosixPath]) -> str | None:
        log = f"{OUTPUTS}/qnn-profiling-data_0.log"
        views = (quoted(tool, "--input_log", log, "--output", "profile.csv") for tool in tools[2:])
        return next((f"{view} >/dev/null; cat profile.csv" for view in views), None)

    def milliseconds(self, said: str) -> list[float]:
        table = csv.reader(said.replace("\0", "").splitlines())
        rows = ([cell.strip() for cell in row] for row in table)
        timed = (row for row in rows if row[1:2] + row[3:6] == ["EXECUTE", "US", "NETRUN", "ROOT"])
        return [int(row[2]) / 1000 for row in timed if row[2].isdigit()]

    def output_names(self, call: int, position: int) -> list[str]:
        name = self._call.outputs[self.task.spec.outputs[position]].name
        folder = f"{self.task.method}/" * (len(self._graphs) > 1) + f"Result_{call}"
        stems = dict.fromkeys([name, re.sub(r"\W|^(?=\d)", "_", name)])  # Releases differ in this.
        return [f"{folder}/{stem}{ending}.raw" for stem in stems for ending in ("_native", "")]
