"""Calls Qualcomm's libraries in a child process, where a crash or a hang can be survived.

The child also swallows the progress that the compiler prints.
"""

import atexit
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from hexport.backend.errors import QnnError
from hexport.backend.qnn.library import libc, library_folder

T = TypeVar("T")

_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from hexport.backend.qnn import worker; worker.serve()"
)
_PATIENCE_SECONDS = 120.0


class WorkerDiedError(QnnError):
    """The library crashed or hung."""


class _Worker:
    def __init__(self) -> None:
        self.key = (os.getpid(), library_folder().resolve())
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, *(Path(path).absolute() for path in sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )

    def exchange(self, request: Any, timeout: float) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(request, self.process.stdin, protocol=5)
            self.process.stdin.flush()
            if not select.select([self.process.stdout], [], [], timeout)[0]:
                raise WorkerDiedError(f"Qualcomm's library gave no answer in {timeout:g} s")
            return pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self.process.wait()
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise WorkerDiedError(f"Qualcomm's library crashed ({cause})") from None


_lock = threading.RLock()
_worker: _Worker | None = None


def start() -> _Worker:
    """Have the child ready. Called early, it loads while the caller does other work."""
    global _worker
    with _lock:
        if _worker and (
            _worker.key != (os.getpid(), library_folder().resolve())
            or _worker.process.poll() is not None
        ):
            stop()
        _worker = _worker or _Worker()
        return _worker


@atexit.register
def stop() -> None:
    global _worker
    if _worker and _worker.key[0] == os.getpid():  # After a fork, it is still the parent's.
        _worker.process.kill()
        _worker.process.communicate()
    _worker = None


def call(function: Callable[..., T], *arguments: Any, timeout: float = _PATIENCE_SECONDS) -> T:
    """`function(*arguments)`, in the child."""
    with _lock:
        try:
            failed, result = start().exchange((function, arguments), timeout)
        except BaseException:
            stop()
            raise
    if failed:
        raise result
    return result


def _exit_with_parent(requests: IO[bytes]) -> None:
    hang_up = select.poll()
    hang_up.register(requests, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def serve() -> None:
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, args=(requests,), daemon=True).start()
    while True:
        function, arguments = pickle.load(requests)
        try:
            answer = False, function(*arguments)
        except Exception as error:
            answer = True, error
        del arguments
        pickle.dump(answer, answers, protocol=5)
        answers.flush()
        del answer
        libc.malloc_trim(0)
