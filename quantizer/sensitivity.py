"""How much of the output's error each rounding causes.

One backward pass from a random direction gives every tensor's gradient. The squared gradient
times the squared rounding error then estimates the noise that reaches the output.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from hexport.backend.execution import Partition
from hexport.backend.frontend.selectors import unit_of
from hexport.backend.ir import Encoding, Graph, Node, interpreter
from hexport.backend.ir.conversion import Tensors, rounded
from hexport.quantizer.calibration import Calibration
from hexport.quantizer.recipe import Recipe


@dataclass
class Noise:
    """As shares of the signal's power, keyed by the nodes of the calibrated graphs."""

    results: defaultdict[Node, float] = field(default_factory=lambda: defaultdict(float))
    weights: defaultdict[Node, float] = field(default_factory=lambda: defaultdict(float))


def _measure(exact: Graph, encoded: Graph, inputs: Tensors, noise: Noise) -> list[torch.Tensor]:
    twins = dict(zip(exact.steps, encoded.steps, strict=True))
    errors: list[tuple[dict[Node, float], Node, torch.Tensor, torch.Tensor]] = []

    def step(node: Node, values: list[torch.Tensor]) -> list[torch.Tensor]:
        with torch.enable_grad():
            first, *others = interpreter.evaluate(node, values)
        if not first.is_floating_point():
            return [first, *others]
        first = first if first.requires_grad else first.detach().requires_grad_()
        twin = twins[node]
        if isinstance(twin.output.encoding, Encoding):
            error = rounded(first, twin.output.encoding) - first
            errors.append((noise.results, node, first, error))
        if node.op.weight_axes and twin.inputs[1].encoding:
            given = zip(twin.inputs, values, strict=True)
            constants = [interpreter.value_of(t) if t.is_constant else x for t, x in given]
            error = interpreter.evaluate(node, constants)[0] - first
            errors.append((noise.weights, node, first, error))
        return [first, *others]

    outputs = interpreter.run(exact, inputs, step)
    reals = [output for output in outputs if output.requires_grad and output.any()]
    if reals and errors:
        generator = torch.Generator().manual_seed(0)
        directions = [torch.randn(x.shape, generator=generator).sign() / x.norm() for x in reals]
        watched = [x for _, _, x, _ in errors]
        gradients = torch.autograd.grad(reals, watched, directions, allow_unused=True)
        for (totals, node, _, error), gradient in zip(errors, gradients, strict=True):
            if gradient is not None:
                totals[node] += (gradient * error).nan_to_num(0, 0, 0).square().sum().item()
    return [output.detach() for output in outputs]


def measure(calibration: Calibration, recipe: Recipe) -> Noise:
    noise, encoded = Noise(), calibration.encoded(recipe, narrow_factors=False)

    def run(part: Partition, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return _measure(part.graph, encoded[part], inputs, noise)

    calibration.run(run)
    return noise


def units(calibration: Calibration) -> dict[Node, str]:
    """What a recipe calls each node of the calibrated graphs."""
    found: dict[Any, Any] = {}
    for plan in calibration.plans.values():
        names = {node.name: unit_of(node) for node in plan.program.operators}
        for part in plan.partitions:
            nodes = calibration.statistics[part].graph.nodes
            found |= {node: names[node.origin] for node in nodes if node.origin in names}
    return found


def worst_layers(calibration: Calibration, recipe: Recipe, count: int = 4) -> str:
    noise, unit = measure(calibration, recipe), units(calibration)
    shares = defaultdict[str, float](float)
    for node, power in (*noise.results.items(), *noise.weights.items()):
        shares[unit.get(node, "the inputs")] += power
    total = sum(shares.values())
    worst = heapq.nlargest(count, shares, key=shares.__getitem__)
    named = [f"{name!r} ({shares[name] / total:.0%})" for name in worst]
    return ", ".join(named) or "no single layer"


def by_harm(calibration: Calibration, narrow: Recipe) -> list[str]:
    """The units that have weights, in the order of the error that each adds for their number."""
    noise, unit = measure(calibration, narrow), units(calibration)
    harm, sizes = defaultdict[str, float](float), defaultdict[str, int](int)
    for node in (node for node in noise.weights if node in unit):
        harm[unit[node]] += noise.weights[node]
        sizes[unit[node]] += node.inputs[1].size
    return sorted(harm, key=lambda name: harm[name] / sizes[name])
