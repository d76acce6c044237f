"""`hexport evaluate`: a saved file beside PyTorch, on the emulator or a device."""

import contextlib
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError
from hexport.backend.execution import State
from hexport.backend.formats import files
from hexport.backend.ir.conversion import as_real
from hexport.backend.progress import stage
from hexport.cli import language, model_sources
from hexport.cli.outcome import Outcome
from hexport.cli.saved import Saved, device_of
from hexport.data.processors import SOURCE, folder_beside, source_in
from hexport.evaluation import judging
from hexport.lowering.capture import run_eagerly
from hexport.report.evaluation import Evaluation
from hexport.runtime import pte
from hexport.runtime.language import is_language_model
from hexport.runtime.loading import load
from hexport.runtime.nesting import Nesting


def _model_name(arguments: Namespace) -> str:
    """A name in a file that came with the model never makes code run, as a factory would."""
    folder = folder_beside(arguments.file)
    noted = source_in(folder)["model"] if (folder / SOURCE).is_file() else ""
    if not (arguments.model or noted.startswith("hf:")):
        raise InvalidInputError("Name the model that the file was made from, with --model.")
    return arguments.model or noted


def _of_tensors(saved: Saved, arguments: Namespace) -> Evaluation:
    device, data = device_of(arguments), saved.read(arguments.data).limited(arguments.limit)
    with stage("Loading the model"):
        model = model_sources.find(_model_name(arguments)).model
    nested, state = Nesting(saved.spec).nested, State()
    if device and saved.spec.has_state:
        raise InvalidInputError("A device starts each sample from fresh state. Use the emulator.")
    opened: Any = contextlib.nullcontext() if device else load(saved.data)
    with opened as loaded:

        def run(given: Any) -> Any:
            inputs = saved.flat(given)
            if device:
                outputs = device.run(saved.data, inputs, saved.method, 0, arguments.timeout).outputs
            else:
                outputs = loaded.run_flat(saved.method, inputs)
            return nested(as_real(outputs, saved.encodings[1]))

        def exact(given: Any) -> Any:
            outputs = run_eagerly(model, model_sources.arguments(model, given), state)
            return nested(pytree.tree_leaves(outputs))

        measure = arguments.measure or (data.processor.measure if data.processor else None)
        tally = judging.tally(judging.beside(exact, data.samples()), run, measure, model)
        return tally.evaluation(f"{device.serial} ({device.soc.name})" if device else loaded.place)


def evaluate(arguments: Namespace) -> Outcome:
    data = files.read(arguments.file)
    if is_language_model(pte.read(data)):
        found = language.evaluate_saved(arguments, _model_name(arguments))
    else:
        found = _of_tensors(Saved(data, arguments), arguments)
    missed = judging.missed(dict(arguments.aim), found.figures)
    lines = [str(found), *(f"FAIL {each}" for each in missed)]
    return Outcome("\n".join(lines), asdict(found) | {"missed": missed}, not missed)
