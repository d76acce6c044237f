"""Real models, on the emulator. Each takes minutes."""

import shutil
import subprocess

import pytest
import scipy.io.wavfile
import scipy.signal
import stock
import torch
import transformers
from llm_benchmark import CALIBRATION, MODEL
from support import SOC
from tiny_llms import greedy

import hexport

pytestmark = pytest.mark.slow


def test_smollm2_says_what_pytorch_says_on_the_apps_runner(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lowered = hexport.lower_llm(MODEL, SOC, context=1024, strict=True)
    lowered.save(tmp_path / "smol.pte")
    turn = [{"role": "user", "content": "Explain why the sky is blue."}]
    prompt = lowered.tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    tokens = lowered.tokenizer(prompt).input_ids
    assert len(tokens) > lowered.report.language.chunk
    files = str(tmp_path / "smol.pte"), str(tmp_path / "smol.tokenizer/tokenizer.json")
    (pieces,) = stock.ask("converse", *files, [(prompt, 32)])
    assert pieces == [lowered.tokenizer.decode(token) for token in greedy(model, tokens, 32)[0]]
    assert len(pieces) == 32


def test_quantized_smollm2_answers_a_question(tmp_path):
    lowered = hexport.lower_llm(MODEL, SOC, "16a8w_kv8", CALIBRATION, strict=True)
    assert lowered.report.language.perplexity.expected_ratio < 1.02
    lowered.save(tmp_path / "smol.pte")
    answer = hexport.load(tmp_path / "smol.pte").generate("What is the capital of France?", 9)
    assert "The capital of France is Paris" in answer


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng speaks the sentence")
def test_whisper_transcribes_as_pytorch_does(tmp_path):
    name, sentence = "openai/whisper-tiny", "The weather is very nice today."
    subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "said.wav", sentence], check=True)
    rate, sound = scipy.io.wavfile.read(tmp_path / "said.wav")
    processor = transformers.AutoProcessor.from_pretrained(name)
    sound = scipy.signal.resample_poly(sound / 2**15, 16_000, rate)
    features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    expected = processor.decode(
        model.generate(features, language="en")[0], skip_special_tokens=True
    )
    hexport.lower_llm(name, SOC, language="en", strict=True).save(tmp_path / "whisper.pte")
    assert hexport.load(tmp_path / "whisper.pte").generate(features) == expected
    assert "today" in expected


def test_flan_t5_translates_as_pytorch_does(tmp_path):
    name, prompt = "google/flan-t5-small", "translate English to German: How old are you?"
    lowered = hexport.lower_llm(name, SOC, context=64, strict=True)
    lowered.save(tmp_path / "t5.pte")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokens = model.generate(**lowered.tokenizer(prompt, return_tensors="pt"), max_new_tokens=20)
    expected = lowered.tokenizer.decode(tokens[0], skip_special_tokens=True)
    assert hexport.load(tmp_path / "t5.pte").generate(prompt) == expected
    assert expected.startswith("Wie")
