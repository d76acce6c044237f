"""Hunts for nodes that Qualcomm's compiler accepts and then computes wrongly.

    python scripts/sweep.py                      the whole sweep: prints each fault that it finds
    python scripts/sweep.py --write              and rewrites the list of cleared forms
    python scripts/sweep.py --seeds 0 500 --tally a.jsonl     a part, which a later run goes on from
    python scripts/sweep.py --add --seeds 10000 14000 40 --write     only the forms not yet cleared

docs/architecture.md says what a form is, and when one is cleared.
"""

import argparse
import json
import logging
import math
import random
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from benchmark import SETS
from sweep_models import long_network_case, network_case, operator_case
from workloads import WORKLOADS

from hexport import HexportError
from hexport.backend.compile import forms, probes, process, trials
from hexport.backend.formats.specs import Options
from hexport.backend.ir.graph import Graph
from hexport.backend.qnn import worker
from hexport.lowering.job import Job
from hexport.lowering.request import Request
from hexport.test_models import quantize_module

SOCS = ("SM8650", "QCS9100", "SM8750", "SM8450", "SM8850")
SCHEMES = ("fp16", "8a8w", "16a8w") * 6 + ("fp16a8w", "16a16w", "16a8w_kv8", "16a4w", "16a4w_block")
MEGABYTES = [(0.002, 0.1)] * 4 + [(0.1, 1)] * 4 + [(1, 3), (1, 8)]
PASSES_TO_CLEAR = 2
MOST_PASSES, MOST_PASSES_ELEMENTWISE = 5, 2
"""A form that has passed this often is not tried again."""
MOST_MULTIPLICATIONS, MOST_BYTES = 1.5e9, 2**24
NETWORK_EVERY = 40
LONG_NETWORKS = range(10**6, 10**6 + 16)
BENCHMARKED = [*SETS["wide"].split(), *SETS["main"].split()]
WHOLE_NETWORKS = range(2 * 10**6, 2 * 10**6 + PASSES_TO_CLEAR * len(BENCHMARKED))
"""The benchmark's models, on one SoC after another. Drawn models lack some everyday forms."""
SEEDS = sorted({*range(2858), *range(0, 9520, NETWORK_EVERY), *LONG_NETWORKS, *WHOLE_NETWORKS})


def family(form: str) -> str:
    """The operator, its types and its parameters. A fault in one form leaves them all uncleared."""
    return form.rpartition(") ")[0]


class Tally:
    def __init__(self, path: Path | None, trusted: frozenset[str]) -> None:
        self.trusted = trusted
        """Cleared by an earlier sweep. Only their families are known never to have failed."""
        self._sound = set(map(family, trusted))
        self.passes: defaultdict[str, set[int]] = defaultdict(set)
        self.faulty: set[str] = set()
        self.trials = self.faults = self._read = 0
        self.path = path
        self.catch_up()

    def catch_up(self) -> None:
        """Several sweeps may write to one file."""
        if self.path and self.path.exists():
            with self.path.open() as file:
                file.seek(self._read)
                for line in file.readlines():
                    self._count(json.loads(line))
                self._read = file.tell()

    def _count(self, trial: dict[str, Any]) -> None:
        self.trials += 1
        self.faults += bool(trial["fault"])
        for form in trial["forms"]:
            if trial["fault"]:
                self.faulty.add(family(form))
            else:
                self.passes[form].add(trial["probe"])

    def record(self, trial: dict[str, Any]) -> None:
        if not self.path:
            self._count(trial)
            return
        with self.path.open("a") as file:
            file.write(json.dumps(trial) + "\n")
        self.catch_up()

    def cleared(self) -> list[str]:
        passed = (form for form, passes in self.passes.items() if len(passes) >= PASSES_TO_CLEAR)
        found = self.trusted.union(filter(self.may_clear, passed))
        return sorted(form for form in found if family(form) not in self.faulty)

    def may_clear(self, form: str) -> bool:
        is_new = form not in self.trusted and family(form) in self._sound
        return is_new or not self.trusted


def finished_graphs(seed: int) -> Iterator[tuple[Graph, Options]]:
    r = random.Random(seed)
    torch.manual_seed(seed)
    scheme, options = r.choice(SCHEMES), Options.create(r.choice(SOCS))
    if seed in WHOLE_NETWORKS:
        case, turn = divmod(WHOLE_NETWORKS.index(seed), PASSES_TO_CLEAR)
        (name, scheme), options = BENCHMARKED[case].split(":"), Options.create(SOCS[turn])
        work = WORKLOADS[name]()
        model, inputs = work.model, work.calibration[0]
    elif seed in LONG_NETWORKS:
        (model, inputs), scheme = long_network_case(r), ("fp16", "16a8w", "fp16", "8a8w")[seed % 4]
    elif seed % NETWORK_EVERY:
        megabytes = math.exp(r.uniform(*map(math.log, r.choice(MEGABYTES))))
        model, inputs = operator_case(r, int(megabytes * 2**20) // (1 if scheme == "8a8w" else 2))
    else:
        model, inputs = network_case(r)
        if scheme != "fp16" and r.random() < 0.25:  # As ExecuTorch's route quantizes it.
            model, scheme = quantize_module(model.eval(), inputs, scheme, [inputs]), "fp16"
    job = Job(model, inputs, Request(scheme, [inputs], min_sqnr=None))
    job.prepare([options])
    while not (plan := job.plans["forward"]).draft():
        pass
    job.quantize()
    for part in plan.partitions:
        yield (
            trials.finish(part.encoded if job.quantizer else part.graph, options, plan.choices),
            options,
        )


def try_nodes(graph: Graph, options: Options, tally: Tally, seed: int) -> None:
    producers, spoiled = graph.producers(), set()
    for node in graph.nodes:
        if node.multiplications > MOST_MULTIPLICATIONS:
            continue
        if max(t.size * t.dtype.itemsize for t in (node.inputs[0], node.output)) > MOST_BYTES:
            continue
        found, probe = forms.forms_of(node, producers), probes.probe_of(node, producers)
        if not any(map(tally.may_clear, found)):
            continue
        number = crc32(repr((probes.key(probe), options.soc)).encode())
        is_plain = node.op.elementwise or node.op.converts
        most = MOST_PASSES_ELEMENTWISE if is_plain or seed in WHOLE_NETWORKS else MOST_PASSES
        if all(number in tally.passes[f] or len(tally.passes[f]) >= most for f in found):
            continue
        if spoiled.intersection(map(process.signature, probe.nodes)):
            continue
        try:
            fault = probes.fault_in(probe, options)
        except probes.Untestable as error:
            print(f"seed {seed}: {min(found)} was not tried: {error!s:.160}", flush=True)
            continue
        tally.record({"seed": seed, "forms": sorted(found), "probe": number, "fault": fault})
        if fault:
            worker.stop()
            spoiled.add(process.signature(node))
            print(f"FAULT at seed {seed} on {options.soc.name}: {min(found)} {fault}")
            print(f"{probe}\n{node.params}\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="as for range()")
    parser.add_argument("--tally", type=Path, help="a file that keeps every trial")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--add", action="store_true", help="keep the forms that are cleared")
    arguments = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    tally = Tally(arguments.tally, forms.cleared(process.version() if arguments.add else ""))
    for seed in range(*arguments.seeds) if arguments.seeds else SEEDS:
        try:
            for graph, options in finished_graphs(seed):
                try_nodes(graph, options, tally, seed)
        except HexportError as error:  # Not every draw is a model that PyTorch or the chip takes.
            print(f"seed {seed} does not lower: {str(error)[:160]!r}", flush=True)
    cleared = tally.cleared()
    print(f"{tally.trials} trials, {tally.faults} faults, {len(cleared)} forms cleared")
    if arguments.write:
        Path(str(forms.CLEARED)).write_text("\n".join([process.version(), *cleared, ""]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
