"""What `lower` and `lower-llm` share: their settings, and one file or one for each kind of SoC."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from hexport.backend.formats.specs import Options
from hexport.backend.progress import stage
from hexport.backend.socs import Soc, find_soc
from hexport.cli.outcome import Outcome
from hexport.lowering.api import Lowered
from hexport.lowering.fleet import Fleet
from hexport.lowering.request import Request

_NOT_AS_THEY_ARE = {"precision", "calibration", "aim", "aim_data"}


def socs_of(arguments: Namespace) -> list[Soc]:
    return [find_soc(name) for name in arguments.soc.strip(", ").split(",")]


def settings_of(arguments: Namespace, *more: str) -> dict[str, Any]:
    """Those of `lower`'s keywords, and of these, that the command line has as they are."""
    names = {*Options.names(), *(field.name for field in fields(Request)), *more}
    return {n: x for n, x in vars(arguments).items() if n in names - _NOT_AS_THEY_ARE}


def check(files: Iterable[Lowered], arguments: Namespace) -> None:
    """Unless each has been run already. A language model's shared weights cannot be."""
    for lowered in files if arguments.verify else ():
        report = lowered.report
        is_unloadable = report.language and "share_weights" in arguments
        if report.measured_sqnr is None and not (report.evaluation or is_unloadable):
            with stage("Checking on the emulator"):
                lowered.verify()


def ship(fleet: Fleet, name: str, arguments: Namespace) -> Outcome:
    check(fleet.files.values(), arguments)
    *paths, manifest = fleet.save(arguments.output or name, name)
    lines = []
    for path, (arch, lowered) in zip(paths, fleet.files.items(), strict=True):
        lowered.report.forgo_slow_estimates()
        served = ", ".join(soc.name for soc in fleet.socs if soc.arch == arch)
        lines += [str(lowered.report), f"Wrote {path}, for {served}", ""]
    return Outcome("\n".join([*lines, f"Wrote {manifest}"]), fleet.manifest(name))
