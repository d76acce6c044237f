"""The passes, and the one list that orders them. Each keeps a graph's values and encodings."""

import enum
from typing import Any

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.specs import Options
from hexport.backend.ir.graph import Graph
from hexport.backend.ir.verifier import verify
from hexport.backend.passes import (
    activations,
    attention,
    cleanup,
    domains,
    folding,
    heads,
    indices,
    joins,
    kernels,
    lines,
    masks,
    packing,
    pixels,
    planes,
    recognition,
    rotary,
    signals,
    slices,
    state,
    statistics,
    stem,
    tiling,
    windows,
)  # fmt: skip
from hexport.backend.passes.engine import Choices


class Stage(enum.Enum):
    PROGRAM = "on the ATen graph, before it is cut into partitions"
    SIMPLIFY = "fewer and safer operators, before any range is measured"
    STATE = "on all of a file's methods, once they are quantized"
    FINISH = "the shapes that suit HTP, and the forms that it computes rightly"


PASSES = {
    Stage.PROGRAM: (indices.cast_indices, state.write_rows_in_place),
    Stage.SIMPLIFY: (
        cleanup.absorb_encoding,
        recognition.recognize_activation,
        statistics.mean_by_constant,  # These two give a norm the form that is recognized.
        statistics.centre_first,
        recognition.recognize_norm,
        statistics.normalize_in_units,  # The largest pattern first.
        statistics.roots_in_units,
        statistics.mean_squares_in_units,
        statistics.mean_by_count,
        masks.add_mask,
        masks.zero_rows_after_product,
        folding.split_sum,
        folding.split_layer,  # Before the folds, which need a layer to have one reader.
        folding.scale_before_product,
        folding.fold_into_layer,
        folding.merge_constants,
        folding.fold_scale_forward,
        pixels.read_bytes_directly,
        pixels.fold_channel_scales,
        folding.pad_after_transpose,
        folding.fold_padding,
        cleanup.merge_views,
        slices.cancel_join,
        slices.activate_before_join,
        slices.join_after_transpose,
        rotary.scale_tables,
        rotary.split_rotary,
        attention.recognize_attention,  # Its scale and its mask have one form by now.
    ),
    Stage.STATE: (state.store_state,),
    Stage.FINISH: (
        stem.fold_stride_into_depth,
        heads.new_rows_by_head,
        heads.split_heads,
        attention.expand_attention,
        cleanup.follow_layout,
        cleanup.merge_views,
        lines.layer_before_transpose,
        lines.regrid,
        lines.drop_single_channel,
        cleanup.merge_views,
        planes.pixels_by_layer,
        planes.planes_by_layer,
        planes.shuffle_pixels,
        kernels.spread_by_channels,
        packing.pack_columns,
        cleanup.merge_views,
        signals.fold_signals,
        kernels.split_wide_kernel,
        tiling.tile_tokens,
        cleanup.merge_views,
        planes.transpose_twice,  # After the last merging of views, which would undo it.
        tiling.linear_for_qnn,
        tiling.spread_mask,
        activations.unfuse_tanh,
        lines.fold_gates,
        windows.plain_windows,
        windows.fence_padded_line,
        joins.merge_pads,
        windows.pad_depth,
        lines.move_rows_as_planes,
        joins.fold_long_joins,
        joins.gather_by_height,
        joins.stack_rows_apart,
        domains.precise_sigmoid,
        domains.wide_tables_in_float,
        domains.within_domain,
        domains.clamp_apart,
        domains.unfuse_swish,
        domains.fold_long_rows,
        domains.norm_as_rows,
    ),
}
OPTIONAL = frozenset(each.name for stage in PASSES.values() for each in stage if each.optional)
TUNING = frozenset(each.name for each in PASSES[Stage.FINISH] if each.optional)
"""They are given up first if the compiler fails."""
ON_TRIAL = planes.planes_by_layer.name, packing.pack_columns.name, signals.fold_signals.name
"""They are much faster on some shapes, and slower on others. The compiler's estimate decides."""


def choices_for(options: Options, **more: Any) -> Choices:
    for name in set(options.skip_passes) - OPTIONAL:
        known = ", ".join(sorted(OPTIONAL))
        raise InvalidInputError(f"{name!r} is not a pass that can be skipped. Those are {known}.")
    skipped = frozenset(options.skip_passes) if options.rewrites else OPTIONAL
    return Choices(skipped, options.print_passes, **more)


def show(step: str, subject: Any, choices: Choices) -> None:
    if choices.printing:
        print(f"== after {step} ==\n{subject}\n")
        if isinstance(subject, Graph):
            verify(subject)


def run(stage: Stage, subject: Any, choices: Choices) -> dict[str, set[str]]:
    """Gives what a graph's `on_trial` holds."""
    on_trial = {}
    for each in (each for each in PASSES[stage] if each.name not in choices.skipped):
        before = set(subject.nodes) if each.name in ON_TRIAL else None
        each.run(subject, choices)
        show(each.name, subject, choices)
        if before and (made := {node.origin for node in subject.nodes if node not in before}):
            on_trial[each.name] = made
    if isinstance(subject, Graph):
        verify(subject)
    return on_trial
