"""Takes the IR the rest of the way to a context binary, and falls back when that fails."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from hexport.backend.compile import audit, bisection, process, stored_types
from hexport.backend.errors import QnnError, RefusedError
from hexport.backend.formats.specs import Options
from hexport.backend.ir.graph import Graph
from hexport.backend.passes import Tuning, alternatives, legalize
from hexport.backend.qnn.compiler import Compiled

Examples = Mapping[str, Sequence[torch.Tensor] | None]


@dataclass(frozen=True)
class Build:
    finished: dict[str, Graph]
    compiled: Compiled
    setbacks: tuple[str, ...] = ()
    """What had to be given up on the way, and why."""


def finish(graph: Graph, options: Options, tuning: Tuning | None) -> Graph:
    """The graph as QNN is to receive it. The one given is left as it is."""
    graph = graph.copy()
    if tuning:
        tuning.apply(graph)
    legalize(graph)
    return stored_types.assign(graph, process.validator(options.target))


def cost(graph: Graph, options: Options, tuning: Tuning | None) -> tuple[float, float]:
    """Uncosted operators, then cycles, to choose between forms. One that fails comes last."""
    try:
        found = process.estimate(finish(graph, options, tuning), options)
    except (RefusedError, QnnError):
        found = None
    return (found.uncosted_ops, found.cycles) if found else (math.inf, math.inf)


def _best_tuning(graph: Graph, options: Options) -> Tuning | None:
    if not options.rewrites:
        return None
    if not options.tune:
        return Tuning()
    return min([*alternatives(graph), None], key=lambda tuning: cost(graph, options, tuning))


def _attempt(
    graphs: dict[str, Graph],
    tunings: Sequence[Tuning | None],
    options: Options,
    examples: Examples,
    cache: process.Cache | None,
) -> Build:
    finished = {}
    for (name, graph), tuning in zip(graphs.items(), tunings, strict=True):
        with RefusedError.within(name):
            finished[name] = finish(graph, options, tuning)
    try:
        compiled = process.compile_graphs(finished, options, cache)
    except QnnError:
        for name, graph in finished.items() if not any(tunings) else ():
            with RefusedError.within(name):
                bisection.blame_failure(graph, options)
        raise
    loads_here = len(graphs) == 1 or not options.share_weights
    for name, graph in finished.items():
        with RefusedError.within(name):
            audit.check_forms(graph, options)
            if (given := examples.get(name)) and audit.is_small(graph):
                audit.check_whole(graph, options, given, (compiled, name) if loads_here else None)
    return Build(finished, compiled)


def _despite(setback: str, built: Build) -> Build:
    warnings.warn(setback, stacklevel=2)
    return replace(built, setbacks=(setback, *built.setbacks))


def build(
    graphs: dict[str, Graph],
    options: Options,
    examples: Examples,
    cache: process.Cache | None = None,
) -> Build:
    """Compile graphs into one context.

    If that fails, it tries without tuning, and then with the guilty nodes in fp16. After that,
    RefusedError names the nodes that must go to the CPU.
    """
    tunings, setback = [_best_tuning(graph, options) for graph in graphs.values()], ""
    if any(tunings):
        try:
            return _attempt(graphs, tunings, options, examples, cache)
        except (QnnError, RefusedError) as error:
            setback = f"The rewrites for speed were left out, since with them {_first(error)}"
    try:
        built = _attempt(graphs, [None] * len(graphs), options, examples, cache)
    except RefusedError as error:
        graph = graphs[error.graph].copy()
        guilty = [n for n in graph.nodes if n.origin in error.reasons and not n.needs_float]
        if not any(node.output.encoding for node in guilty) or not process.has_fp16(options.target):
            raise
        for node in guilty:
            node.needs_float = True
        built = build(graphs | {error.graph: graph}, options, examples, cache)
        return _despite(f"Some operators run in fp16, since on integers {_first(error)}", built)
    return _despite(setback, built) if setback else built


def _first(error: QnnError | RefusedError) -> str:
    if isinstance(error, QnnError):
        return f"the compiler failed: {error}"
    return "{} was refused: {}".format(*next(iter(error.reasons.items())))
