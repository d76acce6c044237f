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
from hexport.cli import datafiles, model_sources, shipping
from hexport.cli.outcome import Outcome
from hexport.lowering.capture import Inputs
from hexport.report.summary import Report
from hexport.runtime.tensors import type_name


def _wanted(model: Any, given: Any) -> list[datafiles.Wanted]:
    if isinstance(model, ExportedProgram):
        names = list(map(str, model.graph_signature.user_inputs))
        if given is None:
            given = model.example_inputs and Inputs(*model.example_inputs)
    else:
        names = list(given if isinstance(given, Mapping) else _parameters(model))
    flat = [] if given is None else Inputs.of(given).flat
    names = names if len(names) >= len(flat) else [""] * len(flat)
    named = ((name, x) for name, x in zip(names, flat, strict=False) if torch.is_tensor(x))
    return [datafiles.Wanted(name, type_name(x), x.shape) for name, x in named]


class _Rereadable:
    def __init__(self, path: str, wanted: list[datafiles.Wanted]) -> None:
        self.path, self.wanted = path, wanted

    def __iter__(self) -> Iterator[Any]:
        return datafiles.samples(self.path, self.wanted)


def _request(arguments: Namespace) -> tuple[model_sources.Source, dict[str, Any]]:
    with stage("Loading the model"):
        source = model_sources.find(arguments.model, bool(arguments.input))
    inputs = source.inputs
    if arguments.input:
        inputs = datafiles.example(arguments.input, _wanted(source.model, inputs))
    if inputs is None and not isinstance(source.model, ExportedProgram):
        raise InvalidInputError("Give --input, or have the factory return (model, inputs).")
    wanted = _wanted(source.model, inputs)
    if isinstance(inputs, Mapping) and not inputs.keys() <= set(_parameters(source.model)):
        inputs = tuple(inputs.values())  # Names that are not the model's give only an order.
    settings = shipping.settings_of(arguments) | {"precision": arguments.precision}
    settings["input_ranges"] = {int(n) if n.isdecimal() else n: r for n, r in arguments.input_range}
    path = arguments.calibration
    calibration = _Rereadable(path, wanted) if path else source.calibration
    return source, settings | {"example_inputs": inputs, "calibration": calibration}


def _parameters(model: Any) -> list[str]:
    return (
        [] if isinstance(model, ExportedProgram) else [*inspect.signature(model.forward).parameters]
    )


def _write_page(path: str, lowered: hexport.Lowered, comparison: hexport.Comparison | None) -> None:
    files.write(path, lowered.report.html(comparison).encode(errors="replace"))


def lower(arguments: Namespace) -> Outcome:
    outputs = arguments.output, arguments.html, arguments.bundle, arguments.save_recipe
    for path in filter(None, outputs):
        files.require_folder_of(path)
    soc, *others = shipping.socs_of(arguments)
    if others and any(outputs[1:]):
        raise InvalidInputError(
            "--html, --bundle and --save-recipe describe one file. Name one SoC."
        )
    source, settings = _request(arguments)
    if others:
        fleet = hexport.lower_fleet(source.model, socs=[soc, *others], **settings)
        return shipping.ship(fleet, source.name, arguments)
    lowered = hexport.lower(source.model, soc=soc, **settings)
    shipping.check([lowered], arguments)
    output = arguments.output or f"{source.name}.pte"
    lowered.save(output)
    if arguments.bundle:
        lowered.bundle().save(arguments.bundle)
    if arguments.save_recipe:
        lowered.recipe.save(arguments.save_recipe)
    if arguments.html:
        settings |= {"precision": lowered.recipe, "soc": soc}
        comparison = hexport.compare(source.model, **settings) if arguments.verify else None
        _write_page(arguments.html, lowered, comparison)
    return _outcome(arguments, lowered.report, output)


def _outcome(arguments: Namespace, report: Report, output: str) -> Outcome:
    if not (arguments.cycles or arguments.json or arguments.html) and report.forgo_slow_estimates():
        return Outcome(f"{report}\nWrote {output}. --cycles compiles again for an estimate.", None)
    text, data = str(report), report.to_dict() | {"output": output}
    if arguments.cycles:
        text, data["layers"] = f"{text}\n{report.layer_table()}", list(map(asdict, report.layers))
    return Outcome(f"{text}\nWrote {output}", data)


def compare(arguments: Namespace) -> Outcome:
    soc = find_soc(arguments.soc)
    source, settings = _request(arguments)
    settings["soc"] = soc
    comparison = hexport.compare(source.model, threshold=arguments.threshold, **settings)
    if arguments.html:
        floor: dict[str, Any] = {} if arguments.precision == "auto" else {"min_sqnr": None}
        _write_page(arguments.html, hexport.lower(source.model, **settings, **floor), comparison)
    wrong = comparison.first_wrong
    data = asdict(comparison) | {"first_wrong": wrong and asdict(wrong)}
    return Outcome(str(comparison), data, not wrong)
