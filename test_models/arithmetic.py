"""Element-wise arithmetic."""

import torch
from torch import Tensor, nn

from hexport.test_models.zoo import apart, positive, specimen


@specimen((1, 4, 5, 6), (4, 1, 6))
class Add(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


@specimen((1, 4, 5, 6))
class AddConstantFloat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 10.0 + x


@specimen((1, 4, 5, 6))
class AddConstantLong(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 10 + x


@specimen((3, 5), arguments=(5,))
class Arange(nn.Module):
    def __init__(self, end: int) -> None:
        super().__init__()
        self.end = end

    def forward(self, y: Tensor) -> Tensor:
        return y + torch.arange(self.end, dtype=torch.float32)


@specimen(apart(3, 4))
class Cast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.to(torch.int32)


@specimen(apart(3, 4))
class Ceil(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.ceil()


@specimen((1, 4, 5, 6))
class Clamp(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(max=0)


@specimen((1, 4, 5, 6), positive(1, 4, 5, 6))
class Div(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x.divide(y)


@specimen((1, 4, 5, 6))
class DivConstantFloat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / 10.0


@specimen((1, 4, 5, 6))
class DivConstantLong(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / 10


@specimen((1, 4, 5, 6), (4, 1, 6))
class Mul(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y


@specimen((1, 4, 5, 6))
class MulConstantFloat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 10.0 * x


@specimen((1, 4, 5, 6))
class MulConstantLong(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 10 * x


@specimen((1, 4, 5, 6))
class MulScalar(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.aten.mul.Scalar(x, 3.14)


@specimen((1, 4, 5, 6))
class PowTensorScalar(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x**2


@specimen(positive(3, 8))
class Rsqrt(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.rsqrt()


@specimen(positive(3, 8))
class Sqrt(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sqrt()


@specimen((1, 4, 5, 6))
class SqrtConstant(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / torch.tensor([64.0]).sqrt()


@specimen((1, 4, 5, 6), (4, 1, 6))
class Sub(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x - y


@specimen((1, 4, 5, 6))
class SubConstantFloat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 10.0 - x


@specimen((1, 4, 5, 6))
class SubConstantLong(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 10 - x
