"""Evens out channels between one layer and the next, which costs nothing at run time.

A channel is divided where it is written, and multiplied in the weights that read it. Between
convolutions this is cross-layer equalization (Nagel et al., 2019); after a norm, it is SmoothQuant
(Xiao et al., 2023).
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from hexport.backend.ir import Graph, Node, Tensor, interpreter, weights

_WIDEST_RATIO = 16.0
_STRENGTH = 0.5


@dataclass(eq=False)
class _Link:
    writer: Node
    readers: list[Node]
    peaks: torch.Tensor = field(default_factory=lambda: torch.zeros(()))


def _has_own_weights(node: Node) -> bool:
    return all(tensor.is_constant and not tensor.encoding for tensor in node.inputs[1:])


def _readers(tensor: Tensor, consumers: dict[Tensor, list[Node]]) -> list[Node] | None:
    """The layers that read the tensor's channels, if nothing else does."""
    found = []
    for node in consumers[tensor]:
        if node.op.weight_axes and _has_own_weights(node) and node.params.get("group", 1) == 1:
            found.append(node)
        elif (
            node.op.keeps_channels
            and node.output.shape[-1] == tensor.shape[-1]
            and (further := _readers(node.output, consumers))
        ):
            found += further
        else:
            return None
    return found


class Equalizer:
    """Pass it to `interpreter.run` as the step, and then `apply` it."""

    def __init__(self, graph: Graph) -> None:
        consumers = graph.consumers()
        self.links: dict[Node, _Link] = {}
        for node in graph.nodes:
            if (node.op.weight_axes or node.op.normalizes) and _has_own_weights(node):
                if readers := _readers(node.output, consumers):
                    self.links[readers[0]] = _Link(node, readers)

    def __call__(self, node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if link := self.links.get(node):
            peaks = inputs[0].abs().amax(tuple(range(inputs[0].dim() - 1)))
            link.peaks = torch.maximum(link.peaks, peaks)
        return interpreter.evaluate(node, inputs)

    def apply(self) -> None:
        for link in self.links.values():
            activations = link.peaks.numpy()
            read = [weights.magnitudes(r.inputs[1].data, r.weight_axes[0]) for r in link.readers]
            columns = np.max(read, axis=0)
            if not (np.isfinite(activations).all() and activations.any() and columns.any()):
                continue
            # A channel that was quiet in a few samples may not stay so, so none is raised far.
            activations = np.maximum(activations, np.median(activations[activations > 0]) / 4)
            columns = np.maximum(columns, columns.max() / 256)
            factors = activations**_STRENGTH / columns ** (1 - _STRENGTH)
            factors = np.clip(factors / np.median(factors), 1 / _WIDEST_RATIO, _WIDEST_RATIO)
            _, weight, bias = link.writer.inputs
            link.writer.inputs[1] = weights.scaled(weight, link.writer.weight_axes[1], 1 / factors)
            link.writer.inputs[2] = weights.scaled(bias, 0, 1 / factors)
            for reader in link.readers:
                reader.inputs[1] = weights.scaled(reader.inputs[1], reader.weight_axes[0], factors)
