"""Export, warning filters and the collector keep global state, so threads take turns."""

import contextlib
import gc
import threading
from collections.abc import Iterator

from hexport.backend.host import after_fork

_ROUNDS_BETWEEN_FULL_COLLECTIONS = 500
_lock = threading.RLock()


def _renew() -> None:
    global _lock
    _lock = threading.RLock()  # The thread that held it does not exist here.


after_fork(_renew)


@contextlib.contextmanager
def sparing_the_collector() -> Iterator[None]:
    """A full collection would walk the million objects that PyTorch's modules hold.

    And it would walk a long graph again each time that it has grown by a quarter.
    """
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():  # Else the program has its own use for this.
            gc.freeze()
            stack.callback(gc.unfreeze)
            young, middle, old = gc.get_threshold()
            gc.set_threshold(young, middle, max(old, _ROUNDS_BETWEEN_FULL_COLLECTIONS))
            stack.callback(gc.set_threshold, young, middle, old)
        yield


@contextlib.contextmanager
def alone() -> Iterator[None]:
    with _lock:
        yield
