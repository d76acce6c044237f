"""Chooses among the methods that were built for several input shapes."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hexport.backend.errors import InvalidInputError
from hexport.backend.ir.conversion import fitted
from hexport.backend.ir.graph import Shape
from hexport.runtime.pte import MethodSpec, TensorSpec

METHOD = "hexport_buckets"
"""A method with no inputs that returns this table as JSON."""
_VERSION = 1


Specs = Mapping[str, MethodSpec]
Ends = Mapping[str, Sequence[Sequence[Shape]]]
"""For each method, the shapes of its inputs and those of its outputs."""
_INPUTS, _OUTPUTS = 0, 1
Axis = tuple[int, int]
"""A tensor's position among the inputs or the outputs, and one of its axes."""


def varying_axes(buckets: Sequence[Sequence[Shape]]) -> dict[tuple[int, ...], list[Axis]]:
    """The axes that differ between the buckets, by their length in each."""
    found = defaultdict(list)
    for position, shapes in enumerate(zip(*buckets, strict=True)):
        for axis, sizes in enumerate(zip(*shapes, strict=False)):
            if len(set(sizes)) > 1:
                found[sizes].append((position, axis))
    return dict(found)


@dataclass(frozen=True)
class Buckets:
    methods: Sequence[str]
    padding: Sequence[float | None]
    """What each input may be padded with, at the end of the axes that vary. None forbids it."""
    follows: Sequence[Sequence[int]] = ()
    """Rows of an output, counted from the end, its axis, and the input and axis that it follows.

    Only for those that are as long as several of the inputs' axes, in every bucket.
    """

    def _varying(self, ends: Ends, side: int) -> dict[tuple[int, ...], list[Axis]]:
        return varying_axes([ends[m][side] for m in self.methods])

    def pick(self, ends: Ends, inputs: Sequence[Any]) -> tuple[str, list[Any]]:
        """The smallest method that the inputs fit, and the inputs padded to its shapes."""
        shapes = {name: ends[name][_INPUTS] for name in self.methods}
        varying = [axis for axes in self._varying(ends, _INPUTS).values() for axis in axes]
        paddable = {axis for axis in varying if self.padding[axis[0]] is not None}
        for name in sorted(shapes, key=lambda name: sum(map(math.prod, shapes[name]))):
            if len(inputs) != len(shapes[name]):
                return name, list(inputs)  # The method itself explains.
            if all(_fits(n, x, shapes[name][n], paddable) for n, x in enumerate(inputs)):
                return name, list(map(fitted, inputs, shapes[name], self.padding, strict=True))
        given = [list(x.shape) for x in inputs if isinstance(x, torch.Tensor)]
        known = "; ".join(str([list(shape) for shape in each]) for each in shapes.values())
        hint = "To pad, lower with padding=."
        if any(fill is not None for fill in self.padding):
            hint = "Only an axis that differs between them is padded."
        raise InvalidInputError(f"No bucket fits the shapes {given}. There are: {known}. {hint}")

    def run(
        self, ends: Ends, inputs: Sequence[Any], call: Callable[..., Sequence[Any]]
    ) -> list[Any]:
        """Call the method that the inputs fit, on them padded, and give its outputs cropped."""
        return self.cropped(ends, inputs, call(*self.pick(ends, inputs)))

    def cropped(self, ends: Ends, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Cut the padding off each output axis that, in every bucket, is as long as an input's."""
        sources, cut = self._varying(ends, _INPUTS), list(outputs)
        told = {(output % len(cut), axis): [(n, a)] for output, axis, n, a in self.follows}
        for sizes, axes in self._varying(ends, _OUTPUTS).items():
            for output, axis in axes if sizes in sources else ():
                lengths = {inputs[n].shape[a] for n, a in told.get((output, axis), sources[sizes])}
                if len(lengths) > 1:
                    raise InvalidInputError(
                        f"The file does not say which of the lengths {sorted(lengths)} axis {axis} "
                        f"of output {output} has. Lower it again, with a bucket where they differ."
                    )
                cut[output] = cut[output].narrow(axis, 0, lengths.pop())
        return cut


def ends_of(specs: Specs) -> Ends:
    def shapes(method: MethodSpec, values: Sequence[int]) -> list[Shape]:
        found = (method.values[index] for index in values)
        return [spec.shape if isinstance(spec, TensorSpec) else () for spec in found]

    return {name: (shapes(m, m.inputs), shapes(m, m.outputs)) for name, m in specs.items()}


def _fits(position: int, x: Any, shape: Shape, paddable: set[Axis]) -> bool:
    if not isinstance(x, torch.Tensor):
        return True
    return x.dim() == len(shape) and all(
        length == size or (length < size and (position, axis) in paddable)
        for axis, (length, size) in enumerate(zip(x.shape, shape, strict=True))
    )


def to_json(tables: Mapping[str, Buckets]) -> str:
    methods = {name: {"methods": b.methods, "padding": b.padding} for name, b in tables.items()}
    follows = {name: table.follows for name, table in tables.items() if table.follows}
    table = {"version": _VERSION, "methods": methods}
    return json.dumps(table | {"follows": follows} if follows else table)


def read(specs: Specs) -> dict[str, Buckets]:
    if METHOD not in specs:
        return {}
    try:
        table = json.loads(specs[METHOD].values[0])
        if table["version"] > _VERSION:
            raise InvalidInputError("The file's buckets are from a newer hexport. Upgrade it.")
        follows = table.get("follows", {})
        found = {n: Buckets(**b, follows=follows.get(n, ())) for n, b in table["methods"].items()}
        if all(len(specs[m].inputs) == len(b.padding) for b in found.values() for m in b.methods):
            return found
    except json.JSONDecodeError, LookupError, TypeError, AttributeError:
        pass
    raise InvalidInputError("The .pte file is damaged: its table of buckets is unreadable.")
