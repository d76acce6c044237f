"""Lets a package import its public names on first use, since PyTorch takes seconds to load."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import lazy_loader

_importing = threading.RLock()


def lazy_names(package: str, file: str) -> tuple[Callable[[str], Any], Any, list[str]]:
    """`__getattr__`, `__dir__` and `__all__`, for the names in the stub beside the file."""
    find, listing, names = lazy_loader.attach_stub(package, file)

    def find_quietly(name: str) -> Any:
        """As torchao loads, it logs that it lacks CUDA libraries which hexport never uses."""
        with _importing:
            before = logging.root.manager.disable
            logging.disable(max(before, logging.WARNING))
            try:
                return find(name)
            finally:
                logging.disable(before)

    return find_quietly, listing, names
