"""Convolutions, pooling and resizing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hexport.test_models.zoo import batch_norm, specimen, wide


@specimen((1, 4, 5, 6))
class AvgPoolModule(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.AvgPool2d(2, stride=1, padding=1, count_include_pad=False))


@specimen((1, 1, 12))
class Conv1dSequential(nn.Sequential):
    def __init__(self, bias: bool = True) -> None:
        super().__init__(
            nn.Conv1d(1, 3, 3, padding=1, bias=bias), nn.Conv1d(3, 2, 3, padding=1, bias=bias)
        )


@specimen((1, 2, 12))
class Conv1dReluLogSoftmax(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Conv1d(2, 2, 1, padding=1), nn.ReLU(), nn.LogSoftmax(1))


@specimen((2, 3, 16, 16))
class Conv2dAvgPool2d(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(3, 16, 7, stride=2, padding=3), nn.AvgPool2d(3, stride=2, padding=1)
        )


@specimen(wide(1, 1, 8, 8))
class Conv2dBnHardtanhMean(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, stride=2, padding=1)
        self.norm = batch_norm(1)

    def forward(self, x: Tensor) -> Tensor:
        return F.hardtanh(self.norm(self.conv(x)), 0, 6).mean(1, keepdim=True)


@specimen((1, 3, 6, 7), (1, 3, 6, 7))
class Conv2dCat(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([self.left(x), self.right(y)], 1)


@specimen((1, 16, 10, 12))
class Conv2dDownUpSample(nn.Sequential):
    def __init__(self, bias: bool = True) -> None:
        super().__init__(
            nn.Conv2d(16, 16, 3, stride=2, padding=1, bias=bias),
            nn.ConvTranspose2d(16, 16, 3, stride=2, padding=1, bias=bias),
        )


@specimen((1, 2, 6, 7))
class Conv2dMaxPool2d(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Conv2d(2, 2, 1, padding=1), nn.MaxPool2d(1, stride=1))


@specimen((1, 1, 8, 10))
class Conv2dSequential(nn.Sequential):
    def __init__(self, bias: bool = True) -> None:
        super().__init__(
            nn.Conv2d(1, 3, 3, padding=1, bias=bias), nn.Conv2d(3, 2, 3, padding=1, bias=bias)
        )


@specimen((1, 1, 8, 10))
class Conv2dSingle(nn.Sequential):
    def __init__(self, bias: bool = True) -> None:
        super().__init__(nn.Conv2d(1, 3, 3, padding=1, bias=bias))


@specimen((2, 1, 4, 5))
class Conv2dSumReduceDim(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 3, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x).sum((2, 3))


@specimen((1, 3, 8, 8))
class Conv2dTopK(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x).topk(5, dim=1).values


@specimen((1, 1, 5, 6))
class ConvTranspose2dSingle(nn.Sequential):
    def __init__(self, bias: bool = True) -> None:
        super().__init__(nn.ConvTranspose2d(1, 3, 3, stride=2, padding=1, bias=bias))


@specimen((1, 4, 5, 6))
class MaxPool2d(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.MaxPool2d(3, stride=1, padding=1, ceil_mode=True))


@specimen((1, 4, 5, 6))
class ResizeBilinear2D(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, [2 * size for size in x.shape[2:]], mode="bilinear")


@specimen((1, 4, 5, 6))
class ResizeNearest2D(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, [2 * size for size in x.shape[2:]], mode="nearest")
