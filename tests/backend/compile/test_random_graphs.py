"""Random programs that mix layouts, reshapes, broadcasts and shared values."""

import math
import random

import pytest
import stock
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import SOC, Function, assert_matches, check, eager, quick

import hexport
from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.frontend.builder import Builder
from hexport.backend.ir import interpreter
from hexport.backend.ir.graph import Graph, Tensor
from hexport.backend.ir.verifier import verify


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
    matrix = torch.randn(6, x.shape[-1]) / x.shape[-1] ** 0.5
    kernel = torch.randn(4, x.shape[0], 3, 3) / 4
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


def random_program(seed, sizes=(48, 120, 360), length=14):
    r = random.Random(seed)
    torch.manual_seed(seed)
    values, steps = [torch.randn(factors(r, r.choice(sizes)))], []
    while len(steps) < length:
        source = r.choice([-1, -1, -1, r.randrange(len(values))])
        step = random_step(r, values[source], values)
        if (result := step(values[source], values)).numel() < max(3000, 4 * sizes[0]):
            steps.append((source, step))
            values.append(result)

    def program(x, stored=lambda value: value):
        values = [stored(x)]
        for source, step in steps:
            values.append(stored(step(values[source], values)))
        return values[-1] + 0.5, values[-4] + 0.5, values[7] + 0.5

    return program, (values[0],)


def file_on_the_npu(program, x, *settings):
    lowered = hexport.lower(Function(program), x, SOC, *settings, min_sqnr=None)
    # A softmax is multiplied by its length, and fp16 has no such number past 65504.
    expected = (
        {"a constant past fp16's 65504 would reach the result"} if x.numel() > 65504 else set()
    )
    assert {fallback.reason for fallback in lowered.report.fallbacks} <= expected
    return lowered.buffer


def check_in_fp16(program, x):
    data = file_on_the_npu(program, x)
    for scale in (1, 32, 1 / 32):
        fresh = torch.randn_like(x) * scale if scale != 1 else x
        expected = eager(program, (fresh,))
        # A softmax of large scores magnifies any rounding before it, in any fp16 file.
        # Near a tie, that differs by 20 dB from one rounding to the next, so several are drawn.
        shaken = [program(fresh, lambda y: y + y * torch.randn_like(y) * 2**-11) for _ in range(16)]
        for wanted, found, *moved in zip(expected, stock.run(data, [fresh]), *shaken, strict=True):
            unavoidable = min(sqnr(wanted, each) for each in moved)
            assert_matches(found, wanted, min(45, unavoidable - 6 * (scale > 1)))


def check_in_16_bits(program, x, samples):
    calibration = [(x,), *((torch.randn_like(x),) for _ in range(samples))]
    data = file_on_the_npu(program, x, "16a8w", calibration)
    for inputs in (x, torch.randn_like(x)):
        assert_matches(stock.run(data, [inputs]), eager(program, (inputs,)), 28)


@pytest.mark.parametrize("seed", quick(20, range(300)))
def test_fp16_at_other_scales(seed):
    program, (x,) = random_program(seed)
    check_in_fp16(program, x)


@pytest.mark.parametrize("seed", quick(20, range(300)))
def test_16_bits_on_fresh_inputs(seed):
    program, (x,) = random_program(seed)
    check_in_16_bits(program, x, 64)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_tensors_over_one_mebibyte(seed):
    program, (x,) = random_program(seed, sizes=[2**12 * 135], length=8)
    check_in_fp16(program, x)
    check_in_16_bits(program, x, 4)


@pytest.mark.parametrize("seed", quick(6, range(60)))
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
    result = g.emit("Cast", value.reshape(-1).stored())
    graph = Graph([stored], [result], g.nodes)
    verify(graph)
    assert torch.equal(interpreter.run(graph, [source])[0], expected.flatten())
