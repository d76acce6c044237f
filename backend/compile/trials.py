"""Finishes a graph, and lets the compiler's estimate choose among the forms that it can have."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from hexport.backend import passes
from hexport.backend.compile import process, stored_types
from hexport.backend.errors import QnnError
from hexport.backend.formats.specs import Options
from hexport.backend.ir import Graph, ops
from hexport.backend.passes import tiling
from hexport.backend.passes.engine import Choices
from hexport.backend.passes.heads import split_heads
from hexport.backend.passes.stem import fold_stride_into_depth

Cost = tuple[float, float]
"""Uncosted operators, then cycles. A form that fails comes last."""

_TILE_HEIGHTS = 8, 16, 32
_NEIGHBOURS = 2
"""How many steps around a rewrite are tried with it, since the compiler merges neighbours."""


def without(choices: Choices, *names: str) -> Choices:
    return replace(choices, skipped=choices.skipped.union(names))


def finish(graph: Graph, options: Options, choices: Choices) -> Graph:
    """The graph as QNN is to receive it. The one given is left as it is."""
    graph = graph.copy()
    on_trial = passes.run(passes.Stage.FINISH, graph, choices)
    finished = stored_types.assign(graph, process.validator(options.target))
    finished.on_trial = on_trial
    if not finished.refusals:
        passes.show("assigning stored types", finished, choices)
    return finished


def _cost_of(finished: Graph, options: Options) -> Cost:
    try:
        found = None if finished.refusals else process.estimate(finished, options)
    except QnnError:
        found = None
    return (found.uncosted_ops, found.cycles) if found else (math.inf, math.inf)


def cost(graph: Graph, options: Options, choices: Choices) -> Cost:
    return _cost_of(finish(graph, options, replace(choices, printing=False)), options)


def _around(graph: Graph, origins: set[str]) -> set[str]:
    producers = graph.spelled_out().producers()
    links = [
        {n.origin, producers[t].origin} for n in graph.steps for t in n.inputs if t in producers
    ]
    for _ in range(_NEIGHBOURS):
        origins = origins.union(*(link for link in links if link & origins))
    return origins


def _excerpt(finished: Graph, origins: set[str]) -> Graph:
    """The nodes that these PyTorch operators became, as a graph of their own."""
    inside = [node for node in finished.nodes if node.origin in origins]
    if finished.refusals or len(inside) == len(finished.nodes):
        return finished
    made = dict.fromkeys(tensor for node in inside for tensor in node.outputs)
    needed = {t for node in finished.nodes if node.origin not in origins for t in node.inputs}
    inputs = dict.fromkeys(t for node in inside for t in node.computed if t not in made)
    part = Graph([*inputs], [t for t in made if t.name or t in needed], inside).copy()
    for kind, ends in ("input", part.inputs), ("output", part.outputs):
        for index, tensor in enumerate(ends):
            tensor.name = f"{kind}_{index}"
    return part


def judged(graph: Graph, options: Options, choices: Choices) -> Graph:
    """Finished, with each pass that is on trial only if it makes its part of the graph cheaper."""
    best, quiet = finish(graph, options, choices), replace(choices, printing=False)
    known: dict[Graph, Cost] = {}
    for name in reversed(passes.ON_TRIAL):
        if name not in best.on_trial:
            continue
        plain = finish(graph, options, without(quiet, name))
        origins = _around(graph, best.on_trial[name])
        other, own = parts = _excerpt(plain, origins), _excerpt(best, origins)
        known |= {part: _cost_of(part, options) for part in parts if part not in known}
        if known[other] <= known[own]:
            best, quiet = plain, without(quiet, name)
    return best


def _alternatives(graph: Graph, choices: Choices) -> Iterator[Choices]:
    """The choices that can make a difference to this graph, the default first."""
    present = {node.op for node in graph.nodes}
    needs = {fold_stride_into_depth.name: ops.Conv2d, split_heads.name: ops.Attention}
    switches = [((), (name,)) for name, op in needs.items() if op in present]
    for names in itertools.product(*switches):
        yield (chosen := without(choices, *itertools.chain(*names)))
        if not present.isdisjoint((ops.FullyConnected, ops.MatMul, ops.Attention)):
            yield from (replace(chosen, tile_height=height) for height in _TILE_HEIGHTS)
            yield without(chosen, tiling.tile_tokens.name)


def tuned(graph: Graph, options: Options, choices: Choices) -> Graph:
    """The cheapest of many forms, each compiled whole."""
    quiet = replace(choices, printing=False)
    best = min(
        _alternatives(graph, quiet), key=lambda c: _cost_of(judged(graph, options, c), options)
    )
    return judged(graph, options, replace(best, printing=choices.printing))
