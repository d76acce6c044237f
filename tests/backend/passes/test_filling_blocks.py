"""The passes that reshape signals and thin images keep the values, on generated shapes."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from small_graphs import check_pass, graph_of, spelling
from support import SOC, Function, check, compiled_plan, qnn_ops, quick
from torch import nn
from torch import randn as r
from wide_models import Detector

import hexport
from hexport.backend import passes
from hexport.backend.ir import Encoding, ops

some = settings(max_examples=60)
WINDOWS = st.fixed_dictionaries({
    "taps": st.integers(1, 12), "stride": st.integers(1, 3), "gap": st.integers(1, 4),
    "before": st.integers(0, 9), "after": st.integers(0, 9),
})  # fmt: skip


def conv(g, x, outputs, taps=3, stride=1, gap=1, before=1, after=1, rows=1):
    """Along the width. With no `outputs`, it is depthwise."""
    assume(x.shape[2] + before + after > (taps - 1) * gap)
    shape = (rows, taps, x.shape[3], outputs) if outputs else (rows, taps, 1, x.shape[3])
    operands = x, g.constant(r(shape) / (taps * shape[2]) ** 0.5), g.constant(r(shape[3]))
    window = {"stride": [1, stride], "pad_amount": [[rows // 2] * 2, [before, after]]}
    return g.op(
        ops.Conv2d if outputs else ops.DepthWiseConv2d, *operands, dilation=[1, gap], **window
    )


def convolutions(graph):
    return [node for node in graph.nodes if node.op.slides]


@some
@given(
    st.integers(1, 2),
    st.integers(400, 1500),
    st.lists(WINDOWS, min_size=1, max_size=3),
    st.sampled_from([0, 5]),
)
def test_fold_signals(batch, length, windows, outputs):
    def signal(g, x):
        for window in windows:
            x = conv(g, x.apply(ops.Gelu) + 1, outputs, **window)
        return x

    graph = graph_of(signal, inputs := [r(batch, 1, length, 3)])
    assert check_pass("fold_signals", graph, inputs)
    assert convolutions(graph)[0].output.shape[1] > 1


@some
@given(st.integers(1, 2), st.integers(130, 3000), st.sampled_from([1, 2, 4]))
def test_a_group_norm_of_a_folded_signal(batch, length, groups):
    def normalized(g, x):
        operands = conv(g, x, 4), g.constant(r(4)), g.constant(r(4))
        return g.op(ops.GroupNorm, *operands, group=groups, epsilon=0.1)

    graph = graph_of(normalized, inputs := [r(batch, 1, length, 3) + 2])
    assert check_pass("fold_signals", graph, inputs)
    (norm,) = (node for node in graph.nodes if node.op is ops.GroupNorm)
    assert norm.output.shape[1] > 1 or groups < 4


@some
@given(
    st.sampled_from([64, 90, 96, 131, 256]),
    st.integers(1, 16),
    st.lists(WINDOWS, min_size=1, max_size=3),
)
def test_packed_columns_keep_the_values(width, depth, windows):
    def image(g, x, gate):
        for window in windows:
            x = conv(g, x, depth, rows=3, **window)
            x = (x * x.apply(ops.Sigmoid) + g.constant(r(depth))) * gate + g.constant(r(x.shape))
            x = g.concat([x.narrow(1, 2, 38), x.narrow(1, 0, 2)], 1)
        return x

    inputs = [r(1, 40, width, depth), r(1, 1, 1, depth)]
    check_pass("pack_columns", graph_of(image, inputs), inputs)


@pytest.mark.parametrize(("depth", "factor"), [(8, 4), (16, 2), (32, 1), (24, 1)])
def test_pack_columns(depth, factor):
    def stack(g, x):
        for _ in range(10):
            x = x + conv(g, x, depth, rows=3).apply(ops.Gelu)
        return x

    graph = graph_of(stack, inputs := [r(1, 64, 128, depth)])
    assert check_pass("pack_columns", graph, inputs) == (factor > 1)
    assert {node.output.shape[-1] for node in convolutions(graph)} == {depth * factor}


@some
@given(
    st.integers(2, 40), st.integers(1, 17), st.integers(1, 8), st.integers(0, 5), st.integers(0, 5)
)
def test_spread_by_channels(length, taps, stride, before, after):
    assume((length - 1) * stride + taps > before + after)

    def spread(g, x):
        window = {"stride": [1, stride], "pad_amount": [[0, 0], [before, after]]}
        return g.op(
            ops.TransposeConv2d, x, g.constant(r(1, taps, 3, 5)), g.constant(r(5)), **window
        )

    graph = graph_of(spread, inputs := [r(2, 1, length, 3)])
    assert check_pass("spread_by_channels", graph, inputs)
    assert [node.output.shape[-1] for node in convolutions(graph)] == [5 * stride]


@some
@given(st.integers(9, 33), st.integers(1, 3), st.sampled_from([0, 4]))
def test_split_wide_kernel(taps, gap, outputs):
    inputs = [r(1, 5, 120, 3)]
    graph = graph_of(lambda g, x: conv(g, x, outputs, taps, 1, gap, 0, 0, rows=3), inputs)
    assert check_pass("split_wide_kernel", graph, inputs)
    widths = [node.inputs[1].shape[1] for node in convolutions(graph)]
    assert sum(widths) == taps and max(widths) == 8


def shuffled(factor):
    def shuffle(g, x):
        batch, height, width, _ = x.shape
        parts = x.reshape(batch, height, width, -1, factor, factor).permute(0, 3, 1, 4, 2, 5)
        return parts.reshape(batch, -1, height * factor, width * factor)

    return shuffle


@pytest.mark.parametrize(("planes", "factor"), [(3, 1), (2, 1), (1, 2), (3, 2), (1, 3), (3, 4)])
def test_planes_by_layer(planes, factor):
    graph = graph_of(shuffled(factor), inputs := [r(1, 131, 160, planes * factor**2)])
    assert check_pass("planes_by_layer", graph, inputs)
    assert set(spelling(graph).split()) == {"Conv2d", "StridedSlice", "Concat"}


@pytest.mark.parametrize(("batch", "depth", "factor"), [(1, 3, 3), (2, 16, 2), (1, 5, 4)])
def test_shuffle_pixels(batch, depth, factor):
    inputs = [r(batch, 37, 41, depth * factor**2)]
    graph = graph_of(shuffled(factor), inputs)
    assert check_pass("shuffle_pixels", graph, inputs)
    assert spelling(graph) == "DepthToSpace Transpose"
    graph = graph_of(lambda g, x: shuffled(factor)(g, x).movedim(1, 3), inputs)
    assert check_pass("shuffle_pixels", graph, inputs)
    assert spelling(graph) == "DepthToSpace"


@pytest.mark.parametrize(("start", "count", "slices"), [(0, 4, 0), (4, 5, 0), (4, 2, 0), (3, 3, 1)])
def test_cancel_join(start, count, slices):
    def head(g, *maps):
        scales = (g.concat(maps[:3], 3), g.concat(maps[3:], 3))
        tokens = g.concat([g.value(each.reshape(1, -1, 9).stored()) for each in scales], 1)
        return tokens.narrow(2, start, count)

    inputs = [r(1, size, size, depth) for size in (4, 2) for depth in (4, 2, 3)]
    check_pass("cancel_join", graph := graph_of(head, inputs), inputs)
    assert spelling(graph).split().count("StridedSlice") == slices


def test_join_after_transpose():
    inputs = [r(1, 2000, 4), r(1, 2000, 20)]
    graph = graph_of(lambda g, a, b: g.concat([a, b], 2).transpose(), inputs)
    assert check_pass("join_after_transpose", graph, inputs)
    assert spelling(graph) == "Transpose Transpose Concat"


@some
@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.booleans())
def test_activate_before_join(sizes, is_transposed):
    def head(g, *maps):
        parts = [g.value(conv(g, x, 5, rows=3).reshape(1, -1, 5).stored()) for x in maps]
        joined = g.concat(parts, 1)
        return g.op(ops.Sigmoid, joined.transpose() if is_transposed else joined)

    graph = graph_of(head, inputs := [r(1, size, size + 1, 3) for size in sizes])
    assert check_pass("activate_before_join", graph, inputs)
    assert [n.output.shape[1] for n in graph.nodes if n.op is ops.Sigmoid] == sizes


def by_pixel(g, x, outputs):
    return conv(g, x, outputs, taps=1, before=0, after=0)


LINES = st.tuples(st.integers(1, 2), st.integers(1024, 1400), st.integers(2, 7), st.integers(2, 20))


@some
@given(LINES)
def test_layer_before_transpose(shape):
    graph = graph_of(lambda g, x: by_pixel(g, x.transpose(1, 2), 1), inputs := [r(shape)])
    assert check_pass("layer_before_transpose", graph, inputs)
    assert spelling(graph) == "Conv2d Transpose"


@some
@given(LINES)
def test_regrid(shape):
    graph = graph_of(
        lambda g, x: by_pixel(g, g.op(ops.Softmax, x, axis=3), 3), inputs := [r(shape)]
    )
    if check_pass("regrid", graph, inputs):
        assert min(convolutions(graph)[0].output.shape[1:3]) >= 8
    else:
        assert shape[1] * shape[2] % 32


@some
@given(st.lists(st.integers(1, 5), min_size=5, max_size=5), st.permutations(range(5)))
def test_transpose_twice(shape, order):
    graph = graph_of(lambda g, x: g.op(ops.Transpose, x, perm=order), inputs := [r(shape)])
    assert check_pass("transpose_twice", graph, inputs)
    assert all(len(node.output.shape) <= 4 for node in graph.nodes if node.op is ops.Transpose)


@settings(max_examples=25)
@given(st.integers(1024, 2200), st.integers(1, 6), st.integers(2, 9))
def test_move_rows_as_planes(quarter, boxes, scores):
    def decode(g, x, y):
        return g.op(ops.Concat, x, y.transpose(), axis=1)

    graph = graph_of(decode, inputs := [r(1, boxes, 4 * quarter), r(1, 4 * quarter, scores)])
    assert check_pass("move_rows_as_planes", graph, inputs)
    moves = [node for node in graph.nodes if node.op in (ops.Concat, ops.Transpose)]
    assert [node.output.shape[-1] <= 1024 for node in moves] == [True, True]


@pytest.mark.parametrize(("precision", "db"), [("fp16", 50), ("16a8w", 38), ("8a8w", 30)])
@pytest.mark.parametrize(("boxes", "scores"), [(4, 8), (3, 5)])
def test_long_rows_on_the_emulator(boxes, scores, precision, db):
    def decode(head, x, y):
        return torch.cat([x * 90 + 7, head(y).flatten(2).sigmoid()], 1)

    inputs = r(1, boxes, 4200), r(1, 4, 60, 70)
    check(Function(decode, nn.Conv2d(4, scores, 1)), inputs, precision, db=db)


@some
@given(LINES)
def test_drop_single_channel(shape):
    def decode(g, x):
        x = g.value(x.transpose(1, 2).stored()).narrow(2, 0, shape[1])
        return (x + g.constant(r(shape[1], 1))).apply(ops.Gelu) * 2 - x.narrow(1, 1, 1)

    graph = graph_of(decode, inputs := [r(*shape[:3], 1)])
    assert check_pass("drop_single_channel", graph, inputs)
    (curve,) = (node for node in graph.nodes if node.op is ops.Gelu)
    assert curve.output.shape[-1] == shape[1]


@pytest.mark.parametrize(("depth", "folded"), [(128, 32), (384, 96), (96, 96)])
def test_fold_gates(depth, folded):
    def cell(g, gate, new, old):
        return (gate.apply(ops.Sigmoid) * old + new.apply(ops.Tanh) * 0.5).apply(ops.Tanh) * gate

    graph = graph_of(cell, inputs := [r(1, depth) for _ in range(3)])
    check_pass("fold_gates", graph, inputs)
    assert {n.output.shape[-1] for n in graph.nodes if n.op is ops.Multiply} == {folded}


def quantized_pixels(g, x):
    image = x.apply(ops.Cast, encoding=Encoding(16, 2.0**-12, 2**15)).movedim(1, 3).stored()
    image.encoding = Encoding(16, 2.0**-12, 2**15)
    return image


@some
@given(st.integers(2, 3), st.sampled_from([2, 4]), st.integers(64, 80), st.integers(4, 9))
def test_pixels_by_layer(planes, step, rows, runs):
    def blocks(g, x):
        image = quantized_pixels(g, x)
        return g.op(
            ops.SpaceToDepth, g.value(image), block_size=[step] * 2, encoding=image.encoding
        )

    graph = graph_of(blocks, inputs := [r(1, planes, rows * step, 32 * runs)])
    assert check_pass("pixels_by_layer", graph, inputs)
    assert "Transpose" not in spelling(graph)


@some
@given(st.integers(2, 4), st.integers(8, 16), st.integers(8, 16), st.integers(0, 3))
def test_patches_are_cut_from_the_planes(planes, high, wide, pad):
    def patches(g, x):
        constants = g.constant(r(high + pad, wide, planes, 6) / 9), g.constant(r(6))
        window = {"stride": [high, wide], "pad_amount": [[pad, pad], [0, 0]]}
        return g.op(ops.Conv2d, g.value(quantized_pixels(g, x)), *constants, **window)

    graph = graph_of(patches, inputs := [r(1, planes, 3 * high, 5 * wide)])
    assert check_pass("fold_stride_into_depth", graph, inputs)
    assert "Transpose" not in spelling(graph)


@pytest.mark.parametrize(("precision", "db"), [("16a8w", 38), ("8a8w", 30)])
@pytest.mark.parametrize(("taps", "stride", "size"), [(7, 2, 128), (4, 4, 160), (14, 14, 70)])
@pytest.mark.filterwarnings("error:.*(rewrites for speed|run in fp16)")
def test_a_first_layer_needs_no_transpose(taps, stride, size, precision, db):
    layer = nn.Conv2d(3, 16, taps, stride, taps // 2 * (taps > stride))
    model, x = Function(lambda f, x: f(x).movedim(1, 3), layer), r(1, 3, size, size)
    check(model, (x,), precision, db=db)
    assert "Transpose" not in qnn_ops(compiled_plan(model, (x,), precision))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "db"), [("fp16", 40), ("16a8w", 35), ("8a8w", 25)])
@pytest.mark.filterwarnings("error:.*(rewrites for speed|run in fp16)")
@pytest.mark.parametrize("route", ["lower", "transform_and_lower"])
def test_a_whole_detector(route, precision, db):
    check(Detector(256).eval(), (r(1, 3, 256, 256),), precision, route, db)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(("precision", "db"), [("fp16", 50), ("16a8w", 30)])
def test_a_wide_recurrent_layer(precision, db, kind):
    model = Function(lambda f, x: f(x)[0], kind(16, 128, batch_first=True))
    check(model, (r(1, 5, 16),), precision, db=db)


def a_sound_model(chance):
    depth, layers = chance.choice([4, 8, 16, 40]), []
    layers.append(nn.Conv1d(2, depth, chance.randint(2, 10), chance.choice([1, 2, 5])))
    for _ in range(2):
        taps, gap, step = (
            chance.choice([3, 7, 11, 21]),
            chance.choice([1, 1, 3]),
            chance.choice([2, 3, 4]),
        )
        layers += [chance.choice([nn.LeakyReLU(0.1), nn.GELU(), nn.ReLU()]), chance.choice([
            nn.Conv1d(depth, depth, taps, padding="same", dilation=gap),
            nn.Conv1d(depth, depth, taps, padding=taps // 2, groups=depth),
            nn.Conv1d(depth, depth, taps, 2, chance.choice([0, taps // 2])),
            nn.ConvTranspose1d(depth, depth, 2 * step, step, step // 2),
            nn.GroupNorm(depth, depth),
        ])]  # fmt: skip
    return nn.Sequential(*layers), r(1, 2, chance.choice([1024, 1600, chance.randint(900, 3000)]))


def a_thin_image_model(chance):
    depth, factor, layers = chance.choice([4, 8, 12, 16]), chance.choice([1, 2, 3]), []
    for inputs, outputs in ((3, depth), (depth, depth), (depth, depth)):
        taps = chance.choice([1, 3, 3, 5])
        layers.append(nn.Conv2d(inputs, outputs, taps, chance.choice([1, 1, 1, 2]), taps // 2))
        layers.append(chance.choice([nn.ReLU(), nn.SiLU(), nn.PReLU(outputs)]))
    layers += [nn.Conv2d(depth, 3 * factor**2, 3, padding=1), nn.PixelShuffle(factor)]
    return nn.Sequential(*layers), r(1, 3, chance.randint(60, 130), chance.choice([96, 128, 150]))


@pytest.mark.parametrize(("precision", "db"), [("fp16", 45), ("16a8w", 33), ("8a8w", 20)])
@pytest.mark.parametrize("draw", [a_sound_model, a_thin_image_model])
@pytest.mark.parametrize("seed", quick(2, range(20)))
@pytest.mark.filterwarnings("error:.*(rewrites for speed|run in fp16)")
def test_on_the_emulator(seed, draw, precision, db, monkeypatch):
    monkeypatch.setattr(passes, "ON_TRIAL", ())  # They must be right where they do not pay, too.
    model, x = draw(random.Random(seed))
    check(model, (x,), precision, db=db)


@pytest.mark.parametrize(("length", "depth", "most"), [(200, 1, 1.0), (8000, 32, 0.9)])
def test_a_pass_on_trial_is_kept_only_where_it_pays(length, depth, most):
    layers = nn.Conv1d(depth, 32, 7, padding=3), nn.ReLU(), nn.Conv1d(32, 32, 7, padding=3)
    x = r(1, depth, length)
    default, plain = (
        hexport.lower(nn.Sequential(*layers), x, SOC, "16a8w", [x], skip_passes=names).report.cycles
        for names in ((), passes.ON_TRIAL)
    )
    assert default <= most * plain


@pytest.mark.parametrize("size", [299, 302])
def test_a_large_first_convolution_of_any_size_is_deepened(size):
    model, x = nn.Conv2d(3, 16, 3, 4, 1), r(1, 3, size, size + 1)
    check(model, (x,), "16a8w")
    assert "SpaceToDepth" in qnn_ops(compiled_plan(model, (x,), "16a8w"))


def test_a_wide_reflection_needs_no_gather():
    model, x = nn.Conv2d(4, 4, 9, padding=4, padding_mode="reflect"), r(1, 4, 40, 41)
    check(model, (x,))
    assert "Gather" not in qnn_ops(compiled_plan(model, (x,)))


def test_a_detectors_boxes_and_scores_get_ranges_of_their_own():
    def head(boxes, scores, x):
        joined = torch.cat([boxes(x) * 300, scores(x)], 1).flatten(2)
        return F.softplus(joined[:, :4]), joined[:, 4:].sigmoid()

    model, x = Function(head, nn.Conv2d(8, 4, 1), nn.Conv2d(8, 6, 1)), r(1, 8, 9, 9)
    check(model, (x,), "8a8w", db=30)
    (part,) = compiled_plan(model, (x,), "8a8w").partitions
    assert ops.Concat not in {node.op for node in part.finished.nodes}
