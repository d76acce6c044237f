"""What goes where, and surviving what cannot go to the NPU."""

import subprocess
import sys

import faulty_compiler
import pytest
import stock
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from support import ROUTES, SOC, Function, assert_matches, check, eager, export_file, placement
from torch import nn

import hexport
from hexport.backend import BACKEND_ID, compile_specs, pipeline
from hexport.backend.frontend.registry import LOWERINGS, aten
from hexport.backend.qnn import compiler, worker
from hexport.partitioner import HtpPartitioner
from hexport.test_models import ZOO

r = torch.randn


class Interrupted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.pool, self.last = nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        x = self.pool(self.first(x))
        return self.last(torch.fmod(x, 64.0)) + x.mean()


IMAGE = (r(1, 3, 10, 10),)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_an_unsupported_operator_in_the_middle(precision, route):
    check(Interrupted(), IMAGE, precision, route, delegates=2, on_cpu=["fmod"])


def test_the_report_says_where_and_why():
    (fallback,) = hexport.lower(Interrupted(), IMAGE).report.fallbacks
    assert (fallback.operator, fallback.reason[:7]) == ("aten.fmod.Scalar", "in fp16")
    assert fallback.source.startswith("test_partitioner.py:")
    partitioner = HtpPartitioner(compile_specs(SOC))
    to_edge_transform_and_lower(
        torch.export.export(Interrupted(), IMAGE), partitioner=[partitioner]
    )
    assert [(f.reason, f.source) for f in partitioner.fallbacks] == [
        (fallback.reason, fallback.source)
    ]


@pytest.mark.parametrize("route", ROUTES)
def test_parallel_branches_share_partitions(route):
    def branches(x):
        return sum(torch.fmod(x * k, 64.0).relu() for k in (2, 3, 4))

    check(branches, (r(8),), route=route, delegates=2, on_cpu=["fmod"])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_weights_and_constants_shared_between_partitions(precision, route):
    def twice(layer, x):
        ramp = torch.arange(6.0) / 6
        return layer(torch.fmod(layer(x) + ramp, 64.0)) + ramp

    check(Function(twice, nn.Linear(6, 6)), (r(4, 6),), precision, route, delegates=2, on_cpu=None)


def test_to_backend_lowers_a_whole_program():
    specimen = ZOO["SimpleModel"]
    edge = to_edge(torch.export.export(specimen.build(), specimen.inputs())).exported_program()
    module = to_backend(BACKEND_ID, edge, compile_specs(SOC))
    assert_matches(
        stock.run(module.buffer(), specimen.inputs()), eager(specimen.build(), specimen.inputs())
    )
    with pytest.raises(hexport.LoweringError, match=r"fmod.*HtpPartitioner"):
        to_backend(
            BACKEND_ID,
            to_edge(torch.export.export(Interrupted(), IMAGE)).exported_program(),
            compile_specs(SOC),
        )


@pytest.mark.parametrize(
    "selector", ["pool", nn.MaxPool2d, "MaxPool2d", aten.max_pool2d, "aten.max_pool2d.default"]
)
def test_keep_on_cpu(selector):
    lowered = hexport.lower(Interrupted(), IMAGE, keep_on_cpu=[selector], fallback="portable")
    assert [f.module for f in lowered.report.fallbacks if "you asked" in f.reason] == ["pool"]
    assert any("max_pool2d" in kernel for kernel in placement(lowered.buffer)[1])
    assert lowered.verify() > 45


@pytest.mark.parametrize("selector", ["0", nn.Linear, aten.linear])
def test_keep_on_cpu_through_executorch(selector):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), (r(2, 4),)
    partitioner = HtpPartitioner(compile_specs(SOC), keep_on_cpu=[selector])
    data = (
        to_edge_transform_and_lower(torch.export.export(model, x), partitioner=[partitioner])
        .to_executorch()
        .buffer
    )
    assert "aten::addmm.out" in placement(data)[1]
    assert_matches(stock.run(data, x), eager(model, x))


def test_a_name_that_matches_nothing_is_an_error():
    with pytest.raises(hexport.InvalidInputError, match=r"'pol'.*Did you mean pool"):
        hexport.lower(Interrupted(), IMAGE, keep_on_cpu=["pol"])


def test_strict():
    with pytest.raises(hexport.LoweringError, match=r"(?s)strict=True.*aten\.fmod"):
        hexport.lower(Interrupted(), IMAGE, strict=True)
    with pytest.raises(hexport.LoweringError, match=r"aten.fmod"):
        to_edge(torch.export.export(Interrupted(), IMAGE)).to_backend(
            HtpPartitioner(compile_specs(), strict=True)
        )
    check(nn.Embedding(2**15, 32), (torch.tensor([3, 30000]),), strict=True, on_cpu=["_to_dim"])


@pytest.mark.parametrize(
    ("function", "settings"), [(torch.lgamma, {}), (torch.erfinv, {"keep_on_cpu": ["aten.erfinv"]})]
)
def test_an_operator_with_no_cpu_kernel_is_refused_by_name(function, settings):
    with pytest.raises(hexport.LoweringError, match=f"(?s)no CPU kernel.*{function.__name__}"):
        hexport.lower(Function(lambda x: function(x.sigmoid())), (r(4),), **settings)


@pytest.fixture
def registry():
    before = dict(LOWERINGS)
    yield
    LOWERINGS.clear()
    LOWERINGS.update(before)


@torch.library.custom_op("hexport_test::unit", mutates_args=())
def unit(x: torch.Tensor) -> torch.Tensor:
    return F.normalize(x, dim=-1)


unit.register_fake(torch.empty_like)
_LIBRARY = torch.library.Library("hexport_test", "FRAGMENT")
_LIBRARY.define("unit.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
_LIBRARY.impl("unit.out", lambda x, out: out.copy_(F.normalize(x, dim=-1)), "CPU")


def around_unit(x):
    return unit(x * 2 + 1) * 3


def test_a_custom_operator_falls_back():
    lowered = hexport.lower(Function(around_unit), (r(3, 8),))
    assert placement(lowered.buffer) == (2, ["hexport_test::unit.out"])
    assert lowered.verify() > 45


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_a_users_own_lowering(registry, precision, route):
    @hexport.lowers(torch.ops.hexport_test.unit)
    def _(g, x):
        return g.op("L2Norm", x, axis=x.rank - 1, epsilon=1e-6)

    check(around_unit, (r(3, 8),), precision, route)


def test_a_lowering_that_raises_sends_its_node_to_the_cpu(registry):
    hexport.lowers(aten.tanh)(lambda g, x: 1 / 0)
    lowered = hexport.lower(Function(lambda x: x.relu().tanh()), (r(8),))
    assert "ZeroDivisionError" in lowered.report.fallbacks[0].reason
    assert lowered.verify() > 45


@pytest.mark.parametrize(
    ("fault", "said", "route"),
    [
        ("crash", "SIGABRT", "lower"),
        ("fail", "1002", "lower"),
        ("hang", "no answer", "lower"),
        ("fail", "", "transform_and_lower"),
    ],
)
@pytest.mark.slow
def test_a_failing_compiler_is_survived(monkeypatch, fault, said, route):
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setattr(compiler, "compile_context", faulty_compiler.compile_context)
    worker.stop()
    model, x = (
        Function(lambda x: F.scaled_dot_product_attention(x * 2, x, x).relu() + 1),
        (r(1, 2, 4, 8),),
    )
    timeout = {"compile_timeout": 1.5} if fault == "hang" else {}
    if route == "lower":
        lowered = hexport.lower(model, x, SOC, **timeout)
        assert any(said in fallback.reason for fallback in lowered.report.fallbacks)
    data = lowered.buffer if route == "lower" else export_file(model, x, route=route)
    assert placement(data)[0] == 2
    assert_matches(stock.run(data, x), eager(model, x))


class Branching(nn.Module):
    def forward(self, x):
        return torch.cond(x.relu().sum() > 3, torch.sin, lambda y: y * 2, [x.tanh()]).relu()


@pytest.mark.parametrize("route", ROUTES[:2])
def test_control_flow(route):
    data = check(Branching(), (r(8) + 2,), route=route, delegates=2, on_cpu=None)
    other = (r(8) * 0.3,)
    assert_matches(stock.run(data, other), eager(Branching(), other))
    assert_matches(hexport.load(data)(*other), eager(Branching(), other))


def test_dynamic_shapes_fall_back_and_static_parts_do_not():
    class Model(nn.Linear):
        def forward(self, rows, fixed):
            return rows.relu().flatten() * 2, super().forward(fixed)

    model, shapes = Model(4, 4), ({0: torch.export.Dim("rows", max=9)}, None)
    lowered = hexport.lower(model, (r(5, 4), r(2, 4)), dynamic_shapes=shapes, fallback="portable")
    assert placement(lowered.buffer)[0] == 1
    assert all("run time" in fallback.reason for fallback in lowered.report.fallbacks)
    loaded = hexport.load(lowered.buffer)
    for inputs in ((r(rows, 4), r(2, 4)) for rows in (3, 9, 2)):
        assert_matches(stock.run(lowered.buffer, inputs), eager(model, inputs))
        assert_matches(loaded(*inputs), eager(model, inputs))


def test_data_dependent_shapes():
    check(lambda x: (x * 2).relu().nonzero(), (r(12),), on_cpu=None)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_changes_in_place_keep_their_meaning(route):
    def through_a_view(x):
        y = x * 2
        row = y[0]
        y.relu_()
        y[1] += 1
        return row + 1, y

    check(through_a_view, (r(3, 4),), route=route)

    def change_input(x, y):
        x.mul_(2)
        return x + y

    x, y = r(4), r(4)
    data, changed = check(change_input, (x, y), route=route, on_cpu=["copy"]), x.clone()
    assert_matches(hexport.load(data)(changed, y), x * 2 + y)
    assert_matches(changed, x * 2)


@pytest.mark.parametrize("htp_first", [True, False])
def test_beside_xnnpack(htp_first):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(2), nn.LayerNorm(64), nn.Linear(64, 5))
    both = [HtpPartitioner(compile_specs(SOC), keep_on_cpu=["0"]), XnnpackPartitioner()]
    edge = to_edge_transform_and_lower(
        torch.export.export(model, IMAGE), partitioner=both if htp_first else both[::-1]
    )
    data = edge.to_executorch().buffer
    assert placement(data)[0] >= 1
    assert "XnnpackBackend" in placement(data)[1]
    assert_matches(stock.run(data, IMAGE), eager(model, IMAGE))
    assert_matches(hexport.load(data)(*IMAGE), eager(model, IMAGE))


def test_lower_falls_back_to_xnnpack():
    data = check(Interrupted(), IMAGE, keep_on_cpu=["first"], delegates=2, on_cpu=None)
    assert "XnnpackBackend" in placement(data)[1]


def test_a_channels_last_program_keeps_its_layout():
    x = r(1, 3, 6, 7).contiguous(memory_format=torch.channels_last)
    check(nn.Conv2d(3, 4, 3), (x,), route="transform_and_lower")


def test_delegates_carry_debug_handles():
    specimen = ZOO["Conv2dSequential"]
    edge = to_edge_transform_and_lower(
        torch.export.export(specimen.build(), specimen.inputs()),
        partitioner=[HtpPartitioner(compile_specs())],
    )
    delegate = edge.exported_program().graph_module.lowered_module_0
    handles = {
        n.meta["debug_handle"]
        for n in delegate.original_module.graph.nodes
        if "convolution" in n.name
    }
    assert len(handles) == 2
    assert {
        handle for each in delegate.meta["debug_handle_map"].values() for handle in each
    } == handles
    assert (
        edge.to_executorch().delegate_map["forward"][0]["delegate_map"]
        == delegate.meta["debug_handle_map"]
    )


BESIDE_THE_INCUMBENT = """
import sys, torch, hexport
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils
from executorch.exir import to_edge_transform_and_lower
from hexport.partitioner import HtpPartitioner
from hexport.test_models import ZOO

fp16 = utils.generate_htp_compiler_spec(True)
specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, fp16)
for name in ("Conv2dCat", "Add"):
    model, inputs = ZOO[name].build(), ZOO[name].inputs()
    theirs = utils.to_edge_transform_and_lower_to_qnn(model, inputs, specs).to_executorch()
    open(f"{sys.argv[1]}/{name}.pte", "wb").write(theirs.buffer)
exported = torch.export.export(model, inputs)
ours = to_edge_transform_and_lower(exported, partitioner=[HtpPartitioner(specs)])
open(f"{sys.argv[1]}/ours.pte", "wb").write(ours.to_executorch().buffer)
"""


def test_the_incumbents_files_and_specs_work_here(tmp_path):
    subprocess.run(
        [sys.executable, "-c", BESIDE_THE_INCUMBENT, tmp_path],
        env=stock.ENVIRONMENT,
        check=True,
        capture_output=True,
    )
    for file, name in (("Conv2dCat", "Conv2dCat"), ("Add", "Add"), ("ours", "Add")):
        inputs, path = ZOO[name].inputs(), tmp_path / f"{file}.pte"
        assert_matches(hexport.load(path)(*inputs), eager(ZOO[name].build(), inputs))
        assert hexport.inspect(path)["contexts"]["forward_0"]["soc"] == "SM8650"
    assert b"hexport1" in (tmp_path / "ours.pte").read_bytes()
    (binary,) = hexport.extract_contexts(tmp_path / "Conv2dCat.pte", tmp_path)
    wrapped, inputs = hexport.ContextBinary(binary), ZOO["Conv2dCat"].inputs()
    assert_matches(
        stock.run(hexport.lower(wrapped, inputs).buffer, inputs),
        eager(ZOO["Conv2dCat"].build(), inputs),
    )


def test_a_refusal_redoes_only_the_partition_that_it_touches(monkeypatch):
    monkeypatch.setenv("FAULT", "fail")
    monkeypatch.setattr(compiler, "compile_context", faulty_compiler.compile_context)
    worker.stop()
    translated, real = [], pipeline.translate
    monkeypatch.setattr(
        pipeline, "translate", lambda *a: translated.append(a[1][0].name) or real(*a)
    )
    model = Function(lambda x: torch.fmod(x.tanh(), 64.0).relu().softmax(-1).sin().softmax(-1) + 1)
    lowered = hexport.lower(model, r(4, 8), SOC)
    assert [fallback.node for fallback in lowered.report.fallbacks] == [
        "fmod",
        "softmax",
        "softmax_1",
    ]
    assert translated == ["tanh", "tanh", "relu", "relu", "sin", "add"]  # The first two differ.
    assert lowered.verify() > 45


def test_a_whole_program_gets_the_fp16_checks():
    exported = torch.export.export(Function(lambda x: x * 1e3 * x.exp() * 1e3), (r(8),))
    with pytest.raises(hexport.LoweringError, match="65504"):
        to_backend(BACKEND_ID, to_edge(exported).exported_program(), compile_specs(SOC))
