"""The commands, the files that they read, and the reports that they write."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Function, assert_matches
from torch import nn
from torch import randn as r

import hexport
from hexport.backend.frontend.registry import LOWERINGS
from hexport.cli import datafiles, main


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(line, code=0):
        assert main([*line.split(), "--json"]) == code, capsys.readouterr()
        return json.loads(capsys.readouterr().out)

    return run


def factory():
    return nn.Sequential(nn.Linear(8, 4), nn.ReLU()), (r(2, 8),)


def test_help_loads_nothing_heavy():
    script = "import sys, hexport.cli; print({'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    "name", ["lower", "run", "compare", "inspect", "extract", "test", "doctor"]
)
def test_help_has_an_example(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    assert f"example: hexport {name}" in capsys.readouterr().out


def test_from_a_saved_program_to_its_outputs(run):
    model, (x,) = factory()
    torch.export.save(torch.export.export(model, (x,)), "m.pt2")
    Path("data").mkdir()
    for number in range(8):
        np.save(f"data/{number}.npy", r(2, 8) if number else x)
    report = run("lower m.pt2 -p 16a8w -c data --bundle m.zip --save-recipe m.toml --html m.html")
    assert report["measured_sqnr"] > 33 and not report["fallbacks"]
    run("run m.pte -i data/0.npy -o y.npz")
    np.testing.assert_allclose(np.load("y.npz")["output_0"], model(x).detach(), atol=0.02)
    assert run("run m.zip")["sqnr"][0] > 33
    assert run("inspect m.pte")["methods"]["forward"]["delegates"] == ["QnnBackend"]
    assert run(f"inspect {run('extract m.pte -o out')[0]}")["kind"] == "context binary"
    assert run("lower m.pt2 -p m.toml -c data")["precision"] == "16a8w"
    assert "<svg" in Path("m.html").read_text()


@pytest.mark.parametrize("model", ["test_cli:factory", "Conv2dSequential"])
def test_other_sources(run, model):
    assert run(f"lower {model} --soc sm8550 -o m.pte")["measured_sqnr"] > 45
    assert run(f"compare {model}")["first_wrong"] is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lower Relu --soc SM8655", "SM8650"),
        ("lower Conv2dSequentail", "Conv2dSequential"),
        ("lower Relu -p 8a9w", "8a8w"),
        ("lower Relu -o nowhere/m.pte", "nowhere"),
        ("lower missing.pt2", "missing.pt2"),
        ("run missing.pte", "missing.pte"),
    ],
)
def test_slips_are_explained(run, line, message):
    assert message in run(line, 2)["error"]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_data_files_never_run_code(run):
    torch.save(Trap(), "x.pt")
    np.save("x.npy", np.array([Trap()]), allow_pickle=True)
    for name in ("x.pt", "x.npy"):
        assert name in run(f"lower Relu -i {name}", 2)["error"]
    assert not Path("ran").exists()


AS_SAVED = [
    lambda text: text.encode(),
    lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda text: ("# notes\n\n" + text.replace("\n", "  \n\n").rstrip()).encode(),
]


@pytest.mark.parametrize("saved", AS_SAVED)
@pytest.mark.parametrize("line", ["my a.raw b.raw", "b:=b.raw a:=my a.raw", '"my a.raw"\tb.raw'])
def test_input_lists_as_people_save_them(saved, line):
    a, b = r(2), r(3)
    a.numpy().tofile("my a.raw")
    b.numpy().tofile("b.raw")
    Path("list.txt").write_bytes(saved(f"{line}\n{line}\n"))
    wanted = [datafiles.Wanted("a", "float32", [2]), datafiles.Wanted("b", "float32", [3])]
    torch.testing.assert_close(list(datafiles.samples("list.txt", wanted)), [(a, b)] * 2)


@pytest.mark.parametrize("saved", AS_SAVED)
def test_recipes_as_people_save_them(saved):
    recipe = hexport.Recipe("8a8w", {"encoder.0": "fp16", 'odd "name"': "16a8w"})
    Path("r.toml").write_bytes(saved(str(recipe)))
    assert hexport.Recipe.load("r.toml") == recipe


@pytest.mark.parametrize(
    "text", ["", "version = 2\nprecision = '8a8w'", "version = 1\nprecision = 3", "["]
)
def test_a_bad_recipe_is_named(text):
    Path("r.toml").write_text(text)
    with pytest.raises(hexport.InvalidInputError, match=r"r\.toml"):
        hexport.Recipe.load("r.toml")


def test_compare_finds_a_planted_fault(monkeypatch):
    aten = torch.ops.aten
    monkeypatch.setitem(LOWERINGS, aten.tanh.default, LOWERINGS[aten.sigmoid.default])
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    assert hexport.compare(model, r(4, 8)).first_wrong.module == "3"


def test_names_stay_text_in_the_page():
    model = nn.Sequential()
    model.add_module("<img src=x onerror=f>", Function(lambda x: x.tanh().fmod(2)))
    page = hexport.lower(model, r(4)).report.html(hexport.compare(model, r(4)))
    assert "&lt;img" in page and "<img" not in page


def test_an_inputs_range_can_be_declared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(Function(torch.sin), (torch.arange(4),)), "m.pt2")
    command = ["lower", "m.pt2", "--strict", "-o", "m.pte"]
    assert main(command) == 3
    assert main([*command, "--input-range", "0=-5:60"]) == 0
    assert_matches(hexport.load("m.pte")(torch.arange(50, 54)), torch.arange(50, 54).sin())
