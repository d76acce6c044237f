"""`hexport inspect` and `hexport extract`."""

from argparse import Namespace

from hexport.cli.outcome import Outcome
from hexport.runtime import inspection
from hexport.runtime.contexts import extract_contexts


def inspect(arguments: Namespace) -> Outcome:
    description = inspection.inspect(arguments.file)
    return Outcome(inspection.as_text(description), description)


def extract(arguments: Namespace) -> Outcome:
    written = list(map(str, extract_contexts(arguments.file, arguments.output)))
    return Outcome("\n".join(f"Wrote {path}, and its .json" for path in written), written)
