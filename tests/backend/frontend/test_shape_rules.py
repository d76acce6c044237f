"""Operators at the edges of their shape rules, where HTP's own kernels have gone wrong."""

import random

import pytest
import torch
from generators import GENERATORS
from support import LEAST_DB, Function, compiled_plan, eager, own_ranges, quick, run_plan

CALLS_A_GRAPH = 8
WHOLE_NUMBERS = {"integer_broadcast", "integer_reduction", "logic_broadcast"}
STEPS = {"fp16": 3e-3, "16a8w": 2e-2, "8a8w": 6e-2}
"""The largest error allowed anywhere, as a share of the largest value."""


def check_calls(name, precision, seed):
    torch.manual_seed(seed)
    chance = random.Random(seed)
    calls = [GENERATORS[name](chance) for _ in range(CALLS_A_GRAPH)]
    inputs = tuple(x for _, given in calls for x in given)

    def function(*given):
        remaining = iter(given[len(given) - len(inputs) :])
        return [op(*(next(remaining) for _ in arguments)) for op, arguments in calls]

    model = Function(function, *(op for op, _ in calls if isinstance(op, torch.nn.Module)))
    plan = compiled_plan(model, inputs, precision, input_ranges=own_ranges(inputs))
    # One call in a few hundred meets a fault in Qualcomm's own kernels, which lowering catches.
    assert all("Qualcomm's" in fallback.reason for fallback in plan.fallbacks), plan.fallbacks
    assert len(plan.fallbacks) <= 1, plan.fallbacks
    for (op, given), found, expected in zip(
        calls, run_plan(plan, inputs), eager(model, inputs), strict=True
    ):
        peak = expected.abs().max().item() if expected.is_floating_point() else 0
        if peak and precision != "fp16":  # Inputs are rounded too, to steps of their own range.
            peak = max(peak, *(x.abs().max().item() for x in given if x.is_floating_point()))
        settings = [cell.cell_contents for cell in getattr(op, "__closure__", None) or ()] or op
        about = f"{settings} on {[(list(x.shape), x.dtype) for x in given]}"
        torch.testing.assert_close(
            found,
            expected,
            rtol=0,
            atol=STEPS[precision] * peak,
            msg=lambda text, about=about: f"{about}\n{text}",
        )


@pytest.mark.parametrize("seed", quick(1, range(12)))
@pytest.mark.parametrize(
    ("name", "precision"),
    [(n, p) for n in GENERATORS for p in LEAST_DB if p == "fp16" or n not in WHOLE_NUMBERS],
)
def test_generated_calls(name, precision, seed):
    check_calls(name, precision, seed)
