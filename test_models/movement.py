"""Operators that rearrange, join and pick elements."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hexport.test_models.zoo import apart, indices, specimen


@specimen((1, 4, 5, 6), (1, 4, 5, 6))
class Cat2(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x, y], 2)


@specimen((1, 4, 5, 6), (1, 4, 5, 6))
class Cat3(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.concat([y, y, x], 2)


@specimen((1, 4, 5, 6), (1, 4, 5, 6))
class Cat4(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([y, y, x, x], 2)


@specimen((1, 4, 5, 6))
class Chunk(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.chunk(2, -1)


@specimen((1, 4, 5, 6))
class ChunkAdd(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.add(*x.chunk(2, -1))


@specimen(indices(10, 2, 6))
class Embedding(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Embedding(10, 3))


@specimen((3, 1))
class ExpandCopy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.expand(3, 4)


@specimen((8, 4, 3))
class Index(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rows = torch.arange(6, dtype=torch.int32).view(3, 2)

    def forward(self, x: Tensor) -> Tensor:
        return x[self.rows] + x[self.rows + 1]


@specimen(indices(1024, 1), (1, 1, 12, 64))
class IndexPut(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.k_cache = nn.Buffer(torch.zeros(1, 1024, 12, 64))

    def forward(self, position: Tensor, key: Tensor) -> Tensor:
        self.k_cache[:, position] = key
        return self.k_cache.clone()


@specimen((1, 8, 12))
class Pad(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, 1:], [0, 0, 0, 1])


@specimen((2, 8, 3, 4), arguments=(2,))
class PixelShuffle(nn.Sequential):
    def __init__(self, scale: int) -> None:
        super().__init__(nn.PixelShuffle(scale))


@specimen((2, 2, 4, 6), arguments=(2,))
class PixelUnshuffle(nn.Sequential):
    def __init__(self, scale: int) -> None:
        super().__init__(nn.PixelUnshuffle(scale))


@specimen((2, 2, 4, 6), arguments=(2,))
class PixelUnshuffleMathEquivalent(nn.Module):
    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        blocks = x.unflatten(3, (-1, self.scale)).unflatten(2, (-1, self.scale))
        return blocks.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)


@specimen((3, 4))
class Reshape(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(1, 12)


@specimen((1, 3, 4, 5))
class SelectCopy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)[0, 1, 1:2]


@specimen((1, 512), (1, 9))
class SliceCopy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = torch.randn(1, 512)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        kept = slice(y.shape[1])
        return x[:, kept] + self.table[:, kept]


@specimen((1, 512), (1, 9))
class SliceCopyWithStep(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = torch.randn(1, 512)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        kept = slice(0, y.shape[1], 2)
        return x[:, kept] + self.table[:, kept]


@specimen((1, 3, 1, 4))
class Squeeze(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.squeeze()


@specimen((1, 4, 5, 6), (1, 4, 5, 6))
class Stack(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.stack([x, y])


@specimen(apart(3, 10))
class TopKandIndex(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = torch.rand(10, 3)

    def forward(self, x: Tensor) -> Tensor:
        values, positions = x.topk(3)
        return values + self.table[positions]


@specimen((3, 4, 5))
class Unbind(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.unbind()


@specimen((3, 4))
class Unsqueeze(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0)


@specimen((1, 8, 512), (1, 2, 8, 256))
class View(nn.Module):
    def forward(self, x: Tensor, unused: Tensor) -> Tensor:
        return x.view(*x.shape[:-1], 2, 256)
