"""Takes partitions the rest of the way to a context binary."""

import mmap
import tempfile
from dataclasses import replace

from hexport.backend import passes
from hexport.backend.compile import audit, bisection, process, trials
from hexport.backend.errors import QnnError
from hexport.backend.execution import Partition
from hexport.backend.formats.blob import LARGEST_IN_MEMORY
from hexport.backend.formats.specs import Options
from hexport.backend.ir import Refusals
from hexport.backend.passes.engine import Choices
from hexport.backend.qnn.compiler import Compiled

_UNTUNED = "The rewrites for speed were left out, since with them "


def _parked(compiled: Compiled) -> Compiled:
    """With its binary on the disk, until the file is written."""
    with tempfile.TemporaryFile() as file:
        file.write(compiled.binary)
        file.flush()
        return replace(compiled, binary=mmap.mmap(file.fileno(), 0))


def build(parts: dict[str, Partition], options: Options, choices: Choices) -> dict[str, Refusals]:
    """Compile these methods' partitions into one context, or say what is refused in each."""
    for part in parts.values():
        part.is_tuned &= not choices.skipped >= passes.TUNING
        chosen = choices if part.is_tuned else trials.without(choices, *passes.TUNING)
        finish = trials.tuned if options.tune and part.is_tuned else trials.judged
        part.finished, part.compiled = finish(part.encoded, options, chosen), None
    graphs = {name: part.finished for name, part in parts.items()}
    if any(graph.refusals for graph in graphs.values()):
        return {name: graph.refusals for name, graph in graphs.items()}
    try:
        compiled = process.compile_graphs(graphs, options)
    except QnnError as error:
        failed = {name: {"the graph": str(error)} for name, part in parts.items() if part.is_tuned}
        failed = failed or {name: bisection.blame_failure(g, options) for name, g in graphs.items()}
        if not any(failed.values()):
            raise
        return failed
    refused = {}
    for name, part in parts.items():
        alone = (compiled, name) if len(parts) == 1 else None  # The emulator cannot load more.
        refused[name] = audit.check(part.finished, options, part.examples, alone)
    compiled = _parked(compiled) if compiled.size > LARGEST_IN_MEMORY else compiled
    for name, part in parts.items():
        part.compiled = None if refused[name] else compiled
    return refused


def concede(part: Partition, refusals: Refusals, options: Options) -> bool:
    """Give up the tuning, or else integers for the refused nodes. False if neither is left."""
    why = "{} was refused: {}".format(*next(iter(refusals.items())))
    guilty = [n for n in part.encoded.steps if n.origin in refusals and not n.needs_float]
    if part.is_tuned:
        part.is_tuned = False
        part.setbacks.append(_UNTUNED + why)
        return True
    if not any(node.output.encoding for node in guilty) or not process.has_fp16(options.target):
        return False
    for node in guilty:
        node.needs_float = True
    part.is_tuned, part.setbacks = True, [s for s in part.setbacks if not s.startswith(_UNTUNED)]
    part.setbacks.append(f"Some operators run in fp16, since on integers {why}")
    return True
