"""Passes can be printed and turned off, and `strict` changes none of them."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import (
    SOC,
    Function,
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
from hexport.backend import passes
from hexport.backend.ir import ops
from hexport.partitioner.plan import FOR_SPEED
from hexport.test_models import ZOO


def printed(capsys):
    _, *parts = re.split(r"^== after (.+) ==$", capsys.readouterr().out, flags=re.MULTILINE)
    return list(zip(parts[::2], parts[1::2], strict=True))


def test_the_graph_is_printed_after_each_pass_in_order(capsys):
    hexport.lower(nn.Linear(4, 4), r(2, 4), print_passes=True)
    listed = [each.name for stage in passes.PASSES.values() for each in stage]
    steps = printed(capsys)
    assert [name for name, _ in steps if name in listed] == listed
    assert "FullyConnected" in steps[-1][1] and "float16" in steps[-1][1]
    hexport.lower(nn.Linear(4, 4), r(2, 4))
    assert not printed(capsys)


SPELLINGS = {
    "built in": F.scaled_dot_product_attention,
    "added": lambda q, k, v, mask: (q @ k.mT / 4 + mask).softmax(-1) @ v,
    "filled": lambda q, k, v, mask: (q @ k.mT).masked_fill(mask < -1, -1e4).softmax(-1) @ v,
    "capped": lambda q, k, v, mask: ((q @ k.mT / 30).tanh() * 30 + mask).softmax(-1) @ v,
    "einsum": lambda q, k, v, mask: torch.einsum(
        "bhqk,bhkd->bhqd", (torch.einsum("bhqd,bhkd->bhqk", q, k) + mask).softmax(-1), v
    ),
}


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_is_one_operator_until_it_is_finished(name, precision):
    inputs = ZOO["ScaledDotProductAttention"].inputs()
    plan = compiled_plan(SPELLINGS[name], inputs, precision)
    (part,) = plan.partitions
    kinds = [node.op for node in part.encoded.nodes]
    assert kinds.count(ops.Attention) == 1 and not {ops.MatMul, ops.Softmax} & set(kinds)
    assert qnn_ops(plan).count("Softmax") == 4
    assert_matches(run_plan(plan, inputs), eager(SPELLINGS[name], inputs), 40)


def stem():
    norm = nn.BatchNorm2d(8)
    nn.init.uniform_(norm.weight, 0.5, 2)
    return nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), norm).eval(), (r(1, 3, 16, 16),)


@pytest.mark.parametrize(
    ("options", "present"),
    [
        ({}, {"SpaceToDepth"}),
        ({"skip_passes": ["fold_into_layer"]}, {"SpaceToDepth", "ElementWiseMultiply"}),
        ({"skip_passes": "fold_stride_into_depth"}, set()),
        ({"rewrites": False}, {"ElementWiseMultiply"}),
    ],
)
def test_optional_passes_can_be_turned_off(options, present):
    model, x = stem()
    plan = compiled_plan(model, x, **options)
    assert set(qnn_ops(plan)) & {"SpaceToDepth", "ElementWiseMultiply"} == present
    assert_matches(run_plan(plan, x), eager(model, x))


@pytest.mark.parametrize(
    "name", ["MultiheadAttention", "SimpleModel", "IndexPut", "Conv2dBnHardtanhMean"]
)
@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_a_model_is_right_with_no_optional_pass(name, precision):
    model, inputs = ZOO[name].build(), ZOO[name].inputs()
    plan = compiled_plan(model, inputs, precision, rewrites=False)
    assert not plan.fallbacks
    assert_matches(run_plan(plan, inputs), eager(model, inputs), 33)


@pytest.mark.parametrize("route", ["lower", "to_edge"])
@pytest.mark.parametrize("name", ["within_domain", "split_head"])
def test_a_pass_that_is_needed_or_unknown_cannot_be_skipped(name, route):
    with pytest.raises(hexport.InvalidInputError, match=f"'{name}'.*split_heads"):
        export_file(*stem(), route=route, skip_passes=[name])


class Recent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.seen = nn.Embedding(2**15, 32), nn.Buffer(torch.zeros(8, 32))

    def forward(self, token, at):
        return self.seen.index_copy_(0, at, self.table(token)).amax(0)


def test_strict_builds_the_same_and_lists_what_is_exempt():
    model, inputs = (
        Function(lambda m, *x: m(*x), Recent()),
        (torch.tensor([30000]), torch.tensor([2])),
    )
    loose, strict = (hexport.lower(model, inputs, SOC, strict=on) for on in (False, True))
    assert strict.report.to_dict() == loose.report.to_dict()
    assert {fallback.reason for fallback in strict.report.fallbacks} == set(FOR_SPEED)
    assert strict.verify() > 45
