"""`hexport lower` and `hexport compare`."""

import inspect
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch.export import ExportedProgram

import hexport
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import files
from hexport.backend.progress import stage
from hexport.backend.socs import find_soc
from hexport.cli import datafiles, model_sources
from hexport.cli.outcome import Outcome
from hexport.lowering.capture import Inputs
from hexport.runtime.tensors import type_name


def _wanted(model: Any, given: Any) -> list[datafiles.Wanted]:
    if isinstance(model, ExportedProgram):
        names = list(map(str, model.graph_signature.user_inputs))
        given = (
            given if given is not None else model.example_inputs and Inputs(*model.example_inputs)
        )
    else:
        names = list(
            given if isinstance(given, Mapping) else inspect.signature(model.forward).parameters
        )
    flat = [] if given is None else Inputs.of(given).flat
    names = names if len(names) >= len(flat) else [""] * len(flat)
    return [
        datafiles.Wanted(name, type_name(x), x.shape)
        for name, x in zip(names, flat, strict=False)
        if isinstance(x, torch.Tensor)
    ]


class _Rereadable:
    def __init__(self, path: str, wanted: list[datafiles.Wanted]) -> None:
        self.path, self.wanted = path, wanted

    def __iter__(self) -> Iterator[Any]:
        return datafiles.samples(self.path, self.wanted)


def _request(arguments: Namespace) -> tuple[model_sources.Source, dict[str, Any]]:
    soc = find_soc(arguments.soc)
    with stage("Loading the model"):
        source = model_sources.find(arguments.model, bool(arguments.input))
    inputs = source.inputs
    if arguments.input:
        inputs = datafiles.example(arguments.input, _wanted(source.model, inputs))
    if inputs is None and not isinstance(source.model, ExportedProgram):
        raise InvalidInputError("Give --input, or have the factory return (model, inputs).")
    wanted = _wanted(source.model, inputs)
    if isinstance(inputs, Mapping) and not inputs.keys() <= _parameters(source.model):
        inputs = tuple(
            inputs.values()
        )  # Names in a file that are not the model's give only an order.
    settings = {
        name: getattr(arguments, name)
        for name in "precision thorough keep_on_cpu rewrites skip_passes print_passes".split()
    }
    settings["input_ranges"] = {
        int(name) if name.isdecimal() else name: limits for name, limits in arguments.input_range
    }
    calibration = (
        _Rereadable(arguments.calibration, wanted) if arguments.calibration else source.calibration
    )
    return source, settings | {"example_inputs": inputs, "soc": soc, "calibration": calibration}


def _parameters(model: Any) -> set[str]:
    return (
        set()
        if isinstance(model, ExportedProgram)
        else set(inspect.signature(model.forward).parameters)
    )


def _write_page(path: str, lowered: hexport.Lowered, comparison: hexport.Comparison | None) -> None:
    files.write(path, lowered.report.html(comparison).encode(errors="replace"))


def lower(arguments: Namespace) -> Outcome:
    for path in filter(
        None, (arguments.output, arguments.html, arguments.bundle, arguments.save_recipe)
    ):
        files.require_folder_of(path)
    source, settings = _request(arguments)
    own = ("strict", "tune", "integer_io", "cpu_copy", "min_sqnr")
    lowered = hexport.lower(
        source.model, **settings, **{n: v for n, v in vars(arguments).items() if n in own}
    )
    if arguments.verify and lowered.report.measured_sqnr is None:
        with stage("Checking on the emulator"):
            lowered.verify()
    output = arguments.output or f"{source.name}.pte"
    lowered.save(output)
    if arguments.bundle:
        lowered.bundle().save(arguments.bundle)
    if arguments.save_recipe:
        lowered.recipe.save(arguments.save_recipe)
    if arguments.html:
        settings["precision"] = lowered.recipe
        _write_page(
            arguments.html,
            lowered,
            hexport.compare(source.model, **settings) if arguments.verify else None,
        )
    return Outcome(
        f"{lowered.report}\nWrote {output}", lowered.report.to_dict() | {"output": output}
    )


def compare(arguments: Namespace) -> Outcome:
    source, settings = _request(arguments)
    comparison = hexport.compare(source.model, threshold=arguments.threshold, **settings)
    if arguments.html:
        floor: dict[str, Any] = {} if arguments.precision == "auto" else {"min_sqnr": None}
        _write_page(arguments.html, hexport.lower(source.model, **settings, **floor), comparison)
    wrong = comparison.first_wrong
    return Outcome(
        str(comparison), asdict(comparison) | {"first_wrong": wrong and asdict(wrong)}, not wrong
    )
