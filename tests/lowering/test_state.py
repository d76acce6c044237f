"""State, buckets and the CPU's part of a file, on the runtimes that apps use."""

import copy

import pytest
import stock
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SOC, Function, assert_matches, check_later, eager
from torch import nn
from torch import randn as r

import hexport


class Shuffled(nn.Module):
    """Each buffer takes the old value of another, or the input."""

    def __init__(self, sources):
        super().__init__()
        self.sources = sources
        for index in range(len(sources)):
            self.register_buffer(f"slot{index}", torch.full((2,), index + 1.0))

    def forward(self, x):
        old = [*(slot.clone() for slot in self.buffers()), x]
        for slot, source in zip(self.buffers(), self.sources, strict=True):
            slot.copy_(old[source])
        return old[0], torch.cat(old) * 2


@settings(max_examples=10)
@given(st.lists(st.integers(0, 3), min_size=3, max_size=3))
def test_buffers_that_feed_each_other(sources):
    model, calls = Shuffled(sources), [(torch.full((2,), 10.0 * n),) for n in range(1, 6)]
    reference = copy.deepcopy(model)
    loaded = hexport.load(check_later(model, *calls).buffer)
    assert_matches([loaded(*x) for x in calls], [reference(*x) for x in calls])


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = nn.Buffer(torch.full((3,), 5.0))

    def forward(self, x):
        return self.seen.add_(x.amax(0)).tanh() + self.seen


def test_methods_that_share_state_are_right_or_refuse_to_load():
    model, calls = Tally(), [("many", [r(4, 3)]), ("one", [r(1, 3)])] * 2
    data = hexport.lower(dict.fromkeys(["many", "one"], model), dict(calls), SOC).buffer
    expected = [model(*x) for _, x in calls]
    assert_matches([outputs[-1] for outputs in stock.run_calls(data, calls)], expected)
    with pytest.raises(RuntimeError):
        stock.ask("run_as_module", data, calls)


def test_a_method_with_state_of_its_own_runs_in_an_apps_module():
    model, calls = Tally(), [("forward", [r(2, 3)]) for _ in range(3)]
    found = stock.ask("run_as_module", hexport.lower(model, calls[0][1][0], SOC).buffer, calls)
    assert_matches([outputs[-1] for outputs in found], [model(*x) for _, x in calls])


@pytest.fixture(scope="module")
def in_buckets():
    model = nn.Conv2d(3, 12, 1)
    lowered = hexport.lower(model, r(1, 3, 12, 12), SOC, buckets=[r(1, 3, 24, 24)], padding=0)
    return model, hexport.load(lowered.buffer)


@settings(max_examples=30)
@given(st.integers(1, 24), st.integers(1, 24))
def test_each_axis_is_padded_and_cropped_by_its_own_length(in_buckets, height, width):
    (model, loaded), x = in_buckets, r(1, 3, height, width)
    assert_matches(loaded(x), eager(model, (x,)))


def test_an_axis_that_the_buckets_agree_on_is_not_padded(in_buckets):
    with pytest.raises(hexport.InvalidInputError):
        in_buckets[1](r(1, 2, 12, 12))


def test_the_limit_on_a_context_holds_with_buckets():
    model = nn.Sequential(*(nn.Linear(192, 192) for _ in range(4)))
    lowered = hexport.lower(model, r(1, 192), buckets=[r(3, 192), r(6, 192)], max_context_mb=0.25)
    contexts = hexport.inspect(lowered.buffer)["contexts"].values()
    assert max(context["bytes"] for context in contexts) <= 0.25 * 2**20 + 50_000  # QNN's own.


def test_a_method_may_be_named_like_a_cpu_copy():
    methods, x = {"forward": nn.Tanh(), "forward_cpu": Function(lambda x: x.fmod(0.3))}, r(4)
    examples = dict.fromkeys(methods, x)
    loaded = hexport.load(hexport.lower(methods, examples).buffer)
    assert_matches([loaded.run(name, x) for name in methods], [m(x) for m in methods.values()])
    with pytest.raises(hexport.InvalidInputError, match="forward_cpu"):
        hexport.lower(methods, examples, cpu_copy=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.stack(torch.where(x.tanh() > 0)),
        lambda x: x.relu().nonzero().T * 2,
        lambda x: x.tanh().mT.fmod(0.3).cumprod(0),
    ],
)
def test_a_file_runs_on_the_stock_runtime_or_is_not_written(function):
    x = r(3, 5)
    try:
        data = hexport.lower(Function(function), x, SOC).buffer
    except hexport.LoweringError as error:
        assert "CPU" in str(error)
    else:
        assert_matches(stock.run(data, [x]), eager(function, (x,)), 35)


class Attending(nn.Module):
    def __init__(self, start=0.0):
        super().__init__()
        self.project, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.keys, self.values = (nn.Buffer(torch.full((1, 2, 48, 16), start)) for _ in range(2))

    def forward(self, x, at):
        q, k, v = (
            part.unflatten(2, (2, 16)).transpose(1, 2) for part in self.project(x).chunk(3, -1)
        )
        k, v = self.keys.index_copy_(2, at, k), self.values.index_copy_(2, at, v)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def steps(first, count, rows):
    return [(r(1, rows, 32), torch.arange(rows) + first + n * rows) for n in range(count)]


def cache_types(lowered):
    """Those of all that is as large as a cache, from the delegates' inputs to their products."""
    found = set()
    for part in lowered.report.partitions:
        for node in part._graph.nodes:
            if node.output.size == 2 * 48 * 16 == node.inputs[-1].size:
                found |= {(t.dtype.name, t.encoding) for t in (node.inputs[-1], node.output)}
    return [name for name, _ in found]


@pytest.mark.parametrize(("start", "rows"), [(0.0, 1), (0.5, 4)])
@pytest.mark.parametrize(
    ("precision", "stored", "db"),
    [
        ("fp16", "float16", 45),
        ("16a8w", "uint16", 30),
        ("16a8w_kv8", "uint8", 28),
        ("8a8w", "uint8", 20),
    ],
)
def test_a_cache_is_stored_as_it_is_computed_with(precision, stored, db, start, rows):
    model, calls = Attending(start), steps(0, 10, rows)
    reference = copy.deepcopy(model)
    lowered = check_later(model, *calls, db=db, precision=precision, calibration=calls, strict=True)
    assert set(cache_types(lowered)) == {stored} and len(cache_types(lowered)) <= 2
    loaded, expected = hexport.load(lowered.buffer), [reference(*x) for x in calls]
    for _ in range(2):
        assert_matches([loaded(*x) for x in calls], expected, db)
        loaded.reset()


@pytest.mark.parametrize("start", [0.0, 0.5])
@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_a_cache_that_methods_share_is_stored_in_fp16(precision, start):
    model, data = Attending(start), {"prefill": steps(0, 3, 4), "decode": steps(12, 5, 1)}
    examples = {name: calls[0] for name, calls in data.items()}
    lowered = hexport.lower(dict.fromkeys(data, model), examples, SOC, precision, data)
    assert cache_types(lowered) == ["float16"]
    calls = [(name, x) for name in data for x in data[name]]
    assert_matches(stock.run_calls(lowered.buffer, calls), [model(*x) for _, x in calls], 30)


def test_a_cache_that_the_cpu_reads_keeps_its_type():
    def both(attending, x, at):
        return attending(x, at), attending.keys.fmod(0.3)

    lowered = hexport.lower(Function(both, Attending()), steps(0, 1, 1)[0], SOC)
    assert sorted(cache_types(lowered)) == ["float16", "float32"]
