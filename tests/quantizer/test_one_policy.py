"""`lower` and ExecuTorch's route build the same graph."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import SOC, Function, assert_matches, eager, export_file
from torch import nn
from torch import randn as r
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import hexport
from hexport.backend.compile import process
from hexport.backend.ir.encoding import Encoding
from hexport.quantizer import HtpQuantizer
from hexport.test_models import ZOO


def decoder_block(fused, up, down, x, keep):
    normed = x * (x.square().mean(-1, True) + 1e-6).rsqrt()
    q, k, v = (part.unflatten(2, (2, 16)).transpose(1, 2) for part in fused(normed).chunk(3, -1))
    x = x + F.scaled_dot_product_attention(q, k, v, keep).transpose(1, 2).flatten(2)
    return down(F.silu(up(x)))


def detector(stem, head, image):
    boxes, scores = head(F.hardswish(stem(image))).split([4, 2], 1)
    return torch.cat([boxes * 640, scores.sigmoid()], 1)


MODELS = {
    "decoder": lambda: (
        Function(decoder_block, nn.Linear(32, 96), nn.Linear(32, 64), nn.Linear(64, 32)),
        (r(1, 24, 32), torch.ones(24, 24).tril().bool()),
    ),
    "detector": lambda: (
        Function(detector, nn.Conv2d(3, 16, 4, 2, 1), nn.Conv2d(16, 6, 1)),
        (r(1, 3, 16, 16),),
    ),
    "network": lambda: (ZOO["SimpleModel"].build(), ZOO["SimpleModel"].inputs()),
}


@pytest.fixture
def graph_built(monkeypatch):
    """Gives the file, and the graph that was compiled for it."""
    seen, real = [], process.compile_graphs

    def recording(graphs, options):
        seen.extend(graph for name, graph in graphs.items() if name == "forward")
        return real(graphs, options)

    monkeypatch.setattr(process, "compile_graphs", recording)
    return lambda make: (make(), seen[-1])


def outline(graph):
    """Each node with all that leads to it, so that the order of the nodes does not count."""
    known = {}

    def described(t):
        return known.get(t) or (t.shape, t.dtype, t.is_constant, t.encoding and t.encoding.bits)

    for node in graph.nodes:
        params = sorted((name, np.asarray(value).tolist()) for name, value in node.params.items())
        identity = hash((node.op.name, repr(params), *map(described, node.inputs)))
        known |= {t: (node.op.name, identity, described(t)) for t in node.outputs}
    return {identity: tensor for tensor, identity in known.items()}


def assert_same_graph(first, second, tolerance):
    first, second = outline(first), outline(second)
    assert sorted(map(str, first)) == sorted(map(str, second))
    for identity, tensor in first.items():
        if isinstance(tensor.encoding, Encoding):
            assert second[identity].encoding.scale == pytest.approx(
                tensor.encoding.scale, tolerance
            )


def through_pt2e(model, inputs, recipe):
    prepared = prepare_pt2e(
        torch.export.export(copy.deepcopy(model), inputs).module(), HtpQuantizer(recipe)
    )
    prepared(*inputs)
    return convert_pt2e(prepared)


@pytest.mark.parametrize("scheme", ["fp16", "8a8w", "16a8w"])
@pytest.mark.parametrize("name", MODELS)
def test_given_the_same_ranges(name, scheme, graph_built):
    model, inputs = MODELS[name]()
    model = model if scheme == "fp16" else through_pt2e(model, inputs, scheme)
    _, direct = graph_built(lambda: export_file(model, inputs))
    _, routed = graph_built(lambda: export_file(model, inputs, route="transform_and_lower"))
    assert_same_graph(direct, routed, 0)


RECIPES = {
    "16a8w": hexport.Recipe("16a8w"),
    "narrow keys": hexport.Recipe("16a8w_kv8"),
    "mixed": hexport.Recipe("16a8w", {"parts.0": "fp16"}),
}


@pytest.mark.parametrize(
    ("name", "recipe"),
    [*((name, "16a8w") for name in MODELS), ("decoder", "narrow keys"), ("decoder", "mixed")],
)
def test_given_the_same_data(name, recipe, graph_built):
    """In 16 bits, where `lower` does not first equalize the weights, which changes the ranges."""
    (model, inputs), recipe = MODELS[name](), RECIPES[recipe]
    _, direct = graph_built(lambda: hexport.lower(model, inputs, SOC, recipe, [inputs]))
    converted = through_pt2e(model, inputs, recipe)
    data, routed = graph_built(lambda: export_file(converted, inputs, route="transform_and_lower"))
    assert_same_graph(direct, routed, 0.02)
    assert_matches(hexport.load(data)(*inputs), eager(model, inputs), 30)


def test_a_prepared_model_can_be_copied():
    model, inputs = MODELS["detector"]()
    prepared = prepare_pt2e(torch.export.export(model, inputs).module(), HtpQuantizer("16a8w"))
    twin = copy.deepcopy(prepared)
    twin(*inputs)
    assert_matches(convert_pt2e(twin)(*inputs), eager(model, inputs), 30)
    with pytest.raises(hexport.InvalidInputError, match="calibration data"):
        convert_pt2e(prepared)
