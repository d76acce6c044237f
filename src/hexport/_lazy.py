"""Lets a package import its public names on first use, since PyTorch takes seconds to load."""

import ast
import importlib
import inspect
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

_importing = threading.RLock()


def lazy_names(package: str) -> tuple[list[str], Callable[[str], Any]]:
    """`__all__` and `__getattr__` for the names that the package imports under TYPE_CHECKING."""
    tree = ast.parse(inspect.getsource(sys.modules[package]))
    guarded = next(statement for statement in tree.body if isinstance(statement, ast.If))
    homes = {
        alias.name: statement.module
        for statement in guarded.body
        if isinstance(statement, ast.ImportFrom) and statement.module
        for alias in statement.names
    }

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        # As torchao loads, it logs that it lacks CUDA libraries which hexport never uses.
        with _importing:
            before = logging.root.manager.disable
            logging.disable(max(before, logging.WARNING))
            try:
                module = importlib.import_module(homes[name])
            finally:
                logging.disable(before)
        setattr(sys.modules[package], name, getattr(module, name))
        return getattr(module, name)

    return list(homes), find
