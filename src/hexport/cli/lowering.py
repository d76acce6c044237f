"""`hexport lower` and `hexport compare`."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hexport
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import files
from hexport.backend.socs import find_soc
from hexport.cli import requesting, shipping
from hexport.cli.outcome import Outcome
from hexport.data.processors import SOURCE, folder_beside
from hexport.evaluation import judging
from hexport.report.summary import Report


def _write_page(path: str, lowered: hexport.Lowered, comparison: hexport.Comparison | None) -> None:
    files.write(path, lowered.report.html(comparison).encode(errors="replace"))


def _evaluate(lowered: hexport.Lowered, asked: requesting.Asked, arguments: Namespace) -> None:
    if asked.evaluation:
        samples = asked.evaluation.limited(arguments.limit).samples()
        lowered.evaluate(samples, asked.settings["measure"])


def _held_to_aim(
    outcome: Outcome, made: Iterable[hexport.Lowered], arguments: Namespace
) -> Outcome:
    """What met the aim on the data of the search can miss it on other data."""
    found = filter(None, (each.report.evaluation for each in made))
    missed = [text for each in found for text in judging.missed(dict(arguments.aim), each.figures)]
    lines = [outcome.text, *(f"FAIL On {arguments.evaluate}, {text}" for text in missed)]
    return Outcome("\n".join(lines), outcome.data, not missed)


def _save_processor(asked: requesting.Asked, path: files.PathLike, arguments: Namespace) -> None:
    """An earlier model's, left beside a new file, would be taken for its own."""
    if asked.processor and Path(path).is_file():
        asked.processor.save(path, arguments.model)
    else:
        (folder_beside(path) / SOURCE).unlink(missing_ok=True)


def _lower_fleet(asked: requesting.Asked, socs: list[hexport.Soc], arguments: Namespace) -> Outcome:
    fleet = hexport.lower_fleet(asked.source.model, socs=socs, **asked.settings)
    for lowered in fleet.files.values():
        _evaluate(lowered, asked, arguments)
    outcome = shipping.ship(fleet, asked.source.name, arguments)
    for name in outcome.data["files"]:
        _save_processor(asked, Path(arguments.output or asked.source.name, name), arguments)
    return _held_to_aim(outcome, fleet.files.values(), arguments)


def lower(arguments: Namespace) -> Outcome:
    outputs = arguments.output, arguments.html, arguments.bundle, arguments.save_recipe
    for path in filter(None, outputs):
        files.require_folder_of(path)
    socs = shipping.socs_of(arguments)
    if socs[1:] and any(outputs[1:]):
        raise InvalidInputError("--html, --bundle and --save-recipe are for one file, so one SoC.")
    asked = requesting.asked(arguments)
    if socs[1:]:
        return _lower_fleet(asked, socs, arguments)
    lowered = hexport.lower(asked.source.model, soc=socs[0], **asked.settings)
    _evaluate(lowered, asked, arguments)
    shipping.check([lowered], arguments)
    output = arguments.output or f"{asked.source.name}.pte"
    lowered.save(output)
    _save_processor(asked, output, arguments)
    if arguments.bundle:
        lowered.bundle().save(arguments.bundle)
    if arguments.save_recipe:
        lowered.recipe.save(arguments.save_recipe)
    if arguments.html:
        settled = {"precision": lowered.recipe, "soc": socs[0], "aim": None, "tradeoff": False}
        again: dict[str, Any] = asked.settings | settled | {"buckets": (), "padding": None}
        is_cheap = arguments.verify and not asked.settings["buckets"]
        _write_page(
            arguments.html,
            lowered,
            hexport.compare(asked.source.model, **again) if is_cheap else None,
        )
    return _held_to_aim(_outcome(arguments, lowered.report, output), [lowered], arguments)


def _outcome(arguments: Namespace, report: Report, output: str) -> Outcome:
    if not (arguments.cycles or arguments.json or arguments.html) and report.forgo_slow_estimates():
        return Outcome(f"{report}\nWrote {output}. --cycles compiles again for an estimate.", None)
    text, data = str(report), report.to_dict() | {"output": output}
    if arguments.cycles:
        text, data["layers"] = f"{text}\n{report.layer_table()}", list(map(asdict, report.layers))
    return Outcome(f"{text}\nWrote {output}", data)


def compare(arguments: Namespace) -> Outcome:
    soc, asked = find_soc(arguments.soc), requesting.asked(arguments)
    model, settings = asked.source.model, dict[str, Any](asked.settings, soc=soc)
    comparison = hexport.compare(model, threshold=arguments.threshold, **settings)
    if arguments.html:
        floor: dict[str, Any] = {} if arguments.precision == "auto" else {"min_sqnr": None}
        _write_page(arguments.html, hexport.lower(model, **settings, **floor), comparison)
    wrong = comparison.first_wrong
    data = asdict(comparison) | {"first_wrong": wrong and asdict(wrong)}
    return Outcome(str(comparison), data, not wrong)
