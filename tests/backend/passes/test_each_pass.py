"""Each pass alone, on a small graph: it keeps the values, and gives the shape that it promises."""

import functools
import math
from pathlib import Path

import pytest
import torch
from small_graphs import BY_NAME, check_pass, graph_of, spelling
from support import Function
from torch import nn
from torch import randn as r

from hexport.backend.frontend import node_marks
from hexport.backend.frontend.decompose import normalized
from hexport.backend.frontend.lowerings.activation import softmax
from hexport.backend.frontend.lowerings.linear import linear, matmul
from hexport.backend.frontend.lowerings.padding import pad_axis
from hexport.backend.frontend.lowerings.reduction import mean, total
from hexport.backend.frontend.lowerings.shape import repeat_interleave
from hexport.backend.ir import ops
from hexport.backend.ir.encoding import Encoding
from hexport.backend.ir.graph import FLOAT
from hexport.backend.passes import attention, indices, state
from hexport.backend.passes.engine import Choices

STEPS = Encoding(16, 0.01, 2**15)


def dense(g, x, outputs=8):
    return linear(g, x, g.constant(r(outputs, x.shape[-1])), g.constant(r(outputs)))


def conv(g, x, taps=3, stride=1, pad=0):
    weight, window = g.constant(r(taps, taps, x.shape[-1], 16)), {"stride": [stride] * 2}
    return g.op(ops.Conv2d, x, weight, g.constant(r(16)), pad_amount=[[pad] * 2] * 2, **window)


def rotary(g, x, cos, sin):
    heads = dense(g, x, 24).reshape(1, -1, 3, 8)
    swapped = g.concat([-heads.narrow(3, 4, 4), heads.narrow(3, 0, 4)], 3)
    return heads * cos + swapped * sin


def with_a_cache(g, q, past_keys, past_values, k, v):
    keys = g.concat([past_keys, k.permute(0, 2, 3, 1)], 3)
    values = g.concat([past_values, v.permute(0, 2, 1, 3)], 2)
    keys, values = (repeat_interleave(g, x, 3, 1) for x in (keys, values))
    return matmul(g, softmax(g, matmul(g, q, keys), -1), values)


def attend(g, q, k, v, mask):
    k, v = (repeat_interleave(g, x, 2, 1) for x in (k, v))
    return matmul(g, softmax(g, matmul(g, q, k.transpose()).apply(ops.Tanh) + mask, -1), v)


def stored(x):
    return x.emitter.value(x.stored())


def rms_norm(g, x):
    return g.op(ops.RmsNorm, x, g.constant(r(8)), g.constant(r(8)), axes=[3], epsilon=1e-5)


def gelu(g, x):
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply(ops.Tanh) + 1)


def layer_norm(g, x):
    centred = x - mean(g, x, -1, True)
    return centred * (mean(g, centred * centred, -1, True) + 1e-5).apply(ops.Rsqrt)


def length(g, x):
    return total(g, x * x, -1, True).apply(ops.Sqrt)


ROWS, IMAGE, HEADS = (
    [r(4, 16)],
    [r(1, 8, 8, 3)],
    [r(1, 4, 16, 8), r(1, 2, 20, 8), r(1, 2, 20, 8), r(16, 20)],
)
IN_UNITS = "Abs ReduceMax Multiply ReluMinMax Divide Multiply Multiply ReduceMean"
CASES = {
    "absorb_encoding": (
        lambda g, x: dense(g, x).apply(ops.Cast, encoding=STEPS), ROWS, "FullyConnected",
    ),
    "recognize_activation": (gelu, ROWS, "Gelu"),
    "mean_by_constant": (lambda g, x: total(g, x, -1) / 16, ROWS, "ReduceMean"),
    "centre_first": (
        lambda g, x: mean(g, x * x, -1) - mean(g, x, -1) * mean(g, x, -1),
        ROWS,
        "ReduceMean Subtract Multiply ReduceMean",
    ),
    "recognize_norm": (layer_norm, ROWS, "LayerNorm"),
    "normalize_in_units": (
        lambda g, x: x / length(g, x), ROWS, f"{IN_UNITS} SquareRoot ReluMinMax Divide Multiply"
    ),
    "roots_in_units": (length, ROWS, f"{IN_UNITS} SquareRoot Multiply Multiply"),
    "mean_squares_in_units": (
        lambda g, x: mean(g, x * x, -1), ROWS, f"{IN_UNITS} Multiply Multiply",
    ),
    "mean_by_count": (
        lambda g, x, n: total(g, x, -1) / n,
        [*ROWS, r(4).abs() + 1],
        "Abs ReduceMax Multiply ReluMinMax Divide Multiply ReduceSum Divide Multiply",
    ),
    "add_mask": (
        lambda g, x, hidden: softmax(g, g.where(hidden, -math.inf, x), -1),
        [*ROWS, torch.arange(16) > 9],
        "Select Add Softmax",
    ),
    "zero_rows_after_product": (
        lambda g, x, empty, v: matmul(g, g.where(empty, 0.0, x), v),
        [*ROWS, torch.arange(4)[:, None] > 1, r(16, 3)],
        "MatMul Select",
    ),
    "split_layer": (
        lambda g, x: (y := dense(g, x)).narrow(1, 0, 4) * y.narrow(1, 4, 4),
        ROWS,
        "FullyConnected FullyConnected Multiply",
    ),
    "split_sum": (
        lambda g, x, z: (y := z + dense(g, x)).narrow(1, 0, 4) * y.narrow(1, 4, 4),
        [*ROWS, r(4, 8)],
        "FullyConnected StridedSlice StridedSlice Add StridedSlice StridedSlice Add Multiply",
    ),
    "spread_mask": (
        lambda g, x, row: functools.reduce(
            lambda total, _: g.op(ops.Add, total, row, encoding=STEPS), range(4), x
        ),
        [r(1, 4, 5, 7), r(1, 1, 1, 7)],
        "Tile Add Add Add Add",
    ),
    "unfuse_tanh": (
        lambda g, x, z: (z + dense(g, x)).apply(ops.Tanh), [*ROWS, r(4, 8)],
        "FullyConnected Add Prelu Tanh",
    ),
    "scale_before_product": (
        lambda g, q, k: matmul(g, q, k) * 0.25, [*ROWS, r(16, 32)], "Multiply MatMul"
    ),
    "fold_into_layer": (lambda g, x: conv(g, x) * g.constant(r(16)) + 2, IMAGE, "Conv2d"),
    "merge_constants": (lambda g, x: (x * 3) * 0.5, ROWS, "Multiply"),
    "fold_scale_forward": (
        lambda g, x: softmax(g, dense(g, x * 3) * 0.5, -1), ROWS, "FullyConnected Softmax",
    ),
    "read_bytes_directly": (lambda g, x: x.to(FLOAT) * 2, [torch.arange(256).byte()], "Multiply"),
    "fold_channel_scales": (lambda g, x: conv(g, x * g.constant([1, 1.5, -1.25])), IMAGE, "Conv2d"),
    "fold_padding": (lambda g, x: conv(g, pad_axis(g, x, 1, 2, 1)), IMAGE, "Conv2d"),
    "pad_after_transpose": (
        lambda g, x: conv(g, pad_axis(g, pad_axis(g, x, 3, 0, 1), 2, 2, 1).movedim(1, 3)), IMAGE,
        "Transpose Pad Pad Conv2d",
    ),
    "merge_views": (lambda g, x: stored(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), IMAGE, ""),
    "recognize_attention": (attend, HEADS, "Transpose Attention"),
    "fold_stride_into_depth": (
        lambda g, x: conv(g, x + 1, 5, 2, 2), IMAGE, "SpaceToDepth Add Conv2d",
    ),
    "follow_layout": (
        lambda g, x, empty: g.where(empty, 0.0, stored(x.transpose(0, 1))),
        [r(3, 4, 5), torch.arange(4).view(4, 1, 1) > 1],
        "Select Transpose",
    ),
    "tile_tokens": (lambda g, x: dense(g, x).apply(ops.Gelu), [r(1, 64, 16)], "Conv2d Gelu"),
    "linear_for_qnn": (dense, IMAGE, "Conv2d"),
    "plain_windows": (lambda g, x: conv(g, x, 1, 3), IMAGE, "StridedSlice StridedSlice Conv2d"),
    "fence_padded_line": (
        lambda g, x: conv(g, x, 3, 1, 1).reshape(8, 16).transpose(), [r(1, 8, 1, 3)],
        "Conv2d Maximum Transpose",
    ),
    "merge_pads": (lambda g, x: pad_axis(g, pad_axis(g, x, 1, 1, 0), 2, 0, 2), IMAGE, "Pad"),
    "pad_depth": (lambda g, x: pad_axis(g, x, 1, 1, 2), ROWS, "Concat"),
    "fold_long_joins": (lambda g, x: g.concat([x, x], 1), [r(1, 256, 1024)], "Concat"),
    "stack_rows_apart": (
        lambda g, x, at: g.op(ops.Gather, x, at, axis=0, encoding=STEPS).reshape(1, 16, 2, 8),
        [r(5, 8), torch.arange(32).int() % 5],
        "Gather Cast",
    ),
    "gather_by_height": (
        lambda g, x, at: g.op(ops.Gather, x, at, axis=0),
        [*ROWS, torch.tensor([3, 0, 3]).int()],
        "StridedSlice Concat Gather StridedSlice",
    ),
    "precise_sigmoid": (
        lambda g, x: x.apply(ops.Sigmoid), ROWS, "Abs Multiply Exp Add Less Select Divide"
    ),
    "wide_tables_in_float": (
        lambda g, x: x.apply(ops.Cast, encoding=STEPS).apply(ops.Gelu), ROWS, "Cast Gelu"
    ),
    "within_domain": (lambda g, x: x.apply(ops.Exp), ROWS, "ReluMinMax Exp"),
    "clamp_apart": (
        lambda g, x: dense(g, x).clamped(-2, 3), ROWS, "FullyConnected Maximum Minimum"
    ),
    "unfuse_swish": (
        lambda g, x: g.op(ops.Multiply, x, x.apply(ops.Sigmoid), encoding=STEPS), [r(1, 9, 8, 32)],
        "Sigmoid Cast Multiply",
    ),
    "fold_long_rows": (lambda g, x: x * g.constant(r(70_000)), [r(2, 70_000)], "Multiply"),
    "norm_as_rows": (rms_norm, [r(1, 3, 5, 8)], "RmsNorm"),
}  # fmt: skip
WHAT_ELSE_CHANGES = {
    "absorb_encoding": lambda node: node.op is ops.FullyConnected and node.output.encoding == STEPS,
    "merge_constants": lambda node: node.op is ops.Multiply and node.inputs[1].data == 1.5,
    "read_bytes_directly": lambda node: node.inputs[0].encoding == Encoding(8, 1.0),
    "fold_long_joins": lambda node: node.op is ops.Concat and node.output.shape == (1, 64, 8, 1024),
    "wide_tables_in_float": lambda node: node.op is ops.Gelu and node.needs_float,
    "fold_long_rows": lambda node: node.op.commutes and node.output.shape == (1, 2, 1000, 70),
    "norm_as_rows": lambda node: node.op is ops.RmsNorm and node.output.shape == (15, 8),
    "tile_tokens": lambda node: node.op is ops.Gelu and node.output.shape == (1, 8, 8, 8),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite(name):
    function, inputs, spelled = CASES[name]
    graph, is_changed = graph_of(function, inputs), WHAT_ELSE_CHANGES.get(name)
    assert not is_changed or not any(map(is_changed, graph.nodes))
    assert check_pass(name, graph, inputs) or is_changed
    assert spelling(graph) == spelled
    assert not is_changed or any(map(is_changed, graph.nodes))


@pytest.fixture
def one_attention():
    graph = graph_of(attend, HEADS)
    attention.recognize_attention.run(graph, Choices())
    return graph


def test_attention_knows_its_groups_of_heads_and_its_mask(one_attention):
    (node,) = (node for node in one_attention.nodes if node.op is ops.Attention)
    assert node.params == {"heads": 4, "key_heads": 2}
    assert [tensor.size for tensor in node.inputs] == [x.numel() for x in HEADS]
    assert node.multiplications == 2 * 4 * 16 * 20 * 8


def test_expand_attention(one_attention):
    assert check_pass("expand_attention", one_attention, HEADS)
    assert spelling(one_attention) == "Transpose Tile Tile MatMul Tanh Add Softmax MatMul"


def test_split_heads(one_attention):
    assert check_pass("split_heads", one_attention, HEADS)
    steps = spelling(one_attention).split()
    assert [steps.count(name) for name in ("MatMul", "Softmax", "Concat", "Tile")] == [8, 4, 1, 0]


@pytest.mark.parametrize("tokens", [1, 3, 5])
def test_split_rotary(tokens):
    inputs = [r(1, tokens, 16), r(1, tokens, 1, 8), r(1, tokens, 1, 8)]
    graph = graph_of(rotary, inputs)
    assert check_pass("split_rotary", graph, inputs)
    layers = [node for node in graph.nodes if node.op is ops.FullyConnected]
    assert [layer.output.shape[-1] for layer in layers] == [12, 12]
    assert spelling(graph).split().count("Multiply") == 4


def test_a_table_for_each_head_is_not_taken_for_a_rotary_one():
    graph = graph_of(rotary, [r(1, 3, 16), r(1, 1, 3, 8), r(1, 1, 3, 8)])
    before = str(graph)
    BY_NAME["split_rotary"].run(graph, Choices())
    assert str(graph) == before


def test_scale_tables():
    inputs = [r(1, 5, 16), r(1, 5, 1, 8), r(1, 5, 1, 8)]
    graph = graph_of(lambda *x: rotary(*x) * 0.25, inputs)
    assert check_pass("scale_tables", graph, inputs)
    by_a_quarter = [n for n in graph.nodes if n.inputs[-1].size == 1 and n.inputs[-1].data == 0.25]
    assert [node.output.size for node in by_a_quarter] == [40, 40]


def cached(tokens):
    inputs = [r(1, 6, tokens, 8), r(1, 2, 8, 40), r(1, 2, 40, 8), *r(2, 1, tokens, 2, 8)]
    graph = graph_of(with_a_cache, inputs)
    attention.recognize_attention.run(graph, Choices())
    return graph, inputs


@pytest.mark.parametrize(("tokens", "products"), [(1, 4), (4, 18), (16, 18)])
def test_heads_that_share_a_cache_never_repeat_it_or_join_it_whole(tokens, products):
    graph, inputs = cached(tokens)
    assert check_pass("split_heads", graph, inputs)
    steps = spelling(graph).split()
    assert (steps.count("MatMul"), steps.count("Tile")) == (products, 0)
    assert all(node.output.shape[1] == 1 for node in graph.nodes if node.op is ops.Concat)


@pytest.mark.parametrize("places", [[0, 1, 2, 3, 4], [0, 3, 3, 1, 2]])
def test_one_new_row_is_not_written_into_a_copy_of_the_cache(places):
    def step(g, q, keys, values, k, v, at):
        where = g.constant(torch.tensor(places)).eq(at).reshape(5, 1)
        written = g.where(where, k, keys), g.where(where, v, values)
        return attend(g, q, *written, 0.0)

    inputs = [r(1, 4, 1, 8), *r(2, 1, 2, 5, 8), *r(2, 1, 2, 1, 8), torch.tensor([3]).int()]
    attention.recognize_attention.run(graph := graph_of(step, inputs), Choices())
    assert check_pass("split_heads", graph, inputs)
    copies = [n for n in graph.nodes if n.op is ops.Select and n.output.shape == (1, 2, 5, 8)]
    assert len(copies) == (0 if len(set(places)) == 5 else 2)


def test_new_rows_by_head():
    graph, inputs = cached(16)
    assert check_pass("new_rows_by_head", graph, inputs)
    assert [n.output.shape for n in graph.nodes if n.op is ops.Transpose] == [(1, 1, 8, 16)] * 2


def on_cpu(program):
    return {str(n.target): why for n in program.operators if (why := node_marks.why_on_cpu(n))}


def check_program_pass(each, model, inputs):
    program = normalized(torch.export.export(model, inputs))
    each.run(program, Choices(owns_file=True))
    torch.testing.assert_close(program.export().module()(*inputs), model(*inputs))
    return program


def test_cast_indices():
    tables = Function(
        lambda a, b, ids: a(ids) + b(ids % 4), nn.Embedding(2**17, 8), nn.Embedding(4, 8)
    )
    program = check_program_pass(indices.cast_indices, tables, (torch.tensor([[5, 99_999]]),))
    assert on_cpu(program) == {"aten._to_copy.default": indices.INDEX_CAST}


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Buffer(torch.ones(2, 9, 4))

    def forward(self, at, new):
        return self.rows.index_copy_(1, at, new * 2).sum(1)


def test_write_rows_in_place():
    program = check_program_pass(
        state.write_rows_in_place, Cache(), (torch.tensor([3]), r(2, 1, 4))
    )
    assert on_cpu(program) == {"aten.index_put.default": state.ROW_WRITE}
    (update,) = program.updates().values()
    assert state.written(update).meta["val"].shape == (2, 1, 4)


def test_every_pass_has_a_test():
    """`store_state` works on compiled methods, so its tests are in test_state.py."""
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    own = {name for name in BY_NAME if f"def test_{name}(" in tests}
    assert BY_NAME.keys() - CASES.keys() - own == {"store_state"}
