"""Several methods, buckets, state, sharding, options and several SoCs."""

import copy

import hand_written
import pytest
import stock
import torch
import transformers
from support import SOC, Function, assert_matches, check, eager, placement
from torch import nn
from torch import randn as r
from workloads import WORKLOADS

import hexport
from hexport.backend.formats import blob
from hexport.backend.formats.specs import Options
from hexport.backend.passes.state import ROW_WRITE
from hexport.backend.qnn.system import describe
from hexport.runtime import pte


def mlp(width, layers):
    return nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(width, width), nn.Tanh())))


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_two_methods_can_store_the_weights_once(precision):
    model, inputs = mlp(512, 4), {"many": (r(16, 512),), "one": (r(1, 512),)}
    data = {name: [x] for name, x in inputs.items()}
    alone = hexport.lower(model, inputs["many"], SOC, precision, data["many"])
    shared, both = (
        hexport.lower(dict.fromkeys(inputs, model), inputs, SOC, precision, data, share_weights=on)
        for on in (True, False)
    )
    assert len(shared.buffer) <= 1.15 * len(alone.buffer)
    with pytest.raises(hexport.HexportError, match="without share_weights"):
        hexport.load(shared.buffer).many(*inputs["many"])
    assert shared.verify() > 30  # Each graph runs alone.
    for name, x in inputs.items():
        assert placement(both.buffer, name) == (1, [])
        assert_matches(stock.run(both.buffer, x, name), eager(model, x), 30)


def test_buckets_pad_only_when_told_how():
    config = transformers.BertConfig(
        vocab_size=99,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
    )
    model = Function(lambda m, ids, mask: m(ids, mask)[0], transformers.BertModel(config))

    def tokens(count):
        return torch.randint(99, (1, count)), torch.ones(1, count, dtype=torch.long)

    buckets = [tokens(8), tokens(16)]
    padded = hexport.load(hexport.lower(model, buckets=buckets, padding=0).buffer)
    for x in map(tokens, (3, 8, 11, 16)):
        assert_matches(padded(*x), eager(model, x), 40)
    with pytest.raises(hexport.InvalidInputError, match="No bucket fits"):
        padded(*tokens(17))
    exact = hexport.lower(nn.Linear(4, 4), buckets=[r(2, 4), r(5, 4)])
    with pytest.raises(hexport.InvalidInputError, match="padding="):
        hexport.load(exact.buffer)(r(3, 4))


class Total(nn.Module):
    def __init__(self, start=1.0):
        super().__init__()
        self.total = nn.Buffer(torch.full((4,), start))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_state_starts_from_pytorch_persists_and_resets():
    model, x = Total(), r(4)
    data, reference = hexport.lower(model, x).buffer, copy.deepcopy(model)
    expected = [reference(x) for _ in range(3)]
    assert_matches(stock.run_calls(data, [("forward", [x])] * 3), expected)
    loaded = hexport.load(data)
    assert_matches([loaded(x) for _ in range(3)], expected)
    loaded.reset()
    assert_matches(loaded(x), expected[0])


def test_methods_share_a_buffer_only_if_pytorch_does():
    shared, other, x = Total(), Total(5.0), r(4)
    methods = {"a": shared, "b": Function(lambda m, x: m(-x * 3), shared), "c": other}
    loaded = hexport.load(hexport.lower(methods, dict.fromkeys(methods, x)).buffer)
    for name in "abcabc":
        assert_matches(loaded.run(name, x), methods[name](x), 40)


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
@pytest.mark.slow
def test_a_cache_filled_by_prefill_serves_decode(precision):
    config = transformers.LlamaConfig(
        vocab_size=99, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1,
    )  # fmt: skip
    model, text = transformers.LlamaForCausalLM(config).eval(), torch.randint(99, (64,)).tolist()
    lowered = hand_written.lower(hand_written.Cached(model, 16), text, 4, precision=precision)
    calls = [("prefill", x) for x in hand_written.steps(text[:8], 4)]
    calls += [("decode", x) for x in hand_written.steps(text[:11], 1, 8)]
    expected, loaded = model(torch.tensor([text[:11]])).logits, hexport.load(lowered.buffer)
    theirs = torch.cat([logits for (logits,) in stock.run_calls(lowered.buffer, calls)], 1)
    assert_matches(theirs, expected, 40 if precision == "fp16" else 25)
    assert_matches(torch.cat([loaded.run(name, *x) for name, x in calls], 1), theirs, 50)
    _, decode = lowered.report.partitions
    assert "Tile" not in decode.qnn_operators
    assert ("LayerNorm" in decode.qnn_operators) == (precision != "fp16")
    in_layers = [f for f in lowered.report.fallbacks if ".layers." in f.module]
    assert {f.reason for f in in_layers} == {ROW_WRITE}
    assert not [name for name in placement(lowered.buffer, "decode")[1] if "copy_" in name]


def test_a_large_graph_is_cut_where_little_crosses():
    blocks = [nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256)) for _ in "abcd"]
    data = check(nn.Sequential(*blocks), (r(8, 256),), delegates=None, max_context_mb=2.3)
    contexts = hexport.inspect(data)["contexts"].values()
    assert len(contexts) > 1
    for context in contexts:
        assert context["bytes"] <= 2.3 * 2**20
        assert [end["shape"] for end in context["graphs"]["forward"]["outputs"]] == [[8, 256]]


def test_the_graph_is_compiled_for_the_chips_own_threads():
    model, x = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)), r(1, 1024, 64)

    def context(soc, **options):
        return hexport.lower(model, x, soc, **options).report.partitions[0]

    assert context(SOC, hvx_threads=1).estimate.cycles > 1.25 * context(SOC).estimate.cycles
    check(model, (x,), soc="SM8750")
    assert Options.create("SM8750").target.hvx_threads == 6
    with pytest.raises(hexport.InvalidInputError, match="from 1 to 6 on SM8750"):
        context("SM8750", hvx_threads=8)


def test_options_reach_the_file():
    options = {
        "performance_mode": "power_saver",
        "shared_buffer": True,
        "protection_domain": "signed",
        "profile_level": "detailed",
    }
    lowered = hexport.lower(nn.Linear(4, 4), r(2, 4), vtcm_mb=2, **options)
    (context,) = hexport.inspect(lowered.buffer)["contexts"].values()
    assert context["options"].items() >= options.items()
    assert context["graphs"]["forward"]["vtcm_mb"] == 2


@pytest.mark.parametrize("on", [False, True])
def test_dlbc_reaches_the_compiler(on):
    """QNN's estimate takes no notice of it, so QNN's own reading of the binary is asked."""
    data = check(nn.Conv2d(8, 8, 3), (r(1, 8, 16, 16),), "8a8w", dlbc=on)
    (delegate,) = pte.read(data)["forward"].delegates
    assert describe(blob.unwrap(delegate.data)).graphs["forward"].dlbc is on


def test_several_socs_read_the_calibration_once():
    model, x = mlp(16, 2), (r(4, 16),)
    files = hexport.lower(model, x, ["sm8550", "Snapdragon 8 Gen 3"], "16a8w", iter([x]))
    assert list(files) == ["SM8550", "SM8650"]
    for name, lowered in files.items():
        (context,) = hexport.inspect(lowered.buffer)["contexts"].values()
        assert context["soc"] == name
        assert lowered.verify() > 33
        assert lowered.report.cycles > 0
        assert "the nearest" in str(lowered.report)


@pytest.mark.slow
def test_minilm_in_buckets():
    work = WORKLOADS["minilm"]()
    cut = [tuple(x[:, :length] for x in work.held_out[0]) for length in (32, 64, 128, 50)]
    loaded = hexport.load(hexport.lower(work.model, buckets=cut[:3], padding=0).buffer)
    for inputs in cut:
        assert_matches(loaded(*inputs), eager(work.model, inputs), 35)
