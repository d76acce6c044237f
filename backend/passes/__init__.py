"""Rewrites of the IR. Each keeps the graph's values, and the encodings that it already has."""

from hexport.backend.ir.graph import Graph
from hexport.backend.passes import (
    cleanup,
    domains,
    folding,
    joins,
    masks,
    patterns,
    pixels,
    statistics,
    tiling,
    windows,
)
from hexport.backend.passes.engine import apply
from hexport.backend.passes.tuning import Tuning as Tuning
from hexport.backend.passes.tuning import alternatives as alternatives


def simplify(graph: Graph, in_fp16: bool) -> None:
    """Say the same in fewer and safer operators. This comes before any range is measured."""
    for rule in (
        cleanup.absorb_encoding,
        patterns.recognize_activations(),
        statistics.mean_by_constant,  # These two give a norm the form that is recognized.
        statistics.centre_first,
        patterns.recognize_norm,
        statistics.normalize_in_units,  # The largest pattern first.
        statistics.roots_in_units,
        *([statistics.mean_squares_in_units, statistics.mean_by_count] if in_fp16 else []),
        masks.add_mask,
        masks.zero_rows_after_product,
        folding.split_layer,  # Before the folds, which need a layer to have one reader.
        folding.scale_before_product,
        folding.fold_into_layer,
        folding.merge_constants,
        folding.fold_scale_forward,
        pixels.read_bytes_directly,
        pixels.fold_channel_scales,
        folding.fold_padding,
        cleanup.merge_views,
    ):
        apply(graph, rule)
    graph.verify()


def legalize(graph: Graph) -> None:
    """Spell as QNN needs it what the IR allows itself for the sake of other rewrites."""
    apply(graph, tiling.linear_for_qnn)
    apply(graph, windows.plain_windows)
    apply(graph, joins.merge_pads)
    apply(graph, windows.pad_depth)
    apply(graph, joins.fold_long_joins)
    apply(graph, joins.gather_by_height)
    apply(graph, domains.precise_sigmoids(graph))
    apply(graph, domains.within_domain)
    apply(graph, domains.norm_as_rows)
