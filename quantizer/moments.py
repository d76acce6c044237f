"""What calibration learns of each layer's input, to round its weights by."""

from collections import defaultdict

import torch
import torch.nn.functional as F

from hexport.backend.ir import Node, ops

_WIDEST_COVARIANCE = 8192


def _patches(node: Node, x: torch.Tensor) -> torch.Tensor | None:
    """A row for each place where the layer applies its weights, in the order of `weight_matrix`."""
    if node.op is ops.FullyConnected:
        return x.reshape(-1, x.shape[-1])
    if node.op is not ops.Conv2d or node.params.get("group", 1) > 1:
        return None
    (top, bottom), (left, right) = node.params["pad_amount"]
    x = F.pad(x, (0, 0, left, right, top, bottom))
    gaps = node.params.get("dilation", [1, 1])
    settings = zip(node.inputs[1].shape, node.params["stride"], gaps, strict=False)
    for axis, (taps, stride, gap) in enumerate(settings, start=1):
        x = x.unfold(axis, (taps - 1) * gap + 1, stride)[..., ::gap]
    return x.reshape(-1, node.inputs[1].size // node.inputs[1].shape[-1])


class Moments:
    """Of a layer's input."""

    def __init__(self) -> None:
        self.rows = self.patches = 0
        self.total: torch.Tensor = torch.zeros(())
        self.patch_total: torch.Tensor = torch.zeros(())
        self.products: torch.Tensor | None = None

    def observe(self, x: torch.Tensor) -> None:
        self.rows += x.numel() // x.shape[-1]
        self.total = self.total + x.sum(tuple(range(x.dim() - 1)))

    def observe_patches(self, patches: torch.Tensor) -> None:
        if self.products is None:
            self.products = torch.zeros(patches.shape[1], patches.shape[1])
        self.products.addmm_(patches.T, patches)
        self.patches += len(patches)
        self.patch_total = self.patch_total + patches.sum(0)

    @property
    def mean(self) -> torch.Tensor:
        return self.total / self.rows

    @property
    def patch_mean(self) -> torch.Tensor:
        return self.patch_total / self.patches

    def covariance(self) -> torch.Tensor | None:
        if self.products is None:
            return None
        return self.products / self.patches - torch.outer(self.patch_mean, self.patch_mean)


class LayerInputs:
    def __init__(self, with_covariance: bool) -> None:
        self._with_covariance = with_covariance
        self._moments = defaultdict[object, Moments](Moments)
        self._observers: dict[object, Node] = {}

    @staticmethod
    def _key(layer: Node) -> object:
        """Linear layers that read one tensor share its moments."""
        return layer.inputs[0] if layer.op is ops.FullyConnected else layer

    def __getitem__(self, layer: Node) -> Moments:
        return self._moments[self._key(layer)]

    def observe(self, layer: Node, x: torch.Tensor) -> None:
        if self._observers.setdefault(self._key(layer), layer) is layer:
            self[layer].observe(x)
            patches = _patches(layer, x) if self._with_covariance else None
            if patches is not None and patches.shape[1] <= _WIDEST_COVARIANCE:
                self[layer].observe_patches(patches)
