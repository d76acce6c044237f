"""`precision="auto"`: the cheapest mix of precisions that is accurate enough.

Between two schemes, the choice that minimizes `cycles + price * noise` is a minimum cut, since
each cost depends on whether any, or all, of the layers around a tensor are narrow. The price is
searched for by simulation, and the compiler's estimate picks among the mixes that pass. What
accuracy is then left over goes to 4-bit weights.
"""

import bisect
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import networkx

from hexport.backend import passes
from hexport.backend.analysis import costs
from hexport.backend.compile import trials
from hexport.backend.errors import QnnError
from hexport.backend.execution import Partition
from hexport.backend.frontend.selectors import names_of, unit_of
from hexport.backend.ir import Graph, Node, Tensor, ops
from hexport.quantizer import sensitivity
from hexport.quantizer.calibration import Calibration
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.schemes import SCHEMES, is_supported

_MARGIN_DB = 1.0
"""Data that calibration did not see fares a little worse."""
_SEARCH_STEPS, _SHARES = 7, 16
_FOUR_BITS = {"8a8w": "8a4w", "16a8w_kv8": "16a4w_kv8", "16a8w": "16a4w"}
_MANY_WEIGHTS, _SHARE_FOR_WEIGHTS = 2**20, 0.25
"""4 bits are tried if there are so many, and streaming them takes this share of the cycles."""
_NARROW, _WIDE = "narrow side", "wide side"
# Read off the compiler's estimates: what the narrower scheme saves, or a conversion costs.
_SAVED_PER_PRODUCT, _SAVED_PER_ELEMENT, _CONVERSION_PER_ELEMENT = 1 / 9000, 1 / 25, 1 / 25


def _saving(node: Node) -> float:
    if count := node.multiplications:
        return count * (2 if node.op is ops.MatMul else 1) * _SAVED_PER_PRODUCT
    return 0 if node.op.normalizes else node.output.size * _SAVED_PER_ELEMENT


def _pinned(calibration: Calibration, fixed: Recipe) -> set[str]:
    operators = (node for plan in calibration.plans.values() for node in plan.program.operators)
    return {unit_of(n) for n in operators if fixed.overrides.keys() & set(names_of(n))}


def with_most_of(
    recipe: Recipe, changes: Mapping[str, str], passes: Callable[[Recipe], bool]
) -> Recipe:
    """With as many of the changes as still pass, taken from the first on in sixteenths."""
    ordered = list(changes.items())
    counts = sorted({-(-len(ordered) * step // _SHARES) for step in range(_SHARES + 1)})
    mixes = [recipe.changed(dict(ordered[:count])) for count in counts]
    return mixes[bisect.bisect_left(mixes, True, lo=1, key=lambda mix: not passes(mix)) - 1]


class _Mixer:
    def __init__(self, calibration: Calibration, fixed: Recipe, narrow: str, wide: str) -> None:
        self.fixed, self.narrow, self.wide = fixed, narrow, wide
        self.noise = sensitivity.measure(calibration, replace(fixed, precision=narrow))
        self.counts_weights = SCHEMES[narrow].weight_bits != SCHEMES[wide].weight_bits
        self.unit = {n: u for n, u in sensitivity.units(calibration).items() if not n.op.moves}
        self.pinned = _pinned(calibration, fixed)
        self.neighbours: dict[Node, set[str]] = {}
        """The units that write or read each node's result."""
        for statistics in calibration.statistics.values():
            readers: dict[Tensor, set[str]] = {}
            for node in reversed(statistics.graph.nodes):
                later = readers.get(node.output, set())
                own = {self.unit[node]} if node in self.unit else later
                self.neighbours[node] = own | later
                for tensor in node.inputs:
                    readers.setdefault(tensor, set()).update(own)

    def mix(self, price: float) -> Recipe:
        network = networkx.DiGraph()

        def charge(source: object, target: object, cycles: float) -> None:
            """Paid if the source is narrow and the target wide."""
            paid = network.get_edge_data(source, target, {"capacity": 0})["capacity"]
            network.add_edge(source, target, capacity=paid + round(cycles))

        network.add_nodes_from([_NARROW, _WIDE])
        for node, unit in self.unit.items():
            charge(_NARROW, unit, _saving(node))
            charge(unit, _WIDE, price * self.noise.weights[node] * self.counts_weights)
        for node, around in self.neighbours.items():
            if node in self.noise.results and around:
                conversion = node.output.size * _CONVERSION_PER_ELEMENT
                any_narrow, any_wide = (node, _NARROW), (node, _WIDE)
                charge(any_narrow, _WIDE, conversion + price * self.noise.results[node])
                charge(_NARROW, any_wide, conversion)
                network.add_edges_from((unit, any_narrow) for unit in around)
                network.add_edges_from((any_wide, unit) for unit in around)
        narrow = networkx.minimum_cut(network, _NARROW, _WIDE)[1][0]
        chosen = {unit: self.narrow for unit in self.unit.values() if unit in narrow - self.pinned}
        return replace(self.fixed, precision=self.wide).changed(chosen)


class Verdict(NamedTuple):
    figures: Mapping[str, float]
    missed: Sequence[str]
    """A few words on each that falls short."""


Judge = Callable[[Mapping[Partition, Graph]], Verdict]
"""Of finished graphs, by another measure than decibels."""


class Search:
    def __init__(
        self, calibration: Calibration, fixed: Recipe, target: float, judge: Judge | None = None
    ) -> None:
        """`fixed` holds the user's own overrides, which stay as they are."""
        self.calibration, self.fixed, self.target, self.judge = calibration, fixed, target, judge
        plan = next(iter(calibration.plans.values()))
        self.options, self.choices = plan.options, replace(plan.choices, printing=False)
        self._tried: dict[str, tuple[Recipe, Verdict]] = {}
        self._cycles: dict[str, float] = {}
        steps = (node for part in calibration.partitions for node in part.graph.steps)
        has_products = any(node.op is ops.MatMul for node in steps)
        names = "8a8w", *["16a8w_kv8"] * has_products, "16a8w", "fp16"
        self.ladder = [name for name in names if is_supported(SCHEMES[name], self.options.target)]

    def _verdict(self, recipe: Recipe) -> Verdict:
        graphs = self.calibration.encoded(recipe).items()
        plain = trials.without(self.choices, *passes.TUNING)
        with contextlib.suppress(QnnError):
            finished = {part: trials.finish(g, self.options, plain) for part, g in graphs}
            if not any(graph.refusals for graph in finished.values()):
                sqnr = self.calibration.predict(finished)
                if not sqnr >= self.target + _MARGIN_DB:
                    return Verdict({"sqnr": sqnr}, ["it has too few decibels"])
                figures, missed = self.judge(finished) if self.judge else ({}, [])
                return Verdict({"sqnr": sqnr, **figures}, missed)
        return Verdict({}, ["the compiler refuses it"])

    def passes(self, recipe: Recipe) -> bool:
        if (key := str(recipe)) not in self._tried:
            self._tried[key] = recipe, self._verdict(recipe)
        return not self._tried[key][1].missed

    def cycles(self, recipe: Recipe) -> float:
        if (key := str(recipe)) not in self._cycles:
            graphs = self.calibration.encoded(recipe)
            found = sum(trials.cost(g, self.options, self.choices)[1] for g in graphs.values())
            if all(found < other for other in self._cycles.values()):
                self.calibration.favourite = {key: graphs}
            self._cycles[key] = found
        return self._cycles[key]

    def mixes(self, narrow: str, wide: str) -> Iterator[Recipe]:
        """Ever narrower mixes that pass."""
        mixer, low, high = _Mixer(self.calibration, self.fixed, narrow, wide), 3.0, 13.0
        for _ in range(_SEARCH_STEPS):
            recipe = mixer.mix(10 ** ((low + high) / 2))
            if self.passes(recipe):
                yield recipe
                high = (low + high) / 2
            else:
                low = (low + high) / 2

    def candidates(self) -> list[Recipe]:
        """The first scheme that passes, and its mixes with a narrower one."""
        ladder = self.ladder
        uniforms = (replace(self.fixed, precision=name) for name in ladder)
        uniform = next(filter(self.passes, uniforms), replace(self.fixed, precision=ladder[-1]))
        if (name := uniform.precision) == ladder[0]:
            return [uniform]
        mixes = {
            str(mix): mix for mix in self.mixes("16a8w" if name == "fp16" else ladder[0], name)
        }
        return [uniform, *list(mixes.values())[-2:]]

    def _waits_for_weights(self, recipe: Recipe) -> bool:
        layers = (n for p in self.calibration.partitions for n in p.graph.steps if n.op.weight_axes)
        size = sum(tensor.size for tensor in {layer.inputs[1] for layer in layers})
        is_large = size >= _MANY_WEIGHTS
        return is_large and costs.streaming(size) > _SHARE_FOR_WEIGHTS * self.cycles(recipe)

    def with_fewer_bits(self, recipe: Recipe) -> Recipe:
        """With as many 4-bit layers as the target leaves room for, where those could pay."""
        if recipe.precision not in _FOUR_BITS or not self.passes(recipe):
            return recipe
        if (self.target == -math.inf and not self.judge) or not self._waits_for_weights(recipe):
            return recipe
        pinned = _pinned(self.calibration, self.fixed)
        layers = (u for n, u in sensitivity.units(self.calibration).items() if n.op.weight_axes)
        narrower = {
            unit: _FOUR_BITS[recipe.overrides.get(unit, recipe.precision)]
            for unit in layers
            if unit not in pinned
        }
        best = narrowest = replace(recipe, gptq=True).changed(narrower)
        if not self.passes(narrowest):
            order = [u for u in sensitivity.by_harm(self.calibration, narrowest) if u in narrower]
            changes = {unit: narrower[unit] for unit in order}
            best = with_most_of(replace(recipe, gptq=True), changes, self.passes)
        return recipe if best.overrides == recipe.overrides else min(recipe, best, key=self.cycles)

    def best(self) -> Recipe:
        first, *others = self.candidates()
        return self.with_fewer_bits(min(first, *others, key=self.cycles) if others else first)

    def tradeoff(self) -> list[tuple[Recipe, float, Verdict]]:
        """Each scheme alone, and all else that was tried, the cheapest first. Each is compiled."""
        for name in self.ladder:
            self.passes(replace(self.fixed, precision=name))
        costed = ((r, self.cycles(r), found) for r, found in self._tried.values() if found.figures)
        return sorted((row for row in costed if row[1] < math.inf), key=lambda row: row[1])
