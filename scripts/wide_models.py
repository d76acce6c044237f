"""Kinds of model that `transformers` lacks, at the sizes that people ship. None is trained."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


def _unit(inputs: int, outputs: int, taps: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _SplitAndJoin(nn.Module):
    def __init__(self, inputs: int, outputs: int, count: int = 1, adds: bool = True) -> None:
        super().__init__()
        half, self.adds = outputs // 2, adds
        self.split, self.join = _unit(inputs, outputs), _unit((2 + count) * half, outputs)
        pairs = (nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(count))
        self.pairs = nn.ModuleList(pairs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.split(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]) if self.adds else pair(parts[-1]))
        return self.join(torch.cat(parts, 1))


class Detector(nn.Module):
    """Three scales, with each side of a box decoded from a distribution over 16 distances."""

    BINS, CLASSES, STRIDES = 16, 80, (8, 16, 32)

    def __init__(self, size: int) -> None:
        super().__init__()

        def stage(inputs: int, count: int) -> nn.Module:
            wider = 2 * inputs
            return nn.Sequential(_unit(inputs, wider, 3, 2), _SplitAndJoin(wider, wider, count))

        def head(inputs: int, outputs: int) -> nn.Module:
            units = _unit(inputs, outputs, 3), _unit(outputs, outputs, 3)
            return nn.Sequential(*units, nn.Conv2d(outputs, outputs, 1))

        first = nn.Sequential(_unit(3, 16, 3, 2), stage(16, 1), stage(32, 2))
        self.stages = nn.ModuleList([first, stage(64, 2), stage(128, 1)])
        self.narrow, self.widen = _unit(256, 128), _unit(512, 256)
        necks = (384, 128), (192, 64), (192, 128), (384, 256)
        self.necks = nn.ModuleList(_SplitAndJoin(*sizes, adds=False) for sizes in necks)
        self.downs = nn.ModuleList(_unit(n, n, 3, 2) for n in (64, 128))
        self.boxes = nn.ModuleList(head(n, 4 * self.BINS) for n in (64, 128, 256))
        self.scores = nn.ModuleList(head(n, self.CLASSES) for n in (64, 128, 256))
        cells = [torch.cartesian_prod(*[torch.arange(size // s) + 0.5] * 2) for s in self.STRIDES]
        steps = [torch.full((len(each),), s) for each, s in zip(cells, self.STRIDES, strict=True)]
        self.register_buffer("centres", torch.cat(cells).flip(1).T.contiguous())
        self.register_buffer("steps", torch.cat(steps).float())
        self.distance = nn.Conv2d(self.BINS, 1, 1, bias=False)

    def _features(self, x: torch.Tensor) -> list[torch.Tensor]:
        fine, middle, coarse = [x := stage(x) for stage in self.stages]
        pooled = [self.narrow(coarse)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.widen(torch.cat(pooled, 1))
        middle = self.necks[0](torch.cat([F.interpolate(coarse, scale_factor=2.0), middle], 1))
        fine = self.necks[1](torch.cat([F.interpolate(middle, scale_factor=2.0), fine], 1))
        middle = self.necks[2](torch.cat([self.downs[0](fine), middle], 1))
        return [fine, middle, self.necks[3](torch.cat([self.downs[1](middle), coarse], 1))]

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        heads = zip(self._features(image), self.boxes, self.scores, strict=True)
        found = [torch.cat([box(x), score(x)], 1).flatten(2) for x, box, score in heads]
        boxes, scores = torch.cat(found, 2).split([4 * self.BINS, self.CLASSES], 1)
        shares = boxes.view(len(image), 4, self.BINS, -1).transpose(1, 2).softmax(1)
        near, far = self.distance(shares).view(len(image), 4, -1).chunk(2, 1)
        low, high = self.centres - near, self.centres + far
        boxes = torch.cat([(low + high) / 2, high - low], 1) * self.steps
        return torch.cat([boxes, scores.sigmoid()], 1)


def upscaler() -> nn.Module:
    """Twice the size, through layers of 16 channels."""
    middle = [part for _ in range(5) for part in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())]
    ends = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 12, 3, padding=1)
    return nn.Sequential(ends[0], nn.ReLU(), *middle, ends[1], nn.PixelShuffle(2))


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class UNet(nn.Module):
    """A denoiser of latents, with group norms and one attention at the bottom."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256)) -> None:
        super().__init__()

        def conv(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
            return [nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, stride, 1)]

        def block(width: int) -> nn.Module:
            return _Residual(*conv(width, width), *conv(width, width))

        steps = list(itertools.pairwise(widths))
        self.first = nn.Sequential(nn.Conv2d(4, widths[0], 3, padding=1), block(widths[0]))
        self.downs = nn.ModuleList(nn.Sequential(*conv(a, b, 2), block(b)) for a, b in steps)
        self.attention = nn.MultiheadAttention(widths[-1], 4, batch_first=True)
        self.ups = nn.ModuleList(nn.Sequential(*conv(a + b, a), block(a)) for a, b in steps[::-1])
        self.last = nn.Sequential(*conv(widths[0], 4))

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        skips = [self.first(latents)]
        for down in self.downs:
            skips.append(down(skips[-1]))
        x = skips.pop()
        tokens = x.flatten(2).mT
        x = x + self.attention(tokens, tokens, tokens, need_weights=False)[0].mT.reshape(x.shape)
        for up in self.ups:
            x = up(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return self.last(x)


def stylizer() -> nn.Module:
    """Style transfer, with reflected edges and instance norms."""

    def conv(inputs: int, outputs: int, taps: int = 3, stride: int = 1) -> list[nn.Module]:
        layer = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, padding_mode="reflect")
        return [layer, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()]

    blocks = [_Residual(*conv(128, 128), *conv(128, 128)[:2]) for _ in range(3)]
    down = *conv(3, 32, 9), *conv(32, 64, stride=2), *conv(64, 128, stride=2)
    up = nn.Upsample(scale_factor=2), *conv(128, 64), nn.Upsample(scale_factor=2), *conv(64, 32)
    return nn.Sequential(*down, *blocks, *up, conv(32, 3, 9)[0])


def speech_convolutions() -> nn.Module:
    """A recognizer of long depthwise convolutions along time."""

    def separable(inputs: int, taps: int, stride: int = 1) -> list[nn.Module]:
        along = nn.Conv1d(inputs, inputs, taps, stride, taps // 2, groups=inputs, bias=False)
        return [along, nn.Conv1d(inputs, 256, 1, bias=False), nn.BatchNorm1d(256), nn.ReLU()]

    blocks = [_Residual(*separable(256, n), *separable(256, n)) for n in (11, 13, 17, 21, 25)]
    return nn.Sequential(*separable(64, 33, 2), *blocks, nn.Conv1d(256, 29, 1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(80, 256, 2, batch_first=True), nn.Linear(256, 32)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(frames)[0])
