"""A quantized file's outputs, and the checks that are meant to stop a wrong one."""

import pytest
import stock
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROUTES, SOC, Function, assert_matches, check_later, eager, export_file
from torch import nn
from torch import randn as r

import hexport
from hexport.backend.analysis.accuracy import sqnr, worst_sqnr
from hexport.runtime.model import Model


def detect(head, x):
    boxes, logits = head(x).split([4, 12], 1)
    return torch.cat([boxes.sigmoid() * 1280, (logits * 4 - 4).sigmoid()], 1).flatten(2)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("precision", ["8a8w", "16a8w"])
def test_scores_survive_beside_boxes(precision, route):
    model, data = Function(detect, nn.Conv2d(8, 16, 1)), [(r(1, 8, 9, 9),) for _ in range(9)]
    (found,) = stock.run(export_file(model, data[0], precision, route, data[1:]), data[0])
    (expected,) = eager(model, data[0])
    assert_matches(found.split([4, 12], 1), expected.split([4, 12], 1), 25)


@settings(max_examples=6)
@given(st.sampled_from(["8a8w", "16a8w", "16a4w"]), st.sampled_from(ROUTES[:2]))
def test_a_score_can_pass_all_that_calibration_saw(precision, route):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Tanh(), nn.Linear(64, 1, bias=False))
    model[1].weight.data = r(1, 64).sign() / 4
    data, best = [(r(1, 64),) for _ in range(8)], (model[1].weight.data * 8,)
    assert eager(model, best)[0] > 3 * max(eager(model, x)[0].abs() for x in data)
    found = stock.run(export_file(model, data[0], precision, route, data), best)
    assert_matches(found, eager(model, best), 25)


@pytest.mark.parametrize("precision", ["8a8w", "16a8w"])
def test_a_cast_to_integers_does_not_fall_one_short(precision):
    x = torch.arange(-20, 20) + 0.5
    check_later(lambda x: x.int(), (x,), precision=precision, strict=True)


def test_a_quiet_part_of_an_output_is_judged_apart():
    expected = torch.cat([r(4, 50) * 500, torch.rand(8, 50)])
    flattened = torch.cat([expected[:4], torch.zeros(8, 50)])
    assert sqnr(expected, flattened) > 50
    assert worst_sqnr([[expected]], [[flattened]]) < 1


@pytest.mark.parametrize("precision", ["8a8w", "16a8w", "16a4w"])
@pytest.mark.parametrize("width", [32, 1536])
def test_the_prediction_is_within_3_db_of_the_emulator(precision, width):
    layers = nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width)
    model, data = nn.Sequential(*layers, nn.Linear(width, 16)), [(r(32, 64),) for _ in range(12)]
    lowered = hexport.lower(model, data[0], SOC, precision, data, min_sqnr=None)
    with hexport.load(lowered.buffer) as loaded:
        measured = worst_sqnr([eager(model, x) for x in data[:2]], [[loaded(*x)] for x in data[:2]])
    assert abs(lowered.report.predicted_sqnr - measured) < 3


def test_the_prediction_knows_that_too_little_data_clips():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 4))
    with pytest.raises(hexport.AccuracyError, match="min_sqnr=None"):
        hexport.lower(model, r(4, 8), SOC, "8a8w", [r(4, 8) * 40, r(4, 8)])


def test_calibration_of_only_zeros_is_refused():
    with pytest.raises(hexport.InvalidInputError, match="zero"):
        hexport.lower(nn.Linear(8, 8), r(2, 8), SOC, "16a8w", [torch.zeros(2, 8)] * 3)


def test_all_of_a_generator_counts_when_the_graph_is_cut_again():
    model = Function(lambda a, b, x: b(a(x).cumsum(-1).exp()), nn.Linear(6, 6), nn.Linear(6, 3))
    data = [(r(2, 6) * (0.05 if number < 20 else 1),) for number in range(60)]
    check_later(model, data[-1], soc="QCM6490", precision="16a8w", calibration=iter(data), db=35)


def test_lower_checks_a_floor_that_is_given_in_fp16():
    model, x = nn.Linear(64, 64), r(4, 64)
    assert hexport.lower(model, x, SOC, min_sqnr=50).report.measured_sqnr > 50
    with pytest.raises(hexport.AccuracyError, match="100 dB"):
        hexport.lower(model, x, SOC, min_sqnr=100)


def spoil(monkeypatch, change):
    real = Model.run_flat
    monkeypatch.setattr(Model, "run_flat", lambda *call: change(call[0], real(*call)))


def test_verify_compares_integers_beside_floats(monkeypatch):
    model = Function(lambda layer, x: layer(x).topk(3), nn.Linear(16, 40))
    lowered = hexport.lower(model, r(5, 16), SOC)
    assert lowered.verify() > 45
    spoil(monkeypatch, lambda _, outputs: [outputs[0], (outputs[1] + 1) % 40])
    with pytest.raises(hexport.AccuracyError, match="integers"):
        lowered.verify()


def test_verify_excuses_indices_whose_scores_tie():
    x = 1 + torch.linspace(0, 1e-4, 64)[torch.randperm(64)]
    lowered = hexport.lower(Function(lambda x: (x * 3).topk(5)), x, SOC, strict=True)
    assert not torch.equal(hexport.load(lowered.buffer)(x)[1], x.topk(5).indices)
    assert lowered.verify() > 45


class Smoothed(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = nn.Buffer(torch.zeros(4))

    def forward(self, x):
        return self.level.mul_(0.5).add_(x) * 2


def test_verify_notices_state_that_is_lost_between_calls(monkeypatch):
    lowered = hexport.lower(Smoothed(), r(4), SOC)
    assert lowered.verify() > 45
    spoil(monkeypatch, lambda model, outputs: ([x.clone() for x in outputs], model.reset())[0])
    with pytest.raises(hexport.AccuracyError):
        lowered.verify()
