"""The analysis of values: an fp16 file is right on inputs that are unlike its example."""

import math

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from executorch.exir.backend.backend_api import to_backend
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SOC, Function, check_later, cpu_operators
from torch import nn, tensor
from torch import randn as r

import hexport
from hexport.backend import BACKEND_ID, compile_specs
from hexport.backend.frontend.decompose import normalized
from hexport.backend.frontend.value_survey import Survey

RATES = 1000 ** -torch.linspace(0, 1, 16)
FROM_INTEGERS = {
    "angles by outer product": lambda n: torch.outer(n.float(), RATES).sin(),
    "angles by a linear layer": lambda n: F.linear(n[:, None].float(), RATES[:, None]).cos(),
    "a logarithm": lambda n: n.float().log1p(),
    "a square root": lambda n: n.float().sqrt(),
    "a remainder in floats": lambda n: n - (n / 7).floor() * 7,
    "a difference": lambda n: n.float()[:, None] - n.float(),
    "a ratio": lambda n: n / (n.sum() + 1),
    "a hash": lambda n: n * 2654435761 % 1000,
}


@pytest.mark.parametrize("name", FROM_INTEGERS)
def test_an_integer_can_be_any_integer(name):
    later = (tensor([2049, 2050, 4097, 30001]),), (tensor([70001, 70003, 900000, 12]),)
    check_later(FROM_INTEGERS[name], (tensor([2, 3, 5, 8]),), *later)


def test_only_the_arithmetic_of_a_time_step_leaves_the_npu():
    def embedding(first, second, t):
        angles = t[:, None] * RATES
        return second(F.silu(first(torch.cat([angles.sin(), angles.cos()], 1))))

    model = Function(embedding, nn.Linear(32, 64), nn.Linear(64, 8))
    lowered = check_later(model, (tensor([0.5]),), (tensor([981.3]),))
    assert cpu_operators(lowered) <= {"unsqueeze", "mul", "sin", "cos"}


@pytest.mark.parametrize("ranges", [{"inputs_0": (0, 40)}, [(0, 40)]])
def test_a_declared_range_keeps_angles_on_the_npu(ranges):
    angles, positions = FROM_INTEGERS["angles by outer product"], torch.arange(4)
    check_later(angles, (positions,), (positions + 37,), input_ranges=ranges, strict=True)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"y": (0, 1)}, "names 'y'"),
        ([(3, 1)], r"\(low, high\)"),
        ([(0, math.inf)], "finite"),
        ([(0, 2)], "outside its declared range"),
    ],
)
def test_a_bad_range_is_named(ranges, message):
    with pytest.raises(hexport.InvalidInputError, match=message):
        hexport.lower(nn.ReLU(), torch.arange(4.0), input_ranges=ranges)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_an_input_of_0_and_1_that_weights_is_a_mask(dtype):
    def pooled(x, mask):
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1e-9)

    x, mask = r(2, 300, 16) + 3, (torch.rand(2, 300) > 0.9).to(dtype)
    lowered = check_later(pooled, (x, mask), (x * 32, torch.ones_like(mask)), strict=True)
    assert any("inputs_1 was taken for a mask" in note for note in lowered.report.notes)


def test_an_input_of_0_and_1_that_counts_is_not():
    lowered = check_later(lambda n: (n * 0.37).sin(), (tensor([0, 1, 1]),), (tensor([5, 3001, 9]),))
    assert not lowered.report.notes


STATISTICS = {
    "norm": lambda x: x.norm(dim=-1),
    "norm by hand": lambda x: (x * x).sum(-1).sqrt(),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "standardize": lambda x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-12).sqrt(),
    "std": lambda x: x.std(-1),
    "mean by hand": lambda x: x.abs().sum(-1) / x.shape[-1],
    "root mean square": lambda x: x.square().mean(-1).sqrt(),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_a_statistic_is_right_whenever_its_input_and_result_fit(name):
    later = [(r(3, 1024) * scale,) for scale in (1e-2, 30, 1000)]
    check_later(STATISTICS[name], (r(3, 1024),), *later, strict=True)


@settings(max_examples=10)
@given(st.sampled_from([1e-3, 1, 100, 1500]), st.sampled_from([1e-2, 1, 300]))
def test_layers_stay_on_the_npu_at_any_scale(size, gain):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32, False), nn.ReLU(), nn.Linear(32, 8, False))
    model[0].weight.data *= gain
    later = [(r(4, 32) * size * scale,) for scale in (32, 1 / 32)]
    assert cpu_operators(check_later(model, (r(4, 32) * size,), *later)) <= {"mul"}


def test_an_example_of_zeros_is_not_trusted():
    check_later(lambda x: (x * 3e4).square() * 1e-9, (torch.zeros(8),), (r(8),))


@pytest.mark.parametrize("function", [torch.isinf, torch.isnan, lambda x: x > 1e5])
def test_what_is_past_fp16_is_told_apart(function):
    check_later(function, (r(4),), (tensor([7e4, math.inf, math.nan, 2e5]),))


def test_the_best_of_a_long_axis_is_not_a_rounded_tie():
    close = torch.linspace(1, 1.0004, 40000)[torch.randperm(40000)]
    check_later(lambda x: x.argmax(-1), (r(1, 40000),), (close[None],))


class Running(nn.Module):
    def __init__(self, kept):
        super().__init__()
        self.kept, self.layer, self.total = (
            kept,
            nn.Linear(4, 4),
            nn.Buffer(torch.full((4,), 900.0)),
        )

    def forward(self, x):
        return self.total.mul_(self.kept).add_(self.layer(x).sigmoid() / 4) - 900


@pytest.mark.parametrize("kept", [1, 0.9999])
def test_state_that_accumulates_keeps_its_precision(kept):
    lowered = check_later(Running(kept), *[(r(4),) for _ in range(40)])
    assert cpu_operators(lowered).isdisjoint({"linear", "sigmoid"})


def test_a_whole_program_that_needs_the_cpu_is_refused():
    exported = torch.export.export(Function(lambda n: (n * 0.1).cos()), (torch.arange(4),))
    with pytest.raises(hexport.LoweringError, match="position"):
        to_backend(BACKEND_ID, to_edge(exported).exported_program(), compile_specs(SOC))


STEPS = [
    lambda x, y: x + y,
    lambda x, y: x - y * 0.5,
    lambda x, y: x * y,
    lambda x, y: x / (y.abs() + 1),
    lambda x, y: torch.where(x > 0, x, y),
    lambda x, y: torch.maximum(x, -y),
    lambda x, _: x.clamp(-2, 3).exp(),
    lambda x, _: x.cumsum(0),
    lambda x, _: x.floor(),
    lambda x, _: x.softmax(0),
    lambda x, _: x.relu().sqrt(),
    lambda x, _: x - x.mean(),
]


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), st.integers(-9, 0), st.integers(1, 9)
)
def test_proved_bounds_hold(steps, low, high):
    def function(x):
        values = [x, x.flip(0)]
        for step in steps:
            values.append(step(values[-1], values[-2]))
        return values[-1]

    example = torch.zeros(6)
    program = normalized(torch.export.export(Function(function), (example,)))
    result = program.graph.output_node().args[0][0]
    known = Survey(program, [[example]], [(low, high)]).facts(result).bounds
    for x in [*torch.empty(20, 6).uniform_(low, high), *torch.where(r(20, 6) > 0, 1.0 * low, high)]:
        slack = 1e-4 * (1 + known.size)
        assert known.low - slack <= function(x).min() <= function(x).max() <= known.high + slack


def test_an_int64_may_pass_32_bits_unless_it_is_bounded():
    def elapsed(t):
        return t - t[0]

    small, large = tensor([3, 40, 500]), tensor([3, 2**33, 2**41])
    check_later(elapsed, (small,), (large,))
    assert not check_later(elapsed, (small,), input_ranges=[(0, 2**30)]).report.fallbacks
    table = Function(lambda rows, n: rows(n + 2) * (n > 9)[:, None], nn.Embedding(600, 8))
    assert not check_later(table, (small,), (small + 90,)).report.fallbacks


def test_with_strict_an_int64_is_taken_to_fit_and_a_wider_one_is_refused():
    lowered = check_later(lambda t: t - t[0], (tensor([3, 40, 500]),), strict=True)
    assert lowered.report.notes == ["The input inputs_0 was taken to fit 32 bits."]
    with pytest.raises(hexport.InvalidInputError, match="32 bits"):
        hexport.load(lowered.buffer)(tensor([3, 2**33, 2**41]))


def test_an_exponential_that_takes_a_result_past_fp16_leaves_the_npu():
    model, x = Function(lambda layer, x: layer(x).exp(), nn.Linear(16, 16)), r(4, 16)
    assert cpu_operators(check_later(model, (x,), (x * 16,), db=30)) == {"exp"}
    assert not check_later(model, (x,), input_ranges=[(-4, 4)]).report.fallbacks
    assert "past fp16" in check_later(model, (x,), strict=True).report.notes[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.exp() / x.exp().sum(-1, True),
        lambda x: x.exp().sum(-1).log(),
        lambda x: x.softmax(-1).log(),
        lambda x: x.sigmoid().log(),
    ],
)
def test_an_exponential_on_the_way_to_a_result_that_fits(function):
    check_later(function, (r(4, 64) / 2,), (r(4, 64) * 12,))
