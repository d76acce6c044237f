"""`hexport doctor`."""

import importlib
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

import hexport
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import files
from hexport.backend.host import require_linux
from hexport.cli.outcome import Outcome, as_json
from hexport.runtime import doctor as checks

_REPORT_VERSION = 1


def _outcome(findings: list[checks.Finding], *more: str) -> Outcome:
    text = "\n".join([*map(str, findings), *more])
    return Outcome(text, [asdict(finding) for finding in findings], all(f.ok for f in findings))


def _in_full(device: hexport.Device, findings: list[checks.Finding], path: str) -> Outcome:
    checkup = importlib.import_module("hexport.cli.checkup")  # PyTorch loads slowly.
    results = checkup.results(device)
    report = {
        "version": _REPORT_VERSION,
        "versions": checkup.versions(device),
        "checks": [finding.check for finding in findings],
        "results": [asdict(result) for result in results],
    }
    # The file is made to be posted, and errors can quote these.
    text = as_json(report).replace(device.serial, "DEVICE").replace(f"{Path.home()}/", "~/")
    files.write(path, text.encode())
    lines = _outcome(findings, *map(str, results), f"Wrote {path}, to attach to a report.").text
    return Outcome(lines, report, all(result.verdict != "FAIL" for result in results))


def doctor(arguments: Namespace) -> Outcome:
    if arguments.full:
        if arguments.device is None:
            raise InvalidInputError("--full runs files on a device. Add --device.")
        require_linux()
        files.require_folder_of(arguments.output)
    findings = list(checks.host())
    if arguments.device is None:
        return _outcome(findings, "Add --device to check a device too.")
    where = arguments.device or None, arguments.sdk, arguments.runner, arguments.soc
    findings += checks.device(*where)
    if arguments.full and all(finding.ok for finding in findings):
        return _in_full(hexport.Device(*where), findings, arguments.output)
    return _outcome(findings)
