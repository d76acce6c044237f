"""Catches Qualcomm's compiler when it accepts a graph and then computes it wrongly.

In any graph, each node whose form the sweep has not cleared is tried on the emulator. A small
graph is also run whole.
"""

import functools
import math
from collections.abc import Hashable, Iterator

from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.compile import bisection, forms, probes, process
from hexport.backend.compile.emulation import emulate
from hexport.backend.compile.simulation import simulate
from hexport.backend.errors import QnnError
from hexport.backend.formats.specs import Options
from hexport.backend.host import is_emulated
from hexport.backend.ir.conversion import Tensors
from hexport.backend.ir.graph import FLOAT, Graph, Node, Refusals
from hexport.backend.qnn import worker
from hexport.backend.qnn.compiler import Compiled
from hexport.backend.qnn.library import library_folder

Built = tuple[Compiled, str] | None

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
        if node.computed and node.op.is_defined and not forms.forms_of(node, producers) <= cleared:
            yield node, probes.probe_of(node, producers)


def _check_forms(graph: Graph, options: Options) -> Refusals:
    """Every node that is wrong though what feeds it is right."""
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
    return reasons


def is_small(graph: Graph) -> bool:
    """Whether it can be run whole on the emulator in a moment."""
    work = graph.weight_bytes
    for node in graph.steps:
        counted = node.inputs[1] if node.op.weight_axes else node.output
        work += node.multiplications + counted.size * _WORK_PER_ELEMENT
    known = all(node.op.is_defined for node in graph.nodes)
    return is_emulated() and known and work <= _SMALL_GRAPH


def _agreement(graph: Graph, compiled: Compiled, name: str, examples: Tensors) -> float:
    """In dB, between the emulator and what the graph should give."""
    try:
        found = emulate(graph, compiled, name, examples)
    except QnnError:
        return -math.inf
    worst = math.inf
    for expected, actual in zip(simulate(graph, examples), found, strict=True):
        # Where fp16 ends, or a result is next to nothing, the two may differ with no fault.
        compared = expected.float().abs() < 6e4
        expected, actual = expected[compared].float(), actual[compared].float()
        if not expected.allclose(actual, rtol=0, atol=2e-3):
            worst = min(worst, sqnr(expected, actual))
    return worst


def _check_whole(graph: Graph, options: Options, examples: Tensors, built: Built) -> Refusals:
    """The first node that is plainly wrong though its inputs are right.

    Errors that grow slowly are only rounding. `built` is the graph's binary and its name there.
    """

    def agreement_after(count: int) -> float:
        part = bisection.prefix(graph, count)
        try:
            compiled = process.compile_graphs({"part": part}, options)
            return _agreement(part, compiled, "part", examples)
        except QnnError:  # This cut does not compile, so it cannot show the node to be right.
            return -math.inf

    good, bad, before = 0, len(graph.nodes), math.inf
    if (_agreement(graph, *built, examples) if built else agreement_after(bad)) >= _WRONG_DB:
        return {}
    while bad - good > 1:
        middle = (good + bad) // 2
        if (found := agreement_after(middle)) >= _WRONG_DB:
            good, before = middle, found
        else:
            bad = middle
    worker.stop()
    node = graph.nodes[good]
    if before < _AGREES_DB or (node.op.discontinuous and any(t.kind == FLOAT for t in node.inputs)):
        return {}
    return graph.blame(bisection.alike(graph, node), _reason(node, "gives wrong values"))


def check(graph: Graph, options: Options, examples: Tensors | None, built: Built) -> Refusals:
    refusals = _check_forms(graph, options) if is_emulated() else {}
    if refusals or not examples or not is_small(graph):
        return refusals
    return _check_whole(graph, options, examples, built)
