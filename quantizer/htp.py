"""The quantizer for PT2E's `prepare_pt2e` and `prepare_qat_pt2e`."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import (
    FakeQuantize,
    MovingAverageMinMaxObserver,
)
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
)

from hexport.backend.analysis.values import Trait
from hexport.backend.frontend import decompose
from hexport.backend.frontend.program import ModuleProgram, argument, is_static, results_of
from hexport.backend.frontend.registry import Role, aten, lowering_of
from hexport.backend.frontend.selectors import Selector, require_matches
from hexport.backend.frontend.value_survey import Survey
from hexport.backend.socs import Soc, find_soc
from hexport.quantizer.observers import (
    ActivationObserver,
    BlockObserver,
    OutputObserver,
    WeightObserver,
)
from hexport.quantizer.outputs import precision_to_keep
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.schemes import Scheme, require_support

_LAYERS = {aten.linear, aten.conv1d, aten.conv2d, aten.conv3d}
_TRANSPOSED = {aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d}
_MATRIX_PRODUCTS = {aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
_SOFTMAXES = {aten.softmax, aten._softmax, aten._safe_softmax}
_CLAMPS = {aten.relu, aten.relu6, aten.hardtanh}
_JOINS = {aten.cat, aten.concat, aten.concatenate, aten.stack}


def _kind(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def _role(node: Node) -> Role | None:
    lowering = lowering_of(node)
    return lowering.role if lowering else None


def _is_real(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.numel() > 0


def _scores_of(softmax: Node) -> tuple[Node, int] | None:
    """The node that only this softmax reads, and the axis along which it does."""
    if _kind(softmax) not in _SOFTMAXES:
        return None
    scores: Any = softmax.args[0]
    while (
        _role(scores) == Role.MOVE
        and len(scores.users) == 1
        and results_of(scores)[0].shape == results_of(scores.args[0])[0].shape
    ):
        scores = scores.args[0]
    return (scores, softmax.args[1]) if len(scores.users) == 1 else None  # type: ignore[return-value]


class _Annotator:
    def __init__(self, model: GraphModule, recipe: Recipe, qat: bool) -> None:
        self.recipe, self.qat = recipe, qat
        program = ModuleProgram(model)
        self.survey, self.constants = Survey(program), program.constants.keys()
        self.softmax_dims = dict(filter(None, map(_scores_of, model.graph.nodes)))
        self.masks = {
            node for node in model.graph.nodes if self.survey.facts(node).has(Trait.MASK)
        } - self.softmax_dims.keys()
        """They are left without a range: calibration may have seen nothing masked."""
        self.mixed: set[Node] = set()
        """Outputs that are joined from parts, whose scales may differ, stay in fp16."""
        for node in filter(self._is_in_tail, model.graph.nodes):
            if _kind(node) in _JOINS or not self.mixed.isdisjoint(node.all_input_nodes):
                self.mixed.add(node)
        self.specs: dict[Node, Any] = {}
        """How each node's result is quantized."""

    def _is_in_tail(self, node: Node) -> bool:
        return node.op == "call_function" and not self.survey.feeds_layer(node)

    def _activation(self, node: Node, bits: int) -> QuantizationSpec:
        observer: Any = ActivationObserver.with_args(softmax_dim=self.softmax_dims.get(node))
        is_masked = self.survey.facts(node).has(Trait.MASK)
        if has_room := self._is_in_tail(node) and not is_masked:
            proved, scheme = self.survey.facts(node).bounds, self.recipe.scheme_of(node)
            observer = OutputObserver.with_args(proved=proved, decibels=precision_to_keep(scheme))
        bits = 16 if self._is_in_tail(node) else bits
        if self.qat:
            is_ours = has_room or node in self.softmax_dims
            inner = observer if is_ours else MovingAverageMinMaxObserver
            observer = FakeQuantize.with_args(observer=inner, eps=1e-9)
        symmetric = bits > 8 and self._is_multiplier(node)
        qscheme = torch.per_tensor_symmetric if symmetric else torch.per_tensor_affine
        # PyTorch has no arithmetic on uint16, so 16-bit values are carried in int32.
        return QuantizationSpec(
            torch.uint8 if bits == 8 else torch.int32, observer, 0, 2**bits - 1, qscheme
        )

    def _is_multiplier(self, node: Node) -> bool:
        return any(
            (_kind(user) in _MATRIX_PRODUCTS and user.args[-1] is node)
            or (_role(user) == Role.MOVE and self._is_multiplier(user))
            for user in node.users
        )

    def _weight(self, layer: Node, scheme: Scheme) -> dict[Node, QuantizationSpec]:
        kind = _kind(layer)
        if kind in _MATRIX_PRODUCTS:
            weight, axis = layer.args[2 if kind in (aten.addmm, aten.baddbmm) else 1], 1
        elif kind in _LAYERS | _TRANSPOSED:
            weight, axis = layer.args[1], int(kind in _TRANSPOSED)
        else:
            return {}
        assert isinstance(weight, Node)
        if weight not in self.constants or not _is_real(weight) or not scheme.weight_bits:
            return {}
        shape, size = results_of(weight)[0].shape, scheme.block_size
        if len(shape) < 2 or (kind in _MATRIX_PRODUCTS and len(shape) > 2):
            return {}
        in_blocks = size and not self.qat and self.recipe.per_channel and axis == 0
        in_blocks = in_blocks and shape[1] == shape[1:].numel() and shape[1] % size == 0  # type: ignore[operator]
        bits = 8 if size and not in_blocks else scheme.weight_bits
        observer: Any = (BlockObserver if in_blocks else WeightObserver).with_args(scheme=scheme)
        if self.qat:
            observer = FakeQuantize.with_args(observer=observer)
        per_channel = self.recipe.per_channel and (
            kind not in _TRANSPOSED or argument(layer, "groups") == 1
        )
        qscheme = torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric
        dtype, limits = (
            torch.int16 if bits > 8 else torch.int8,
            (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1),
        )
        return {
            weight: QuantizationSpec(
                dtype, observer, *limits, qscheme, axis if per_channel else None
            )
        }

    def _fuses_with_user(self, node: Node) -> bool:
        """A batch norm or a clamp becomes part of the layer before it, so nothing lies between."""
        user = next(iter(node.users), None)
        if (
            user is None
            or len(node.users) > 1
            or self.recipe.scheme_of(user) != self.recipe.scheme_of(node)
        ):
            return False
        return _kind(user) in _CLAMPS or (
            _kind(user) == aten.batch_norm and _kind(node) in _LAYERS | _TRANSPOSED
        )

    def _wants_integers(self, node: Node) -> bool:
        return (
            _role(node) == Role.COMPUTE
            and not any(node in left_out for left_out in (self.constants, self.masks, self.mixed))
            and is_static(node)
        )

    def annotate(self, node: Node) -> None:
        if not self._wants_integers(node):
            return
        scheme = self.recipe.scheme_of(node)
        inputs: dict[Node, Any] = self._weight(node, scheme)
        if bits := scheme.activation_bits:
            for source in node.all_input_nodes:
                if _is_real(source) and source not in self.constants and source not in self.masks:
                    self._give_range(source, bits)
            if scheme.factor_bits and _kind(node) in _MATRIX_PRODUCTS and not inputs:
                inputs[node.args[-1]] = self._activation(node.args[-1], scheme.factor_bits)  # type: ignore[index, arg-type]
            results = (
                [node]
                if _is_real(node)
                else [u for u in node.users if u.target is operator.getitem]
            )
            for result in filter(_is_real, results):
                self.specs[result] = (
                    None if self._fuses_with_user(node) else self._activation(result, bits)
                )
        if inputs and self.qat and _kind(node) in _LAYERS | _TRANSPOSED:
            # Fusing a batch norm reads these by position.
            inputs = {node.all_input_nodes[0]: None, **inputs}
        if inputs:
            node.meta["quantization_annotation"] = QuantizationAnnotation(inputs, _annotated=True)

    def _give_range(self, node: Node, bits: int) -> None:
        """What only moves data takes its range from where the data came from."""
        while (
            _role(node) == Role.MOVE
            and isinstance(node.args[0], Node)
            and _is_real(node.args[0])
            and node.args[0] not in self.constants
        ):
            node = node.args[0]
        if node.target is operator.getitem and _role(node.args[0]) == Role.MOVE:  # type: ignore[arg-type]
            self._give_range(node.args[0].args[0], bits)  # type: ignore[union-attr, arg-type]
        elif node not in self.specs:
            self.specs[node] = self._activation(node, bits)

    def finish(self) -> None:
        for node, spec in self.specs.items():
            annotation = node.meta.setdefault(
                "quantization_annotation", QuantizationAnnotation(_annotated=True)
            )
            annotation.output_qspec = spec


class HtpQuantizer(Quantizer):
    """Annotates a model for HTP.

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
        for scheme in self.recipe.schemes if soc else ():
            require_support(scheme, find_soc(soc))  # type: ignore[arg-type]

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Spell out what has tensors inside it that need ranges, such as attention."""
        require_matches(self.recipe.overrides, model.graph.nodes, "The recipe")
        decompose.remove_mutation(model.graph)
        decompose.inline(
            model.graph,
            lambda node: _role(node) is None or _kind(node) == aten.scaled_dot_product_attention,
        )
        for node in model.graph.find_nodes(op="call_function", target=aten.view.default):
            node.target = aten.reshape.default  # What was spelled out may have other strides.
        model.recompile()
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        annotator = _Annotator(model, self.recipe, self.qat)
        for node in model.graph.nodes:
            annotator.annotate(node)
        annotator.finish()
        return model

    def validate(self, model: GraphModule) -> None:
        """Whatever HTP cannot run as annotated falls back to fp16, so nothing is refused."""
