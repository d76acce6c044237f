"""`generate` on a loaded file, and from the command line."""

import json
import shutil

import pytest
import torch
from support import SOC
from tiny_llms import CHUNK, CONTEXT, greedy, random_tokens, tiny, tokenizer

import hexport
from hexport.cli import main

TEMPLATE = (
    "{% for m in messages %}<{{ m.content }}>{% endfor %}{% if add_generation_prompt %}!{% endif %}"
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Lowered from a folder, by the command line."""
    folder, own = tmp_path_factory.mktemp("llm"), tokenizer()
    own.chat_template = TEMPLATE
    own.save_pretrained(folder / "tiny")
    tiny("llama").save_pretrained(folder / "tiny")
    sizes = ["--context", str(CONTEXT), "--chunk", str(CHUNK)]
    assert main(["lower-llm", str(folder / "tiny"), "-o", str(folder / "a.pte"), *sizes]) == 0
    return folder / "a.pte"


def answer_to(text, count=5):
    tokens, _ = greedy(tiny("llama"), tokenizer()(text).input_ids, count)
    return tokenizer().decode(tokens, skip_special_tokens=True)


def test_text_goes_through_the_chat_template(path):
    model = hexport.load(path)
    assert model.generate("Hello", 5) == answer_to("<Hello>!")
    assert model.generate("Hello", 5, chat=False) == answer_to("Hello")
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert list(model.stream(turns, max_new_tokens=5)) == list(answer_to("<a><b>!"))


def test_token_ids_need_no_tokenizer_and_stop_with_the_context(path):
    model, prompt = hexport.load(path.read_bytes()), random_tokens(CONTEXT - 3)
    assert model.generate(torch.tensor([prompt])) == greedy(tiny("llama"), prompt, 3)[0]
    assert model.generate(prompt, 0) == []
    with pytest.raises(hexport.InvalidInputError, match="no tokenizer"):
        model.generate("Hello")


def test_an_answer_stops_at_its_end_token():
    model, prompt = tiny("mistral"), random_tokens(5)
    tokens, _ = greedy(model, prompt, 6)
    model.generation_config.eos_token_id = [999, tokens[3]]
    loaded = hexport.load(hexport.lower_llm(model, SOC, context=16, chunk=1).buffer)
    assert loaded.generate(prompt) == tokens[: tokens.index(tokens[3])]


def test_sampling_follows_the_seed(path):
    model = hexport.load(path)
    answers = [torch.manual_seed(n) and model.generate([1], 8, temperature=2.0) for n in (0, 0, 1)]
    assert answers[0] == answers[1] != answers[2]


def test_one_answer_cannot_go_on_in_the_cache_of_another(path):
    model = hexport.load(path)
    next(first := model.stream([1, 2]))
    next(model.stream([3]))
    with pytest.raises(hexport.InvalidInputError, match="later prompt"):
        next(first)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("x" * 40, "43 tokens.*context of 32"),
        ([], "0 tokens"),
        ([[1], [2]], "shape"),
        (None, "ids"),
    ],
)
def test_a_prompt_that_does_not_fit_is_refused_at_once(path, prompt, message):
    with pytest.raises(hexport.InvalidInputError, match=message):
        hexport.load(path).stream(prompt)


def test_a_file_does_not_inherit_the_tokenizer_of_the_one_it_replaces(path, tmp_path):
    shutil.copytree(path.with_suffix(".tokenizer"), tmp_path / "a.tokenizer")
    hexport.lower_llm(tiny("gpt2"), SOC, context=8, chunk=1).save(tmp_path / "a.pte")
    with pytest.raises(hexport.InvalidInputError, match="no tokenizer"):
        hexport.load(tmp_path / "a.pte").generate("Hi")


def test_the_command_line(path, capsys):
    capsys.readouterr()
    assert main(["generate", str(path), "Hello", "-n", "5"]) == 0
    assert capsys.readouterr().out == answer_to("<Hello>!") + "\n"
    assert main(["generate", str(path), "Hello", "-n", "5", "--no-chat", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"text": answer_to("Hello")}
    assert main(["generate", str(path), "x" * 40]) == 2
    assert "context of 32" in capsys.readouterr().err
