"""From the arguments of `lower` and `compare` to what those functions take."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from hexport.backend.errors import InvalidInputError
from hexport.backend.progress import stage
from hexport.cli import datafiles, feeding, model_sources, shipping
from hexport.cli.feeding import Data
from hexport.cli.model_sources import Source
from hexport.data.processors import Processor, pretrained
from hexport.lowering.aiming import MOST_FROM_CALIBRATION
from hexport.lowering.capture import ImageInput, Inputs
from hexport.runtime.tensors import type_name


@dataclass(frozen=True)
class Asked:
    source: Source
    settings: dict[str, Any]
    """The keywords of `hexport.lower`, but for the SoC."""
    processor: Processor | None
    evaluation: Data | None


def _wanted(model: Any, given: Any) -> list[datafiles.Wanted]:
    if isinstance(model, ExportedProgram):
        names = list(map(str, model.graph_signature.user_inputs))
        if given is None:
            given = model.example_inputs and Inputs(*model.example_inputs)
    else:
        names = list(given if isinstance(given, Mapping) else model_sources.parameters(model))
    flat = [] if given is None else Inputs.of(given).flat
    names = names if len(names) >= len(flat) else [""] * len(flat)
    named = ((name, x) for name, x in zip(names, flat, strict=False) if torch.is_tensor(x))
    return [datafiles.Wanted(name, type_name(x), x.shape) for name, x in named]


def _kind(name: str, model: Any) -> str | None:
    """Of the data that the model, or the one of that name, takes."""
    if not hasattr(model, "main_input_name"):
        model = model_sources.class_for(pretrained("AutoConfig", name))
    return feeding.KIND_OF_INPUT.get(getattr(model, "main_input_name", ""))


def _processor(arguments: Namespace, source: Source, paths: list[Path]) -> Any:
    """None unless real files, or a setting that only it can serve, call for one."""
    name = arguments.processor or source.hub_name
    lengths, sides = arguments.length, arguments.image_size
    has_files = not all(datafiles.has_arrays(p) or datafiles.is_input_list(p) for p in paths)
    is_needed = has_files or lengths or sides or arguments.pixel_input
    if not (kind := name and is_needed and _kind(name, source.model)):
        if lengths or sides:
            raise InvalidInputError("--length and --image-size need an hf: model, or --processor.")
        return None
    if lengths if kind == "images" else sides:
        right = "--image-size" if kind == "images" else "--length"
        raise InvalidInputError(f"{name} takes {kind}, whose size is set with {right}.")
    settings = feeding.settings_of(arguments)
    settings.sizes = (sides * 2)[:2] or [round(tokens) for tokens in lengths]
    processor: Any = feeding.open_processor(kind, name, settings)
    if kind == "sound":
        settings.sizes = [round(seconds * processor.rate) for seconds in lengths]
    return processor


def _examples(arguments: Namespace, source: Source, processor: Any, paths: list[Path]) -> list[Any]:
    """One for each bucket, or None for an exported program's own."""
    real = next((path for path in paths if not feeding.holds_tensors(path, processor)), None)
    if real and not (arguments.input and real != paths[0]):
        processor.fit(real)
        examples = processor.examples(real)
    elif arguments.input:
        examples = [datafiles.example(arguments.input, _wanted(source.model, source.inputs))]
    elif source.hub_name:
        examples = model_sources.made_up(source, processor.settings.sizes if processor else ())
    else:
        examples = [source.inputs]
    if examples[0] is None and not isinstance(source.model, ExportedProgram):
        raise InvalidInputError("Give --input, or have the factory return (model, inputs).")
    wanted = _wanted(source.model, examples[0])
    return examples + [datafiles.example([path], wanted) for path in arguments.bucket]


def _image_input(arguments: Namespace, processor: Any) -> ImageInput | None:
    if not arguments.pixel_input:
        if arguments.mean or arguments.std:
            raise InvalidInputError("--mean and --std are for --pixel-input.")
        return None
    own = processor.pixel_input() if processor and processor.kind == "images" else ImageInput()
    return ImageInput(arguments.mean or own.mean, arguments.std or own.std)


def _dynamic_shapes(arguments: Namespace, wanted: list[datafiles.Wanted]) -> Any:
    axes: list[dict[int, Any]] = [{} for _ in wanted]
    for position, axis, most in arguments.dynamic:
        if position >= len(axes):
            raise InvalidInputError(f"--dynamic names input {position}, and there are {len(axes)}.")
        axes[position][axis] = Dim.DYNAMIC(max=most)
    return tuple(axes) if arguments.dynamic else None


def asked(arguments: Namespace) -> Asked:
    evaluated = vars(arguments).get("evaluate")
    given = [*(arguments.input or ()), arguments.calibration, evaluated]
    paths = [Path(path) for path in given if path]
    for path in (path for path in paths if not path.exists()):
        raise InvalidInputError(f"There is no file {path}.")
    with stage("Loading the model"):
        source = model_sources.find(arguments.model)
    processor = _processor(arguments, source, paths)
    examples = _examples(arguments, source, processor, paths)
    wanted = _wanted(source.model, examples[0])
    if processor:
        processor.adopt([each.name for each in wanted], examples)
    padding = arguments.padding
    if processor and isinstance(examples[0], Mapping) and examples[1:] and not padding:
        padding = [processor.padding.get(name) for name in examples[0]]
    examples = [None if x is None else model_sources.arguments(source.model, x) for x in examples]
    calibration, evaluation = (
        Data(Path(path), processor, wanted) if path else None
        for path in (arguments.calibration, evaluated)
    )
    if calibration and evaluation and calibration.path.samefile(evaluation.path):
        calibration, evaluation = calibration.halves()
    settings = shipping.settings_of(arguments) | {
        "example_inputs": examples[0],
        "buckets": examples[1:],
        "padding": padding[0] if padding and len(padding) == 1 else padding or None,
        "precision": arguments.precision,
        "calibration": calibration or source.calibration,
        "overrides": dict(arguments.override),
        "input_ranges": {int(n) if n.isdecimal() else n: r for n, r in arguments.input_range},
        "image_input": _image_input(arguments, processor),
        "dynamic_shapes": _dynamic_shapes(arguments, wanted),
        "measure": vars(arguments).get("measure") or (processor and processor.measure),
    }
    if aim := dict(vars(arguments).get("aim", ())):
        own = Data(Path(arguments.aim_data), processor, wanted) if arguments.aim_data else None
        either = calibration or evaluation
        data = own or (either and either.limited(MOST_FROM_CALIBRATION))
        settings |= {"aim": aim, "aim_data": data and data.samples()}
    return Asked(source, settings, processor, evaluation)
