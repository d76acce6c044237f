"""Unary operators over their domains, recurrent layers, and models that are hardly models."""

import pytest
import stock
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ROUTES,
    Function,
    assert_matches,
    check,
    compiled_plan,
    eager,
    export_file,
    placement,
    qnn_ops,
    quick,
    run_plan,
)
from torch import nn

import hexport

r = torch.randn
DOMAINS = {
    **dict.fromkeys("abs neg floor ceil round sign atan asinh erf erfc tanh".split(), (-6e4, 6e4)),
    **dict.fromkeys("sqrt log log2 log10 rsqrt reciprocal".split(), (1e-3, 6e4)),
    **dict.fromkeys("asin acos".split(), (-1, 1)),
    **dict.fromkeys("atanh erfinv".split(), (-0.999, 0.999)),
    **dict.fromkeys("sinh cosh".split(), (-11, 11)),
    **dict.fromkeys("exp expm1".split(), (-6e4, 11)),
    **dict.fromkeys("sin cos".split(), (-7, 7)),
    **dict.fromkeys("sigmoid hardswish gelu silu softplus mish".split(), (-6e4, 6e4)),
    "square": (-250, 250),
    "tan": (-10, 10),
    "log1p": (-0.999, 6e4),
    "acosh": (1, 6e4),
}
HTP_OWN = {"sin", "cos", "sigmoid", "gelu", "silu", "hardswish", "mish", "log", "log2", "log10"}
"""These rest on HTP's own tables, which are right to about 2e-3 and no closer near zero."""


@pytest.mark.parametrize("name", DOMAINS)
def test_unary_over_its_domain(name):
    function, (low, high) = getattr(torch, name, None) or getattr(F, name), DOMAINS[name]
    spread = torch.logspace(-3, 4.8, 400)
    x = (
        torch.cat([-spread, spread, torch.linspace(-12, 12, 961), torch.linspace(low, high, 101)])
        .half()
        .float()
    )
    x = x[(low <= x) & (x <= high)]
    data = export_file(function, (x,), input_ranges=[(low, high)])
    assert placement(data) == (1, [])
    floor = 4e-3 if name in HTP_OWN else 2e-5
    torch.testing.assert_close(stock.run(data, [x])[0], function(x), rtol=1.5e-2, atol=floor)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("function", [torch.erfc, torch.erfinv, torch.asinh])
def test_operators_with_no_cpu_kernel_reach_the_npu(function, route):
    check(function, (torch.rand(4, 5) * 0.9,), route=route)


def cells(gru, lstm, x, h1, h2, c2):
    return lstm(gru(x, h1), (h2, c2))


def stacks(gru, lstm, x, h1, h2, c2):
    return lstm(gru(x, h1)[0], (h2, c2))[0]


def sampled(theta, image):
    return F.grid_sample(image, F.affine_grid(theta, (2, 2, 8, 8), False), align_corners=False)


def compared(a, b):
    a = a.clamp(-1, 1)
    return torch.max(a, b) == b, a < b, a > b


MODELS = {
    "cells": lambda: (
        Function(cells, nn.GRUCell(6, 5), nn.LSTMCell(5, 4)),
        (r(7, 6), r(7, 5), r(7, 4), r(7, 4)),
    ),
    "stacks": lambda: (
        Function(stacks, nn.GRU(6, 5, 2), nn.LSTM(5, 4, 2)),
        (r(3, 1, 6), r(2, 1, 5), r(2, 1, 4), r(2, 1, 4)),
    ),
    "bidirectional": lambda: (
        nn.LSTM(3, 4, batch_first=True, bidirectional=True).eval(),
        (r(2, 3, 3),),
    ),
    "affine grid": lambda: (sampled, (torch.rand(2, 2, 3), r(2, 2, 6, 5))),
    "comparisons": lambda: (compared, (r(2, 30), r(2, 30))),
    "scalars": lambda: (lambda a, b: (a * b + 1, a.sum()), (r(()), r(()))),
    "empty part": lambda: (
        lambda x: torch.cat([x[:, :0] * 2, x, torch.zeros(0)], 1) + 1,
        (r(2, 3),),
    ),
}


@pytest.mark.parametrize("route", quick(2, ROUTES))
@pytest.mark.parametrize("name", MODELS)
def test_wholly_on_the_npu(name, route):
    # Decomposed, grid sampling turns coordinates into indices, which can flip in fp16.
    loose = (name, route) == ("affine grid", "to_edge")
    check(*MODELS[name](), route=route, **({"delegates": None, "on_cpu": None} if loose else {}))


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.slow
def test_recurrent_layers_quantize(route):
    check(*MODELS["stacks"](), "16a8w", route)


@pytest.mark.parametrize("route", quick(2, ROUTES))
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x,
        lambda x: torch.arange(6.0).view(2, 3),
        lambda x: (x, x * 2, torch.ones(2)),
        lambda x: x[:0] + 1,
    ],
    ids=["input", "constant", "mixed", "empty"],
)
def test_a_model_that_returns_its_input_or_a_constant(function, route):
    check(function, (r(2, 3),), route=route, delegates=None, on_cpu=None)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.rand(4, 64),
        lambda x: torch.randn(4, 64),
        torch.rand_like,
        torch.randn_like,
        lambda x: torch.bernoulli(x.sigmoid()),
    ],
    ids=["rand", "randn", "rand_like", "randn_like", "bernoulli"],
)
def test_random_numbers_stay_random(draw, route):
    x = torch.zeros(4, 64)
    data = export_file(lambda x: draw(x) * 2 + x, (x,), route=route)
    assert placement(data)[0] >= 1
    (first,), (second,) = stock.run_calls(data, [("forward", [x])] * 2)
    model = hexport.load(data)
    assert not torch.equal(first, second)
    assert not torch.equal(model(x), model(x))
    expected = torch.stack([draw(x) * 2 for _ in range(9)])
    assert abs(first.mean() - expected.mean()) < 0.5
    assert abs(first.std() / expected.std() - 1) < 0.3


ACTIVATIONS = [
    F.relu, F.gelu, F.silu, F.mish, torch.sqrt, F.hardswish, torch.sigmoid, torch.abs, F.relu6,
    torch.tanh, F.hardsigmoid, F.leaky_relu, lambda x: x.clamp(0.2, 0.7), lambda x: x * 0.4,
]  # fmt: skip


@settings(max_examples=60)
@given(
    activation=st.sampled_from(ACTIVATIONS),
    flips=st.tuples(st.booleans(), st.booleans()),
    scale=st.sampled_from([1, 2, 0.125]),
    constant=st.booleans(),
    sizes=st.tuples(*[st.sampled_from([2, 8, 17])] * 3),
)
def test_scaled_and_transposed_products(activation, flips, scale, constant, sizes):
    torch.manual_seed(0)
    n, k, m = sizes
    a = torch.rand(2, 3, *((k, n) if flips[0] else (n, k))) / k**0.5
    b = torch.rand(*([] if constant else [2, 3]), *((m, k) if flips[1] else (k, m)))

    def product(a, b=b):
        return (a.mT if flips[0] else a) @ (b.mT if flips[1] else b) * scale

    inputs = (a,) if constant else (a, b)
    plan = compiled_plan(lambda *x: activation(product(*x)), inputs)
    assert not plan.fallbacks
    assert_matches(run_plan(plan, inputs), eager(lambda *x: activation(product(*x)), inputs), 40)
    ops = [op for op in qnn_ops(compiled_plan(product, inputs)) if op not in ("Cast", "Reshape")]
    if constant:  # The weights take the scale and their own transpose.
        assert [op for op in ops if op != "Transpose"] == ["Conv2d"]
        assert ops.count("Transpose") <= flips[0]
    else:  # MatMul takes both transposes, but has no scale.
        assert sorted(ops) == ["ElementWiseMultiply"] * (scale != 1) + ["MatMul"]
