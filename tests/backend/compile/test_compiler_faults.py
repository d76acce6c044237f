"""Graphs that Qualcomm's compiler accepts and computes wrongly, and the audit that finds more."""

import random

import faulty_compiler
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SOC, Function, assert_matches, check, compiled_plan, eager, run_plan
from torch import nn
from torch import randn as r

import hexport
from hexport.backend import passes
from hexport.backend.compile import audit, forms, probes, process, trials
from hexport.backend.qnn import compiler, worker
from hexport.test_models.faults import FAULTS


@settings(max_examples=10)
@given(
    st.sampled_from([F.avg_pool2d, F.max_pool2d]),
    st.sampled_from([(2, 2, 1), (3, 1, 1), (3, 2, 1), (4, 3, 2)]),
    st.sampled_from([(96, 14, 28), (256, 1, 30), (64, 9, 33)]),
    st.sampled_from([("fp16", 45), ("8a8w", 22)]),
)
def test_padded_pools_after_a_layer(pool, window, shape, level):
    torch.manual_seed(0)
    model = Function(lambda layer, x: pool(layer(x), *window), nn.Conv2d(shape[0], shape[0], 1))
    check(model, (r(1, *shape),), level[0], db=level[1])


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("other", [False, True], ids=["where it shows", "in another precision"])
def test_known_faults_are_worked_round_on_the_npu(name, other):
    fault = FAULTS[name]
    precision = ("16a8w" if fault.precision == "fp16" else "fp16") if other else fault.precision
    db = {"fp16": 40, "16a8w": 30}.get(precision, 22)
    check(fault.build(), tuple(map(r, fault.shapes)), precision, db=db)


@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name].passes])
def test_a_known_fault_meets_the_passes_that_it_names(name):
    fault = FAULTS[name]
    plan = compiled_plan(fault.build(), tuple(map(r, fault.shapes)), fault.precision)
    (part,) = plan.partitions
    plain = trials.finish(part.encoded, plan.options, trials.without(plan.choices, *fault.passes))
    assert str(plain) != str(part.finished)


def test_every_pass_that_works_round_a_fault_has_a_known_one():
    required = {each.name for each in passes.PASSES[passes.Stage.FINISH] if not each.optional}
    named = {name for fault in FAULTS.values() for name in fault.passes}
    named.add("stack_rows_apart")  # Its fault needs an input of integers, and has a test below.
    assert required - named == {"expand_attention", "linear_for_qnn", "fold_long_rows"}


@pytest.fixture
def unaudited(monkeypatch):
    """As for a large graph whose forms are all cleared."""
    monkeypatch.setattr(audit, "check", lambda *_: {})


def drawn_images():
    draw, heights = random.Random(0), [9, 10, 11, 12, 13, 29, 70]
    return [
        (draw.choice([3, 24, 32, 160]), h, draw.randint(1, w)) for h in heights for w in (8, 40)
    ]


@pytest.mark.parametrize("shape", drawn_images(), ids=str)
def test_a_16_bit_silu_is_right_at_any_size(shape, unaudited):
    model, x = nn.Sequential(nn.Conv2d(8, shape[0], 1), nn.SiLU()), (r(2, 8, *shape[1:]) * 3,)
    plan = compiled_plan(model, x, "16a8w")
    assert not plan.fallbacks
    assert_matches(run_plan(plan, x), eager(model, x), 35)


MOVES = {
    "reshape": lambda x: x.reshape(1, 16, 4, 32),
    "transpose": lambda x: x.transpose(1, 2),
    "slice": lambda x: x[:, :4].reshape(1, 8, 4, 32),
}


@pytest.mark.parametrize("precision", ["8a8w", "16a8w"])
@pytest.mark.parametrize("move", MOVES)
def test_a_join_rescales_an_input_that_was_only_moved(move, precision, unaudited):
    def joined(x, y):
        return torch.cat([y, MOVES[move](x)], 1) + 0.5

    x = r(1, 8, 8, 32)
    inputs = x, torch.randn_like(MOVES[move](x)).contiguous() * 3
    plan = compiled_plan(joined, inputs, precision, integer_io=True)
    assert not plan.fallbacks
    assert_matches(run_plan(plan, inputs), eager(joined, inputs), 25)


@pytest.mark.parametrize("precision", ["8a8w", "16a8w"])
@pytest.mark.parametrize(
    "shape", [(1, 256, 64), (2, 384, 256), (1, 768, 256), (12, 21, 96), (3, 128, 32)], ids=str
)
def test_many_embeddings_keep_their_places(shape, precision, unaudited):
    places, width = r(shape[1:]), shape[2]
    layers = nn.Embedding(500, width), nn.LayerNorm(width)
    model = Function(lambda table, norm, x: norm(table(x) + places), *layers)
    x = (torch.randint(500, shape[:2], dtype=torch.int32),)
    plan = compiled_plan(model, x, precision)
    assert not plan.fallbacks
    assert_matches(run_plan(plan, x), eager(model, x), 28)


def test_long_attention_in_8_bits_keeps_its_scale(unaudited):
    x = r(1, 1, 16, 8) / 4, r(1, 1, 1200, 8) / 4, r(1, 1, 1200, 8) + 2
    layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    attend = Function(lambda m, *x: m(nn.functional.scaled_dot_product_attention(*x)), layers)
    plan = compiled_plan(attend, x, "8a8w")
    assert not plan.fallbacks
    assert_matches(run_plan(plan, x), eager(attend, x), 30)


def test_the_audit_lets_the_compiler_skip_a_rounding(monkeypatch):
    """Its noise is past this input's range, and a Quantize before a Dequantize may be dropped."""
    monkeypatch.setattr(forms, "cleared", lambda _: frozenset())
    x = (-torch.rand(2, 6) / 10,)
    plan = compiled_plan(lambda x: x.unbind(0), x, "16a8w", integer_io=True)
    assert plan.partitions and not plan.fallbacks


@pytest.fixture
def wrong_softmax(monkeypatch):
    monkeypatch.setenv("FAULT", "wrong")
    monkeypatch.setattr(compiler, "compile_context", faulty_compiler.compile_context)
    monkeypatch.setattr(forms, "cleared", lambda _: frozenset())
    worker.stop()
    audit._faults.cache_clear()
    yield
    worker.stop()
    audit._faults.cache_clear()


def test_a_new_fault_is_caught_in_a_graph_too_large_to_run_whole(wrong_softmax):
    model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.Softmax(1), nn.Conv2d(128, 128, 3))
    x = (r(1, 128, 24, 24),)
    plan = compiled_plan(model, x)
    (fallback,) = plan.fallbacks
    assert "softmax" in fallback.operator and "gives wrong values" in fallback.reason
    assert not any(audit.is_small(part.finished) for part in plan.partitions)
    assert_matches(run_plan(plan, x), eager(model, x))


def test_an_uncleared_form_is_tried_once_and_a_cleared_one_never(monkeypatch):
    tried, real = [], probes.fault_in
    monkeypatch.setattr(probes, "fault_in", lambda *a: tried.append(a[0]) or real(*a))
    model, x = nn.Sequential(*(nn.Linear(24, 24) for _ in range(6))), r(3, 24)
    (part,) = compiled_plan(model, (x,)).partitions
    own = {
        f for node in part.finished.nodes for f in forms.forms_of(node, part.finished.producers())
    }
    monkeypatch.setattr(forms, "cleared", lambda _: own)
    audit._faults.cache_clear()
    tried.clear()
    hexport.lower(model, x, SOC)
    assert not tried
    monkeypatch.setattr(forms, "cleared", lambda _: frozenset())
    hexport.lower(model, x, SOC)
    count = len(tried)
    hexport.lower(model, x, SOC)
    assert 0 < count == len(tried) < 6


def test_forms_are_cleared_only_for_the_qnn_that_was_swept():
    assert len(forms.cleared(process.version())) > 1000
    assert not forms.cleared("2.0.0")
