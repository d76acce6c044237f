"""`hexport run`."""

import io
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from hexport.backend.compat.pytorch import pytree
from hexport.backend.formats import blob, files
from hexport.backend.host import is_emulated
from hexport.backend.ir.conversion import as_real
from hexport.backend.progress import stage
from hexport.cli import datafiles
from hexport.cli.outcome import Outcome
from hexport.cli.saved import Saved, device_of
from hexport.runtime import bundle, pte, tensors
from hexport.runtime.device import Device
from hexport.runtime.loading import load

_LEAST_AGREEMENT_DB, _CALLS_WITH_STATE = 20.0, 4


def _noise(spec: Any) -> Any:
    if not isinstance(spec, pte.TensorSpec):
        return spec
    dtype, generator = getattr(torch, spec.dtype), torch.Generator().manual_seed(0)
    noise = torch.randn(spec.shape, generator=generator)
    return (noise if dtype.is_floating_point else torch.ones(spec.shape)).to(dtype)


def _inputs(arguments: Namespace, saved: Saved) -> tuple[list[Any], str]:
    """And what to call them, unless they are tensors that the user named."""
    if not arguments.input:
        return [_noise(each) for each in saved.ends], "noise"
    if arguments.input[1:]:
        return saved.flat(datafiles.example(arguments.input, saved.wanted)), ""
    data = saved.read(arguments.input[0])
    first = data.first_whole()
    return saved.flat(first.inputs), first.name if data.processor else ""


def _run_here(data: blob.Bytes, method: str, calls: list[list[Any]]) -> tuple[list[Any], str]:
    with stage("Running"), load(data) as model:
        return [model.run_flat(method, inputs) for inputs in calls], model.place


def _on_state(methods: Mapping[str, pte.MethodSpec], method: str, calls: int) -> list[str]:
    in_a_row = f"The method has state, so {calls} calls in a row were compared."
    alone = "A runner loads one method, so what the methods leave for each other was not tried."
    sharing = [name for name, spec in methods.items() if spec.shares_state]
    return [in_a_row] * (calls > 1) + [alone] * (method in sharing and len(sharing) > 1)


def _save(path: str, outputs: list[Any]) -> None:
    buffer = io.BytesIO()
    arrays = [
        np.asarray(x.float() if getattr(x, "dtype", 0) == torch.bfloat16 else x) for x in outputs
    ]
    np.savez(buffer, **{f"output_{index}": array for index, array in enumerate(arrays)})  # type: ignore[arg-type]
    files.write(path, buffer.getbuffer())


def _replay(data: blob.Bytes, device: Device | None) -> Outcome:
    scores = bundle.Bundle.load(data).replay(device)
    text = "\n".join(f"case {n}: {db:.1f} dB" for n, db in enumerate(scores))
    return Outcome(text, {"sqnr": scores})


def run(arguments: Namespace) -> Outcome:
    data, device = files.read(arguments.file), device_of(arguments)
    if files.is_zip(data):
        return _replay(data, device)
    saved = Saved(data, arguments)
    methods, method, (inputs, name) = saved.methods, saved.method, _inputs(arguments, saved)
    expected = arguments.expected and pytree.tree_leaves(datafiles.example(arguments.expected))
    expected = expected and [expected]
    against, latency, remarks = "the expected outputs", None, []
    if device:
        emulates = expected is None and is_emulated()
        calls = [inputs] * (_CALLS_WITH_STATE if emulates and methods[method].has_state else 1)
        timing = arguments.iterations, arguments.timeout
        result = device.run(data, inputs, method, *timing, then=calls[1:])
        answers, latency = [result.outputs, *result.later], result.latency
        where, remarks = (
            f"{device.serial} ({device.soc.name})",
            _on_state(methods, method, len(calls)),
        )
        if emulates:
            expected, against = _run_here(data, method, calls)
            expected = [as_real(each, saved.encodings[1]) for each in expected]
    else:
        answers, where = _run_here(data, method, [inputs])
    outputs = answers[0]
    if arguments.output:
        _save(arguments.output, outputs)
    given = map(torch.as_tensor, outputs)
    described = [{"dtype": tensors.type_name(x), "shape": list(x.shape)} for x in given]
    lines = [f"Ran {method} on {where}{name and f', on {name}'}"]
    lines += [f"output {n}: {each['dtype']}{each['shape']}" for n, each in enumerate(described)]
    is_prepared = arguments.input and name
    lines += saved.processor.meaning(as_real(outputs, saved.encodings[1])[0]) if is_prepared else []
    sqnr, least = None, vars(arguments).get("min_sqnr", _LEAST_AGREEMENT_DB)
    if expected is not None:
        cases = (bundle.Case(method, inputs, each) for each in expected)
        sqnr = min(bundle.score(data, *pair) for pair in zip(cases, answers, strict=True))
        lines.append(f"{sqnr:.1f} dB against {against}")
    if latency:
        times = "warm-up {warm_up:.2f} ms, median {median:.2f} ms, p90 {p90:.2f} ms"
        lines.append(times.format(**asdict(latency)))
    summary: dict[str, Any] = {"method": method, "on": where, "outputs": described, "sqnr": sqnr}
    summary["latency_ms"] = latency and asdict(latency)
    return Outcome(
        "\n".join(lines + remarks), summary, sqnr is None or least is None or sqnr >= least
    )
