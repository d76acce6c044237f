"""Sets SmolLM2-135M beside the incumbent's hand-written Llama, on three jobs.

    python scripts/llm_benchmark.py                 cycles and perplexity
    python scripts/llm_benchmark.py --size 1.5      time and memory, for that many billion weights

Cycles are the compiler's estimate. docs/benchmarks.md has the method.
"""

import argparse
import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
import transformers
from benchmark import metered
from scaling import megabytes
from tabulate import tabulate

import hexport

MODEL, SOC, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "QCS9100", 128
JOBS = (1024, 1), (4096, 1), (1024, PROMPT)
"""The context, and the tokens."""
SETTINGS = ["16a8w_kv8", "16a4w_kv8"]


def prose(*pages: str) -> list[str]:
    return [" ".join(topics[page].split()) for page in pages]


CALIBRATION, UNSEEN = prose("execmodel", "objects", "import"), prose("types", "specialnames")


def incumbent_cycles(context: int, tokens: int, layers: int) -> int:
    """From graphs of one and three layers, since it takes minutes for each."""
    found = []
    for count in (1, 3):
        with tempfile.TemporaryDirectory() as folder:
            environment = metered(Path(folder))
            script = Path(__file__).with_name("incumbent_llama.py")
            command = [sys.executable, script, *map(str, (count, context, tokens))]
            subprocess.run(command, env=environment, check=True, capture_output=True)
            graphs = map(json.loads, Path(environment["QNN_METER_LOG"]).read_text().splitlines())
            found.append(sum(graph.get("cycles", 0) for graph in graphs))
    return found[0] + (found[1] - found[0]) * (layers - 1) // 2


def ours(runner: str, setting: str, scored: int) -> tuple[list[int], str]:
    """The cycles of each job, and the perplexity."""
    lower = functools.partial(hexport.lower_llm, MODEL, SOC, setting, runner=runner)
    # Cycles do not depend on how well it is calibrated.
    hastily = functools.partial(
        lower, CALIBRATION[0][:2000], thorough=False, max_perplexity_ratio=None
    )
    short, long = lower(CALIBRATION, 1024) if scored else hastily(1024), hastily(4096)
    report = short.report
    calls = math.ceil(PROMPT / report.language.chunk)
    prefill = calls * report.cycles_of("prefill_forward" if runner == "qualcomm" else "forward")
    print(report, file=sys.stderr)
    text = torch.tensor([short.tokenizer(" ".join(UNSEEN), verbose=False).input_ids[:scored]])
    perplexity = str(short.perplexity(text)) if scored else ""
    return [report.cycles_per_token, long.report.cycles_per_token, prefill], perplexity


def compare(runners: list[str], settings: list[str], scored: int) -> None:
    layers = transformers.AutoConfig.from_pretrained(MODEL).num_hidden_layers
    theirs = [incumbent_cycles(*job, layers) for job in JOBS]
    rows: list[list[object]] = [["incumbent", "", *theirs]]
    print(rows[-1], file=sys.stderr)
    for setting in settings:
        for runner in runners:  # Both have the same weights and ranges.
            cycles, perplexity = ours(runner, setting, scored * (runner == runners[0]))
            gain = statistics.geometric_mean(a / b for a, b in zip(theirs, cycles, strict=True))
            rows.append([runner, setting, *cycles, gain, perplexity])
            print(rows[-1], file=sys.stderr)
    headers = "runner,setting,token at 1024,token at 4096,prefill,times fewer,perplexity"
    print(tabulate(rows, headers.split(","), "github", floatfmt=".2f", intfmt=","))


def at_size(billions: float) -> None:
    """A random Llama in bf16, of as many layers as make that size."""
    layers = max(round((billions * 1e9 - 2048 * 32_000) / 45.1e6), 1)
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers, vocab_size=32_000,
        num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    text, this = torch.randint(32_000, (1, 512)), psutil.Process(os.getpid())
    Path("/proc/self/clear_refs").write_text("5")
    before, start = megabytes(this, "VmRSS"), time.process_time()
    lowered = hexport.lower_llm(
        model, SOC, "16a4w_kv8", text, thorough=False, max_perplexity_ratio=None
    )
    seconds = time.process_time() - start + sum(sum(c.cpu_times()[:2]) for c in this.children())
    row = [model.num_parameters() / 1e9, seconds, megabytes(this, "VmHWM") - before]
    row += [max(megabytes(child, "VmHWM") for child in this.children()), len(lowered.buffer) / 1e6]
    headers = "billion weights,CPU s,we add MB,compiler MB,file MB,shards".split(",")
    print(tabulate([[*row, len(lowered.report.partitions)]], headers, "github", floatfmt=".2f"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--runners", nargs="+", default=["qualcomm", "executorch"])
    parser.add_argument("--settings", nargs="+", default=SETTINGS)
    parser.add_argument("--scored", type=int, default=8192, help="tokens, for the perplexity")
    parser.add_argument("--size", type=float, metavar="BILLIONS")
    arguments = parser.parse_args()
    if arguments.size:
        at_size(arguments.size)
    else:
        compare(arguments.runners, arguments.settings, arguments.scored)


if __name__ == "__main__":
    main()
