"""`evaluate`, the public simulation, and `auto` with an aim."""

import gc
import weakref

import pytest
import torch
import transformers
from executorch.export import ExportRecipe, export
from support import SOC, Function, assert_matches, cpu_operators, placement
from torch import nn
from torch import randn as r

import hexport
from hexport.backend.analysis.accuracy import sqnr
from hexport.quantizer.batches import fingerprint
from hexport.recipes import HtpRecipeType


def classifier():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 36, 10)
    return nn.Sequential(*layers).eval()


def pictures(count):
    return [r(1, 3, 8, 8) for _ in range(count)]


@pytest.fixture(scope="module")
def quantized():
    torch.manual_seed(1)
    model, data = classifier(), pictures(32)
    lowered = hexport.lower(model, data[0], precision="8a8w", calibration=data, strict=True)
    return model, lowered, data


def test_the_figures_are_the_files_own(quantized):
    (model, lowered, _), data = quantized, pictures(40)
    with hexport.load(lowered.buffer) as real, torch.no_grad():
        exact, ours = (torch.cat([run(x) for x in data]) for run in (model, real))
    found = lowered.evaluate(iter(data), labels=exact.argmax(1))
    agreeing = (exact.argmax(1) == ours.argmax(1)).float().mean().item()
    assert found["top1_agreement"] == found["top1_accuracy"] == pytest.approx(agreeing, abs=0.03)
    assert found["sqnr"] == pytest.approx(sqnr(exact, ours), abs=1)
    assert (found.samples, found.checked, found.notes) == (40, 2, [])
    assert "top1_agreement" in str(lowered.report) and "top1_agreement" in lowered.report.html()


def test_the_worst_sample_is_named_with_the_layers_that_saturated(quantized):
    data = pictures(9)
    data[6] = hexport.Sample(data[6].sign() * 3, name="glare.png")
    worst, *others = quantized[1].evaluate(data, "cosine").worst
    assert worst.name == "glare.png" and worst.saturated[0].startswith(("0 (", "1 ("))
    assert len(others) == 4 and worst.sqnr < min(each.sqnr for each in others)


def test_data_that_calibration_saw_is_pointed_out(quantized):
    _, lowered, seen = quantized
    assert "saw 3 of these" in lowered.evaluate(seen[:3] + pictures(2)).notes[0]


def test_a_sample_may_be_any_view():
    column = r(4, 4)[:1, 0]
    assert fingerprint([column]) == fingerprint([torch.tensor([column.item()])])
    assert fingerprint([column]) != fingerprint([-column])


def test_a_file_unlike_its_simulation_fails(quantized, monkeypatch):
    _, lowered, data = quantized
    monkeypatch.setattr(lowered, "buffer", hexport.lower(classifier(), data[0]).buffer)
    with pytest.raises(hexport.AccuracyError, match=r"On sample 0, the file reaches .* simulation"):
        lowered.evaluate(pictures(3))


def test_samples_are_not_kept(quantized):
    alive = weakref.WeakValueDictionary()

    def stream():
        for number in range(200):
            alive[number] = x = r(1, 3, 8, 8)
            yield x
        gc.collect()
        assert len(alive) < 12

    assert quantized[1].evaluate(stream()).samples == 200


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no samples"),
        ("photos/", {}, "iterable of inputs"),
        ([r(1, 3, 9, 8)], {}, "sample 0: "),
        (pictures(1), {"measure": "top_k"}, "top-k"),
        (pictures(1), {"measure": "perplexity"}, r"does not fit an output of shape \[1, 10\]"),
        (pictures(1), {"method": "other"}, "forward"),
    ],
)
def test_bad_data(quantized, data, options, message):
    with pytest.raises(hexport.InvalidInputError, match=message):
        quantized[1].evaluate(data, **options)


@pytest.mark.parametrize("precision", ["fp16", "8a8w", "16a8w"])
def test_the_simulation_errs_as_much_as_the_emulator(precision):
    model, batch = classifier(), r(7, 3, 8, 8)
    lowered = hexport.lower(model, batch[:1], precision=precision, calibration=pictures(32))
    with hexport.load(lowered.buffer) as real, torch.no_grad():
        exact, found = model(batch), torch.cat([real(x[None]) for x in batch])
    assert not cpu_operators(lowered)
    assert sqnr(exact, lowered.simulation()(batch)) == pytest.approx(sqnr(exact, found), abs=3)


@pytest.mark.parametrize("curve", [nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Hardswish, nn.ELU])
def test_the_simulation_knows_the_tables_of_fp16(curve):
    model, x = nn.Sequential(nn.Linear(64, 64), curve(), nn.Linear(64, 64)), r(1, 64, 64) * 2
    lowered = hexport.lower(model, x, strict=True)
    simulated = sqnr(model(x).detach(), lowered.simulation()(x))
    assert simulated == pytest.approx(lowered.verify(), abs=3)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_the_simulation_keeps_state_until_it_is_reset():
    x, simulation = r(4), hexport.lower(Counter(), r(4)).simulation()
    first, second = simulation(x), simulation(x)
    simulation.reset()
    assert_matches([first, second, simulation(x)], [x * 2, x * 4, x * 2])


def test_the_simulation_picks_a_bucket():
    model = Function(lambda x: x.relu() * 2)
    lowered = hexport.lower(model, r(1, 8, 4), buckets=[r(1, 16, 4)], padding=0)
    assert_matches(lowered.simulation()(x := r(1, 11, 4)), model(x))
    cycles = {part.method: part.estimate.cycles for part in lowered.report.partitions}
    assert len(cycles) == 2 and lowered.report.cycles == max(cycles.values())


def test_the_models_own_output_type_comes_back():
    stages = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**stages)).eval()
    lowered, x = hexport.lower(model, {"pixel_values": r(1, 3, 16, 16)}), r(1, 3, 16, 16)
    with hexport.load(lowered.buffer) as real, torch.no_grad():
        for found in real(pixel_values=x), lowered.simulation()(pixel_values=x):
            assert type(found) is type(model(x))
            assert_matches([found.logits, found["logits"]], [model(x).logits] * 2)


def test_auto_aims_at_the_task_and_shows_the_trade():
    model, data = classifier(), pictures(24)

    def close(expected, found):
        return sqnr(expected, found) > 40

    settings = {"precision": "auto", "calibration": data, "measure": close}
    lowered = hexport.lower(model, data[0], aim={"close": 0.95}, tradeoff=True, **settings)
    assert lowered.evaluate(pictures(20))["close"] >= 0.9 and lowered.verify() > 40
    rows = lowered.report.tradeoff
    (chosen,) = (row for row in rows if row.chosen)
    assert chosen.passes and chosen.cycles == min(row.cycles for row in rows if row.passes)
    assert not next(row for row in rows if row.precision == "8a8w").passes
    assert "too coarse" in str(lowered.report) and "Cycles against" in lowered.report.html()
    with pytest.raises(hexport.AccuracyError, match="In 8a8w, close is 0"):
        hexport.lower(model, data[0], aim={"close": 0.95}, **settings | {"precision": "8a8w"})


@pytest.mark.parametrize(("kind", "db"), [(HtpRecipeType.FP16, 50), (HtpRecipeType.A8_W8, 28)])
def test_a_recipe_for_executorch_export(kind, db):
    model, x = classifier(), r(1, 3, 8, 8)
    recipe = ExportRecipe.get_recipe(kind, soc=SOC, calibration=pictures(16))
    data = export(model, [(x,)], recipe).get_pte_buffer()
    with hexport.load(data) as real, torch.no_grad():
        assert_matches(real(x), model(x), db)
    assert placement(data) == (1, [])
