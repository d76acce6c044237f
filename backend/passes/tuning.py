"""The rewrites that give the same arithmetic a shape which suits HTP better."""

import itertools
from dataclasses import dataclass

from hexport.backend.ir.graph import Graph
from hexport.backend.passes import cleanup, heads, stem, tiling
from hexport.backend.passes.engine import apply


@dataclass(frozen=True)
class Tuning:
    """One choice of rewrites. The defaults are the best on most models."""

    deep_stem: bool = True
    split_heads: bool = True
    tile_height: int | None = None
    """The height of the image that tokens are laid out as. 0 for none; None to choose."""

    def apply(self, graph: Graph) -> None:
        if self.deep_stem:
            apply(graph, stem.fold_stride_into_depth)
        if self.split_heads:
            apply(graph, heads.split_heads)
            apply(graph, cleanup.follow_layout)
            apply(graph, cleanup.merge_views)
        if self.tile_height != 0:
            tiling.tile_tokens(graph, self.tile_height)
            apply(graph, cleanup.merge_views)


def alternatives(graph: Graph) -> list[Tuning]:
    """The choices that can make a difference to this graph, the default first."""
    ops = {node.op for node in graph.nodes}
    stems = (True, False) if "Conv2d" in ops else (True,)
    splits = (True, False) if "Softmax" in ops else (True,)
    heights = (None, 8, 16, 32, 0) if ops & {"FullyConnected", "MatMul"} else (None,)
    return list(itertools.starmap(Tuning, itertools.product(stems, splits, heights)))
