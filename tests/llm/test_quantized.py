"""Quantized decoders, which are judged by perplexity."""

import pytest
import stock
import torch
import torch.nn.functional as F
from support import SOC
from tiny_llms import CHUNK, CONTEXT, random_tokens, tiny, tokenizer

import hexport
from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.compile import compilation, stored_types
from hexport.backend.ir import Graph, ops
from hexport.quantizer import calibration

TEXT = torch.tensor([random_tokens(640, 7)])


def lowered(model, precision, text=TEXT, **settings):
    return hexport.lower_llm(model, SOC, precision, text, CONTEXT, CHUNK, **settings)


def with_an_outlier():
    """One token puts a huge value into one channel of the stream, as trained models' first does."""
    model = tiny("llama", tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[TEXT[0, -1], 5] = 3000
    return model


def test_the_perplexity_reported_is_that_of_the_file():
    model, unseen = tiny("qwen2"), random_tokens(CONTEXT, 8)
    file = lowered(
        model, "16a8w_kv8", tokenizer().decode(TEXT[0]), tokenizer=tokenizer(), strict=True
    )
    steps = [("forward", (torch.tensor([[x]]), torch.tensor([at]))) for at, x in enumerate(unseen)]
    logits = torch.cat([each for (each,) in stock.run_calls(file.buffer, steps[:-1])])
    exact = model(torch.tensor([unseen[:-1]])).logits[0]
    found, targets = file.perplexity([unseen]), torch.tensor(unseen[1:])
    assert found.fp32 == pytest.approx(F.cross_entropy(exact, targets).exp().item(), rel=1e-3)
    assert found.quantized == pytest.approx(
        F.cross_entropy(logits, targets).exp().item(), rel=0.015
    )
    assert 1 < found.expected_ratio < 1.01
    figures = file.report.language
    assert figures.cache_bytes == 2 * 2 * 2 * 16 * CONTEXT
    assert str(figures.perplexity) in str(file.report)
    assert file.report.cycles_per_token == file.report.cycles


def test_a_measure_of_ones_own_is_given_the_logits():
    model, unseen, given = tiny("llama"), random_tokens(CONTEXT, 8), []
    file = lowered(model, "16a8w")
    file.evaluate([unseen], measure=lambda expected, found: given.append(found) or 0.0)
    assert sqnr(model(torch.tensor([unseen])).logits, given[0]) > 25


@pytest.mark.slow
def test_the_cpus_work_does_not_grow_with_the_context():
    short, long = (hexport.lower_llm(tiny("mistral"), SOC, context=n, chunk=2) for n in (16, 64))
    assert short.report.language.cpu_bytes == long.report.language.cpu_bytes
    assert len(long.report.language.cpu_bytes) == 3


@pytest.mark.slow
def test_rotation_saves_a_stream_with_an_outlier(monkeypatch):
    def divergence():
        file = lowered(with_an_outlier(), "16a8w", max_perplexity_ratio=None)
        return file.report.language.perplexity.expected_ratio - 1

    turned = divergence()
    monkeypatch.setattr(calibration, "rotate_streams", lambda *_: None)
    assert turned < divergence() / 5


def test_a_ruined_model_is_refused():
    with pytest.raises(hexport.AccuracyError, match=r"perplexity.*max_perplexity_ratio=1.01"):
        lowered(tiny("llama"), "16a4w", max_perplexity_ratio=1.01)


def test_auto_gives_four_bits_to_the_layers_that_bear_them():
    file = lowered(tiny("llama"), "auto", max_perplexity_ratio=1.02)
    assert file.report.language.perplexity.expected_ratio <= 1.02
    assert file.recipe.precision == "16a8w_kv8"
    assert {"16a4w"} <= set(file.recipe.overrides.values()) <= {"16a4w", "16a4w_block"}
    assert 0 < len(file.recipe.overrides) < 15
    assert file.verify() > 10


def test_a_chip_with_no_fp16():
    file = hexport.lower_llm(tiny("llama"), "QCM6490", "16a8w_kv8", TEXT, CONTEXT, CHUNK)
    assert not [each for each in file.report.fallbacks if "_proj" in each.module]
    assert file.verify() > 18


@pytest.mark.slow
def test_an_operator_that_the_compiler_refuses_in_the_middle_of_a_layer(monkeypatch):
    real = stored_types.assign

    def refusing_once(graph, validate):
        monkeypatch.setattr(stored_types, "assign", real)
        norms = [node for node in graph.nodes if node.op is ops.LayerNorm]
        return Graph(refusals=graph.blame(norms[1:2], "it is refused"))

    monkeypatch.setattr(compilation, "concede", lambda *_: False)
    monkeypatch.setattr(stored_types, "assign", refusing_once)
    assert lowered(tiny("llama"), "16a8w").verify() > 20  # Its 8-bit weights alone leave 22 dB.


@pytest.mark.slow
def test_shards_and_learned_positions():
    for family in ("llama", "gpt2"):
        file = lowered(tiny(family), "16a8w", max_context_mb=0.04)
        assert len(file.report.partitions) > 1
        assert file.verify() > 22
