"""Graphs that Qualcomm's compiler accepts and computes wrongly, and the audit that finds more."""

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
from hexport.backend.compile import audit, forms, probes, process
from hexport.backend.qnn import compiler, worker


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


def two_pads(x):
    return F.pad(F.pad(x, (1, 0, 1, 0)), (0, 2, 2, 1))


def expected_position(x):
    return (x.softmax(-1) * torch.linspace(-1, 1, 300)).sum(-1)


def clamped_then_joined(x, y):
    return torch.cat([F.hardtanh(x + y), y * 4], 1) @ torch.ones(16, 16).tril()


WORKED_ROUND = {
    "a join past 1 MiB": (lambda s, m: s + m.repeat(1, 3, 1), [(1, 600, 1024), (1, 200, 1024)]),
    "a padded column": (nn.Sequential(nn.Conv2d(10, 12, 3, 1, 1), nn.Flatten(2)), [(1, 10, 12, 1)]),
    "a padded row": (
        lambda x: F.conv1d(x, torch.ones(4, 10, 3).tril(), padding=1).view(8, 6).softmax(-1),
        [(1, 10, 12)],
    ),
    "a wide clamp": (nn.Sequential(nn.Linear(32, 32), nn.Hardtanh(-1e3, 1e3)), [(8, 32)]),
    "a join of one row": (
        lambda past, new: torch.cat([past, (new * 1.3 + 1).view(1, 2, 1, 16)], 2).sum(1),
        [(1, 2, 31, 16), (1, 32)],
    ),
    "two pads": (two_pads, [(1, 40, 12, 20)]),
    "a window past its input": (nn.AvgPool2d(900, ceil_mode=True), [(1, 64, 5, 5)]),
    "a window that skips the rest": (nn.MaxPool2d((1, 5), (2, 3)), [(1, 40, 2, 6)]),
    "rows of 16": (lambda x: x[torch.arange(500) * 7 % 300] * 2, [(300, 16)]),
    "a shallow RMS norm": (lambda x: F.rms_norm(x, [24]), [(1, 11, 20, 24)]),
    "a sum along a softmax": (expected_position, [(4, 300)]),
    "a long sum that cancels": (lambda x: (x - x.flip(-1)).sum(-1) + 9, [(2, 4096)]),
    "a mean of a slice": (lambda x: (y := (x.relu() - 0.3)[110:]) - y.mean() * 9, [(360,)]),
    "a softmax of nearly equal scores": (lambda x: (x / 99).softmax(-1) @ torch.eye(3), [(32, 3)]),
    "a narrow SiLU": (
        lambda x: F.conv2d(F.silu(x).permute(0, 3, 1, 2), torch.eye(24)[..., None, None]),
        [(1, 128, 8, 24)],
    ),
    "a long window": (
        lambda x: (x * torch.hann_window(480_000)).relu() + torch.linspace(0, 1, 480_000),
        [(480_000,)],
    ),
    "a clamp before a join": (clamped_then_joined, [(32, 8), (32, 8)]),
}


@pytest.mark.parametrize(("precision", "db"), [("fp16", 40), ("16a8w", 30)])
@pytest.mark.parametrize("name", WORKED_ROUND)
def test_known_faults_are_worked_round_on_the_npu(name, precision, db):
    function, shapes = WORKED_ROUND[name]
    check(function, tuple(map(r, shapes)), precision, db=db)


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
