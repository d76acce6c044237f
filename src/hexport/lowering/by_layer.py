"""`hexport.compare`: which layer is the first to go wrong."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.compile.emulation import on_emulator
from hexport.backend.errors import InvalidInputError
from hexport.backend.execution import Execution
from hexport.backend.formats.specs import Options
from hexport.backend.frontend.program import Program, module_of
from hexport.backend.frontend.registry import aten, target_of
from hexport.backend.ir.graph import HALF_MAX
from hexport.backend.socs import DEFAULT_SOC, Soc
from hexport.lowering.capture import Exportable, quiet
from hexport.lowering.job import Job
from hexport.lowering.request import Request, split_settings
from hexport.partitioner.plan import whereabouts
from hexport.quantizer.recipe import Recipe
from hexport.report.comparison import Comparison, Layer

_WRONG_DB = {False: 30.0, True: 12.0}
"""By whether the model is quantized."""


def _is_worth_exposing(node: Node, value: Any) -> bool:
    """A module's result. Exposing what is inside one would keep it from being fused."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or not value.numel():
        return False
    here = module_of(node)
    leaves = len(here) <= 1 or any(module_of(user) != here for user in node.users)
    before_norm = all(target_of(user) == aten.batch_norm.default for user in node.users)
    # A mask, or a value that is carried rescaled, could not leave in fp16.
    return leaves and not before_norm and bool(value.abs().max() < HALF_MAX / 4)


def compare(
    model: Exportable,
    example_inputs: Any = None,
    soc: str | Soc = DEFAULT_SOC,
    precision: str | Recipe | Path = "fp16",
    calibration: Any = None,
    threshold: float | None = None,
    **settings: Any,
) -> Comparison:
    """Lower as `lower` would, but with each layer's result exposed, and run it on the emulator."""
    asked, options = split_settings(settings)
    if precision != "auto":
        asked["min_sqnr"] = None
    asked["integer_io"] = False
    job = Job(model, example_inputs, Request(precision, calibration, **asked))
    target = Options.create(soc, **options)
    expected: dict[Node, torch.Tensor] = {}

    def taps(program: Program, inputs: Sequence[Any] | None) -> set[Node]:
        if inputs is None:
            raise InvalidInputError("Comparing needs example inputs.")
        values = Execution(program).evaluate(inputs)
        expected.update(
            (n, values[n]) for n in program.operators if _is_worth_exposing(n, values[n])
        )
        return set(expected)

    with quiet():
        job.prepare([target], taps)
        job.compile(target)
    layers = []
    for plan in job.plans.values():
        actual = plan.execution.evaluate(plan.survey.samples[0], on_emulator(target))
        for node in (n for n in plan.program.operators if n in expected and n in actual):
            name, module, source = whereabouts(node)
            layers.append(Layer(module, name, source, sqnr(expected[node], actual[node])))
    return Comparison(layers, _WRONG_DB[job.is_quantized] if threshold is None else threshold)
