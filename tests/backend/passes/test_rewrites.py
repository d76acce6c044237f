"""Each rewrite gives PyTorch's values, on awkward shapes too."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    LEAST_DB,
    SOC,
    assert_matches,
    compiled_plan,
    eager,
    export_file,
    qnn_ops,
    run_plan,
)
from torch import nn
from torch import randn as r

import hexport


class Block(nn.Module):
    def __init__(self, heads, width):
        super().__init__()
        size = heads * width
        self.heads, self.norm = heads, nn.LayerNorm(size)
        self.q, self.k, self.v, self.out = (nn.Linear(size, size) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))

    def forward(self, x, keep=None):
        q, k, v = (
            layer(self.norm(x)).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        mask = None if keep is None else keep[:, None, None].bool()
        mixed = F.scaled_dot_product_attention(3 * q, k, v, mask)
        return self.mlp(self.out(mixed.transpose(1, 2).flatten(2)) * 4 + x / 4)


def assert_equal_values(model, inputs, precision, db):
    plan = compiled_plan(model, inputs, precision)
    assert not plan.fallbacks
    assert_matches(run_plan(plan, inputs), eager(model, inputs), db)


PRECISIONS = st.sampled_from(["fp16", "16a8w"])


@settings(max_examples=10)
@given(
    st.integers(1, 3), st.sampled_from([1, 7, 37, 64, 131]), st.integers(1, 4),
    st.sampled_from([8, 32, 64]), st.booleans(), PRECISIONS,
)  # fmt: skip
@example(1, 67, 1, 32, True, "16a8w")
@example(2, 131, 3, 32, True, "fp16")
def test_attention(batch, tokens, heads, width, masked, precision):
    torch.manual_seed(0)
    keep = (torch.arange(tokens) <= torch.randint(tokens, (batch, 1))).long()
    inputs = (r(batch, tokens, heads * width), keep)[: 1 + masked]
    # HTP's fp16 softmax holds these sharp scores to about 45 dB, with or without the rewrites.
    least = 44 if precision == "fp16" else 33
    assert_equal_values(Block(heads, width).eval(), inputs, precision, least)


@settings(max_examples=12)
@given(
    st.integers(1, 4), st.integers(2, 8), st.integers(1, 4), st.integers(0, 3),
    st.integers(30, 67), st.integers(30, 67), PRECISIONS,
)  # fmt: skip
@example(3, 7, 2, 3, 64, 64, "fp16")
def test_first_convolution(channels, kernel, stride, padding, height, width, precision):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(channels, 32, kernel, stride, padding % kernel), nn.ReLU())
    assert_equal_values(model, (r(1, channels, height, width),), precision, LEAST_DB[precision])


@pytest.mark.slow
def test_rewrites_pay_and_tuning_never_costs():
    model, x = Block(6, 64).eval(), (r(1, 257, 384),)
    plain, default, tuned = (
        hexport.lower(model, x, SOC, "16a8w", [x], **options).report.cycles
        for options in ({"rewrites": False}, {}, {"tune": True})
    )
    # They save 15% of one block. Its layers, and its way in and out, cost the same either way.
    assert tuned <= default < 0.86 * plain


def test_the_switch_works_through_executorch():
    model, x = Block(2, 32).eval(), (r(1, 64, 64),)
    on, off = (
        export_file(model, x, route="transform_and_lower", rewrites=r) for r in (True, False)
    )
    assert len(on) != len(off)
    for data in (on, off):
        assert_matches(hexport.load(data)(*x), eager(model, x))


def test_no_transposes_between_convolutions():
    layers = [m for _ in range(3) for m in (nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU())]
    ops = qnn_ops(compiled_plan(nn.Sequential(*layers), (r(1, 8, 16, 16),), "8a8w"))
    assert (ops.count("Transpose"), ops.count("Conv2d"), ops.count("Batchnorm")) == (2, 3, 0)


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_pixels_as_a_camera_gives_them(precision):
    image = hexport.ImageInput((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 1))
    pixels = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8)
    x = (image.normalize(pixels),)
    lowered = hexport.lower(model, x, SOC, precision, [x], image_input=image)
    assert not lowered.report.fallbacks
    assert_matches(hexport.load(lowered.buffer)(pixels), eager(model, x), LEAST_DB[precision])


@settings(max_examples=12)
@given(st.lists(st.integers(2, 17), min_size=3, max_size=5), st.integers(0, 2), PRECISIONS)
@example([1, 3, 7, 7, 7], 4, "fp16")
def test_padding_beside_other_moves(shape, axis, precision):
    def moves(x):
        padded = F.pad(x, [0, 1] * 3)
        return padded, x.narrow(axis, 1, shape[axis] - 1), torch.cat([x, -x], axis)

    assert_equal_values(moves, (r(shape),), precision, 45)
