"""Lowers models with hexport and its peers, and prints cycles, time, memory and accuracy.

    python scripts/benchmark.py                          the benchmark set, beside the incumbent
    python scripts/benchmark.py minilm:16a8w --sides hexport route incumbent onnxruntime
    python scripts/benchmark.py --set wide --no-accuracy           or unseen, or zoo

Cycles are the compiler's estimate. docs/benchmarks.md has the method.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from tabulate import tabulate

from hexport.backend.qnn.library import library_folder
from hexport.test_models import ZOO

SETS = {
    "main": "resnet50:8a8w resnet50:fp16 minilm-prepared:8a8w minilm-prepared:16a8w "
    "minilm-prepared:fp16 dinov2:8a8w dinov2:16a8w dinov2:fp16",
    "wide": "detector:8a8w upscaler:8a8w vocoder:fp16 wav2vec2:16a8w whisper:fp16 "
    "efficientnet:8a8w unet:fp16 segformer:16a8w deeplab:8a8w swin:16a8w lstm:fp16 stylizer:fp16 "
    "speech-convolutions:16a8w mobilevit:16a8w",
    "unseen": "mobilenetv2:8a8w mobilenetv2:fp16 convnext:8a8w convnext:fp16 whisper:fp16 "
    "distilgpt2:16a8w distilgpt2:fp16 minilm-37:16a8w minilm-384:16a8w minilm-x4:16a8w "
    "resnet50-160:8a8w resnet50-x4:8a8w dinov2-154:16a8w",
    "zoo": " ".join(f"{name}:{scheme}" for name in ZOO for scheme in ("fp16", "8a8w")),
}
PATIENCE_SECONDS = 1800


@contextlib.contextmanager
def watched() -> Iterator[dict[str, float]]:
    """Seconds, and the peak resident memory of this process and its children together."""
    this, figures, done = psutil.Process(), {"peak_mb": 0.0}, threading.Event()

    def cpu_seconds() -> float:
        return sum(sum(p.cpu_times()[:4]) for p in (this, *this.children(recursive=True)))

    def watch() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(psutil.Error):
                resident = sum(p.memory_info().rss for p in (this, *this.children(recursive=True)))
                figures["peak_mb"] = max(figures["peak_mb"], resident / 1e6)

    threading.Thread(target=watch, daemon=True).start()
    start, cpu_start = time.perf_counter(), cpu_seconds()
    yield figures
    done.set()
    figures.update(seconds=time.perf_counter() - start, cpu_seconds=cpu_seconds() - cpu_start)


def quality(work: Any, data: bytes) -> dict[str, Any]:
    """On the emulator, against fp32, on inputs that calibration did not see."""
    import torch
    import torch.nn.functional as F

    import hexport
    from hexport.backend.analysis.accuracy import sqnr

    with hexport.load(data) as model, torch.no_grad():
        expected = torch.cat([work.model(*batch) for batch in work.held_out])
        actual = torch.cat([model(*batch) for batch in work.held_out])
    if work.task == "classify":
        same = (actual.argmax(-1) == expected.argmax(-1)).flatten()
        judged = f"top-1 {int(same.sum())}/{len(same)}"
    elif work.task == "embed":
        judged = f"cosine {F.cosine_similarity(actual.mean(1), expected.mean(1)).mean():.4f}"
    else:
        targets = torch.cat([ids for ids, *_ in work.held_out])[:, 1:]
        ours, exact = (F.cross_entropy(x[:, :-1].mT, targets).exp() for x in (actual, expected))
        judged = f"perplexity {ours:.1f} (fp32 {exact:.1f})"
    return {"db": sqnr(expected, actual), "task": judged}


def unavoidable_seconds(work: Any, scheme: str) -> float:
    """Export, and running the model on the calibration data. PyTorch is warm by now."""
    import torch

    start = time.process_time()
    torch.export.export(work.model, work.calibration[0])
    with torch.no_grad():
        for batch in work.calibration * (scheme != "fp16"):
            work.model(*batch)
    return time.process_time() - start


def measure(lower: Any, case: str, accuracy: bool) -> dict[str, Any]:
    """Runs in a process of its own, with the meter in front of QNN."""
    from workloads import WORKLOADS

    from hexport.runtime import pte

    name, scheme = case.split(":")
    work = WORKLOADS[name]()
    with watched() as figures:
        data = lower(work, scheme)
    graphs = [
        json.loads(line) for line in Path(os.environ["QNN_METER_LOG"]).read_text().splitlines()
    ]
    result: dict[str, Any] = dict(figures, probes=sum(graph["probe"] for graph in graphs))
    graphs = [graph for graph in graphs if not graph["probe"]]
    if pte.is_pte(data):
        method = pte.read(data)["forward"]
        delegates = sum(delegate.backend == "QnnBackend" for delegate in method.delegates)
        graphs = graphs[len(graphs) - delegates :]
        result |= {
            "delegates": delegates,
            "on_cpu": len(method.kernels) + len(method.delegates) - delegates,
        }
        result |= quality(work, data) if accuracy else {}
    return result | {
        "floor": unavoidable_seconds(work, scheme) + sum(graph["seconds"] for graph in graphs),
        "cycles": sum(graph.get("cycles", 0) for graph in graphs),
        "uncosted": sum(graph.get("ops_without_cost", 0) for graph in graphs),
    }


def metered(folder: Path) -> dict[str, str]:
    """An environment in which every QNN client reports what it compiles."""
    real = library_folder()
    for library in real.glob("*.so"):
        if library.name != "libQnnHtp.so":
            (folder / library.name).symlink_to(library)
    source = Path(__file__).with_name("meter.c")
    subprocess.run(
        ["cc", "-O1", "-shared", "-fPIC", "-o", folder / "libQnnHtp.so", source, "-ldl"], check=True
    )
    return os.environ | {
        "QNN_METER_LOG": str(folder / "meter.jsonl"),
        "QNN_METER_REAL": str(real / "libQnnHtp.so"),
        "HEXPORT_QNN_LIBS": str(folder),
        "LD_LIBRARY_PATH": str(folder),
        "QNN_SDK_ROOT": "",  # Else the incumbent tries to download an SDK.
    }


def measure_each(side: str, cases: list[str], accuracy: bool, answers: Path) -> None:
    """Imports once, and forks for each case, so that none warms anything up for the next."""
    from back_ends import SIDES

    def answer(case: str) -> None:
        Path(os.environ["QNN_METER_LOG"]).write_text("")
        try:
            figures = measure(lower, case, accuracy)
        except Exception as error:
            figures = {"task": f"failed: {error!r:.160}"}
        (answers / case).write_text(json.dumps(figures))

    lower = SIDES[side]()
    for case in cases:
        (answers / case).write_text('{"task": "failed: crashed"}')
        child = multiprocessing.get_context("fork").Process(target=answer, args=[case])
        child.start()
        child.join(PATIENCE_SECONDS)
        child.kill()
        print(case, side, (answers / case).read_text(), flush=True, file=sys.stderr)


def run_apart(side: str, cases: list[str], accuracy: bool, folder: Path) -> list[dict[str, Any]]:
    command = [sys.executable, __file__, *cases, "--sides", side, "--answers", str(folder)]
    command += [] if accuracy else ["--no-accuracy"]
    subprocess.run(command, env=metered(folder), stdout=subprocess.DEVNULL, check=True)
    return [{"case": c, "side": side} | json.loads((folder / c).read_text()) for c in cases]


def _is_comparable(theirs: dict[str, Any], ours: dict[str, Any]) -> bool:
    """One operator more on the CPU is a little."""
    return bool(theirs["cycles"]) and theirs.get("on_cpu", 0) <= ours.get("on_cpu", 0) + 1


def print_table(rows: list[dict[str, Any]]) -> None:
    columns = {
        "case": "case",
        "side": "side",
        "cycles": "cycles (estimated)",
        "uncosted": "uncosted",
        "delegates": "delegates",
        "on_cpu": "CPU ops",
        "seconds": "s",
        "cpu_seconds": "CPU s",
        "floor": "floor s",
        "peak_mb": "peak MB",
        "db": "dB",
        "task": "",
    }
    cells = [[row.get(key) for key in columns] for row in rows]
    print(tabulate(cells, list(columns.values()), "github", floatfmt=".1f", intfmt=","))
    theirs = {row["case"]: row for row in rows if row["side"] == "incumbent" and "cycles" in row}
    for side in dict.fromkeys(row["side"] for row in rows if row["side"] != "incumbent"):
        pairs = [
            (theirs[r["case"]], r)
            for r in rows
            if r["side"] == side and r.get("cycles") and r["case"] in theirs
        ]
        if apart := [a["case"] for a, b in pairs if not _is_comparable(a, b)]:
            print(f"\nLeft out, as the incumbent leaves more to the CPU: {', '.join(apart)}")
        pairs = [pair for pair in pairs if _is_comparable(*pair)]
        ratios = [
            f"{key} {statistics.geometric_mean(a[key] / b[key] for a, b in pairs):.2f}x"
            for key in ("cycles", "seconds", "cpu_seconds", "peak_mb")
            if pairs
        ]
        if ratios:
            print(f"\nincumbent / {side}, geometric mean: {', '.join(ratios)}")
            gains = {a["case"]: a["cycles"] / b["cycles"] for a, b in pairs}
            slower = [f"{case} ({gain:.2f}x)" for case, gain in gains.items() if gain < 1 / 1.02]
            print(f"median of cycles: {statistics.median(gains.values()):.2f}x")
            print(f"over 2% more cycles than the incumbent: {', '.join(slower) or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="MODEL:SCHEME")
    parser.add_argument("--set", choices=SETS, default="main")
    parser.add_argument("--sides", nargs="+", default=["hexport", "route", "incumbent"])
    parser.add_argument(
        "--no-accuracy", dest="accuracy", action="store_false", help="skip the emulator"
    )
    parser.add_argument("--answers", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    cases = arguments.cases or SETS[arguments.set].split()
    if arguments.answers:
        measure_each(arguments.sides[0], cases, arguments.accuracy, arguments.answers)
        return
    rows = []
    for side in arguments.sides:
        with tempfile.TemporaryDirectory() as folder:
            rows += run_apart(side, cases, arguments.accuracy, Path(folder))
    rows.sort(key=lambda row: cases.index(row["case"]))
    print_table(rows)


if __name__ == "__main__":
    main()
