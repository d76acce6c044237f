"""From raw files to a checked file and its task's figure, in one command."""

import dataclasses
import inspect
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import tiny_llms
import tiny_tasks
import torch
import transformers
from support import assert_matches
from tiny_tasks import sentence

import hexport
from hexport.backend.formats.specs import Options
from hexport.cli import arguments, main, requesting
from hexport.lowering.request import Request


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    def run(line, code=0):
        assert main([*shlex.split(line), "--json"]) == code, capsys.readouterr()
        printed = capsys.readouterr()
        return json.loads(printed.out) if code < 2 else printed.out + printed.err

    monkeypatch.chdir(tmp_path)
    return run


def test_photos(run):
    tiny_tasks.classifier(Path("net"))
    tiny_tasks.photos(Path("my photos"), 24)
    data = "-c 'my photos' --evaluate 'my photos'"
    found = run(f"lower hf:net -p 16a8w {data} --image-size 24 --pixel-input --strict")
    evaluation = found["evaluation"]
    assert (evaluation["samples"], evaluation["checked"], evaluation["notes"]) == (12, 2, [])
    assert evaluation["figures"]["top1_agreement"] > 0.9 and evaluation["figures"]["sqnr"] > 30

    run("run net.pte -i 'my photos/photo 3.png' -o y.npz")
    own = transformers.AutoImageProcessor.from_pretrained("net", size={"height": 24, "width": 24})
    model = transformers.AutoModelForImageClassification.from_pretrained("net")
    expected = model(**own(tiny_tasks.picture(3), return_tensors="pt")).logits.detach()
    assert_matches(torch.from_numpy(np.load("y.npz")["output_0"]), expected, db=30)

    saved = run("evaluate net.pte 'my photos' --limit 3 --aim top1_agreement=60%")
    assert saved["samples"] == 3 and saved["figures"]["sqnr"] > 30
    assert run("evaluate net.pte 'my photos' --limit 1 --aim sqnr=99", code=1)["missed"]
    assert not run("compare hf:net -i 'my photos/photo 3.png'")["first_wrong"]


def test_pairs_in_buckets(run):
    tiny_tasks.reranker(Path("ranker"))
    rows = (f"{sentence(2, n)};{sentence(3 + 2 * n, -n)};{n % 2}" for n in range(16))
    Path("pairs.csv").write_text("\n".join(["Query;Passage;Label", *rows]), "utf-8-sig")
    found = run("lower hf:ranker --length 16,32 --evaluate pairs.csv")
    figures = found["evaluation"]["figures"]
    assert figures["rank_correlation"] > 0.99 and "label_correlation" in figures
    assert found["evaluation"]["samples"] == 16 + 3 and len(found["partitions"]) == 2
    assert run("evaluate ranker.pte pairs.csv --limit 6")["figures"]["rank_correlation"] > 0.9
    Path("long.txt").write_text(f"who\t{sentence(40)}")
    assert "long.txt, line 1 is too long" in run("run ranker.pte -i long.txt", code=2)


def test_clips_of_mixed_length(run):
    tiny_tasks.transcriber(Path("ears"))
    tiny_tasks.clips(Path("clips"), [0.06, 0.1, 0.25])
    found = run("lower hf:ears --length 0.1 --evaluate clips")
    assert found["evaluation"]["samples"] == 5 and found["partitions"]
    assert found["evaluation"]["figures"]["word_error"] < 0.2
    assert found["evaluation"]["checked_sqnr"] > 35


@pytest.mark.slow
def test_a_chat_model(run):
    for part in tiny_llms.tiny("llama"), tiny_llms.tokenizer():
        part.save_pretrained("chat")
    Path("a.txt").write_text("\n".join(sentence(4, n).replace(" ", "-") for n in range(6)))
    found = run("lower-llm chat --context 16 --chunk 4 --evaluate a.txt")
    assert found["evaluation"]["figures"]["perplexity_ratio"] == pytest.approx(1, abs=0.01)
    saved = run("evaluate chat.pte a.txt --model hf:chat --limit 6")
    assert saved["figures"]["perplexity_ratio"] == pytest.approx(1, abs=0.02)


def test_tensors_as_numpy_saves_them_and_an_aim_that_other_data_misses(run):
    torch.export.save(torch.export.export(torch.nn.Linear(8, 6), (torch.randn(1, 8),)), "m.pt2")
    for folder, scale in ("usual", 1), ("loud", 20):
        Path(folder).mkdir()
        for number in range(40):
            np.save(f"{folder}/{number}.npy", torch.randn(1, 8).double().numpy() * scale)
    line = "lower m.pt2 -p 8a8w -c usual --min-sqnr none --aim sqnr=25 --evaluate"
    assert run(f"{line} loud", code=1)["evaluation"]["figures"]["sqnr"] < 10
    assert run("evaluate m.pte usual --model m.pt2 --limit 8")["figures"]["sqnr"] > 30
    assert "--model" in run("evaluate m.pte usual", code=2)


@pytest.mark.slow
def test_the_test_runner_takes_real_files(run):
    tiny_tasks.classifier(Path("net"))
    found = run(f"test hf:net -p 16a8w -c {tiny_tasks.photos(Path('photos'))}")
    assert (found["passed"], found["failed"]) == (1, 0)


def test_the_command_line_has_every_option_of_lower():
    flags = "--vtcm-mb 4 --hvx-threads 2 --dlbc --shared-buffer --share-weights --tune"
    flags += " --share-spill-fill --max-context-mb 9 --compile-timeout 9 --no-rewrites"
    flags += " --skip-passes a --print-passes --fallback portable --profile-level basic"
    flags += " --protection-domain signed --performance-mode burst --min-sqnr 9 --aim a=1"
    flags += " --app-qnn 2.50"
    parsed = arguments.parser().parse_args(["lower", "Conv2dSequential", *flags.split()])
    fields = {field.name for kind in (Request, Options) for field in dataclasses.fields(kind)}
    options = fields | inspect.signature(hexport.lower).parameters.keys()
    apart, internal = {"model", "soc", "settings"}, {"foreign", "spill_fill_bytes"}
    assert options - requesting.asked(parsed).settings.keys() == apart | internal
