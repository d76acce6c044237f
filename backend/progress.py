"""Progress on a terminal, and silence anywhere else."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm


def on_terminal() -> bool:
    """A service or a windowed program may have no standard error, or a closed one."""
    try:
        return sys.stderr.isatty()
    except AttributeError, ValueError:
        return False


def counting(items: Iterable[Any], label: str, unit: str) -> Iterable[Any]:
    return tqdm(items, label, unit=unit, leave=False) if on_terminal() else items


@contextlib.contextmanager
def stage(label: str, after_seconds: float = 0) -> Iterator[None]:
    """Shows the label, and the time so far, while a long step runs."""
    if not on_terminal():
        yield
        return
    done = threading.Event()
    with tqdm(desc=label, bar_format="{desc}: {elapsed}", leave=False, delay=after_seconds) as bar:

        def tick() -> None:
            while not done.wait(1):
                bar.update()

        (clock := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            clock.join()


def emulating() -> contextlib.AbstractContextManager[None]:
    return stage("On the emulator", after_seconds=3)
