"""Random programs that mix layouts, reshapes, broadcasts and shared values."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_matches, check, compiled_plan, eager, run_plan

from hexport.backend.frontend.builder import Builder
from hexport.backend.ir import reference
from hexport.backend.ir.graph import Graph, Tensor


def factors(r, count):
    """A random shape of that many elements."""
    shape = [1] * r.randint(1, 6)
    for prime in (2, 3, 5, 7, 11, 13):
        while count % prime == 0:
            shape[r.randrange(len(shape))] *= prime
            count //= prime
    return [shape[0] * count, *shape[1:]]


def view_step(r, shape):
    """A view that PyTorch's tensors and our values both have."""
    dim, order = r.randrange(len(shape)), r.sample(range(len(shape)), len(shape))
    start, new = r.randrange(shape[dim]), factors(r, math.prod(shape))
    grown = [*shape[:dim], 2, *shape[dim:]]
    steps = [lambda x: x.permute(*order), lambda x: x.reshape(*new)] * 2
    steps += [lambda x: x.narrow(dim, start, shape[dim] - start)]
    return r.choice(
        steps
        + [lambda x: x.unsqueeze(dim).expand(*grown)] * (math.prod(shape) < 500 and len(shape) < 6)
    )


def random_step(r, x, earlier):
    dim = r.randrange(x.dim())
    other = r.choice([index for index, y in enumerate(earlier) if y.numel() == x.numel()])
    constant, view = torch.randn([r.choice([1, size]) for size in x.shape]), view_step(r, x.shape)
    matrix, kernel = (
        torch.randn(6, x.shape[-1]) / x.shape[-1] ** 0.5,
        torch.randn(4, x.shape[0], 3, 3) / 4,
    )
    steps = [
        *[lambda x, _: view(x)] * 5,
        lambda x, values: x + values[other].reshape(x.shape),
        lambda x, values: torch.cat([x, values[other].reshape(x.shape)], dim),
        lambda x, _: x * constant.clamp(-1.5, 1.5),
        lambda x, _: x + constant,
        lambda x, _: x.relu() - 0.3,
        lambda x, _: x - x.mean(dim, keepdim=True) / 2,
        lambda x, _: x.softmax(dim) * x.shape[dim] / 2,
        lambda x, _: F.linear(x, matrix),
    ]
    return r.choice(steps + [lambda x, _: F.conv2d(x, kernel, padding=1)] * 4 * (x.dim() == 3))


def random_program(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    values, steps = [torch.randn(factors(r, r.choice([48, 120, 360])))], []
    while len(steps) < 14:
        source = r.choice([-1, -1, -1, r.randrange(len(values))])
        step = random_step(r, values[source], values)
        if (result := step(values[source], values)).numel() < 3000:
            steps.append((source, step))
            values.append(result)

    def program(x):
        values = [x]
        for source, step in steps:
            values.append(step(values[source], values))
        return values[-1] + 0.5, values[-4] + 0.5, values[7] + 0.5

    return program, (values[0],)


def seeds(quick, total):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, total))]


@pytest.mark.parametrize(("precision", "db"), [("fp16", 45), ("16a8w", 28)])
@pytest.mark.parametrize("seed", seeds(40, 300))
def test_on_the_emulator(seed, precision, db):
    program, inputs = random_program(seed)
    plan = compiled_plan(program, inputs, precision)
    assert all("Qualcomm's emulator" in fallback.reason for fallback in plan.fallbacks)
    assert_matches(run_plan(plan, inputs), eager(program, inputs), db)


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_through_executorch(seed):
    check(*random_program(seed), route="to_edge")


@given(st.integers(0, 2**32))
def test_views_give_the_elements_that_pytorch_does(seed):
    r, g = random.Random(seed), Builder()
    expected = source = torch.arange(360.0).view(3, 4, 5, 6)
    stored = Tensor(tuple(source.shape))
    value = g.value(stored)
    for _ in range(6):
        step = view_step(r, expected.shape)
        expected, value = step(expected), step(value)
    result = g.emit("Cast", [value.reshape(-1).stored()], (expected.numel(),))
    graph = Graph([stored], [result], g.nodes)
    graph.verify()
    assert torch.equal(reference.run(graph, [source])[0], expected.flatten())
