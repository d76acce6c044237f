"""The independent judge of our files: ExecuTorch's stock runtime, with its own QnnBackend."""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

from hexport.backend.qnn.library import library_folder

# Without the empty QNN_SDK_ROOT, importing the incumbent would try to download an SDK.
ENVIRONMENT = os.environ | {"QNN_SDK_ROOT": "", "LD_LIBRARY_PATH": str(library_folder())}


@functools.cache
def _server():
    script = Path(__file__).with_name("stock_server.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, script], env=ENVIRONMENT, **pipes)


def ask(*request):
    server = _server()
    try:
        pickle.dump(request, server.stdin)
        server.stdin.flush()
        answer = pickle.load(server.stdout)
    except EOFError, BrokenPipeError:
        _server.cache_clear()
        raise RuntimeError(f"The stock runtime died with status {server.wait()}") from None
    if isinstance(answer, Exception):
        raise answer
    return answer


def run_calls(data, calls):
    """Each of (method, inputs) in turn, on one loaded copy of the file."""
    ask("load", "model", data)
    try:
        return [ask("run", "model", method, list(inputs)) for method, inputs in calls]
    finally:
        if _server.cache_info().currsize:
            ask("free", "model")


def run(data, inputs, method="forward"):
    return run_calls(data, [(method, inputs)])[0]
