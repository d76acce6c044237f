"""Norms and reductions."""

from torch import Tensor, nn

from hexport.test_models.zoo import batch_norm, specimen


@specimen((1, 4, 5, 6), arguments=(4,))
class BatchNorm(nn.Sequential):
    def __init__(self, n_features: int) -> None:
        super().__init__(batch_norm(n_features))


@specimen((1, 32, 6, 6))
class GroupNorm(nn.Module):
    def __init__(self, bias: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(32, 256, 3, padding=1, bias=bias)
        self.norm = nn.GroupNorm(32, 256)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        features = self.conv(x)
        return features, self.norm(features)


@specimen((1, 20, 768))
class LayerNorm(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(768, eps=1e-6), nn.Linear(768, 196))


@specimen((1, 4, 5, 6))
class MeanWKeppDim(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((-1, -2), keepdim=True)


@specimen((1, 4, 5, 6))
class MeanWOKeppDim(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((-1, -2))


@specimen((1, 3, 5, 4))
class RmsNorm(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.RMSNorm(4, eps=1e-5))


@specimen((1, 4, 5, 6))
class SumIntList(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum((2, 3), keepdim=True)
