"""Catches Qualcomm's compiler when it accepts a graph and then computes it wrongly.

In any graph, each node whose form the sweep has not cleared is tried on the emulator. A small
graph is also run whole.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence

import torch

from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.analysis.cost import multiplications
from hexport.backend.compile import bisection, forms, probes, process
from hexport.backend.compile.simulation import Simulator, run_on_reals
from hexport.backend.errors import QnnError, RefusedError
from hexport.backend.formats.specs import Options
from hexport.backend.ir import interpreter
from hexport.backend.ir.graph import Graph, Node
from hexport.backend.ir.kinds import CHANNEL_AXES, DISCONTINUOUS
from hexport.backend.qnn import worker
from hexport.backend.qnn.compiler import Compiled
from hexport.backend.qnn.library import is_emulated, library_folder

_SMALL_GRAPH = 4e7
_WORK_PER_ELEMENT = 16
"""In multiplications."""
_AGREES_DB, _WRONG_DB = 25, 18


def _reason(node: Node, fault: str) -> str:
    return f"on Qualcomm's emulator, its {node.op} {fault}"


@functools.cache
def _faults(*library_and_chip: Hashable) -> dict[Hashable, str | None]:
    return {}


def _fault_in(probe: Graph, options: Options) -> str | None:
    try:
        fault = probes.fault_in(probe, options)
    except probes.Untestable as error:
        if len(probe.nodes) == 1:
            return f"cannot be checked, since {error}"
        return _fault_in(probes.probe_of(probe.nodes[-1], {}), options)
    if fault:
        worker.stop()  # Such a graph has been seen to write outside its memory.
    return fault


def _uncleared(graph: Graph) -> Iterator[tuple[Node, Graph]]:
    producers, cleared = graph.producers(), forms.cleared(process.version())
    for node in graph.nodes:
        if node.op in interpreter.KERNELS and not forms.forms_of(node, producers) <= cleared:
            yield node, probes.probe_of(node, producers)


def check_forms(graph: Graph, options: Options) -> None:
    """Raise RefusedError for every node that is wrong though what feeds it is right."""
    if not is_emulated():
        return
    faults = _faults(library_folder(), options.target, options.dlbc)
    reasons, spoiled = dict[str, str](), set[str]()
    for node, probe in _uncleared(graph):
        if spoiled.intersection(each.origin for each in probe.nodes[:-1]):
            continue
        if (key := probes.key(probe)) not in faults:
            faults[key] = _fault_in(probe, options)
        if fault := faults[key]:
            reasons |= graph.blame([node], _reason(node, fault))
            spoiled.add(node.origin)
    if reasons:
        raise RefusedError(reasons)


def is_small(graph: Graph) -> bool:
    """Whether it can be run whole on the emulator in a moment."""
    work = graph.weight_bytes
    for node in graph.nodes:
        counted = node.inputs[1] if node.op in CHANNEL_AXES else node.output
        work += multiplications(node) + counted.size * _WORK_PER_ELEMENT
    known = all(node.op in interpreter.KERNELS for node in graph.nodes)
    return is_emulated() and known and work <= _SMALL_GRAPH


def _agreement(
    graph: Graph, compiled: Compiled, name: str, examples: Sequence[torch.Tensor]
) -> float:
    """In dB, between the emulator and what the graph should give."""
    try:
        inputs, found = run_on_reals(graph, compiled, name, examples)
    except QnnError:
        return -math.inf
    worst = math.inf
    for expected, actual in zip(Simulator(graph)(inputs), found, strict=True):
        # Where fp16 ends, or a result is next to nothing, the two may differ with no fault.
        compared = expected.float().abs() < 6e4
        expected, actual = expected[compared].float(), actual[compared].float()
        if not expected.allclose(actual, rtol=0, atol=2e-3):
            worst = min(worst, sqnr(expected, actual))
    return worst


def check_whole(
    graph: Graph,
    options: Options,
    examples: Sequence[torch.Tensor],
    built: tuple[Compiled, str] | None,
) -> None:
    """Raise RefusedError for the first node that is plainly wrong though its inputs are right.

    Errors that grow slowly are only rounding. `built` is the graph's binary and its name there.
    """

    def agreement_after(count: int) -> float:
        part = bisection.prefix(graph, count)
        try:
            return _agreement(
                part, process.compile_graphs({"part": part}, options), "part", examples
            )
        except QnnError:  # This cut does not compile, so it cannot show the node to be right.
            return -math.inf

    good, bad, before = 0, len(graph.nodes), math.inf
    if (_agreement(graph, *built, examples) if built else agreement_after(bad)) >= _WRONG_DB:
        return
    while bad - good > 1:
        middle = (good + bad) // 2
        if (found := agreement_after(middle)) >= _WRONG_DB:
            good, before = middle, found
        else:
            bad = middle
    worker.stop()
    node = graph.nodes[good]
    amplifies = node.op in DISCONTINUOUS and any(
        t.dtype.kind == "f" or t.encoding for t in node.inputs
    )
    if before >= _AGREES_DB and not amplifies:
        reason = _reason(node, "gives wrong values")
        raise RefusedError(graph.blame(bisection.alike(graph, node), reason))
