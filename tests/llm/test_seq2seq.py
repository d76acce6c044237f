"""Encoder-decoders, called as `Seq2SeqRunner` calls them."""

import pytest
import stock
import torch
import transformers
from support import SOC, placement
from tiny_llms import VOCABULARY, random_tokens, scaled

import hexport

START, ENGLISH, FRENCH, TRANSCRIBE, TRANSLATE, NO_TIMES = range(80, 86)


def whisper():
    layers = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 64))
    }
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY, num_mel_bins=16, d_model=32, max_source_positions=20,
        max_target_positions=24, pad_token_id=90, bos_token_id=90, eos_token_id=90,
        decoder_start_token_id=START, **layers,
    )  # fmt: skip
    model = scaled(transformers.WhisperForConditionalGeneration(config))
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=START, eos_token_id=79, pad_token_id=79, is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|fr|>": FRENCH}, no_timestamps_token_id=NO_TIMES,
        task_to_id={"transcribe": TRANSCRIBE, "translate": TRANSLATE},
        suppress_tokens=[*range(40), *range(79, VOCABULARY)],
        begin_suppress_tokens=[*range(40, 60)],
    )  # fmt: skip
    return model


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2,
        relative_attention_num_buckets=8, relative_attention_max_distance=12,
        feed_forward_proj="gated-gelu", decoder_start_token_id=0, eos_token_id=None,
    )  # fmt: skip
    model = scaled(transformers.T5ForConditionalGeneration(config))
    for name, weight in model.named_parameters():
        weight.data /= (
            4 if name.endswith(".q.weight") else 1
        )  # T5 leaves this scale to its weights.
    return model


def transcribe(data, features, count):
    """Each method has memory of its own, and the cache is never cleared."""
    tokens, calls = [START], [("encoder", [features])]
    ((encoded,),) = stock.ask("run_as_module", data, calls)
    assert encoded.dim() == 3
    stock.ask("load", "speech", data)
    for position in range(count):
        inputs = [torch.tensor([tokens[-1:]]), encoded, torch.tensor([position])]
        (logits,) = stock.ask("run", "speech", "text_decoder", inputs)
        tokens.append(int(logits.argmax()))
    stock.ask("free", "speech")
    return tokens[1:]


@pytest.mark.parametrize(
    ("settings", "opening"),
    [({"language": "French", "task": "translate"}, [FRENCH, TRANSLATE]), ({}, None)],
)
@pytest.mark.slow
def test_whisper_with_the_language_and_the_task_chosen(settings, opening):
    model = whisper()
    file = hexport.lower_llm(model, SOC, strict=True, **settings)
    assert [part.method for part in file.report.partitions] == ["encoder", "text_decoder"]
    assert file.verify() > 30
    loaded = hexport.load(file.buffer)
    asked = {"task": "transcribe", "max_new_tokens": 6} | settings
    for features in torch.randn(2, 1, 16, 40, generator=torch.Generator().manual_seed(1)):
        expected = model.generate(features, **asked)[0].tolist()
        found = transcribe(file.buffer, features, 9)
        assert found[2:] == [NO_TIMES, *expected]
        assert found[:2] == (opening or [int(model.detect_language(features)), TRANSCRIBE])
        assert loaded.generate(features, 9) == found
    decoding = [each for each in file.report.operators if each.method == "text_decoder"]
    assert not [
        each
        for each in decoding
        if each.module.endswith(("encoder_attn.k_proj", "encoder_attn.v_proj"))
    ]


def test_an_unknown_language_is_named():
    with pytest.raises(hexport.InvalidInputError, match="no language 'de'"):
        hexport.lower_llm(whisper(), SOC, language="German")


@pytest.mark.slow
def test_t5_on_prompts_of_several_lengths():
    model = t5()
    file = hexport.lower_llm(model, SOC, context=16, strict=True)
    assert [placement(file.buffer, name)[0] for name in ("encoder", "text_decoder")] == [1, 1]
    loaded = hexport.load(file.buffer)
    for prompt in (random_tokens(n, n) for n in (16, 3)):
        assert file.verify(torch.tensor([prompt])) > 30
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=14)[0, 1:].tolist()
        assert loaded.generate(prompt, 14) == expected
    with pytest.raises(hexport.InvalidInputError, match="17 tokens"):
        loaded.generate(random_tokens(17))


def test_a_quantized_encoder_decoder():
    file = hexport.lower_llm(
        whisper(), SOC, "16a8w", torch.rand(4, 1, 16, 40).unbind(), language="en"
    )
    assert all("16a8w" in part.precisions for part in file.report.partitions)
    assert file.verify(torch.rand(1, 16, 40)) > 20
