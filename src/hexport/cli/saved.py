"""A saved .pte as the commands use it: its method, its processor, and inputs that fit it."""

import functools
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import blob
from hexport.backend.ir.conversion import as_stored
from hexport.cli import datafiles, feeding
from hexport.runtime import buckets, contexts, nesting, pte
from hexport.runtime.device import Device


def device_of(arguments: Namespace) -> Device | None:
    if arguments.device is None:
        return None
    return Device(arguments.device or None, arguments.sdk, arguments.runner, arguments.soc)


class Saved:
    def __init__(self, data: blob.Bytes, arguments: Namespace) -> None:
        self.data, self.methods, self._arguments = data, pte.read(data), arguments
        usual = "forward" if len(self.methods) > 1 else next(iter(self.methods))
        self.method: str = arguments.method or usual
        if self.method not in self.methods:
            raise InvalidInputError(f"Choose one of {list(self.methods)} with --method.")
        self.spec = self.methods[self.method]
        self.ends = [self.spec.values[index] for index in self.spec.inputs]
        self.encodings = contexts.edge_encodings(self.method, self.spec)
        self._names = nesting.input_names(self.spec)
        named = zip(self._names, self.ends, strict=True)
        self.wanted = [
            datafiles.Wanted(n, x.dtype, x.shape) for n, x in named if hasattr(x, "shape")
        ]

    @functools.cached_property
    def processor(self) -> Any:
        table = buckets.read(self.methods).get(self.method)
        names = table.methods if table else [self.method]
        return feeding.processor_of(self._arguments, [self.methods[name] for name in names])

    def read(self, path: str) -> feeding.Data:
        is_raw = datafiles.has_arrays(Path(path)) or datafiles.is_input_list(Path(path))
        return feeding.Data(Path(path), None if is_raw else self.processor, self.wanted)

    def flat(self, given: Any) -> list[Any]:
        """The file's inputs for the model's."""
        if isinstance(given, Mapping) and given.keys() == set(self._names):
            given = [given[name] for name in self._names]
        flat = pytree.tree_leaves(given)
        if len(flat) != len(self.ends):
            return flat  # Running it explains.
        if isinstance(given, Mapping) and "pixel_values" in given and self._takes_pixels:
            flat[0] = self.processor.pixel_input().pixels(flat[0])
        return as_stored(flat, self.encodings[0])

    @property
    def _takes_pixels(self) -> bool:
        return feeding.takes_pixels(self.ends[0]) and bool(self.processor)
