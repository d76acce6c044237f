"""Chooses among the methods that were built for several input shapes."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from hexport.backend.errors import InvalidInputError
from hexport.runtime.pte import MethodSpec, TensorSpec

METHOD = "hexport_buckets"
"""A method with no inputs that returns this table as JSON."""
_VERSION = 1


@dataclass(frozen=True)
class Buckets:
    methods: Sequence[str]
    padding: Sequence[float | None]
    """What each input may be padded with, at the end of its axes. None forbids it."""

    def pick(self, specs: Mapping[str, MethodSpec], inputs: Sequence[Any]) -> tuple[str, list[Any]]:
        """The smallest method that the inputs fit, and the inputs padded to its shapes."""
        shapes = {name: _shapes(specs[name], specs[name].inputs) for name in self.methods}
        for name in sorted(shapes, key=lambda name: sum(map(math.prod, shapes[name]))):
            if len(inputs) != len(shapes[name]):
                return name, list(inputs)  # The method itself explains.
            triples = list(zip(inputs, shapes[name], self.padding, strict=True))
            if all(_fits(*triple) for triple in triples):
                return name, [_padded(*triple) for triple in triples]
        given = [list(x.shape) for x in inputs if isinstance(x, torch.Tensor)]
        known = "; ".join(str([list(shape) for shape in each]) for each in shapes.values())
        hint = "" if any(v is not None for v in self.padding) else " To pad, lower with padding=."
        raise InvalidInputError(f"No bucket fits the shapes {given}. There are: {known}.{hint}")

    def cropped(
        self,
        specs: Mapping[str, MethodSpec],
        name: str,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> list[Any]:
        """Cut the padding off each output axis that, in every bucket, is as long as an input's."""

        def axes(side: str) -> list[list[tuple[int, ...]]]:
            shapes = [_shapes(specs[m], getattr(specs[m], side)) for m in self.methods]
            return [list(zip(*each, strict=True)) for each in zip(*shapes, strict=True)]

        lengths = {
            sizes: length
            for x, each in zip(inputs, axes("inputs"), strict=True)
            for sizes, length in zip(each, getattr(x, "shape", ()), strict=True)
            if len(set(sizes)) > 1
        }
        return [
            output[tuple(slice(lengths.get(sizes)) for sizes in each)] if each else output
            for output, each in zip(outputs, axes("outputs"), strict=True)
        ]


def _shapes(method: MethodSpec, values: Sequence[int]) -> list[tuple[int, ...]]:
    specs = (method.values[index] for index in values)
    return [spec.shape if isinstance(spec, TensorSpec) else () for spec in specs]


def _fits(x: Any, shape: tuple[int, ...], fill: float | None) -> bool:
    if not isinstance(x, torch.Tensor) or x.shape == shape:
        return True
    return fill is not None and x.dim() == len(shape) and all(map(int.__le__, x.shape, shape))


def _padded(x: Any, shape: tuple[int, ...], fill: float | None) -> Any:
    if not isinstance(x, torch.Tensor) or x.shape == shape:
        return x
    padded = x.new_full(shape, fill or 0)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def to_json(tables: Mapping[str, Buckets]) -> str:
    return json.dumps({"version": _VERSION, "methods": {n: asdict(b) for n, b in tables.items()}})


def read(specs: Mapping[str, MethodSpec]) -> dict[str, Buckets]:
    if METHOD not in specs:
        return {}
    try:
        table = json.loads(specs[METHOD].values[0])
        if table["version"] > _VERSION:
            raise InvalidInputError("The file's buckets are from a newer hexport. Upgrade it.")
        found = {name: Buckets(**fields) for name, fields in table["methods"].items()}
        if all(len(specs[m].inputs) == len(b.padding) for b in found.values() for m in b.methods):
            return found
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError):
        pass
    raise InvalidInputError("The .pte file is damaged: its table of buckets is unreadable.")
