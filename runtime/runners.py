"""The two programs that can run a model on a device: what each is told, and what it leaves."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch

from hexport.backend.errors import DeviceError
from hexport.backend.formats import blob
from hexport.runtime import contexts, pte
from hexport.runtime.adb import quoted

INPUT_LIST, OUTPUTS = "input_list.txt", "outputs"
_CAST = ("dim_order_ops::_to_dim_order_copy", "out")


@dataclass(frozen=True)
class Task:
    """One method of a file, and how often to run it."""

    data: blob.Bytes
    methods: dict[str, pte.MethodSpec]
    method: str
    inputs: Sequence[torch.Tensor]
    runs: int

    @property
    def spec(self) -> pte.MethodSpec:
        return self.methods[self.method]


class ExecutorRunner:
    """ExecuTorch's qnn_executor_runner, which runs any .pte."""

    def __init__(self, task: Task, tools: list[Path]) -> None:
        self.task, self.tools = task, tools
        self.model = "model.pte", task.data
        self.inputs = {f"input_{index}.raw": x for index, x in enumerate(task.inputs)}
        self.line = " ".join(self.inputs)
        self.outputs = [[f"{OUTPUTS}/output_0_{n}.raw"] for n in range(len(task.spec.outputs))]
        """For each output of the first run, the names that it may have."""

    def command(self, tools: Sequence[PurePosixPath], model: PurePosixPath) -> str:
        index = list(self.task.methods).index(self.task.method)
        return quoted(
            tools[0], "--model_path", model, "--input_list_path", INPUT_LIST,
            "--output_folder_path", OUTPUTS, "--method_index", index,
            "--iteration", 1, "--warm_up", 0,
        )  # fmt: skip

    @staticmethod
    def milliseconds(said: str) -> list[float]:
        return list(map(float, re.findall(r"(?<!Total )\b1 inference took ([\d.]+) ms", said)))


class NetRunner:
    """Qualcomm's qnn-net-run, which runs one bare context and needs nothing built."""

    def __init__(self, task: Task, tools: list[Path]) -> None:
        spec, self.task, self.tools = task.spec, task, tools
        given = dict(zip(spec.inputs, task.inputs, strict=True))
        *casts, last = spec.instructions or [None]  # type: ignore[list-item]
        for step in casts:  # An input's cast can be done here.
            assert step
            is_cast = step.step == pte.Step.KERNEL and spec.operators[step.subject] == _CAST
            if is_cast and step.arguments[0] in given:
                source, *_, result = step.arguments
                given[result] = given[source].to(getattr(torch, spec.values[result].dtype))
        calls = list(contexts.qnn_calls(task.method, spec))
        is_whole = len(calls) == 1 and last and last.step == pte.Step.DELEGATE
        is_whole = is_whole and len(given) == len(spec.inputs) + len(casts)
        if not (
            is_whole
            and len(calls[0].info.graphs) == 1
            and calls[0].inputs.keys() <= given.keys()
            and calls[0].outputs.keys() >= set(spec.outputs)
        ):
            raise DeviceError(
                "qnn-net-run can run only a model that is wholly one delegate. "
                "Build ExecuTorch's qnn_executor_runner, and give its path with --runner."
            )
        (call,) = calls
        self.model = "context.bin", blob.unwrap(call.delegate.data)
        self.inputs = {f"input_{n}.raw": given[value] for n, value in enumerate(call.inputs)}
        named = zip(call.inputs.values(), self.inputs, strict=True)
        self.line = " ".join(f"{tensor.name}:={file}" for tensor, file in named)
        stems = (f"{OUTPUTS}/Result_0/{call.outputs[value].name}" for value in spec.outputs)
        self.outputs = [[f"{stem}_native.raw", f"{stem}.raw"] for stem in stems]

    def command(self, tools: Sequence[PurePosixPath], model: PurePosixPath) -> str:
        run = quoted(
            tools[0], "--backend", "libQnnHtp.so", "--retrieve_context", model,
            "--input_list", INPUT_LIST, "--output_dir", OUTPUTS, "--profiling_level", "basic",
            "--use_native_input_files", "--use_native_output_files",
        )  # fmt: skip
        if len(tools) == 1:
            return run
        log = f"{OUTPUTS}/qnn-profiling-data_0.log"
        view = quoted(tools[1], "--input_log", log, "--output", "profile.csv")
        return f"{run} && {{ {view} >/dev/null; cat profile.csv; true; }}"

    @staticmethod
    def milliseconds(said: str) -> list[float]:
        table = csv.reader(said.replace("\0", "").splitlines())
        rows = ([cell.strip() for cell in row] for row in table)
        timed = (row for row in rows if row[1:2] + row[3:6] == ["EXECUTE", "US", "NETRUN", "ROOT"])
        return [int(row[2]) / 1000 for row in timed if row[2].isdigit()]
