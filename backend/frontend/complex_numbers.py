"""Rewrites a graph's complex tensors as pairs of real ones, for the NPU and the CPU alike.

HTP has no complex numbers, and ExecuTorch has few kernels for them. Only the program's own inputs
and outputs stay complex, as views of real tensors.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from hexport.backend.compat.pytorch import OpOverload, is_erased, pytree
from hexport.backend.frontend import fourier, fx_edits, node_marks
from hexport.backend.frontend.complex_pairs import Pair
from hexport.backend.frontend.program import argument, is_static, results_of
from hexport.backend.frontend.registry import Role, aten, lowering_of

LONGEST_ON_NPU = 2**16
_TOO_LONG = f"it is part of a Fourier transform of over {LONGEST_ON_NPU:,} points"

Rule = Callable[..., Any]


def _cast(x: Any, *_: Any, **__: Any) -> Any:
    """Every result is given the type that PyTorch expects."""
    return x


_TRANSFORMS: dict[Any, Rule] = {
    aten._fft_c2c: fourier.complex_to_complex,
    aten._fft_c2r: fourier.complex_to_real,
    aten._fft_r2c: fourier.real_to_complex,
    aten.istft: fourier.istft,
    aten.stft: fourier.stft,
}
_RULES: dict[Any, Rule] = _TRANSFORMS | {
    **dict.fromkeys((aten._conj, aten.conj, aten._conj_physical, aten.conj_physical), Pair.conj),
    **dict.fromkeys(
        (aten._to_copy, aten.to, aten.type_as, aten.resolve_conj, aten.resolve_neg), _cast
    ),
    aten.abs: Pair.abs,
    aten.add: lambda x, y, alpha=1: Pair.of(x) + (y if alpha == 1 else Pair.of(y) * alpha),
    aten.angle: Pair.angle,
    aten.complex: Pair,
    aten.copy: lambda x, source, non_blocking=False: source,
    aten.div: lambda x, y: Pair.of(x) / y,
    aten.eq: lambda x, y: ((gap := Pair.of(x) - y).real == 0) & (gap.imag == 0),
    aten.exp: Pair.exp,
    aten.imag: operator.attrgetter("imag"),
    aten.log: Pair.log,
    aten.mul: lambda x, y: Pair.of(x) * y,
    aten.ne: lambda x, y: ((gap := Pair.of(x) - y).real != 0) | (gap.imag != 0),
    aten.polar: Pair.polar,
    aten.pow: lambda x, y: Pair.of(x) ** y,
    aten.real: operator.attrgetter("real"),
    aten.reciprocal: lambda x: Pair(1) / x,
    aten.rsub: lambda x, y, alpha=1: Pair.of(y) - x * alpha,
    aten.sgn: Pair.direction,
    aten.sqrt: lambda x: x**0.5,
    aten.square: lambda x: x * x,
    aten.sub: lambda x, y, alpha=1: Pair.of(x) - (y if alpha == 1 else Pair.of(y) * alpha),
    **dict.fromkeys(
        (aten.view_as_complex, aten.view_as_complex_copy), lambda x: Pair(*x.unbind(-1))
    ),
    **dict.fromkeys(
        (aten.view_as_real, aten.view_as_real_copy), lambda x: torch.stack([x.real, x.imag], -1)
    ),
    aten.linalg_vector_norm: lambda x, *a, **k: aten.linalg_vector_norm(x.abs(), *a, **k),
}
_LINEAR = {
    aten.cat, aten.concat, aten.constant_pad_nd, aten.cumsum, aten.index_put, aten.mean, aten.neg,
    aten.pad, aten.select_scatter, aten.slice_scatter, aten.stack, aten.sum, aten.tril, aten.triu,
    aten.where,
}  # fmt: skip
"""Like those that only move data, they do to each part what they would do to a real tensor."""
_BILINEAR = {aten.bmm, aten.dot, aten.matmul, aten.mm, aten.mv, aten.outer}


def is_complex(node: Node) -> bool:
    return any(tensor.is_complex() for tensor in results_of(node))


def _each_part(target: Any, *arguments: Any, **options: Any) -> Any:
    def part(name: str, value: Any) -> Any:
        if isinstance(value, Pair):
            return getattr(value, name)
        is_data = isinstance(value, float) or (torch.is_tensor(value) and value.is_floating_point())
        return value * 0 if is_data and name == "imag" else value

    real, imag = (
        pytree.tree_map_only(object, functools.partial(part, name), (arguments, options))
        for name in ("real", "imag")
    )
    results = target(*real[0], **real[1]), target(*imag[0], **imag[1])
    return Pair(*results) if torch.is_tensor(results[0]) else list(map(Pair, *results, strict=True))


def _rule_of(node: Node) -> Rule | None:
    kind, lowering = getattr(node.target, "overloadpacket", None), lowering_of(node)
    if kind in _RULES:
        return _RULES[kind] if node.target != aten.stft.center else None
    if kind in _BILINEAR:
        return lambda x, y: Pair.of(x).bilinear(node.target, y)  # type: ignore[arg-type]
    is_linear = kind in _LINEAR or (lowering and lowering.role == Role.MOVE)
    return functools.partial(_each_part, node.target) if is_linear else None


def _transform_length(node: Node) -> int:
    if node.target in (aten.stft.default, aten.istft.default):
        return argument(node, "n_fft")
    ends = results_of(node)[0], results_of(node.args[0])[0]  # type: ignore[arg-type]
    return max(tensor.shape[dim] for tensor in ends for dim in argument(node, "dim"))


class _Splitter:
    def __init__(self, decompose: Callable[[Node], list[Node]]) -> None:
        self.decompose = decompose
        self.parts: dict[Node, list[Node]] = {}
        """The two real nodes behind each complex one."""

    def _parts_of(self, source: Node, reader: Node) -> list[Node]:
        if is_complex(source) and source not in self.parts:
            with reader.graph.inserting_before(reader):
                is_lazy = source.meta["val"].is_conj()
                whole = source
                if is_lazy:
                    whole = fx_edits.insert(reader, aten.resolve_conj.default, source)
                both = fx_edits.insert(reader, aten.view_as_real.default, whole)
                select = functools.partial(fx_edits.insert, reader, aten.select.int, both, -1)
                self.parts[source] = [select(0), select(1)]
        return self.parts.get(source, [source])

    def _joined(self, node: Node, real: Node, imag: Node) -> Node:
        """For a reader that needs it complex. If none does, it is dropped with the dead code."""
        with node.graph.inserting_before(node):
            both = fx_edits.insert(node, aten.stack.default, [real, imag], -1)
            whole = fx_edits.insert(node, aten.view_as_complex.default, both)
        self.parts[whole] = [real, imag]
        return whole

    def _spell_out(self, node: Node, rule: Rule) -> None:
        parts = {source: self._parts_of(source, node) for source in node.all_input_nodes}
        sources = list(dict.fromkeys(part for each in parts.values() for part in each))

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            def value_of(source: Node) -> Any:
                found = [tensors[sources.index(part)] for part in parts[source]]
                return Pair(*found) if is_complex(source) else found[0]

            results = rule(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))
            pairs = zip(pytree.tree_leaves(results), results_of(node), strict=True)
            filled = [(Pair.of(result).filled(like), like) for result, like in pairs]
            return [part for both, like in filled for part in both[: 1 + like.is_complex()]]

        traced = fx_edits.trace(run, sources, node, {})
        results, added = fx_edits.splice(traced, sources, node)
        for step in added if node.target.overloadpacket in _TRANSFORMS else ():  # type: ignore[union-attr]
            node_marks.mark_transform(step)
            if _transform_length(node) > LONGEST_ON_NPU:
                node_marks.keep_on_cpu(step, _TOO_LONG)
        if is_complex(node):
            pairs = zip(results[::2], results[1::2], strict=True)
            results = [self._joined(node, *pair) for pair in pairs]
        fx_edits.replace(node, results[0] if torch.is_tensor(node.meta["val"]) else results)

    def visit(self, node: Node) -> None:
        ends = [node, *node.all_input_nodes]
        packet = getattr(node.target, "overloadpacket", None)
        is_spectral = packet in _TRANSFORMS or "fft_" in str(node.target)
        if not (is_spectral or any(map(is_complex, ends))) or not all(map(is_static, ends)):
            return
        if rule := _rule_of(node):
            self._spell_out(node, rule)
        elif isinstance(node.target, OpOverload):
            for step in self.decompose(node):
                if not is_erased(step):
                    self.visit(step)


def as_pairs(graph: Graph, constants: set[Node], decompose: Callable[[Node], list[Node]]) -> bool:
    """`decompose` replaces a node by smaller ones, and gives them. Returns whether any changed."""
    splitter, before = _Splitter(decompose), list(graph.nodes)
    for node in before:
        if node.op == "call_function" and node not in constants and not is_erased(node):
            splitter.visit(node)
    return any(is_erased(node) for node in before)
