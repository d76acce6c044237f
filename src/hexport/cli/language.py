"""`hexport lower-llm` and `hexport generate`."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import Any

import hexport
from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import files
from hexport.cli import datafiles, feeding, shipping
from hexport.cli.outcome import Outcome
from hexport.data import folders, tables
from hexport.data.processors import SOURCE, Settings, folder_beside, quiet_transformers
from hexport.lowering.fleet import cover
from hexport.report.evaluation import Evaluation
from hexport.runtime.language import LanguageModel

_MOST_TEXT_BYTES = 16 * 2**20
_PASSED_ON = "context chunk runner language task max_perplexity_ratio"


def _texts(path: Path, arguments: Namespace, is_for_encoder: bool) -> list[str]:
    """A text file is one text for a decoder, and one on each line for an encoder."""
    texts, size = list[str](), 0
    for file in folders.found_in(path, tables.SUFFIXES):
        if (size := size + file.stat().st_size) > _MOST_TEXT_BYTES:
            raise InvalidInputError(f"{path} has over 16 MiB of text.")
        if file.suffix.lower() in tables.LINES and not is_for_encoder:
            lines = files.read_text(file, _MOST_TEXT_BYTES).splitlines()
            texts.append("\n".join(map(str.rstrip, lines)).strip())
        else:
            rows = tables.rows(file, arguments.columns)
            texts += ["\n".join(row.texts) + "\n" * (not is_for_encoder) for row in rows]
    if not any(texts):
        raise InvalidInputError(f"{path} has no text in {', '.join(tables.SUFFIXES)} files.")
    return texts


def _data(path: str | None, arguments: Namespace, model: Any, processor: Any) -> Any:
    if path is None:
        return None
    if processor or datafiles.has_arrays(Path(path)):
        return [pytree.tree_leaves(inputs)[0] for inputs in feeding.Data(Path(path), processor)]
    return _texts(Path(path), arguments, model.config.is_encoder_decoder)


def _apart(texts: list[str]) -> tuple[list[str], list[str]]:
    """The first half of the lines, and the second."""
    lines = "\n".join(texts).splitlines(keepends=True)
    return ["".join(lines[: len(lines) // 2])], ["".join(lines[len(lines) // 2 :])]


def lower_llm(arguments: Namespace) -> Outcome:
    name = arguments.model.removeprefix("hf:")
    socs, stem = shipping.socs_of(arguments), Path(name).resolve().name
    output = arguments.output or f"{stem}.pte"
    files.require_folder_of(output)
    quiet_transformers()
    from hexport.llm import evaluating  # These need transformers.
    from hexport.llm.sources import open_model

    model = open_model(name)
    hears = model.main_input_name == "input_features"
    processor = feeding.open_processor("sound", name, Settings()) if hears else None
    paths = arguments.calibration, arguments.evaluate
    calibration, held_out = (_data(path, arguments, model, processor) for path in paths)
    if held_out:
        evaluating.require_decoder(model)
        if calibration and Path(paths[0]).samefile(paths[1]):
            calibration, held_out = _apart(calibration)
    settings = shipping.settings_of(arguments, *_PASSED_ON.split())
    lower: Any = functools.partial(hexport.lower_llm, model, calibration=calibration, **settings)
    if socs[1:]:
        fleet = cover(socs, arguments.precision, calibration is not None, lower)
        for each in fleet.files.values() if held_out else ():
            each.evaluate(held_out)
        return shipping.ship(fleet, stem, arguments)
    lowered = lower(socs[0], arguments.precision)
    if held_out:
        lowered.evaluate(held_out)
    shipping.check([lowered], arguments)
    lowered.save(output)
    if processor and Path(output).is_file():
        processor.save(output, f"hf:{name}")
    report = lowered.report
    return Outcome(f"{report}\nWrote {output}", report.to_dict() | {"output": output})


def evaluate_saved(arguments: Namespace, name: str) -> Evaluation:
    if arguments.device is not None:
        raise InvalidInputError("The runners over adb cannot drive a language model.")
    quiet_transformers()
    from hexport.llm import evaluating  # These need transformers.
    from hexport.llm.sources import open_model

    texts = _texts(Path(arguments.data), arguments, is_for_encoder=False)
    with hexport.load(arguments.file) as loaded:
        assert isinstance(loaded, LanguageModel)
        tokens = loaded.tokenizer("".join(texts), verbose=False).input_ids
        count = arguments.limit or evaluating.TOKENS_OF_A_SAVED_FILE
        return evaluating.of_a_file(loaded, open_model(name.removeprefix("hf:")), tokens[:count])


def generate(arguments: Namespace) -> Outcome:
    if (arguments.prompt is None) == (arguments.input is None):
        raise InvalidInputError(
            "Give a prompt, or a speech model's sound or features with --input."
        )
    quiet_transformers()
    prompt, pieces = arguments.prompt, []
    if arguments.input:
        path, folder = Path(arguments.input), folder_beside(arguments.file)
        is_sound = (folder / SOURCE).is_file() and not datafiles.has_arrays(path)
        processor = feeding.open_processor("sound", str(folder), Settings()) if is_sound else None
        prompt = pytree.tree_leaves(feeding.Data(path, processor).first_whole().inputs)[0].float()
    with hexport.load(arguments.file) as model:
        if not isinstance(model, LanguageModel):
            raise InvalidInputError(f"{arguments.file} is not a language model. Use `hexport run`.")
        settings = arguments.max_new_tokens, arguments.temperature, arguments.chat
        for piece in model.stream(prompt, *settings):
            pieces.append(piece if isinstance(piece, str) else f"{piece} ")
            if not arguments.json:
                print(pieces[-1], end="", flush=True)
    return Outcome("", {"text": "".join(pieces)})
