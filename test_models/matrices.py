"""Matrix products and attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hexport.test_models.zoo import specimen


@specimen((2, 4, 8), (2, 8, 5))
class Bmm(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x @ y


@specimen((2, 5), (3, 5, 4), (2, 4))
class EinsumBilinear(nn.Module):
    def forward(self, left: Tensor, table: Tensor, right: Tensor) -> Tensor:
        return torch.einsum("bn,anm,bm->ba", left, table, right)


@specimen((5,), (4,))
class EinsumOuterProduct(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.einsum("i,j->ij", x, y)


@specimen((5,), (4,))
class EinsumOuterProductRelu(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.einsum("i,j->ij", x, y).relu()


@specimen((3, 4))
class Linear(nn.Sequential):
    def __init__(self, use_bias: bool = True) -> None:
        super().__init__(nn.Linear(4, 5, use_bias))


@specimen((1, 20, 96))
class MultiheadAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(96, 12, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.attention(x, x, x, need_weights=False)[0]


@specimen((1, 4, 20, 16), (1, 4, 20, 16), (1, 4, 20, 16), lambda: torch.randn(1, 1, 20, 20))
class ScaledDotProductAttention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, mask)


@specimen((1, 8, 512), (1, 2, 8, 256))
class ViewPermuteMatMul(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x.unflatten(-1, (2, 256)).permute(0, 2, 1, 3) @ y.mT
