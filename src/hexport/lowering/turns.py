"""PyTorch's export and Python's warning filters keep global state, so threads take turns."""

import contextlib
import os
import threading
from collections.abc import Iterator

_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # The thread that held it does not exist here.


os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    with _lock:
        yield
