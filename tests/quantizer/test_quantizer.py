"""Schemes, mixed precision, training, and what calibration does with awkward data."""

import copy

import pytest
import stock
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from support import (
    SOC,
    Function,
    assert_matches,
    check,
    compiled_plan,
    eager,
    export_file,
    placement,
    run_plan,
)
from torch import nn
from torch import randn as r
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import hexport
from hexport.backend.analysis.accuracy import sqnr
from hexport.quantizer import HtpQuantizer

SCHEMES = {
    "8a8w": 25,
    "16a8w": 38,
    "16a16w": 55,
    "8a4w": 14,
    "16a4w": 14,
    "16a4w_block": 15,
    "fp16a8w": 38,
}
X = (r(16, 64, generator=torch.Generator().manual_seed(1)),)


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).eval()


@pytest.mark.parametrize("route", ["lower", "transform_and_lower"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes(scheme, route):
    check(mlp(), X, scheme, route, db=SCHEMES[scheme])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_convolutions_keep_the_scheme_and_the_prediction_holds(scheme):
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 1))
    x = (r(1, 32, 8, 8),)
    lowered = hexport.lower(model, x, SOC, scheme, [x])
    assert scheme.removesuffix("_block") in lowered.report.partitions[0].precisions
    assert lowered.verify() > SCHEMES[scheme]
    assert abs(lowered.report.measured_sqnr - lowered.report.predicted_sqnr) < 3


def test_per_channel_scales_save_a_quiet_channel():
    layer = nn.Linear(64, 8, bias=False)
    layer.weight.data[0] *= 100
    model = Function(lambda m, x: m(x).clamp(-2, 2)[:, 1:], layer)
    fine, coarse = (
        hexport.lower(model, X, SOC, "16a8w", [X], per_channel=on, min_sqnr=None).verify()
        for on in (True, False)
    )
    assert fine > coarse + 15


def test_a_scheme_that_the_soc_lacks_is_refused():
    with pytest.raises(hexport.HexportError, match=r"16a16w.*SM8350|SM8350.*16a16w"):
        hexport.lower(mlp(), X, "SM8350", "16a16w", [X])


@pytest.mark.parametrize("selector", ["2", nn.Linear, torch.ops.aten.linear])
@pytest.mark.parametrize("other", ["fp16", "16a8w"])
def test_overrides(selector, other):
    lowered = hexport.lower(mlp(), X, SOC, "8a8w", [X], overrides={selector: other})
    precisions = {op.module: op.precision for op in lowered.report.operators}
    assert (precisions["0"], precisions["2"]) == ("8a8w" if selector == "2" else other, other)
    assert placement(lowered.buffer) == (1, [])
    assert lowered.verify() > 28


def test_integer_inputs_and_outputs():
    model = mlp()
    lowered = hexport.lower(model, X, SOC, "8a8w", [X], integer_io=True)
    (given,), (taken,) = hexport.load(lowered.buffer).encodings()
    assert lowered.encodings() == ([given], [taken])
    x = (X[0] / given.scale + given.zero_point).round().clamp(0, 255).to(torch.uint8)
    (y,) = stock.run(lowered.buffer, [x])
    assert y.dtype == torch.uint8
    assert_matches((y.float() - taken.zero_point) * taken.scale, eager(model, X), 25)


@pytest.mark.parametrize("route", ["lower", "transform_and_lower"])
@pytest.mark.parametrize("per_channel", [True, False])
def test_a_graph_from_another_quantizer(route, per_channel):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as theirs

    config = theirs.get_symmetric_quantization_config(is_per_channel=per_channel)
    exported = torch.export.export(mlp(), X).module()
    prepared = prepare_pt2e(exported, theirs.XNNPACKQuantizer().set_global(config))
    prepared(*X)
    check(convert_pt2e(prepared), X, route=route, db=35)


def tiny_weights_and_a_large_bias():
    layer = nn.Linear(64, 8)
    layer.weight.data *= 1e-6
    layer.bias.data += 40
    return layer


AWKWARD = {
    "bias": tiny_weights_and_a_large_bias,
    "concatenation": lambda: Function(lambda x: torch.cat([x.sigmoid(), x * 30])),
    "zeros": lambda: Function(lambda x: (x - x).relu() + x),
    "tiny": lambda: Function(lambda x: (x * 1e-7).relu()),
    "constant": lambda: Function(lambda x: x * 0 + 3),
    "indices": lambda: Function(lambda x: (x.tanh(), torch.arange(5000, 5016) + (x[:, 0] > 9))),
}


@pytest.mark.parametrize("scheme", ["8a8w", "16a8w"])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_ranges(name, scheme):
    model = AWKWARD[name]()
    plan = compiled_plan(model, X, scheme)
    # Floats leave the NPU through fp16, which has no 1e-7: the CPU is right for the multiplication.
    assert {f.operator for f in plan.fallbacks} <= (
        {"aten.mul.Tensor"} if name == "tiny" else set()
    )
    assert_matches(run_plan(plan, X), eager(model, X), 30)


def with_an_outlier():
    first, last = nn.Linear(64, 64), nn.Linear(64, 8)
    first.weight.data[0] *= 3000
    last.weight.data[:, 0] = 0
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), first, nn.GELU(), last)


def test_a_ruined_model_is_refused_with_the_layers_at_fault():
    with pytest.raises(hexport.AccuracyError, match=r"(?s)min_sqnr=15.*comes from.*[23].*auto"):
        hexport.lower(with_an_outlier(), X, SOC, "8a8w", [X])


def test_auto_finds_a_mix_that_a_recipe_repeats(tmp_path):
    wide = [nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 64)]
    model = nn.Sequential(*wide, *with_an_outlier())
    found = hexport.lower(model, X, SOC, "auto", [X])
    assert found.verify() >= 20
    assert {"8a8w", "8a4w"} & found.report.partitions[0].precisions.keys(), found.report
    found.recipe.save(tmp_path / "mix.toml")
    again = hexport.lower(model, X, SOC, tmp_path / "mix.toml", [X])
    assert again.report.partitions[0].precisions == found.report.partitions[0].precisions


def test_auto_spends_what_accuracy_is_left_on_4_bit_weights(tmp_path):
    model = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 1024))
    mixing = r(8, 64)
    x, *batches = [(r(32, 8) @ mixing,) for _ in range(9)]
    found, plain = (hexport.lower(model, x, SOC, name, batches) for name in ("auto", "8a8w"))
    assert "8a4w" in found.recipe.overrides.values() and found.verify() >= 20
    assert found.report.cycles < 0.8 * plain.report.cycles
    assert not hexport.lower(model, x, SOC, "auto", batches, min_sqnr=None).recipe.overrides
    found.recipe.save(tmp_path / "mix.toml")
    again = hexport.lower(model, x, SOC, tmp_path / "mix.toml", batches)
    assert again.verify() == pytest.approx(found.verify(), abs=0.1)


@pytest.mark.parametrize("precision", ["8a4w", "16a4w", "8a8w"])
@pytest.mark.filterwarnings("error:.*run in fp16")
def test_a_dead_channel_keeps_its_bias(precision):
    model, x = nn.Sequential(nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1)), r(1, 32, 8, 8)
    with torch.no_grad():
        model[0].weight[::2] *= 1e-9
        model[0].bias[::2] = r(16) * 3
    check(model, (x,), precision, db=18)


def test_thorough_rounding_helps_on_correlated_inputs():
    model, mixing = mlp(), r(8, 64)
    batches = [(r(64, 8) @ mixing,) for _ in range(5)]
    plain, thorough = (
        hexport.lower(model, batches[0], SOC, "16a4w", batches[1:], thorough=on).verify()
        for on in (False, True)
    )
    assert thorough > plain + 3


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (None, "calibration"),
        ([], "calibration"),
        ([X, (X[0] * torch.nan,)], "(?i)batch 1.*NaN"),
        ([X, X, (r(16, 63),)], "(?i)batch 2.*63"),
    ],
)
def test_bad_calibration_is_named(batches, message):
    with pytest.raises(hexport.InvalidInputError, match=message):
        hexport.lower(mlp(), X, SOC, "8a8w", batches)


def test_a_data_loader_with_a_short_last_batch():
    rows = torch.utils.data.TensorDataset(r(70, 64))
    check(mlp(), X, "16a8w", calibration=torch.utils.data.DataLoader(rows, 16))


def test_training_recovers_accuracy_on_handwritten_digits():
    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    train, held_out = ((images[i:1796:2].contiguous(), labels[i:1796:2]) for i in (0, 1))
    model = nn.Sequential(nn.Linear(64, 5), nn.Tanh(), nn.Linear(5, 10))

    def fit(module, steps, rate):
        optimizer = torch.optim.Adam(module.parameters(), rate)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
            optimizer.zero_grad()
            F.cross_entropy(module(train[0]), train[1], label_smoothing=0.05).backward()
            optimizer.step()

    def loss_after(steps):
        exported = torch.export.export(copy.deepcopy(model), (train[0],)).module()
        prepared = prepare_qat_pt2e(exported, HtpQuantizer("8a4w", per_channel=False, qat=True))
        prepared(train[0])
        fit(prepared, steps, 0.01)
        data = export_file(convert_pt2e(prepared), train[:1])
        assert placement(data) == (1, [])
        return F.cross_entropy(stock.run(data, held_out[:1])[0], held_out[1])

    fit(model, 400, 0.05)
    in_float = F.cross_entropy(model(held_out[0]), held_out[1])
    untrained, trained = loss_after(0), loss_after(300)
    assert untrained - trained > (untrained - in_float) / 2 > 0


def test_lower_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8)).train()
    before = copy.deepcopy(model)
    lowered = hexport.lower(model, X, SOC, "8a8w", [X], thorough=True)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert sqnr(before.eval()(*X), hexport.load(lowered.buffer)(*X)) > 25


@pytest.mark.slow
def test_training_with_a_batch_norm():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    x = (r(4, 3, 8, 8),)
    prepared = prepare_qat_pt2e(torch.export.export(model, x).module(), HtpQuantizer(qat=True))
    for _ in range(30):
        prepared(*x).sum().backward()
    check(move_exported_model_to_eval(convert_pt2e(prepared)), x, db=30)
