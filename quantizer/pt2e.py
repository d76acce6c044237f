"""The quantizer for PT2E's `prepare_pt2e` and `prepare_qat_pt2e`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantize
from torchao.quantization.pt2e.quantizer import QuantizationSpec, Quantizer

from hexport.backend.compat.export import annotation_of
from hexport.backend.compile.process import has_fp16
from hexport.backend.frontend import aten, decompose, fx_edits, lowering_of, node_marks
from hexport.backend.frontend.program import argument, is_random, is_static, results_of
from hexport.backend.frontend.selectors import UNIT, Selector, require_matches, unit_of
from hexport.backend.ir import graph as ir
from hexport.backend.socs import Soc, find_soc
from hexport.quantizer import observers, policy, rounding
from hexport.quantizer.module_ranges import ModuleGraph, ModuleRanges
from hexport.quantizer.observers import ActivationObserver, carrier
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.schemes import Scheme, require_support


def _spell_out_attention(node: Node) -> None:
    """In the steps of its lowering, so that the scores and the weights have nodes to observe."""

    def step(target: Any, *arguments: Any, **options: Any) -> Node:
        return fx_edits.insert(node, target, *arguments, **options)

    node.meta[UNIT] = unit_of(node)
    names = "query", "key", "value", "attn_mask", "scale"
    query, key, value, mask, scale = (argument(node, name) for name in names)
    like = results_of(query)[0]
    with node.graph.inserting_before(node):
        if argument(node, "enable_gqa"):
            times = like.shape[-3] // results_of(key)[0].shape[-3]
            key, value = (step(aten.repeat_interleave.self_int, x, times, -3) for x in (key, value))
        query = step(aten.mul.Tensor, query, like.shape[-1] ** -0.5 if scale is None else scale)
        scores = step(aten.matmul.default, query, step(aten.transpose.int, key, -2, -1))
        if argument(node, "is_causal"):
            shape = results_of(scores)[0].shape[-2:]
            every = step(aten.new_ones.default, scores, shape, dtype=torch.bool)
            mask = step(aten.tril.default, every)
        if mask and results_of(mask)[0].dtype == torch.bool:
            mask = step(aten.to.dtype, step(aten.where.Scalar, mask, 0.0, -math.inf), like.dtype)
        scores = step(aten.add.Tensor, scores, mask) if mask else scores
        weights = step(aten._safe_softmax.default, scores, -1)
        fx_edits.replace(node, step(aten.matmul.default, weights, value))


def _output_axis(layer: Node, weight: Node) -> int:
    """Of the weight as PyTorch has it."""
    is_transposed = "conv_transpose" in str(layer.target) or argument(layer, "transposed")
    return int(is_transposed or (argument(layer, "weight") is None and weight is layer.args[-1]))


class HtpQuantizer(Quantizer):
    """Annotates a model for HTP, by the policy that `hexport.lower` follows.

    Only what has a range of its own is annotated. The back end derives the rest from it: the
    parameters of moved data, of constants and of biases.
    """

    def __init__(
        self,
        precision: str | Recipe = "8a8w",
        overrides: Mapping[Selector, str] | None = None,
        per_channel: bool = True,
        qat: bool = False,
        soc: str | Soc | None = None,
    ) -> None:
        """Set `qat` for `prepare_qat_pt2e`. With `soc`, a scheme that it lacks is refused now."""
        super().__init__()
        base = precision if isinstance(precision, Recipe) else Recipe(precision)
        self.recipe, self.qat = base.changed(overrides or {}, per_channel), qat
        self.soc = find_soc(soc) if soc else None
        for scheme in self.recipe.schemes:
            if self.soc:
                require_support(scheme, self.soc)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Spell out what has tensors inside it that need ranges."""
        require_matches(self.recipe.overrides, model.graph.nodes, "The recipe")
        decompose.remove_mutation(model.graph)
        decompose.inline(model.graph, lambda node: not lowering_of(node))
        attention = aten.scaled_dot_product_attention.default
        for node in model.graph.find_nodes(op="call_function", target=attention):
            if is_static(node) and not is_random(node):
                _spell_out_attention(node)
        found = ModuleGraph(model, self.recipe)
        unseen = policy.widths(found.statistics, found.scheme_of)[1].keys() - found.holders.keys()
        makers = [found.statistics.producers[tensor] for tensor in unseen]
        inner = {step.origin for step in makers if not step.op.is_layer}
        decompose.inline(model.graph, lambda node: node.name in inner)
        for node in model.graph.find_nodes(op="call_function", target=aten.view.default):
            node.target = aten.reshape.default  # What was spelled out may have other strides.
        model.recompile()
        return model

    def _activation(self, shared: ModuleRanges, tensor: ir.Tensor, order: list[int]) -> Any:
        observer: Any = ActivationObserver.with_args(place=lambda: (shared, tensor, order))
        width = shared.widths.get(tensor)
        if self.qat and width:
            observer = observers.FakeQuantizeActivation.with_args(observer=observer)
        bits = (width.narrowed or width.bits) if width else 16
        return QuantizationSpec(carrier(bits), observer, 0, 2**bits - 1, torch.per_tensor_affine)

    def _weight(self, layer: Node, weight: Node, scheme: Scheme) -> QuantizationSpec:
        shape, axis = results_of(weight)[0].shape, _output_axis(layer, weight)
        is_grouped_inward = axis and (argument(layer, "groups") or 1) > 1
        per_channel = self.recipe.per_channel and not is_grouped_inward
        has_blocks = not self.qat and axis == 0 and shape[1] == shape[1:].numel()
        bits, block_size = rounding.width(scheme, per_channel, shape[1] if has_blocks else None)
        kind = observers.BlockObserver if block_size else observers.WeightObserver
        observer: Any = kind.with_args(scheme=scheme)
        return QuantizationSpec(
            torch.int16 if bits > 8 else torch.int8,
            FakeQuantize.with_args(observer=observer) if self.qat else observer,
            *(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1),
            torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric,
            axis if per_channel else None,
        )

    def _annotate_layer(self, found: ModuleGraph, twin: Node) -> None:
        layer, scheme = found.program.originals[twin], found.scheme_of(twin.name)
        named = argument(twin, "weight")
        given = [named] if named else twin.all_input_nodes[-2:]
        for weight in (found.program.originals[x] for x in given if x in found.program.constants):
            fake = results_of(weight)[0]
            is_matrix = fake.dim() == 2 or (fake.dim() > 2 and len(given) == 1)
            if scheme.weight_bits and is_matrix and fake.dtype == torch.float32:
                # In training, fusing a batch norm reads a layer's inputs by position.
                first = {layer.all_input_nodes[0]: None} if self.qat else {}
                specs = first | {weight: self._weight(layer, weight, scheme)}
                annotation_of(layer).input_qspec_map = specs

    def annotate(self, model: GraphModule) -> GraphModule:
        found = ModuleGraph(model, self.recipe)
        statistics, holders = found.statistics, found.holders
        statistics.ranges = {tensor: statistics.ranges[tensor] for tensor in holders}
        shared = ModuleRanges(statistics, found.scheme_of, not self.soc or has_fp16(self.soc))
        for tensor, (node, order) in holders.items() if shared.widths else ():
            annotation_of(node).output_qspec = self._activation(shared, tensor, order)
        for step in (step for step in statistics.graph.nodes if step.origin):
            if step.op.weight_axes:
                self._annotate_layer(found, found.nodes[step.origin])
            if shared.widths and not found.scheme_of(step.origin).activation_bits:
                node_marks.keep_in_float(found.program.originals[found.nodes[step.origin]])
        return model

    def validate(self, model: GraphModule) -> None:
        """Whatever HTP cannot run as annotated falls back to fp16, so nothing is refused."""
