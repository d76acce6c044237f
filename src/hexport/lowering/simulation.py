"""A lowered model in PyTorch, rounded as the NPU rounds it."""

import copy
import functools
import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from hexport.backend.compat.pytorch import pytree
from hexport.backend.compile.simulation import Simulator, clipped_shares
from hexport.backend.errors import InvalidInputError
from hexport.backend.execution import Execution, Partition, RunPart, State
from hexport.backend.formats.specs import Options
from hexport.backend.frontend.program import innermost_module
from hexport.backend.ir import Graph
from hexport.lowering.capture import Captured, ImageInput, Inputs, run_eagerly
from hexport.partitioner.plan import Plan
from hexport.runtime import nesting
from hexport.runtime.buckets import Buckets, Ends
from hexport.runtime.tensors import as_tensor

_MOST_SATURATED, _LEAST_SHARE = 3, 1e-4

Flat = Callable[[str, list[Any]], Sequence[Any]]
"""Runs a method, or one bucket of it, on flat inputs of exactly its shapes."""


def _shapes(values: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(getattr(x, "shape", ())) for x in values]


class _Watch:
    """Runs partitions, and notes the layers that lose power to the ends of their ranges."""

    def __init__(self) -> None:
        self._shares: dict[str, float] = {}

    def __call__(self, part: Partition, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        outputs, found = clipped_shares(part.encoded, inputs)
        modules = {node.name: innermost_module(node) or node.name for node in part.nodes}
        for origin, share in found.items():
            name = modules.get(origin, "the inputs")
            self._shares[name] = max(self._shares.get(name, 0), share)
        return outputs

    def worst(self) -> list[str]:
        ranked = heapq.nlargest(_MOST_SATURATED, self._shares.items(), key=lambda pair: pair[1])
        return [f"{name} ({share:.2%})" for name, share in ranked if share >= _LEAST_SHARE]


def saturated_in(plan: Plan, flat: Sequence[Any]) -> list[str]:
    plan.execution.run(flat, watch := _Watch())
    return watch.worst()


@dataclass(frozen=True)
class Interface:
    """Between what the model takes and gives, and the flat tensors of a file's methods."""

    plans: Mapping[str, Plan]
    captured: Mapping[str, Captured]
    buckets: Mapping[str, Buckets]
    image: ImageInput | None

    def as_it_stands(self) -> Interface:
        """Lowering for the next SoC goes on to change the plans and their partitions."""
        plans = {name: copy.copy(plan) for name, plan in self.plans.items()}
        for plan in plans.values():
            plan.partitions = [replace(part, compiled=None) for part in plan.partitions]
            plan.execution = Execution(plan.program, plan.partitions)
        return replace(self, plans=plans)

    @property
    def options(self) -> Options:
        return next(iter(self.plans.values())).options

    def method(self, name: str | None) -> str:
        if name is None and ("forward" in self.captured or len(self.captured) == 1):
            return "forward" if "forward" in self.captured else next(iter(self.captured))
        if name is None or name not in self.captured:
            raise InvalidInputError(f"Name one of the file's methods: {[*self.captured]}.")
        return name

    def _inputs(self, given: Any) -> Inputs:
        return Inputs.of(self.image.applied(given) if self.image else given)

    @functools.cached_property
    def _ends(self) -> Ends:
        programs = {name: plan.program for name, plan in self.plans.items()}
        sides = {name: (each.user_inputs, each.user_outputs) for name, each in programs.items()}
        return {
            name: [_shapes([getattr(x, "meta", {}).get("val") for x in side]) for side in both]
            for name, both in sides.items()
        }

    def flatten(self, method: str, given: Any) -> list[Any]:
        inputs, spec = self._inputs(given), self.captured[method].exported.call_spec.in_spec
        shape = spec.unflatten(range(spec.num_leaves))
        return list(map(as_tensor, nesting.flatten(shape, inputs.args, inputs.kwargs)))

    def _in_batches(self, method: str, flat: list[Any], run: Flat) -> Sequence[Any]:
        """A loader's batch may hold several of the file's, and its last may hold too few."""
        given, wanted = _shapes(flat), self._ends[method][0]
        pairs = [pair for pair in zip(given, wanted, strict=False) if any(pair)]
        fixed = [(a, b) for a, b in pairs if all(isinstance(size, int) for size in b)]
        if len(given) == len(wanted) and all(a == b for a, b in fixed):
            return run(method, flat)
        rows = {(a[0], b[0]) if a and b and a[1:] == b[1:] else (0, 0) for a, b in pairs}
        count, step = rows.pop() if len(rows) == 1 and len(given) == len(wanted) else (0, 0)
        if not count or any(shape[:1] != (step,) for shape in self._ends[method][1]):
            raise InvalidInputError(f"The inputs have the shapes {given}, and must have {wanted}.")
        picks = (torch.arange(start, start + step) % count for start in range(0, count, step))
        parts = (run(method, [x[n] if torch.is_tensor(x) else x for x in flat]) for n in picks)
        return [torch.cat(pieces)[:count] for pieces in zip(*parts, strict=True)]

    def through(self, run: Flat, method: str) -> Callable[[Any], Any]:
        """From inputs as `lower` takes its example, to outputs as the model gives them."""
        spec, table = self.captured[method].exported.call_spec.out_spec, self.buckets.get(method)

        def call(given: Any) -> Any:
            flat = self.flatten(method, given)
            found = (
                table.run(self._ends, flat, run) if table else self._in_batches(method, flat, run)
            )
            return spec.unflatten(found[len(found) - spec.num_leaves :])

        return call

    def in_pytorch(self, method: str) -> Callable[[Any], Any]:
        state: State = {}
        return lambda given: run_eagerly(self.captured[method].model, self._inputs(given), state)

    def on(self, run_part: RunPart) -> Flat:
        """With state of its own."""
        state: State = {}
        return lambda method, flat: self.plans[method].execution.run(flat, run_part, state)

    def simulated(self, finished: Mapping[Partition, Graph] | None = None) -> RunPart:
        @functools.cache
        def prepared(part: Partition) -> Simulator:
            return Simulator(finished[part] if finished else part.finished, self.options)

        return lambda part, inputs: prepared(part)(inputs)

    def saturated(self, method: str, given: Any) -> list[str]:
        watch = _Watch()
        self.through(self.on(watch), method)(given)
        return watch.worst()


class Simulation:
    """Call it like the model. It keeps state between calls, and takes batches of any size."""

    def __init__(self, interface: Interface) -> None:
        self._interface, self._run_part = interface, interface.simulated()
        self.reset()

    def reset(self) -> None:
        self._flat = self._interface.on(self._run_part)

    def run(self, method: str | None, /, *inputs: Any, **keywords: Any) -> Any:
        call = self._interface.through(self._flat, self._interface.method(method))
        return pytree.tree_map_only(torch.Tensor, torch.clone, call(Inputs(inputs, keywords)))

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        return self.run(None, *inputs, **keywords)
