"""Graphs that Qualcomm's emulator computes wrongly, unless hexport writes them another way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Fault(NamedTuple):
    function: Callable[..., Tensor]
    shapes: Sequence[tuple[int, ...]]
    precision: str
    """One in which it shows."""
    passes: Sequence[str] = ()
    """Those that work round it, if it is safe to compile without them."""

    def build(self) -> nn.Module:
        return _Module(self.function).eval()


class _Module(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def _noise(*shape: int) -> Tensor:
    """Weights that are the same on every run."""
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return drawn / max(drawn[0].numel(), 4) ** 0.5


def _conv(*shape: int, **window: Any) -> Callable[[Tensor], Tensor]:
    weight, bias = _noise(*shape), _noise(shape[0])
    return lambda x: (F.conv1d if len(shape) == 3 else F.conv2d)(x, weight, bias, **window)


def _linear(width: int) -> Callable[[Tensor], Tensor]:
    weight, bias = _noise(width, width), _noise(width)
    return lambda x: F.linear(x, weight, bias)


_POINTWISE, _DENSE = _conv(96, 96, 1, 1), _linear(32)
_COLUMN, _ROW = _conv(12, 10, 3, 3, padding=1), _conv(4, 10, 3, padding=1)
_FAINT, _LARGE_BIAS = _noise(32, 32) * torch.logspace(-7, 0, 32)[:, None], _noise(32) * 20
_LOGITS, _TWO_BEST = _noise(40_000, 8) / 9, 9.0 * (torch.arange(40_000) % 33_000 == 1500)

FAULTS = {
    "a padded average": Fault(
        lambda x: F.avg_pool2d(_POINTWISE(x), 2, 2, 1), [(1, 96, 14, 28)], "fp16"
    ),
    "a padded maximum": Fault(
        lambda x: F.max_pool2d(_POINTWISE(x), 4, 3, 2), [(1, 96, 14, 28)], "fp16", ["plain_windows"]
    ),
    "a window past its input": Fault(
        lambda x: F.avg_pool2d(x, 900, ceil_mode=True), [(1, 64, 5, 5)], "fp16"
    ),
    "a window that skips the rest": Fault(
        lambda x: F.max_pool2d(x, (1, 5), (2, 3)), [(1, 40, 2, 6)], "fp16", ["plain_windows"]
    ),
    "a padded column": Fault(
        lambda x: _COLUMN(x).flatten(2), [(1, 10, 12, 1)], "fp16", ["fence_padded_line"]
    ),
    "a padded row": Fault(
        lambda x: _ROW(x).view(8, 6).softmax(-1), [(1, 10, 12)], "fp16", ["fence_padded_line"]
    ),
    "a padded depth": Fault(
        lambda x: F.pad(_DENSE(x), (3, 5)).relu(), [(4, 6, 32)], "fp16", ["pad_depth"]
    ),
    "two pads": Fault(
        lambda x: F.pad(F.pad(x, (0, 0, 1, 0, 1, 0)), (0, 0, 0, 2, 2, 1)),
        [(1, 12, 20, 40)], "fp16", ["merge_pads"],
    ),
    "a wide clamp": Fault(lambda x: _DENSE(x).clamp(-1e3, 1e3), [(8, 32)], "fp16", ["clamp_apart"]),
    "a tanh after a layer": Fault(
        lambda x: _DENSE(x / 9).tanh(), [(8, 32)], "fp16", ["unfuse_tanh"]
    ),
    "small probabilities": Fault(
        lambda x: (x - 8).sigmoid(), [(8, 32)], "fp16", ["precise_sigmoid"]
    ),
    "wide angles": Fault(lambda x: (x * 4).sin(), [(8, 32)], "fp16", ["within_domain"]),
    "a wide table": Fault(
        lambda x: F.gelu(x * 90) / 90, [(64, 32)], "16a8w", ["wide_tables_in_float"]
    ),
    "a join past 1 MiB": Fault(
        lambda s, m: s + torch.cat([m, -m, m * 2], 1),
        [(1, 600, 1024), (1, 200, 1024)], "fp16", ["fold_long_joins"],
    ),
    "a join of one row": Fault(
        lambda past, new: torch.cat([past, (new * 1.3 + 1).view(1, 2, 1, 16)], 2).sum(1),
        [(1, 2, 31, 16), (1, 32)], "16a8w",
    ),
    "a clamp before a join": Fault(
        lambda x, y: torch.cat([F.hardtanh(x + y), y * 4], 1) @ torch.ones(16, 16).tril(),
        [(32, 8), (32, 8)], "16a8w",
    ),
    "rows of 16": Fault(
        lambda x: x[torch.arange(500) * 7 % 300] * 2, [(300, 16)], "fp16", ["gather_by_height"]
    ),
    "a shallow RMS norm": Fault(
        lambda x: F.rms_norm(x, [24]), [(1, 11, 20, 24)], "fp16", ["norm_as_rows"]
    ),
    "a narrow SiLU": Fault(
        lambda x: F.conv2d(F.silu(x).permute(0, 3, 1, 2), torch.eye(24)[..., None, None]),
        [(1, 128, 8, 24)], "16a8w", ["unfuse_swish"],
    ),
    "a SiLU of 10 rows": Fault(
        lambda x: F.silu(_POINTWISE(x)), [(1, 96, 10, 10)], "16a8w", ["unfuse_swish"]
    ),
    "a long window": Fault(  # Without its pass, the compiler can hang.
        lambda x: (x * torch.hann_window(480_000)).relu() + torch.linspace(0, 1, 480_000),
        [(480_000,)], "fp16",
    ),
    "a long ranking": Fault(
        lambda x: F.linear(x, _LOGITS, _TWO_BEST).clamp(max=6).argmax(-1), [(2, 8)], "fp16"
    ),
    "a sum along a softmax": Fault(
        lambda x: (x.softmax(-1) * torch.linspace(-1, 1, 300)).sum(-1), [(4, 300)], "16a8w"
    ),
    "a long sum that cancels": Fault(lambda x: (x - x.flip(-1)).sum(-1) + 9, [(2, 4096)], "16a8w"),
    "a mean of a slice": Fault(
        lambda x: (y := (x.relu() - 0.3)[110:]) - y.mean() * 9, [(360,)], "16a8w"
    ),
    "a softmax of nearly equal scores": Fault(
        lambda x: (x / 99).softmax(-1) @ torch.eye(3), [(32, 3)], "16a8w"
    ),
    "a softmax of many scores": Fault(lambda x: (x / 4).softmax(-1) @ x.T, [(8, 900)], "8a8w"),
    "a large bias": Fault(lambda x: F.linear(x, _FAINT, _LARGE_BIAS), [(8, 32)], "16a4w"),
    "a reshape of what was fp16": Fault(
        lambda x: _DENSE(x.log_softmax(-1).view(24, 32)), [(3, 256)], "16a8w"
    ),
}  # fmt: skip
