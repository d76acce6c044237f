"""Analyses the values of a whole program, before any of it is placed."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from hexport.backend.analysis import hazards, inputs
from hexport.backend.analysis.values import Facts, Trait, Values
from hexport.backend.errors import HexportError, InvalidInputError
from hexport.backend.frontend import node_marks
from hexport.backend.frontend.program import Program, is_integer, results_of
from hexport.backend.frontend.registry import Role, aten, lowering_of, target_of
from hexport.backend.frontend.translate import sketch
from hexport.backend.ir import ANY, FLAG, Bounds, Tensor, ops
from hexport.backend.ir.conversion import in_reals

Range = tuple[float, float]
InputRanges = Mapping[str | int, Range] | Sequence[Range | None] | None

_MASKS = "of 0 and 1. If it is not, give its range in input_ranges", "that is added to scores"
_REMAINDERS = {aten.remainder.Scalar, aten.fmod.Scalar}
_WIDENING = {aten.__lshift__, aten.bitwise_left_shift, aten.pow}
_EXACT = Trait.COUNTED | Trait.POSITION | Trait.GIVEN | Trait.SPECTRUM


@dataclass(frozen=True)
class Scenario:
    """Inputs that a file must be right on."""

    inputs: list[Any]
    scale: float = 1
    is_example: bool = False
    """The user gave them, so they are within the model's domain. Made-up ones may not be."""

    @contextlib.contextmanager
    def forgiving(self) -> Iterator[None]:
        """Made-up inputs can make the model itself fail, as when they become an index."""
        try:
            yield
        except (RuntimeError, IndexError, ValueError) as error:
            if self.is_example or isinstance(error, HexportError):
                raise


def _ranges_by_node(program: Program, ranges: InputRanges) -> dict[Node, Range]:
    nodes = program.user_inputs
    known: dict[str | int, Node] = {n.name: n for n in nodes} | dict(enumerate(nodes))
    found = {}
    for key, limits in ranges.items() if isinstance(ranges, Mapping) else enumerate(ranges or ()):
        if key not in known:
            names = ", ".join(node.name for node in nodes)
            raise InvalidInputError(f"input_ranges names {key!r}, and the inputs are {names}.")
        match limits:
            case (int() | float() as low, int() | float() as high) if 0 <= high - low < math.inf:
                found[known[key]] = low, high
            case _ if limits is not None:
                wanted = f"a finite (low, high) for {key!r}"
                raise InvalidInputError(f"input_ranges needs {wanted}, not {limits!r}.")
    return found


def noise_like(like: torch.Tensor) -> torch.Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like.dtype)


def made_up(node: Node) -> Any:
    """A value for a node that has none: unit noise, or zeros, which any index may be."""

    def like(fake: Any) -> Any:
        if not isinstance(fake, torch.Tensor):
            return int(fake) if isinstance(fake, torch.SymInt) else fake
        blank = torch.zeros([int(size) for size in fake.shape], dtype=fake.dtype)
        return blank if is_integer(blank) else noise_like(blank)

    value = node.meta.get("val")
    return list(map(like, value)) if isinstance(value, tuple | list) else like(value)


class Survey:
    def __init__(
        self,
        program: Program,
        samples: Sequence[Sequence[Any]] = (),
        ranges: InputRanges = None,
        totals: set[int] | None = None,
        has_cpu: bool = True,
    ) -> None:
        """`samples` are inputs, the example first.

        The surveys of a file's methods share `totals`, the addresses of state that accumulates.
        Unless it `has_cpu` to turn to, an int64 is taken to fit 32 bits if its examples easily do.
        """
        self.has_cpu, self._narrowed = has_cpu, list[Node]()
        self.program, self.samples, self.ranges = program, samples, ranges
        self.graph, self.sketched = sketch(program)
        self._tensors = {node: value.tensor for node, value in self.sketched.items()}
        self._declared = _ranges_by_node(program, ranges)
        self._totals = set() if totals is None else totals
        self._accumulating: set[str] = set()
        for node, result in program.updates().items():
            if node in self._tensors and result in self._tensors:
                before, after = self._tensors[node], self._tensors[result]
                if path := inputs.accumulation(before, after, self.graph.nodes):
                    self._accumulating |= {step.origin for step in path if step.origin}
                    self._totals.add(program.initial_state()[node][1].data_ptr())

    def renewed(self) -> Survey:
        """Of the same program, after an edit."""
        return Survey(self.program, self.samples, self.ranges, self._totals, self.has_cpu)

    def _seen(self, position: int) -> list[torch.Tensor]:
        given = (sample[position] for sample in self.samples)
        return [in_reals(x) for x in given if isinstance(x, torch.Tensor) and x.numel()]

    def _given(self) -> dict[Tensor, Facts]:
        given, usage, consumers = {}, Values(self.graph, {}), self.graph.consumers()
        for position, node in enumerate(self.program.user_inputs):
            tensor, seen = self._tensors.get(node), self._seen(position)
            if tensor is None:
                continue
            if node not in self._declared:
                facts = inputs.facts_of(tensor, results_of(node)[0].dtype, seen, usage, consumers)
                if facts.has(Trait.WIDE) and not self.has_cpu and not inputs.nears_32_bits(seen):
                    facts = Facts(facts.bounds, facts.traits & ~Trait.WIDE)
                    self._narrowed.append(node)
                given[tensor] = facts
                continue
            low, high = self._declared[node]
            given[tensor] = inputs.declared(tensor, low, high)
            if any(x.min() < low or x.max() > high for x in seen[:1]):
                raise InvalidInputError(
                    f"The example of {node.name} is outside its declared range, {low} to {high}."
                )
        for node, (_, x) in self.program.initial_state().items():
            if node in self._tensors and (
                x.data_ptr() in self._totals or not x.is_floating_point()
            ):
                traits = Trait.COUNTED | (Trait.TOTAL if x.is_floating_point() else Trait.NONE)
                given[self._tensors[node]] = Facts(FLAG if x.dtype == torch.bool else ANY, traits)
        return given | self._told_by_operators()

    def _told_by_operators(self) -> dict[Tensor, Facts]:
        """What the IR does not show, of transforms and of operators with no lowering."""
        told = {}
        spectral = {node.name for node in self.program.operators if node_marks.is_transform(node)}
        for step in self.graph.nodes:
            if step.origin in spectral:
                told[step.output] = Facts(ANY, Trait.SPECTRUM)
        for node in filter(self._tensors.__contains__, self.program.operators):
            target, dtype = target_of(node), results_of(node)[0].dtype
            if target in _REMAINDERS and dtype.is_floating_point:
                size = abs(float(node.args[1]))  # type: ignore[arg-type]
                told[self._tensors[node]] = Facts(Bounds(-size, size))
            elif dtype == torch.int64 and self._may_widen(node):
                told[self._tensors[node]] = Facts(ANY, Trait.WIDE)
        return told

    def _may_widen(self, node: Node) -> bool:
        if torch.Tag.pointwise not in getattr(target_of(node), "tags", ()):
            return False
        fixed = (x for x in node.args if not isinstance(x, Node) or self.program.is_constant(x))
        constants = [self.program.value(x) if isinstance(x, Node) else x for x in fixed]
        numbers = [torch.as_tensor(x) for x in constants if isinstance(x, int | torch.Tensor)]
        is_large = any(x.numel() and x.double().abs().max() >= 2**31 for x in numbers)
        return is_large or (target_of(node).overloadpacket in _WIDENING and not lowering_of(node))

    @functools.cached_property
    def values(self) -> Values:
        given = self._given()
        values = Values(self.graph, given)
        types = {node.name: [x.dtype for x in results_of(node)] for node in self.program.operators}
        in_64_bits = {name for name in types if types[name] == [torch.int64]} - self._divisions
        too_wide = hazards.overflowing_products(values, in_64_bits)
        later = dict.fromkeys(too_wide, Facts(ANY, Trait.WIDE))
        for node, result in self.program.updates().items():  # State holds what was written to it.
            if node in self._tensors and result in self._tensors:
                if values[self._tensors[result]].has(Trait.POSITION):
                    buffer = self._tensors[node]
                    later.setdefault(buffer, given.get(buffer, Facts(ANY, Trait.POSITION)))
        return Values(self.graph, given | later) if later else values

    @functools.cached_property
    def _divisions(self) -> set[str]:
        """They multiply a quotient back, which cannot overflow."""
        return {step.origin for step in self.graph.nodes if step.op is ops.Divide}

    def facts(self, node: Node) -> Facts:
        return self.values[self._tensors[node]] if node in self._tensors else Facts()

    def feeds_layer(self, node: Node) -> bool:
        return self._tensors.get(node) in self.values.before_layers

    def is_mask(self, node: Node) -> bool:
        """Whether an input was taken for a mask: of 0 and 1, or one that is added to scores."""
        facts = self.facts(node)
        return facts.has(Trait.MASK) or (facts.bounds == FLAG and node not in self._declared)

    @functools.cached_property
    def finite_masks(self) -> set[Node]:
        """The inputs that are added to scores, and have not been seen to hold -inf."""
        nodes = enumerate(self.program.user_inputs)
        masks = {node: self._seen(n) for n, node in nodes if self.facts(node).has(Trait.MASK)}
        return {
            node for node, seen in masks.items() if seen and all(x.isfinite().all() for x in seen)
        }

    @property
    def notes(self) -> list[str]:
        masks = [
            f"The input {x.name} was taken for a mask {_MASKS[self.facts(x).has(Trait.MASK)]}."
            for x in self.program.user_inputs
            if self.is_mask(x) and results_of(x)[0].dtype != torch.bool
        ]
        return masks + [f"The input {n.name} was taken to fit 32 bits." for n in self._narrowed]

    @functools.cached_property
    def reasons(self) -> dict[Node, str]:
        """Why the NPU would get these nodes wrong, on some input."""
        named = hazards.of_program(self.values)
        named |= dict.fromkeys(self._accumulating, hazards.ACCUMULATES)
        computing = {step.origin for step in self.graph.nodes}
        found: dict[Node, str] = {}
        for node in reversed(self.program.operators):
            lowering = lowering_of(node)
            only_moves = node.name not in computing or (lowering and lowering.role == Role.MOVE)
            readers = [found[user] for user in node.users if user in found]
            if node.name in named:
                found[node] = named[node.name]
            elif readers and only_moves and self._must_stay_exact(node):
                found[node] = readers[0]  # A trip through the NPU would round it.
        return found

    def _must_stay_exact(self, node: Node) -> bool:
        parts = [node, *(user for user in node.users if user.target is operator.getitem)]
        facts = [self.facts(part) for part in parts]
        return any((f.has(_EXACT) and not f.is_exact) or f.has(Trait.WIDE) for f in facts)

    def signals(self, sample: Sequence[Any]) -> list[int]:
        """The positions of its tensors that are not masks."""
        nodes = self.program.user_inputs
        tensors = (n for n, x in enumerate(sample) if isinstance(x, torch.Tensor) and x.numel())
        return [position for position in tensors if not self.is_mask(nodes[position])]

    def scenarios(self, rescaled: bool) -> list[Scenario]:
        """The example and, if `rescaled`, the same with its real inputs larger and smaller."""
        nodes = self.program.user_inputs
        given = list(self.samples[0] if self.samples else map(made_up, nodes))
        signals = [n for n in self.signals(given) if not is_integer(given[n])]
        blank = [position for position in signals if not given[position].any()]
        for position in blank:
            given[position] = self._scaled(nodes[position], noise_like(given[position]), 1)
        found = [Scenario(given, is_example=bool(self.samples) and not blank)]
        # A model in fp16 overflows where we do.
        rescaled = rescaled and any(given[position].dtype != torch.float16 for position in signals)
        for scale in (inputs.MARGIN, 1 / inputs.MARGIN) if rescaled else ():
            changed = [
                (self._scaled if position in signals else self._filled)(node, x, scale)
                for position, (node, x) in enumerate(zip(nodes, given, strict=True))
            ]
            found.append(Scenario(changed, scale))
        return found

    def _scaled(self, node: Node, x: torch.Tensor, scale: float) -> torch.Tensor:
        if node not in self._declared or x.is_complex():
            return x * scale
        low, high = self._declared[node]
        if scale > 1:
            scale = max(-low, high) / (x.abs().max().item() or 1)
        return (x * scale).clamp(low, high)

    def _filled(self, node: Node, x: Any, scale: float) -> Any:
        """A mask lets most through when it is full."""
        return torch.ones_like(x) if scale > 1 and self.facts(node).bounds == FLAG else x
