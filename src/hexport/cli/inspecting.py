"""`hexport inspect`, `hexport extract` and `hexport doctor`."""

from argparse import Namespace
from dataclasses import asdict

from hexport.cli.outcome import Outcome
from hexport.runtime import doctor as checks
from hexport.runtime import inspection
from hexport.runtime.contexts import extract_contexts


def inspect(arguments: Namespace) -> Outcome:
    description = inspection.inspect(arguments.file)
    return Outcome(inspection.as_text(description), description)


def extract(arguments: Namespace) -> Outcome:
    written = list(map(str, extract_contexts(arguments.file, arguments.output)))
    return Outcome("\n".join(f"Wrote {path}, and its .json" for path in written), written)


def doctor(arguments: Namespace) -> Outcome:
    findings, hint = list(checks.host()), ["Add --device to check a device too."]
    if arguments.device is not None:
        where = arguments.device or None, arguments.sdk, arguments.runner, arguments.soc
        findings += checks.device(*where)
        hint = []
    text = "\n".join([*map(str, findings), *hint])
    return Outcome(text, [asdict(finding) for finding in findings], all(f.ok for f in findings))
