"""Files made of several delegates, and context binaries taken out and put back."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import back_ends
import pytest
import stock
import torch
import workloads
from executorch.exir import to_edge
from executorch.exir.backend.backend_api import to_backend
from support import SOC, Function, assert_matches, check, eager, export_file, placement
from torch import nn
from torch import randn as r

import hexport
from hexport.backend import compile_specs
from hexport.partitioner import HtpPartitioner
from hexport.test_models import CompositeDelegateModule, capture_program, quantize_module


def assert_runs(model, inputs, expected, delegates, db):
    data = to_edge(torch.export.export(model, inputs)).to_executorch().buffer
    assert placement(data)[0] == delegates
    assert_matches(stock.run(data, inputs), expected, db)
    assert_matches(hexport.load(data)(*inputs), expected, db)


@pytest.mark.parametrize(("quantize", "db"), [(None, 45), (quantize_module, 20)])
def test_composite_delegate_module(quantize, db):
    model = CompositeDelegateModule(
        compile_specs(SOC), HtpPartitioner, capture_program, to_backend, quantize
    )
    inputs = model.get_random_input()
    assert_runs(model, inputs, eager(model.get_reference_module(), inputs), 4, db)


def test_parts_at_two_precisions():
    first, second, x = nn.Linear(8, 8), nn.Linear(8, 8), (r(4, 8),)
    parts = [
        to_backend(
            capture_program(part, x).exported_program, HtpPartitioner(compile_specs(SOC))
        ).graph_module.lowered_module_0
        for part in (quantize_module(first, x, "16a8w"), second)
    ]
    model = Function(lambda a, b, x: b(a(x)[0])[0], *parts)
    assert_runs(model, x, eager(nn.Sequential(first, second), x), 2, 33)


@pytest.mark.parametrize("route", ["lower", "transform_and_lower"])
def test_a_context_makes_the_round_trip(tmp_path, route):
    inner, x = Function(lambda m, a, b: m(a) - b, nn.Linear(8, 4)), (r(2, 8), r(2, 4))
    (path,) = hexport.extract_contexts(export_file(inner, x), tmp_path)
    graph = json.loads(path.with_suffix(".json").read_text())["graphs"]["forward"]
    assert [end["shape"] for end in graph["inputs"]] == [[2, 8], [2, 4]]
    outer = Function(lambda m, a, b: m(a * 2, b).tanh(), hexport.ContextBinary(path))
    data, expected = export_file(outer, x, route=route), inner(x[0] * 2, x[1]).tanh()
    assert placement(data) == (3, [])
    assert_matches(stock.run(data, x), expected)
    assert_matches(hexport.load(data)(*x), expected)
    assert_matches(outer(*x), expected)


@pytest.mark.parametrize("route", ["lower", "transform_and_lower", "to_edge"])
def test_a_context_takes_the_methods_inputs_in_any_order(route, tmp_path):
    inner, x = Function(lambda a, b, c: a - 2 * b + 4 * c), (r(2, 8), r(2, 8), r(2, 8))
    (path,) = hexport.extract_contexts(export_file(inner, x), tmp_path)

    def in_turn(m, a, b, c):
        return m(c, a, b), m(a, b, c), m(b, a, c)

    outer, expected = Function(in_turn, hexport.ContextBinary(path)), in_turn(inner, *x)
    data = export_file(outer, x, route=route)
    assert placement(data) == (3, [])
    assert_matches(stock.run(data, x), expected)
    assert_matches(hexport.load(data)(*x), expected)


def test_an_edge_program_feeds_a_context_in_its_order(tmp_path):
    inner, x = Function(lambda a, b: a - b), (r(2, 8), r(8))
    (path,) = hexport.extract_contexts(export_file(inner, x), tmp_path)
    outer = Function(lambda m, b, a: m(a, b), hexport.ContextBinary(path))
    edge = to_edge(torch.export.export(outer, x[::-1]))
    edge = edge.to_backend(HtpPartitioner(compile_specs(SOC)))
    assert_matches(edge.exported_program().module()(*x[::-1]), inner(*x))


def compiled_by_onnx_runtime(model, x):
    return back_ends.onnx_runtime()(workloads.Workload(model, [x], [], ""), "fp16")


@pytest.mark.slow
def test_a_context_from_onnx_runtime():
    model, x = nn.Sequential(nn.Linear(8, 4), nn.Sigmoid()).eval(), (r(2, 8),)
    # In this process, it would set up and tear down the QNN library that hexport is using.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere:
        binary = elsewhere.submit(compiled_by_onnx_runtime, model, x).result()
    data = export_file(hexport.ContextBinary(binary), x)
    assert_matches(stock.run(data, x), eager(model, x))
    assert_matches(hexport.load(data)(*x), eager(model, x))


def test_a_context_refuses_other_shapes(tmp_path):
    (path,) = hexport.extract_contexts(check(nn.Linear(8, 4), (r(2, 8),)), tmp_path)
    with pytest.raises(hexport.InvalidInputError, match="The context takes"):
        hexport.ContextBinary(path)(r(3, 8))
