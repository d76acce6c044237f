"""Finishes a graph, and lets the compiler's estimate choose among the forms that it can have."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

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
_SAMPLE, _CLEAR_WIN = 12, 0.75
"""A pass that brings so many operators in a row to this share of their cycles is tried no more."""
_costed = WeakKeyDictionary[Graph, tuple[Options, Choices, Graph]]()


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
        found = None if finished.refusals else process.estimate(finished, options, keep=True)
    except QnnError:
        found = None
    return (found.uncosted_ops, found.cycles) if found else (math.inf, math.inf)


def cost(graph: Graph, options: Options, choices: Choices) -> Cost:
    """While the graph lives, its finished form and its binary are kept for `judged`."""
    finished = judged(graph, options, choices)
    _costed[graph] = options, choices, finished
    return _cost_of(finished, options)


def _around(graph: Graph, origins: set[str]) -> set[str]:
    producers = graph.spelled_out().producers()
    links = [
        {n.origin, producers[t].origin} for n in graph.steps for t in n.inputs if t in producers
    ]
    for _ in range(_NEIGHBOURS):
        origins = origins.union(*(link for link in links if link & origins))
    return origins


def _excerpt(finished: Graph, origins: set[str]) -> Graph:
    """The nodes that these PyTorch operators became."""
    inside = [node for node in finished.nodes if node.origin in origins]
    is_whole = finished.refusals or len(inside) == len(finished.nodes)
    return finished if is_whole else finished.excerpt(inside, finished.consumers())


def _tests(graph: Graph, changed: set[str]) -> Iterator[tuple[set[str], float]]:
    """Parts of the graph, each with the share of its cycles that a pass must get under."""
    order = [*dict.fromkeys(node.origin for node in graph.steps if node.origin in changed)]
    if len(order) > 2 * _SAMPLE:
        yield _around(graph, set(order[len(order) // 2 :][:_SAMPLE])), _CLEAR_WIN
    yield _around(graph, changed), 1


def judged(graph: Graph, options: Options, choices: Choices) -> Graph:
    """Finished, with each pass that is on trial only if it makes its part of the graph cheaper."""
    if (kept := _costed.pop(graph, None)) and kept[:2] == (options, choices):
        return kept[2]
    best, quiet = finish(graph, options, choices), replace(choices, printing=False)
    cost_of = functools.cache(functools.partial(_cost_of, options=options))
    for name in reversed(passes.ON_TRIAL):
        if name not in best.on_trial:
            continue
        plain = finish(graph, options, without(quiet, name))
        for origins, margin in _tests(graph, best.on_trial[name]):
            other, own = (cost_of(_excerpt(form, origins)) for form in (plain, best))
            if own < (other[0], other[1] * margin):
                break
        else:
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
    forms = ((each, judged(graph, options, each)) for each in _alternatives(graph, quiet))
    chosen, best = min(forms, key=lambda pair: _cost_of(pair[1], options))
    return judged(graph, options, replace(chosen, printing=True)) if choices.printing else best
