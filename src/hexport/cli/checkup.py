"""`hexport doctor --full`: a short set of files, each run on the device and on the emulator."""

import importlib.metadata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import nn

import hexport
from hexport.backend.analysis.accuracy import worst_sqnr
from hexport.backend.compat.pytorch import pytree
from hexport.backend.compile import process, trials
from hexport.backend.errors import HexportError
from hexport.backend.formats.specs import Options
from hexport.backend.progress import counting
from hexport.backend.socs import Soc
from hexport.lowering.api import Lowered
from hexport.lowering.assembly import assemble
from hexport.lowering.capture import quiet
from hexport.lowering.job import Job
from hexport.lowering.request import Request
from hexport.quantizer.schemes import SCHEMES, is_supported
from hexport.runtime.device import Device, Latency
from hexport.runtime.runners import NeedsRunnerError
from hexport.test_models.faults import FAULTS

_AGREES_DB, _CALLS_WITH_STATE = 30.0, 4
_PACKAGES = "hexport", "torch", "executorch", "onnxruntime-qnn"


class _Remembering(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.last = nn.Linear(32, 32), nn.Buffer(torch.ones(8, 32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last.copy_(self.project(x + self.last)) * 2


def _layers() -> nn.Module:
    convolutions = (nn.Conv2d(64, 64, taps, padding=taps // 2) for taps in (3, 1, 1))
    return nn.Sequential(*(part for conv in convolutions for part in (conv, nn.ReLU())))


@dataclass(frozen=True)
class _Trial:
    name: str
    model: nn.Module
    shapes: Sequence[tuple[int, ...]]
    precision: str
    options: dict[str, Any] = field(default_factory=dict)
    without: Sequence[str] = ()
    """Passes that work round a fault. Left out, they show whether the device has it too."""


@dataclass(frozen=True)
class Result:
    name: str
    precision: str
    verdict: str
    """ok, FAIL or skipped. A fault that was left in gives a note, whatever happens."""
    detail: str = ""
    device_against_emulator_db: float | None = None
    device_against_pytorch_db: float | None = None
    emulator_against_pytorch_db: float | None = None
    latency_ms: Latency | None = None
    estimated_cycles: int | None = None

    def __str__(self) -> str:
        figures = {
            "{:.1f} dB against the emulator": self.device_against_emulator_db,
            "{:.1f} against PyTorch": self.device_against_pytorch_db,
            "{:.2f} ms": self.latency_ms and self.latency_ms.median,
            "{:,} cycles (estimated)": self.estimated_cycles,
        }
        known = [text.format(figure) for text, figure in figures.items() if figure is not None]
        said = ", ".join(filter(None, [*known, self.detail]))
        return f"{self.verdict:<7} {self.name} in {self.precision}: {said}"


def _trials(soc: Soc) -> Iterator[_Trial]:
    usual, image = "fp16" if soc.fp16 else "16a8w", [(1, 64, 32, 32)]
    yield from (_Trial("layers", _layers(), image, scheme) for scheme in SCHEMES)
    yield _Trial("state", _Remembering(), [(8, 32)], usual)
    yield _Trial("shared weights", _layers(), image, usual, {"share_weights": True})
    yield _Trial("shards", _layers(), image, usual, {"max_context_mb": 0.04})
    for name, fault in FAULTS.items():
        yield (trial := _Trial(name, fault.build(), fault.shapes, fault.precision))
        if fault.passes:
            yield replace(trial, name=f"{name}, not worked round", without=fault.passes)


def _lowered(trial: _Trial, soc: Soc, calls: list[Any], **changes: Any) -> Lowered:
    target = Options.create(soc, **trial.options | changes)
    methods = ["forward", "again"][: 1 + target.share_weights]
    data = dict.fromkeys(methods, calls)
    request = Request(trial.precision, data, min_sqnr=None, fallback="portable")
    job = Job(dict.fromkeys(methods, trial.model), dict.fromkeys(methods, calls[0]), request)
    with quiet(), warnings.catch_warnings(action="ignore"):
        job.prepare([target])
        job.compile(target)
        plan = job.plans["forward"]
        for part in plan.partitions if trial.without else ():
            choices = trials.without(plan.choices, *trial.without)
            part.finished = trials.finish(part.encoded, target, choices)
            part.compiled = process.compile_graphs({"forward": part.finished}, target)
        return Lowered(job, assemble(job.plans, False, False, {}))


def _on_emulator(data: bytes, calls: list[Any]) -> list[list[Any]]:
    with hexport.load(data) as model:
        return [model.run_flat("forward", inputs) for inputs in calls]


def _measure(trial: _Trial, device: Device, iterations: int) -> Result:
    count = _CALLS_WITH_STATE if isinstance(trial.model, _Remembering) else 1
    calls = [tuple(map(torch.randn, trial.shapes)) for _ in range(count)]
    lowered = _lowered(trial, device.soc, calls)
    run = device.run(lowered.buffer, calls[0], iterations=iterations, then=calls[1:])
    with torch.no_grad():
        exact = [pytree.tree_leaves(trial.model(*inputs)) for inputs in calls]
    found, cycles = [run.outputs, *run.later], lowered.report.cycles_of("forward")
    result = Result(trial.name, trial.precision, "ok", "", None, worst_sqnr(exact, found))
    result = replace(result, latency_ms=run.latency, estimated_cycles=cycles)
    if trial.options.get("share_weights"):  # The emulator cannot load those.
        lowered = _lowered(trial, device.soc, calls, share_weights=False)
    try:
        emulated = _on_emulator(lowered.buffer, calls)
    except HexportError as error:
        return replace(result, verdict="FAIL", detail=f"the emulator failed: {error}")
    agreement = worst_sqnr(emulated, found)
    return replace(
        result,
        verdict="ok" if agreement >= _AGREES_DB else "FAIL",
        device_against_emulator_db=agreement,
        emulator_against_pytorch_db=worst_sqnr(exact, emulated),
    )


def _obstacle(trial: _Trial, soc: Soc) -> str | None:
    if not is_supported(SCHEMES[trial.precision], soc):
        return f"{soc.name} lacks it"
    try:
        Options.create(soc, **trial.options)
    except HexportError as error:
        return str(error)
    return None


def _result(trial: _Trial, device: Device, iterations: int) -> Result:
    if obstacle := _obstacle(trial, device.soc):
        return Result(trial.name, trial.precision, "skipped", obstacle)
    try:
        result = _measure(trial, device, iterations)
    except NeedsRunnerError:
        return Result(trial.name, trial.precision, "skipped", "it needs --runner")
    except HexportError as error:
        result = Result(trial.name, trial.precision, "FAIL", str(error))
    return replace(result, verdict="note") if trial.without else result


def results(device: Device, iterations: int = 10) -> list[Result]:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        chosen = counting(list(_trials(device.soc)), "Trying on the device", "file")
        return [_result(trial, device, iterations) for trial in chosen]


def versions(device: Device) -> dict[str, Any]:
    found = {n: d.version for n in _PACKAGES for d in importlib.metadata.distributions(name=n)}
    return found | {"compiler": process.version(), "soc": asdict(device.soc)} | device.describe()
