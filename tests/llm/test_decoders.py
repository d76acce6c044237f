"""Unedited decoders give `generate`'s tokens on the runner that an app has."""

import functools

import pytest
import stock
import torch
from support import SOC, assert_matches
from tiny_llms import CHUNK, CONTEXT, FAMILIES, WINDOW, greedy, random_tokens, tiny, tokenizer

import hexport

PROMPT, ANSWER = random_tokens(WINDOW + CHUNK + 1, seed=17), 10
OTHERS = "olmo2 granite starcoder2 gpt_neox opt cohere2 smollm3 gemma phi stablelm helium".split()


@functools.cache
def lowered(family):
    settings = {"context": CONTEXT, "chunk": CHUNK, "tokenizer": tokenizer(), "strict": True}
    return hexport.lower_llm(tiny(family), SOC, **settings)


def on_the_runner(file, folder, *turns):
    file.save(folder / "model.pte")
    texts = [turn and (tokenizer().decode(turn[0]), turn[1]) for turn in turns]
    beside = folder / "model.tokenizer/tokenizer.json"
    answers = stock.ask("converse", str(folder / "model.pte"), str(beside), texts)
    return [[piece and tokenizer()(piece).input_ids[0] for piece in each] for each in answers]


def calls(prompt, answer):
    chunks = [(prompt[start : start + CHUNK], start) for start in range(0, len(prompt), CHUNK)]
    singly = [([token], len(prompt) + n) for n, token in enumerate(answer)]
    return [("forward", (torch.tensor([x]), torch.tensor([at]))) for x, at in chunks + singly]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_and_logits(family, tmp_path):
    file, (tokens, logits) = lowered(family), greedy(tiny(family), PROMPT, ANSWER)
    assert len(file.report.partitions) == 1
    assert on_the_runner(file, tmp_path, (PROMPT, ANSWER)) == [tokens]
    found = stock.run_calls(file.buffer, calls(PROMPT, tokens[:-1]))[-len(tokens) :]
    for (step,), expected in zip(found, logits, strict=True):
        assert_matches(step[0], expected, 35)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_wrong_window_or_position_would_change_the_tokens(family):
    model = tiny(family)
    tokens, _ = greedy(model, PROMPT, ANSWER)
    if "sliding_window" in FAMILIES[family]:
        for wrong in (WINDOW - 1, WINDOW + 1):
            assert greedy(tiny(family, sliding_window=wrong), PROMPT, ANSWER)[0] != tokens
    sequence = torch.tensor([PROMPT + tokens[:-1]])
    positions = torch.arange(sequence.shape[1])
    late = (positions + (positions >= len(PROMPT)))[None]
    logits = model(sequence, position_ids=late, attention_mask=torch.ones_like(sequence)).logits
    assert logits[0, len(PROMPT) - 1 :].argmax(-1).tolist() != tokens


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHERS)
def test_other_families(family):
    assert lowered(family).verify() > 35


def test_a_second_conversation_and_a_second_turn(tmp_path):
    model, first, second = tiny("gemma2"), random_tokens(20, 2), random_tokens(3, 3)
    turns = (first, 6), None, (second, 4), (PROMPT[:5], 3)
    _, fresh, follow_up = on_the_runner(lowered("gemma2"), tmp_path, *turns)
    assert fresh == greedy(model, second, 4)[0]
    assert follow_up == greedy(model, second + fresh[:-1] + PROMPT[:5], 3)[0]


def test_past_the_end_of_the_context_is_an_error(tmp_path):
    prompt = random_tokens(CONTEXT - 3, 4)
    ((*answer, error),) = on_the_runner(lowered("llama"), tmp_path, (prompt, 10))
    assert (answer, error) == (greedy(tiny("llama"), prompt, 4)[0], None)
    for count, start in ((2, CONTEXT - 1), (1, CONTEXT), (2, -1), (1, 2**32)):
        inputs = torch.zeros(1, count, dtype=torch.long), torch.tensor([start])
        with pytest.raises(RuntimeError):
            stock.run(lowered("llama").buffer, inputs)
        with pytest.raises(hexport.InvalidInputError):
            hexport.load(lowered("llama").buffer)(*inputs)


def test_a_larger_tokenizer_shards_and_narrow_weights(tmp_path):
    model, larger = tiny("qwen2").bfloat16(), tokenizer(extra=5)
    settings = {"context": CONTEXT, "chunk": CHUNK, "tokenizer": larger, "max_context_mb": 0.08}
    file = hexport.lower_llm(model, SOC, **settings)
    assert len(file.report.partitions) > 1
    assert file.verify() > 35
    assert model.dtype == torch.bfloat16
    assert model.config._attn_implementation == "eager"
    ((logits,),) = stock.run_calls(file.buffer, calls(PROMPT[:2], []))
    assert logits.shape == (1, len(larger))
    assert logits[0, -5:].max() < -1e4


_LONG_ROPE = {
    "rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 16, "rope_theta": 100.0,
}  # fmt: skip
REFUSED = {
    "mamba": ({}, "attention interface"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "logits differ"),
    "gpt_oss": ({"num_local_experts": 2, "num_experts_per_tok": 1}, "attention sinks"),
    "gemma3_text": ({"use_bidirectional_attention": True}, "neither causal"),
    "llama": ({"rope_parameters": _LONG_ROPE}, "rotary frequencies change"),
    "gpt2": ({"n_positions": 16}, "no positions for a context of 32"),
}


@pytest.mark.parametrize("family", REFUSED)
def test_what_cannot_be_right_is_refused_by_name(family):
    changes, cause = REFUSED[family]
    model = tiny(family, **changes)
    with pytest.raises(hexport.LoweringError, match=f"{type(model).__name__}.*{cause}"):
        hexport.lower_llm(model, SOC, context=CONTEXT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context": 0}, "context must be"),
        ({"context": 16, "chunk": 17}, "chunk must be"),
        ({"runner": "llama"}, "executorch or qualcomm"),
        ({"buckets": []}, "takes no buckets"),
        ({"language": "en"}, "Whisper"),
        ({"precision": "16a8w"}, "needs calibration"),
        ({"precision": "16a8w", "calibration": ["text"]}, "needs a tokenizer"),
        ({"precision": "16a8w", "calibration": [[1, 2]]}, "only 2 tokens"),
        ({"precision": "16a8w", "calibration": [[500] * 9]}, "outside the vocabulary"),
    ],
)
def test_slips_are_explained(settings, message):
    with pytest.raises(hexport.InvalidInputError, match=message):
        hexport.lower_llm(tiny("llama"), SOC, **settings)
