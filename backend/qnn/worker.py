"""Calls a library in a child process, where a crash or a hang can be survived.

The child also swallows what the library prints.
"""

import atexit
import contextlib
import itertools
import os
import pickle
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any

from hexport.backend.errors import QnnError
from hexport.backend.host import after_fork, trim_heap
from hexport.backend.qnn.library import library_folder

_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from hexport.backend.qnn import worker; worker.serve()"
)
_PATIENCE_SECONDS = 120.0


class WorkerDiedError(QnnError):
    """The library crashed or hung."""


def _above_standard_streams(pipe: IO[bytes] | None, mode: str) -> IO[bytes]:
    """If the program has closed a standard stream, a new pipe would get what is printed to it."""
    assert pipe
    with pipe, contextlib.ExitStack() as lower:
        while (number := os.dup(pipe.fileno())) < 3:
            lower.callback(os.close, number)
        return os.fdopen(number, mode)


def _environment() -> dict[str, str]:
    """Settings of glibc's allocator are left out: `Htp.free_context` relies on its defaults."""
    tuning = ("MALLOC_MMAP_", "MALLOC_TRIM_", "GLIBC_TUNABLES")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
    return kept | {"OPENBLAS_NUM_THREADS": "1"}


class _Child:
    def __init__(self) -> None:
        self.folder = library_folder().resolve()
        command = [sys.executable, "-c", _START, *map(os.path.abspath, sys.path)]
        self.process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=_environment())
        self.requests = _above_standard_streams(self.process.stdin, "wb")
        self.answers = _above_standard_streams(self.process.stdout, "rb")

    def exchange(self, request: Iterable[Any], timeout: float | None) -> Any:
        """Raises ChildProcessError, with how it ended, if no answer comes."""
        ready = select.poll()
        ready.register(self.answers, select.POLLIN)
        try:
            for piece in itertools.chain(request, [None]):
                pickle.dump(piece, self.requests, protocol=5)
            self.requests.flush()
            if not ready.poll(timeout and timeout * 1000):
                raise ChildProcessError(f"gave no answer in {timeout:g} s")
            return pickle.load(self.answers)
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            status = self.process.wait()
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise ChildProcessError(f"crashed ({cause})") from None

    def disconnect(self) -> None:
        """What is left of a request is dropped, not sent."""
        for pipe in (self.requests, self.answers):
            pipe.raw.close()  # type: ignore[attr-defined]


class Worker:
    """One child, started on first use and again after it dies. A forked process gets its own."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._lock = threading.RLock()
        self._child: _Child | None = None
        self._inherited: list[_Child] = []
        atexit.register(self._kill)
        after_fork(self._leave_to_parent)

    def _leave_to_parent(self) -> None:
        if self._child:
            self._child.disconnect()
            self._inherited.append(self._child)  # Collecting it would warn that it still runs.
        self._lock, self._child = threading.RLock(), None

    def _kill(self) -> None:
        child, self._child = self._child, None
        if child:
            child.process.kill()
            child.process.wait()
            child.disconnect()

    def stop(self) -> None:
        with self._lock:
            self._kill()

    def start(self) -> _Child:
        """Have the child ready. Called early, it loads while the caller does other work."""
        with self._lock:
            child, folder = self._child, library_folder().resolve()
            if child and (child.folder != folder or child.process.poll() is not None):
                self._kill()
            self._child = self._child or _Child()
            return self._child

    def call[T](
        self,
        function: Callable[..., T],
        *arguments: Any,
        timeout: float | None = _PATIENCE_SECONDS,
        stream: Iterable[Any] | None = None,
    ) -> T:
        """`function(*arguments)`, in the child.

        A `stream` is sent an item at a time, and arrives as a list, after the other arguments.
        """
        request = itertools.chain([(function, arguments, stream is not None)], stream or ())
        with self._lock:
            try:
                failed, result = self.start().exchange(request, timeout)
            except BaseException as error:
                self._kill()
                if isinstance(error, ChildProcessError):
                    raise WorkerDiedError(f"{self._library} {error}") from None
                raise
        if failed:
            raise result
        return result


_compiler = Worker("Qualcomm's library")
start, stop, call = _compiler.start, _compiler.stop, _compiler.call


def _exit_with_parent(requests: IO[bytes]) -> None:
    hang_up = select.poll()
    hang_up.register(requests, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what an interrupt ends.
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, args=(requests,), daemon=True).start()
    while True:
        (function, arguments, has_stream), items = pickle.load(requests), []
        while (item := pickle.load(requests)) is not None:
            items.append(item)
        try:
            answer = False, function(*arguments, *[items] * has_stream)
        except Exception as error:
            answer = True, error
        del arguments, items
        pickle.dump(answer, answers, protocol=5)
        answers.flush()
        del answer
        trim_heap()
