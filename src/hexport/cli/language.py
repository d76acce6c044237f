"""`hexport lower-llm` and `hexport generate`."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import Any

import hexport
from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import files
from hexport.cli import datafiles, shipping
from hexport.cli.model_sources import quiet_transformers
from hexport.cli.outcome import Outcome
from hexport.lowering.fleet import cover
from hexport.runtime.language import LanguageModel

_MOST_TEXT_BYTES = 16 * 2**20
_PASSED_ON = "context chunk runner language task max_perplexity_ratio"


def _calibration(path: str | None, is_for_encoder: bool) -> Any:
    """A text file is one text for a decoder, and one on each line for an encoder."""
    if path is None:
        return None
    if Path(path).is_dir() or Path(path).suffix.lower() in (".npy", ".npz", ".pt"):
        return [pytree.tree_leaves(sample)[0] for sample in datafiles.samples(path, [])]
    lines = [line.rstrip() for line in files.read_text(path, _MOST_TEXT_BYTES).splitlines()]
    return [line for line in lines if line] if is_for_encoder else "\n".join(lines).strip()


def lower_llm(arguments: Namespace) -> Outcome:
    name = arguments.model.removeprefix("hf:")
    socs, stem = shipping.socs_of(arguments), Path(name).resolve().name
    output = arguments.output or f"{stem}.pte"
    files.require_folder_of(output)
    quiet_transformers()
    from hexport.llm.sources import open_model  # It needs transformers.

    model = open_model(name)
    calibration = _calibration(arguments.calibration, model.config.is_encoder_decoder)
    settings = shipping.settings_of(arguments, *_PASSED_ON.split())
    lower: Any = functools.partial(hexport.lower_llm, model, calibration=calibration, **settings)
    if socs[1:]:
        fleet = cover(socs, arguments.precision, calibration is not None, lower)
        return shipping.ship(fleet, stem, arguments)
    lowered = lower(socs[0], arguments.precision)
    shipping.check([lowered], arguments)
    lowered.save(output)
    report = lowered.report
    return Outcome(f"{report}\nWrote {output}", report.to_dict() | {"output": output})


def generate(arguments: Namespace) -> Outcome:
    if (arguments.prompt is None) == (arguments.input is None):
        raise InvalidInputError("Give a prompt, or a speech model's features with --input.")
    quiet_transformers()
    prompt, pieces = arguments.prompt, []
    if arguments.input:
        prompt = pytree.tree_leaves(datafiles.example([arguments.input]))[0].float()
    with hexport.load(arguments.file) as model:
        if not isinstance(model, LanguageModel):
            raise InvalidInputError(f"{arguments.file} is not a language model. Use `hexport run`.")
        settings = arguments.max_new_tokens, arguments.temperature, arguments.chat
        for piece in model.stream(prompt, *settings):
            pieces.append(piece if isinstance(piece, str) else f"{piece} ")
            if not arguments.json:
                print(pieces[-1], end="", flush=True)
    return Outcome("", {"text": "".join(pieces)})
