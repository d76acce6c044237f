"""What calibration learns of each layer's input, to round its weights by."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.nn.functional as F

from hexport.backend.ir import Node, ops

_WIDEST_COVARIANCE, _BAND = 8192, 256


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
        for start in range(0, patches.shape[1], _BAND):  # It is symmetric, so half is enough.
            band = slice(start, start + _BAND)
            self.products[band, start:].addmm_(patches[:, band].T, patches[:, start:])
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
        products = self.products.triu() + self.products.triu(1).T
        return products.div_(self.patches).addr_(self.patch_mean, self.patch_mean, alpha=-1)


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
            if self._with_covariance:
                self.observe_covariance(layer, x)

    def observe_covariance(self, layer: Node, x: torch.Tensor) -> None:
        patches = _patches(layer, x)
        if patches is not None and patches.shape[1] <= _WIDEST_COVARIANCE:
            self[layer].observe_patches(patches)

    def lacking_covariance(self, layers: Iterable[Node]) -> set[Node]:
        """Of layers that share their moments, only one."""
        return {*{self._key(n): n for n in layers if not self[n].patches}.values()}
