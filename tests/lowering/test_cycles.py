"""Where the cycles go, and how often the compiler is asked."""

import pytest
import torch
from support import SOC, Function, assert_matches
from torch import nn

import hexport
from hexport.backend.qnn import compiler, worker
from hexport.cli import main

X, ROW = torch.randn(1, 32, 32, 32), torch.randn(1, 2048)


def uneven():
    layers = {"light": nn.Conv2d(32, 192, 1), "heavy": nn.Conv2d(192, 192, 7, padding=3)}
    model = nn.Sequential()
    for name, layer in [*layers.items(), ("relu", nn.ReLU()), ("last", nn.Conv2d(192, 32, 1))]:
        model.add_module(name, layer)
    return model


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_the_layers_add_up_and_the_heavy_one_stands_out(precision):
    report = hexport.lower(uneven(), X, SOC, precision, [X]).report
    *_, light, heavy, last = report.layers
    assert [light.module, heavy.module, last.module] == ["light", "heavy", "last"]
    assert sum(layer.cycles for layer in report.layers) == pytest.approx(report.cycles, abs=5)
    assert heavy.limited_by == "multiplying" and heavy.limit / 2 < heavy.cycles < heavy.limit * 4
    assert heavy.cycles > last.cycles
    assert f"{heavy.cycles:,}" in report.layer_table() and f"{heavy.cycles:,}" in report.html()


@pytest.fixture
def compiles(monkeypatch):
    """The graphs that the real compiler is given, by their names."""
    names, real = [], worker.call

    def counting(function, *arguments, **settings):
        names.extend(arguments[1] if function is compiler.compile_context else ())
        return real(function, *arguments, **settings)

    monkeypatch.setattr(worker, "call", counting)
    return names


def test_the_winner_of_a_search_is_not_compiled_again(compiles):
    model, x = nn.Conv2d(3, 16, 3, 2, 1), torch.randn(1, 3, 32, 32)
    assert hexport.lower(model, x, "QCS9100", tune=True).verify() > 50
    assert compiles.count("forward") == 2


@pytest.mark.parametrize("asked", [False, True])
def test_the_command_estimates_a_large_file_only_if_asked(asked, compiles, tmp_path, capsys):
    torch.export.save(torch.export.export(nn.Linear(2048, 2560), (ROW,)), tmp_path / "large.pt2")
    command = [
        "lower",
        str(tmp_path / "large.pt2"),
        "--no-verify",
        "-o",
        str(tmp_path / "large.pte"),
    ]
    assert main(command + ["--cycles"] * asked) == 0
    printed = capsys.readouterr().out
    assert ("Cycles" in printed) == ("Limited by" in printed) == asked
    assert (compiles.count("forward") > 1) == asked


@pytest.mark.parametrize(("heads", "tokens", "width"), [(4, 128, 32), (6, 77, 16), (12, 200, 64)])
def test_a_mask_that_the_heads_share_is_repeated_once(heads, tokens, width):
    def masked(kept):
        mask = torch.where(torch.arange(tokens) < kept, 0.0, -torch.inf).view(1, 1, 1, -1)
        return *(torch.randn(1, heads, tokens, width) for _ in range(3)), mask

    model = Function(nn.functional.scaled_dot_product_attention)
    data = [masked(kept) for kept in (9, tokens, 9, 30, 9)]
    spread, plain = (
        hexport.lower(model, data[0], "QCS9100", "16a8w", data, strict=True, skip_passes=skipped)
        for skipped in ([], ["spread_mask"])
    )
    assert spread.report.cycles < plain.report.cycles
    x = data[0][:3] + masked(30)[3:]
    assert_matches(hexport.load(spread.buffer)(*x), hexport.load(plain.buffer)(*x), 60)
    assert_matches(hexport.load(spread.buffer)(*x), model(*x), 30)
