"""Runs a command, prints its outcome, and turns errors into exit codes."""

import importlib
import json
import logging
import signal
import sys
from collections.abc import Sequence

from hexport.backend import errors, host
from hexport.cli.arguments import parser
from hexport.cli.outcome import as_json

_EXIT_CODES = {
    errors.AccuracyError: 1,
    errors.InvalidInputError: 2,
    errors.DeviceError: 4,
    errors.HexportError: 3,
    OSError: 2,
}
_HOMES = {
    "lower": "lowering",
    "compare": "lowering",
    "run": "running",
    "test": "testing",
    "lower-llm": "language",
    "generate": "language",
    "doctor": "doctor",
    "evaluate": "evaluating",
}
_NEED_QNN = "lower", "compare", "lower-llm", "generate"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    logging.disable(logging.WARNING)  # PyTorch's libraries warn of one another as they load.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that we clean up.
    try:
        if arguments.command in _NEED_QNN:
            host.require_linux()
        home = importlib.import_module(f"hexport.cli.{_HOMES.get(arguments.command, 'inspecting')}")
        outcome = getattr(home, arguments.command.replace("-", "_"))(arguments)
    except tuple(_EXIT_CODES) as error:
        code = next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))
        print(f"hexport: {error}", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"error": str(error), "exit_code": code}))
        return code
    except KeyboardInterrupt:
        return 130
    finally:
        logging.disable(logging.NOTSET)
        signal.signal(signal.SIGTERM, previous)
    print(as_json(outcome.data) if arguments.json else outcome.text)
    return 0 if outcome.passed else 1
