"""Files for the chips and the apps that people have."""

import itertools
import json
import subprocess
import sys

import pytest
import stock
from support import SOC, assert_matches, check, compiled_plan, eager, export_file
from torch import nn
from torch import randn as r

import hexport
from hexport.backend import SOCS, compile_specs
from hexport.backend.compile import process
from hexport.backend.delegate import debug_handles
from hexport.backend.formats import blob
from hexport.backend.ir import Encoding, Graph, Node, Tensor, ops
from hexport.backend.qnn import compiler, description, power, releases, worker
from hexport.backend.qnn.abi import ffi
from hexport.backend.qnn.system import describe
from hexport.backend.socs import Soc, find_soc
from hexport.cli import main
from hexport.partitioner import HtpPartitioner
from hexport.runtime import app, contexts, pte
from hexport.runtime.fit import require_fit
from hexport.test_models import ZOO

X = (r(4, 16),)


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))


@pytest.mark.parametrize("soc", SOCS, ids=lambda soc: soc.name)
def test_the_table_agrees_with_the_compiler(soc):
    """Asked for no VTCM, it takes all that the chip has."""
    steps = Encoding.covering(-1, 1, 8)
    x, y = (Tensor((8,), steps.dtype, steps, name=name) for name in ("input_0", "output_0"))
    graphs, bare = {"forward": Graph([x], [y], [Node(ops.Relu, [x], [y])])}, Soc("", soc.id, 0, 0)
    info = worker.call(compiler.compile_context, bare, graphs, False, False, [], []).info
    assert (info.arch, info.graphs["forward"].vtcm_mb) == (soc.arch, soc.vtcm_mb)
    assert process.has_fp16(bare) == (soc.fp16 or soc.name in ("SM8350", "SA8540"))


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("SM8750P", "SM8750"),
        ("sm8750-ac", "SM8750"),
        ("SA8295P", "SA8295"),
        ("SSG2115", "SSG2115P"),
    ],
)
def test_a_suffix_is_accepted(given, name):
    assert find_soc(given).name == name


@pytest.mark.parametrize("soc", ["SM8350", "SA8540"])
def test_a_chip_that_may_lack_fp16_gets_none(soc):
    with pytest.raises(hexport.LoweringError, match="cannot run fp16"):
        hexport.lower(mlp(), X, soc)
    model = nn.Sequential(mlp(), nn.LogSoftmax(-1))
    data = check(model, X, "16a8w", soc=soc, on_cpu=None, delegates=None, db=30)
    found = contexts.distinct(pte.read(data)).values()
    assert {contexts.known_of(each.data).uses_fp16 for each in found} == {False}


def test_weights_are_shared_only_from_v73():
    with pytest.raises(hexport.InvalidInputError, match="needs HTP V73 or newer, and SM8450"):
        hexport.lower(mlp(), X, "SM8450", share_weights=True)


def test_a_fleet_has_one_file_for_each_htp(tmp_path):
    model, names = mlp(), ["SM8550", "SM7550", "SM8735", "SM8650", "SM8850", "SM8845", "SM8350"]
    fleet = hexport.lower_fleet(model, X, names, calibration=iter([X]))
    fleet.save(tmp_path / "assets")
    manifest = json.loads((tmp_path / "assets/manifest.json").read_text())
    precisions = {name: each["precision"] for name, each in manifest["files"].items()}
    assert precisions == {
        "model-v68.pte": "16a8w", "model-v73.pte": "16a8w", "model-v75.pte": "fp16",
        "model-v81.pte": "fp16",
    }  # fmt: skip
    assert list(manifest["socs"]) == names
    for name, file in manifest["socs"].items():
        data = (tmp_path / "assets" / file).read_bytes()
        require_fit(pte.read(data)["forward"], find_soc(name), process.version())
        assert_matches(stock.run(data, X), eager(model, X), 33)
    assert fleet.files[81].report.soc.hvx_threads in (None, 4)
    with pytest.raises(hexport.LoweringError, match=r"SM7550 cannot run fp16\. Give calibration"):
        hexport.lower_fleet(model, X, names[:2])


def test_one_command_makes_a_fleet(tmp_path, capsys):
    assert main(["lower", "Linear", "--soc", "SM8550, SM8635,8gen3", "-o", str(tmp_path)]) == 0
    assert "Linear-v73.pte, for SM8550, SM8635" in capsys.readouterr().out
    assert len(list(tmp_path.iterdir())) == 3


def test_the_report_and_inspect_say_what_the_app_needs(tmp_path, capsys):
    lowered = hexport.lower(mlp(), X, SOC, keep_on_cpu=["3"])
    line = 'implementation("com.qualcomm.qti:qnn-runtime:2.51.+")'
    lowered.save(path := tmp_path / "model.pte")
    assert line in str(lowered.report) and main(["inspect", str(path)]) == 0
    said = capsys.readouterr().out.partition("the app needs")[2]
    for need in ("useLegacyPackaging", "libcdsprpc.so", "V73Skel.so", "XnnpackBackend"):
        assert need in said
    assert "executorch-android-qnn:1.7.0" in said and "qnn-runtime" not in said  # It brings 2.51.
    assert "qnn-runtime:2.53.+" in app.needs(pte.read(lowered.buffer), ["2.53.0"])["gradle"][-1]
    wide = hexport.lower(mlp(), X, SOC, "16a8w", [X], integer_io=True)
    assert "Java's Tensor has no uint16" in " ".join(hexport.inspect(wide.buffer)["app"]["steps"])


def test_an_app_that_is_too_old_fails_before_the_export():
    untraceable = nn.Module()
    with pytest.raises(hexport.LoweringError, match=r"QNN 2\.37 cannot load.*QNN_SDK_ROOT"):
        hexport.lower(untraceable, X, app_qnn="2.37")
    with pytest.raises(hexport.LoweringError, match=r"onnxruntime-qnn==2\.3\.0.*HEXPORT_QNN_LIBS"):
        HtpPartitioner(compile_specs(SOC, app_qnn="2.47.0"))
    with pytest.raises(hexport.InvalidInputError, match="app_qnn must be a version"):
        hexport.lower(untraceable, X, app_qnn=2.5)
    check(mlp(), X, app_qnn="2.51.0")


@pytest.mark.slow
@pytest.mark.parametrize(("qnn", "package"), releases.PACKAGES.items())
def test_lowering_with_another_release(qnn, package, tmp_path, monkeypatch):
    install = ["pip", "install", "-q", "--no-deps", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", *install, f"onnxruntime-qnn=={package}"], check=True)
    monkeypatch.setenv("HEXPORT_QNN_LIBS", str(tmp_path))
    names = "SimpleModel", "ScaledDotProductAttention", "LayerNorm"
    for name, (precision, db) in itertools.product(names, [("fp16", 40), ("16a8w", 30)]):
        model, inputs, data = ZOO[name].build(), ZOO[name].inputs(), ZOO[name].calibration()
        lowered = hexport.lower(model, inputs, SOC, precision, data, strict=True, app_qnn=qnn)
        assert lowered.report.qnn_version.startswith(qnn) and lowered.verify() > db
        if not releases.is_newer(qnn, "2.51"):  # The stock runtime here has that one.
            assert_matches(stock.run(lowered.buffer, inputs), eager(model, inputs), db)


@pytest.mark.parametrize("route", ["lower", "transform_and_lower"])
def test_a_file_describes_its_contexts_as_qnn_does(route):
    (delegate,) = pte.read(export_file(mlp(), X, "16a8w", route))["forward"].delegates
    told = json.loads(description.to_json(describe(blob.unwrap(delegate.data))))
    stored = json.loads(description.to_json(contexts.known_of(delegate.data)))
    assert stored["context"].pop("uses_fp16") is not told["context"].pop("uses_fp16")
    assert stored == told
    damaged = bytearray(delegate.data)
    damaged[-9] ^= 1
    with pytest.raises(hexport.InvalidInputError, match="description is damaged"):
        contexts.known_of(damaged)


def test_no_name_in_a_profile_is_part_of_another():
    """ExecuTorch's inspector takes the last key that is part of an event's name."""
    layers = (part for _ in range(14) for part in (nn.Linear(16, 16), nn.ReLU()))
    plan = compiled_plan(nn.Sequential(*layers), X)
    handles = {node.name: number for number, node in enumerate(plan.program.operators)}
    names = debug_handles(plan.partitions[0].finished, handles)
    for name in names:
        assert [key for key in names if key in f"{name}:OpId_17 (cycles)"] == [name]


@pytest.mark.parametrize(
    ("mode", "arch", "rpc"),
    [
        ("burst", 73, [[2, 100], [3, 9999]]),
        ("balanced", 75, [[2, 100], [3, 0]]),
        ("burst", 68, [[2, 100]]),
    ],
)
def test_the_vote_for_clocks_is_the_stock_runtimes(mode, arch, rpc):
    """Only an NPU takes votes, so this listens in its place."""
    heard = []

    @ffi.callback("Status(u32, u32 **)")
    def set_vote(client, settings):
        given = itertools.takewhile(bool, map(settings.__getitem__, itertools.count()))
        heard.append([list(words[0:2]) for words in given])
        return 0

    create = ffi.callback("Status(u32, u32, u32 *)", lambda *_: 0)
    destroy = ffi.callback("Status(u32)", lambda _: heard.append("released") or 0)
    with power.vote(ffi.new("PowerApi *", [0, create, destroy, set_vote]), mode, arch):
        assert heard == [[[1, 0]], rpc]
    assert heard[-1] == "released"
