"""The kinds of fault that users have reported against other QNN back ends."""

import pytest
import torch
import torch.nn.functional as F
from support import Function, check
from torch import nn

import hexport

r = torch.randn


def windows(projection, x):
    tiles = x.roll((-1, -1), (1, 2)).unflatten(2, (3, 2)).unflatten(1, (2, 2)).transpose(2, 3)
    merged = projection(tiles.flatten(3, 4)).unflatten(3, (2, 2)).transpose(2, 3).reshape(x.shape)
    return merged.roll((1, 1), (1, 2))[:, :3, :5]


class ClassToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 16, 2, 2), nn.Parameter(r(1, 1, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        return self.layer(torch.cat([self.token, self.patches(x).flatten(2).mT], 1))[:, 0]


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = nn.Buffer(r(1, 6, 2, 4))

    def forward(self, query, key, positions):
        self.keys[:, positions] = key
        return query @ self.keys.permute(0, 2, 3, 1)


def causal(q, k, v):
    return (q @ k.mT / 2 + torch.full((8, 8), -torch.inf).triu(1)).softmax(-1) @ v


def heads(trunk, x):
    cells = trunk(x).flatten(2).mT
    return cells[..., :2] * 2, cells.softmax(-1), cells[..., 2:].relu()


def attend(norm, projection, x):
    q, k, v = projection(norm(x)).chunk(3, -1)
    return torch.bmm((torch.bmm(q, k.mT) / 4).softmax(-1), v)


CASES = {
    "rank 6 windows": lambda: (Function(windows, nn.Linear(5, 5)), (r(1, 4, 6, 5),)),
    "class token": lambda: (ClassToken().eval(), (r(1, 3, 8, 10),)),
    "norm without affine": lambda: (
        nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12, elementwise_affine=False)),
        (r(2, 5, 6),),
    ),
    "inverted mask": lambda: (
        lambda x: x.masked_fill(~torch.ones_like(x, dtype=torch.bool).tril(), 0.0).cumsum(-2),
        (r(2, 6, 6),),
    ),
    "integer division": lambda: (
        torch.floor_divide,
        (torch.tensor([7, -7, 9, -9, 0, 70001]).int(), torch.tensor([2, 2, -3, -4, 5, 7]).int()),
    ),
    "log softmax over channels": lambda: (
        nn.Sequential(nn.Conv1d(1, 6, 10, 4, 3), nn.ReLU(), nn.LogSoftmax(1)),
        (r(2, 1, 64),),
    ),
    "cache, one position": lambda: (Cache(), (r(1, 2, 1, 4), r(1, 1, 2, 4), torch.tensor([3]))),
    "cache, two positions": lambda: (Cache(), (r(1, 2, 1, 4), r(1, 2, 2, 4), torch.tensor([4, 1]))),
    "rank 5 projection": lambda: (nn.Linear(8, 6), (r(2, 3, 2, 5, 8),)),
    "dilated transposed convolution": lambda: (
        nn.ConvTranspose2d(3, 4, 3, dilation=2),
        (r(1, 3, 6, 9),),
    ),
    "negative max pool": lambda: (nn.MaxPool2d(3, 2, 1), (-1 - torch.rand(1, 4, 7, 9),)),
    "infinite mask": lambda: (causal, tuple(r(1, 2, 8, 4) for _ in "qkv")),
    "disjoint concatenation": lambda: (
        lambda a, b: torch.cat([a, b], 1),
        (torch.rand(1, 2, 4, 5) * -6, torch.rand(1, 3, 4, 5) * 12),
    ),
    "order of outputs": lambda: (Function(heads, nn.Conv2d(3, 8, 3)), (r(1, 3, 5, 6),)),
    "fused projections": lambda: (
        Function(attend, nn.LayerNorm(16), nn.Linear(16, 48)),
        (r(2, 6, 16),),
    ),
    "grouped attention": lambda: (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        (r(2, 4, 17, 8), r(2, 2, 17, 8), r(2, 2, 17, 8)),
    ),
}


@pytest.mark.parametrize("route", ["lower", "transform_and_lower"])
@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
@pytest.mark.parametrize("name", CASES)
def test_reported_kind(name, precision, route):
    check(*CASES[name](), precision, route, on_cpu=("copy_",) * ("cache" in name))


@pytest.mark.parametrize("soc", ["SA8295", "QCM6490"])
def test_16_bit_norm_and_products_on_v68(soc):
    check(*CASES["fused projections"](), "16a8w", soc=soc)


def test_a_model_with_a_generator_of_its_own_is_refused_by_name():
    model = Function(lambda x: x + torch.randn(4, generator=torch.Generator().manual_seed(0)))
    with pytest.raises(hexport.LoweringError, match=r"Generator.*as an input or a buffer"):
        hexport.lower(model, torch.ones(4))
