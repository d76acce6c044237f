"""fp16 is the default, so it must be safe."""

import pytest
import stock
import torch
import torch.nn.functional as F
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
)
from torch import nn

import hexport

r = torch.randn
LOWEST = torch.finfo(torch.float32).min


def keep_first(count):
    return (torch.arange(20) < count).view(1, 1, 1, 20)


MASKINGS = {
    "-inf": (lambda s, m: s.masked_fill(~m, -torch.inf), keep_first),
    "finfo.min": (lambda s, m: s + (1.0 - m.float()) * LOWEST, lambda n: keep_first(n).long()),
    "-1e9": (lambda s, m: torch.where(m, s, -1e9), keep_first),
    "-1e4": (lambda s, m: s + (1.0 - m) * -1e4, lambda n: keep_first(n).float()),
    "given -inf": (torch.add, lambda n: torch.where(keep_first(n), 0, -torch.inf)),
    "given finfo.min": (torch.add, lambda n: torch.where(keep_first(n), 0, LOWEST)),
    "twice": (
        lambda s, m: s + m + torch.full((20, 20), LOWEST).triu(1),
        lambda n: torch.where(keep_first(n), 0, LOWEST),
    ),
}


@pytest.mark.parametrize("route", quick(1, ROUTES[:2]))
@pytest.mark.parametrize(("precision", "db"), [("fp16", 45), ("16a8w", 40), ("8a8w", 20)])
@pytest.mark.parametrize("name", MASKINGS)
def test_masks_work_though_the_examples_masked_nothing(name, precision, db, route):
    apply, mask = MASKINGS[name]
    q, k, v = (r(1, 2, 20, 8) for _ in "qkv")

    def attend(q, k, v, m):
        return apply(q @ k.mT / 3, m).softmax(-1) @ v

    data = export_file(attend, (q, k, v, mask(20)), precision, route)
    assert placement(data) == (1, [])
    masked = (q, k, v, mask(14))
    assert_matches(stock.run(data, masked), eager(attend, masked), db - 8 * (precision != "fp16"))


@pytest.mark.parametrize("route", quick(2, ROUTES))
def test_attention_gives_zeros_for_a_row_that_is_all_masked(route):
    mask = r(2, 1, 20, 20) > 0
    mask[0, 0, 3] = mask[1] = False
    check(F.scaled_dot_product_attention, (*(r(2, 2, 20, 8) for _ in "qkv"), mask), route=route)


def manual_rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12)


def manual_layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-12)


def cubic_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize("route", quick(2, ROUTES))
@pytest.mark.parametrize(
    "function",
    [
        manual_rms,
        manual_layer_norm,
        cubic_gelu,
        nn.LayerNorm(32, eps=1e-12),
        nn.RMSNorm(32, eps=1e-12),
        F.normalize,
    ],
    ids=["rms", "layer", "gelu", "LayerNorm", "RMSNorm", "normalize"],
)
def test_squares_do_not_overflow_on_data_larger_than_the_example(function, route):
    data, x = (
        export_file(function, (r(4, 32),), route=route),
        r(4, 32) * torch.tensor([[3e3], [1], [1e-3], [0]]),
    )
    assert placement(data) == (1, [])
    for found, wanted in zip(stock.run(data, [x])[0], eager(function, (x,))[0], strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-2, atol=3e-3)


BIG = torch.tensor([2049, 4097, 70001, -16777217, 3])


@pytest.mark.parametrize(
    "function",
    [
        lambda n: (
            n + 1,
            n * 3,
            n // 7,
            n % 5,
            n == 4097,
            n.max(),
            n.sum(),
            n.cumsum(0),
            n.argmax(),
            n.abs(),
        ),
        lambda n: (n.float() / 2).floor().long(),
        lambda n: n.float() == 4097,
        lambda n: torch.sin(n.float() * 0.5),
    ],
    ids=["integers", "floor", "equal", "angle"],
)
def test_integers_past_2048_are_right_though_the_example_had_none(function):
    data = export_file(function, (torch.arange(5),))
    assert_matches(stock.run(data, [BIG]), eager(function, (BIG,)), 90)


def test_integer_arithmetic_is_on_the_npu():
    def arithmetic(n):
        return n * 3 + 1, n // 7, n % 5, n > 4096, n.max()

    check(arithmetic, (BIG.int(),))
    check(arithmetic, (BIG,), input_ranges=[(-(2**28), 2**28)])


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_remainder_on_the_cpu_has_the_sign_of_its_divisor(route):
    n, d = torch.tensor([-7, 7, -7, 2**40]), torch.tensor([5, -5, -5, 3])
    check(lambda n, d: (n % 5, n % d), (n, d), route=route, delegates=0, on_cpu=None)


def test_an_embedding_tells_large_indices_apart():
    check(nn.Embedding(5000, 4), (torch.tensor([2048, 2049, 4097, 4999]),))


def large_residual(up, down, norm, x):
    return norm(x + down(up(x).relu()))


def test_activations_past_fp16_are_rescaled_and_stay_on_the_npu():
    up, down = nn.Linear(16, 32), nn.Linear(32, 16)
    up.weight.data *= 3e3
    down.weight.data *= 300
    for route in ROUTES[:2]:
        check(Function(large_residual, up, down, nn.RMSNorm(16)), (r(20, 16) * 30,), route=route)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x * 1000 * 1000, r(8)),
        (lambda x: torch.exp(x * 20).sum() / 1e9, r(8)),
        (lambda x: (x * 1e-9) * 1e9 + 1, r(8)),
        (lambda x: x + 1, r(8) * 1e6),
        (lambda x: (x.relu() + 1e-12).log(), r(8)),
        (lambda x: x.masked_fill(x < 0, -torch.inf), r(8)),
        (lambda x: 1 / x.relu(), r(8)),
        (lambda x: x.sqrt(), r(8)),
        (lambda x: torch.cos(x * 1000), r(8)),
        (lambda x: (x + 30000) - 29999.5, r(8)),
    ],
    ids="overflow exp underflow input epsilon infinity zero nan angle cancellation".split(),
)
def test_what_fp16_cannot_hold_is_still_right(function, x, route):
    check(function, (x,), route=route, delegates=None, on_cpu=None, db=40)


def test_the_report_says_why_an_overflow_is_on_the_cpu():
    lowered = hexport.lower(Function(lambda x: torch.exp(x.relu() * 20)), (r(64),))
    assert any(
        f.operator == "aten.exp.default" and "65504" in f.reason for f in lowered.report.fallbacks
    )


def test_division_is_sound_far_outside_the_example():
    data = export_file(torch.div, (r(5), torch.rand(5) + 1))
    a, b = torch.tensor([2e4, 6e4, 100, 2.0**-13, 1]), torch.tensor([2e4, -3e4, 5e4, 2.0**-17, 3])
    torch.testing.assert_close(stock.run(data, [a, b])[0], a / b, rtol=3e-3, atol=0)


def test_exp_is_sound_far_outside_the_example():
    data, x = export_file(torch.exp, (r(4),)), torch.tensor([-6e4, -300, -100, 3])
    assert_matches(stock.run(data, [x]), x.exp())


@pytest.mark.parametrize("size", [0.01, 0.3, 3])
def test_tanh_is_precise_near_zero(size):
    check(torch.tanh, (torch.randn(512) * size,), db=50)


@pytest.mark.parametrize("size", [0.01, 0.3, 3])
@pytest.mark.parametrize("residual", [0, 1])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.ReLU, (5, 96)),
        (lambda: nn.Linear(128, 128, bias=False), (1, 128)),
        (lambda: nn.Linear(48, 48, bias=False), (2, 40, 48)),
        (lambda: nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False), (1, 32, 16, 16)),
    ],
)
def test_tanh_is_precise_after_a_layer(layer, shape, residual, size):
    model = Function(lambda f, x: (f(x) + x if residual else f(x)).tanh(), layer())
    check(model, (r(shape) * size,), db=50)


@pytest.mark.parametrize("curve", [F.gelu, F.silu, torch.sigmoid])
@pytest.mark.parametrize(("gain", "is_apart"), [(0.01, False), (30, True)])
def test_a_curve_leaves_its_layer_only_if_the_answer_needs_it(curve, gain, is_apart):
    up, down, x = nn.Linear(32, 64), nn.Linear(64, 32), r(1, 40, 32)
    with torch.no_grad():  # On a flat stretch of the curve, its errors weigh the most.
        up.bias.fill_(-2.7), up.weight.mul_(0.5), down.bias.zero_()
    model = Function(lambda up, down, x: x + down(curve(up(x))) * gain, up, down)
    check(model, (x,), db=35 if is_apart else 55)
    assert ("Prelu" in qnn_ops(compiled_plan(model, (x,)))) == is_apart


@pytest.mark.parametrize("shape", [(2, 19, 4, 8), (1, 19, 4, 16), (1, 8, 8, 24)])
def test_rms_norm_of_narrow_heads(shape):
    check(torch.nn.RMSNorm(shape[-1], 1e-6), (torch.randn(shape) * 0.1,))
