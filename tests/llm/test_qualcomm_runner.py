"""Files for `qnn_llama_runner`. It cannot be built here, so `Runner` follows its source."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import stock
import torch
from support import SOC, assert_matches
from tiny_llms import CHUNK, CONTEXT, VOCABULARY, WINDOW, greedy, random_tokens, tiny

import hexport
from hexport.runtime import pte

PROMPT, TEXT = random_tokens(WINDOW + CHUNK + 1), torch.tensor([random_tokens(320, 7)])


class Runner:
    """It learns all from the file's methods, and only ever copies the cache's bytes."""

    def __init__(self, data, is_gemma):
        self.specs, self.at = pte.read(data), 0
        stock.ask("load", "llm", data)
        (layers,) = stock.ask("run", "llm", "get_n_layers", [])
        self.windows = stock.ask("run", "llm", "get_sliding_window", []) if is_gemma else []
        mask, self.context = (
            self.end("kv_forward", "inputs", 1),
            self.end("kv_forward", "inputs", 1).shape[3],
        )
        self.mask_type, key = mask.dtype, self.end("kv_forward", "outputs", 1)
        self.keys = np.zeros((layers, *key.shape[:3], self.context), key.dtype)
        self.values = np.zeros_like(self.keys.swapaxes(3, 4))

    def end(self, method, side, position):
        return self.specs[method].values[getattr(self.specs[method], side)[position]]

    def mask(self, rows, window):
        visible = np.zeros((rows, self.context), bool)
        for row in range(rows):
            visible[row, max(self.at + row + 1 - window, 0) : self.at] = True
            visible[row, self.context - rows :][: row + 1] = True
        levels = (0, -65535) if self.mask_type == "float32" else (np.iinfo(self.mask_type).max, 0)
        return np.where(visible, *levels).astype(self.mask_type)[None, None]

    def step(self, method, tokens):
        rows, count, at = self.end(method, "inputs", 1).shape[2], len(tokens), self.at
        past, masks = (
            self.context - rows,
            [self.mask(rows, n) for n in (self.context, *self.windows)],
        )
        inputs = [np.array([tokens + [0] * (rows - count)], self.end(method, "inputs", 0).dtype)]
        inputs += [*masks, np.arange(at, at + rows, dtype="int32")[None]]
        inputs += [*self.keys[..., :past], *self.values[..., :past, :]]
        given = list(map(np.ascontiguousarray, inputs))
        logits, *new = stock.ask("run_on_arrays", "llm", method, given)
        self.keys[..., at : at + count] = np.stack(new[: len(self.keys)])[..., :count]
        self.values[..., at : at + count, :] = np.stack(new[len(self.keys) :])[..., :count, :]
        self.at += count
        return torch.from_numpy(logits[0, count - 1].astype("float32"))

    def logits(self, prompt, answer):
        for start in range(0, len(prompt), CHUNK):
            first = self.step("prefill_forward", prompt[start : start + CHUNK])
        found = [first, *(self.step("kv_forward", [token]) for token in answer)]
        stock.ask("free", "llm")
        return torch.stack(found)


def lowered(family, precision="fp16", **settings):
    sizes = {"context": CONTEXT, "chunk": CHUNK, "runner": "qualcomm", "strict": True}
    return hexport.lower_llm(tiny(family), SOC, precision, TEXT, **sizes | settings)


@pytest.mark.parametrize(
    ("family", "precision", "cache", "db"),
    [
        ("mistral", "fp16", "float32", 35),
        ("gemma2", "16a8w", "uint16", 22),
        ("llama", "16a8w_kv8", "uint8", 20),
    ],
)
def test_the_runner_gets_the_models_logits(family, precision, cache, db):
    file, (tokens, expected) = lowered(family, precision), greedy(tiny(family), PROMPT, 6)
    runner = Runner(file.buffer, "gemma" in family)
    for method, rows in (("prefill_forward", CHUNK), ("kv_forward", 1)):
        inputs, outputs = (
            [runner.specs[method].values[n] for n in getattr(runner.specs[method], side)]
            for side in ("inputs", "outputs")
        )
        assert not any(end.place for end in inputs + outputs)
        assert {end.dtype for end in inputs[-4:] + outputs[1:]} == {cache}
        assert [end.shape for end in outputs[:2]] == [(1, rows, VOCABULARY), (1, 2, 16, rows)]
        taken, given = file.encodings(method)
        assert taken[-4:] == given[1:] == file.encodings("kv_forward")[1][1:]
    assert len(file.report.partitions) == 2
    assert file.verify() > db
    found = runner.logits(PROMPT, tokens[:-1])
    if encoding := file.encodings("kv_forward")[1][0]:
        found = (found - encoding.zero_point) * encoding.scale
    else:
        assert found.argmax(1).tolist() == tokens == hexport.load(file.buffer).generate(PROMPT, 6)
    assert_matches(found, expected, db)


@pytest.mark.slow
def test_the_weights_can_be_stored_once():
    model = tiny("llama", hidden_size=256, intermediate_size=1024)
    twice, once = (
        hexport.lower_llm(model, SOC, "16a8w", TEXT, 16, runner="qualcomm", share_weights=on)
        for on in (False, True)
    )
    assert len(once.buffer) < 0.62 * len(twice.buffer)


def test_a_chunk_that_the_runners_window_mask_cannot_serve_is_refused():
    with pytest.raises(hexport.InvalidInputError, match="within the window"):
        lowered("gemma2", chunk=WINDOW + 1)


@pytest.mark.slow
def test_the_inputs_and_outputs_are_those_of_the_incumbents_file(tmp_path):
    script = Path(__file__).parents[2] / "scripts/incumbent_llama.py"
    command = [sys.executable, script, "2", str(CONTEXT), str(CHUNK), tmp_path / "theirs.pte"]
    subprocess.run(command, env=stock.ENVIRONMENT, check=True, capture_output=True)
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    model = tiny("llama", vocab_size=49152, **sizes)
    ours = hexport.lower_llm(model, SOC, "16a8w", TEXT, CONTEXT, CHUNK, "qualcomm").buffer

    def ends(method):
        values = (method.values[n] for n in (*method.inputs, *method.outputs))
        return [(end.dtype, end.shape, end.place) for end in values]

    theirs = pte.read((tmp_path / "theirs.pte").read_bytes())["forward"]
    assert ends(pte.read(ours)["prefill_forward"]) == ends(theirs)
