"""Turning a residual stream keeps the values, and its norms become LayerNorm's."""

import pytest
import torch
from support import Function, assert_matches, check, compiled_plan
from torch import nn

import hexport
from hexport.backend.ir import interpreter, ops
from hexport.backend.ir.verifier import verify
from hexport.quantizer.rotation import rotate_streams


class Blocks(nn.Module):
    def __init__(self, width, epsilon=1e-5):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width, epsilon) for _ in range(3))
        self.ups = nn.ModuleList(nn.Linear(width, 24) for _ in range(3))
        self.downs = nn.ModuleList(nn.Linear(24, width) for _ in range(2))
        for norm in self.norms:
            nn.init.uniform_(norm.weight, 0.5, 2)

    def forward(self, x):
        for norm, up, down in zip(self.norms, self.ups, self.downs, strict=False):
            x = x + down(up(norm(x)).tanh())
        return self.ups[-1](self.norms[-1](x))


def norms_of(graph):
    return {node.op for node in graph.nodes if node.op.normalizes}


@pytest.mark.parametrize(("width", "epsilon"), [(7, 1e-5), (40, 0.5), (96, 1e-6), (257, 1e-2)])
def test_the_values_are_kept(width, epsilon):
    model, x = Blocks(width, epsilon), torch.randn(2, 5, width) + 1
    (part,) = compiled_plan(model, (x,)).partitions
    rotate_streams(part.graph, has_fp16=False, adds_layers=False)
    assert norms_of(part.graph) == {ops.RmsNorm}
    exact = interpreter.run(part.graph, [x])
    rotate_streams(part.graph, has_fp16=False, adds_layers=True)
    verify(part.graph)
    assert norms_of(part.graph) == {ops.LayerNorm}
    assert_matches(interpreter.run(part.graph, [x]), exact, 100)


@pytest.mark.parametrize("first", [nn.Embedding(50, 48), nn.Linear(9, 48)], ids=["table", "layer"])
def test_lower_turns_a_stream_that_needs_no_more_layers(first):
    x = torch.randn(3, 6, 9) if isinstance(first, nn.Linear) else torch.randint(50, (3, 6)).int()
    model = nn.Sequential(first, Blocks(48))
    check(model, (x,), "16a8w")
    (part,) = hexport.lower(model, (x,), precision="16a8w", calibration=[(x,)]).report.partitions
    assert "LayerNorm" in part.qnn_operators


def test_a_stream_that_is_read_in_another_way_stays_as_it_is():
    parts = nn.Linear(9, 48), Blocks(48)
    model = Function(lambda first, rest, x: rest(y := first(x)) + y[..., :24], *parts)
    (part,) = compiled_plan(model, (torch.randn(6, 9),), "16a8w").partitions
    assert norms_of(part.graph) == {ops.RmsNorm}


def test_a_norm_over_two_axes():
    model = nn.Sequential(nn.Linear(9, 40), nn.RMSNorm([6, 40], 1e-5), nn.Linear(40, 8))
    nn.init.uniform_(model[1].weight, 0.5, 2)
    check(model, (torch.randn(3, 6, 9),), "16a8w")
