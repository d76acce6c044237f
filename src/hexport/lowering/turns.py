"""Export, warning filters and the collector keep global state, so threads take turns."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # The thread that held it does not exist here.


os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def sparing_the_collector() -> Iterator[None]:
    """A full collection would walk the million objects that PyTorch's modules hold."""
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():  # Else the program has its own use for this.
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


@contextlib.contextmanager
def alone() -> Iterator[None]:
    with _lock:
        yield
