"""The verifier holds each node to its operator's definition, and weights are never copied."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hexport.backend.frontend.builder import Builder
from hexport.backend.ir import ops, weights
from hexport.backend.ir.definition import DEFINITIONS
from hexport.backend.ir.encoding import ChannelEncoding
from hexport.backend.ir.graph import BOOL, FLOAT, INT, Graph, Node, Tensor
from hexport.backend.ir.verifier import verify

REAL, WHOLE, FLAG = (((2, 3), dtype) for dtype in (FLOAT, INT, BOOL))
PLAIN = {"transpose_in0": False, "transpose_in1": False}


@pytest.mark.parametrize(
    ("op", "operands", "result", "params", "breach"),
    [
        (ops.Add, [REAL], REAL, {}, "it takes"),
        (ops.Softmax, [REAL], REAL, {}, "it takes"),
        (ops.Relu, [REAL], REAL, {"axis": 1}, "it takes"),
        (ops.Add, [REAL, WHOLE], REAL, {}, "differ in type"),
        (ops.Less, [REAL, REAL], REAL, {}, "its result is float32"),
        (ops.Select, [REAL, REAL, REAL], REAL, {}, "its condition is"),
        (ops.GatherElements, [REAL, FLAG], REAL, {"axis": 0}, "its index is"),
        (ops.Transpose, [REAL], REAL, {"perm": [1, 0]}, "has the shape"),
        (ops.Reshape, [REAL], ((7,), FLOAT), {}, "has the shape"),
        (ops.MatMul, [REAL, ((3, 5), FLOAT)], REAL, PLAIN, "has the shape"),
        (ops.Relu, [((1,) * 6, FLOAT)], ((1,) * 6, FLOAT), {}, "no tensor of the shape"),
    ],
)
def test_the_verifier_names_the_breach(op, operands, result, params, breach):
    inputs, outputs = [Tensor(*each) for each in operands], [Tensor(*result)]
    with pytest.raises(AssertionError, match=f"{op.name}.*{breach}"):
        verify(Graph(inputs, outputs, [Node(op, inputs, outputs, params)]))


def test_each_operator_that_reaches_qnn_can_be_run_here():
    lacking = {op for op in DEFINITIONS.values() if not (op.kernel or op.evaluate)}
    assert lacking == {ops.Attention, ops.Opaque}


def test_an_operator_crosses_to_the_compiler_as_its_name():
    assert b"torch" not in pickle.dumps(ops.Conv2d)
    assert pickle.loads(pickle.dumps(ops.Conv2d)).name == "Conv2d"


def held(tensor):
    return tensor.constant.held()


def test_half_weights_stay_the_models_own_until_they_are_sent():
    weight = torch.randn(300, 200).half()
    moved = Builder().constant(weight).transpose().unsqueeze(0).stored()
    assert (held(moved).dtype, held(moved).data_ptr()) == (torch.float16, weight.data_ptr())
    assert torch.equal(held(weights.stored_as(moved, None)), weight.T[None])


def test_integers_pass_through_views_and_scales_untouched():
    integers = torch.randint(-128, 128, (300, 200), dtype=torch.int8)
    encoding, factors = ChannelEncoding(8, np.full(300, 0.01, FLOAT), 0), np.linspace(1, 3, 100)
    moved = Builder().constant(integers, encoding).narrow(0, 100, 100).transpose().stored()
    scaled = weights.scaled(moved, 1, factors)
    assert held(weights.stored_as(scaled, scaled.encoding)).data_ptr() == integers[100].data_ptr()
    np.testing.assert_allclose(scaled.data, integers[100:200].T.numpy() * factors / 100, 1e-5)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 1), st.sampled_from([4, 8]))
def test_rounding_is_within_half_a_step(rows, columns, axis, bits):
    real = torch.randn(rows, columns)
    encoding = weights.channel_encoding(real.numpy(), axis, bits)
    error = weights.stored_as(weights.constant(real), encoding).data - real.numpy()
    assert (abs(error) <= encoding.steps(error.shape) * 0.501).all()
