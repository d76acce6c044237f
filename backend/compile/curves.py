"""The errors of HTP's tables for curves in fp16, read off the emulator once in a process."""

import functools

import torch

from hexport.backend.compile.emulation import run_finished
from hexport.backend.formats.specs import Options
from hexport.backend.host import is_emulated
from hexport.backend.ir import HALF, Graph, Node, Tensor, interpreter, ops, weights
from hexport.backend.ir.definition import Operator
from hexport.backend.passes.activations import host_of

_CHANNELS = 32
_SHAPE = 1, 32, 64, _CHANNELS


@functools.cache
def _errors(op: Operator, is_fused: bool, options: Options) -> torch.Tensor:
    every = torch.arange(2**16).short().view(torch.float16).float()
    operands = every.nan_to_num(0, 0, 0).reshape(_SHAPE)
    given, between, result = (Tensor(_SHAPE, HALF, name=n) for n in ("input_0", "", "output_0"))
    identity = torch.eye(_CHANNELS)[None, None], torch.zeros(_CHANNELS)
    kernel, bias = (weights.stored_as(weights.constant(x), None) for x in identity)
    window = {"stride": [1, 1], "pad_amount": [[0, 0], [0, 0]]}
    layer = Node(ops.Conv2d, [given, kernel, bias], [between], window)
    curve = Node(op, [between if is_fused else given], [result])
    graph = Graph([given], [result], [*[layer] * is_fused, curve])
    (found,) = run_finished(graph, options, [operands])
    return (found - interpreter.evaluate(curve, [operands])[0]).flatten().nan_to_num(0, 0, 0)


def table_errors(finished: Graph, options: Options) -> dict[Node, torch.Tensor]:
    """For each curve, by the bits of its operand. A host with no emulator knows none."""
    producers, nodes = finished.producers(), finished.nodes if is_emulated() else ()
    curves = (node for node in nodes if node.op.tabulated and node.output.dtype == HALF)
    return {n: _errors(n.op, bool(host_of(n.inputs[0], producers)), options) for n in curves}
