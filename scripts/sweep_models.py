"""What the sweep lowers: each operator at real sizes behind each kind of node, and networks."""

import math
from collections.abc import Callable
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

Step = Callable[[Tensor], Any]
Case = tuple[nn.Module, tuple[Tensor, ...]]

_DEPTHS = (3, 8, 16, 24, 32, 48, 64, 64, 96, 128, 128, 256, 384, 512)
_MOST_MULTIPLICATIONS = 6e8


class Chain(nn.Module):
    def __init__(self, *steps: Step) -> None:
        super().__init__()
        self.steps = steps
        self.layers = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))

    def forward(self, x: Tensor) -> Any:
        for step in self.steps:
            x = step(x)
        return x


def _tiles(x: Tensor) -> Tensor:
    return x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))


def _affordable(r: Random, x: Tensor, taps: int) -> int:
    """A count of output channels that the emulator can compute in a second or two."""
    most = min(_MOST_MULTIPLICATIONS / (x.numel() * taps), 4 * x.shape[1])
    return r.choice([n for n in _DEPTHS if n <= most] or [3])


def convolution(r: Random, x: Tensor) -> Step:
    taps, stride = r.choice([1, 1, 1, 3, 3, 3, 2, 4, 5, 7]), r.choice([1, 1, 2])
    gap, groups = r.choice([1] * 7 + [2]), r.choice([1] * 7 + [math.gcd(x.shape[1], 4)])
    padding = r.choice([taps // 2 * gap] * 3 + [0])
    channels = _affordable(r, x, taps**2) * groups
    return nn.Conv2d(x.shape[1], channels, taps, stride, padding, gap, groups)


def depthwise(r: Random, x: Tensor) -> Step:
    taps, channels = r.choice([3, 3, 3, 5, 7]), x.shape[1]
    padding = r.choice([taps // 2] * 3 + [0])
    return nn.Conv2d(channels, channels, taps, r.choice([1, 2]), padding, groups=channels)


def along_time(r: Random, x: Tensor) -> Step:
    taps, gap = r.choice([2, 3, 3, 5, 7, 11]), r.choice([1, 1, 3])
    sizes = x.shape[1], _affordable(r, x, taps), taps
    layer = r.choice([
        nn.Conv1d(*sizes, r.choice([1, 2]), r.choice([0, taps // 2])),
        nn.Conv1d(*sizes, 1, taps // 2 * gap, gap),
        nn.ConvTranspose1d(*sizes, 2, (taps - 1) // 2),
    ])  # fmt: skip
    return Chain(nn.Flatten(2), layer)


def transposed(r: Random, x: Tensor) -> Step:
    taps, stride, padding, extra = r.choice(
        [(2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1), (3, 1, 1, 0)]
    )
    channels = min(_affordable(r, x, 4 * taps**2), x.shape[1] // 2 + 1)
    return nn.ConvTranspose2d(x.shape[1], channels, taps, stride, padding, extra)


def volume(r: Random, x: Tensor) -> Step:
    taps, stride = r.choice([1, 2, 3]), r.choice([1, 2])
    kind = r.choice([nn.Conv3d, nn.Conv3d, nn.ConvTranspose3d])
    layer = kind(x.shape[1], min(_affordable(r, x, 8 * taps**3), 16), taps, stride, taps // 2)
    last = r.choice([nn.ReLU(), nn.ConstantPad3d([r.randint(0, 2) for _ in range(6)], 0.0)])
    return Chain(lambda x: x.unflatten(2, (2, -1)), layer, last)


def pool(r: Random, x: Tensor) -> Step:
    taps = r.choice([2, 2, 3, 3, 3, 4, 5, 7])
    window = taps, r.choice([1, 2, 2, taps]), r.choice([0, taps // 2, min(1, taps // 2)])
    ceil = r.random() < 0.2
    return r.choice([
        nn.MaxPool2d(*window, ceil_mode=ceil),
        nn.AvgPool2d(*window, ceil, r.random() < 0.6),
        Chain(nn.Flatten(2), r.choice([nn.MaxPool1d, nn.AvgPool1d])(*window)),
    ])  # fmt: skip


def resize(r: Random, x: Tensor) -> Step:
    mode, factor = r.choice(["nearest", "bilinear"]), r.choice([0.5, 1.5, 2, 2, 2])
    corners = r.random() < 0.5 if mode == "bilinear" else None
    return r.choice([
        *[nn.Upsample(None, factor, mode, corners)] * 4,
        nn.PixelUnshuffle(2),
        nn.PixelShuffle(math.gcd(math.isqrt(math.gcd(x.shape[1], 4)), 2)),
    ])  # fmt: skip


def sample(r: Random, x: Tensor) -> Step:
    grid = torch.rand(len(x), *x.shape[2:], 2) * 2.2 - 1.1
    settings = r.choice(["bilinear", "nearest"]), r.choice(["zeros", "border", "reflection"])
    corners = r.random() < 0.5
    return lambda x: F.grid_sample(x, grid, *settings, corners)


def linear(r: Random, x: Tensor) -> Step:
    layer = nn.Linear(x.shape[1], _affordable(r, x, 1))
    rows = r.choice([lambda x: x.movedim(1, -1), lambda x: x.movedim(1, -1).flatten(0, 2)])
    return Chain(rows, layer)


def product(r: Random, x: Tensor) -> Step:
    keys, flips = min(_affordable(r, x, 1), x[0, 0].numel()), r.randrange(3)

    def step(x: Tensor) -> Tensor:
        rows = x.flatten(2).mT
        if flips == 2:
            return rows[..., :keys].mT @ rows
        return rows @ (rows[:, :keys].mT if flips else x.flatten(2)[..., :keys] * 2)

    return step


def norm(r: Random, x: Tensor) -> Step:
    channels = x.shape[1]
    over_last = r.choice([nn.LayerNorm(channels), nn.RMSNorm(channels, 1e-6)])
    return r.choice([
        *[Chain(lambda x: x.movedim(1, -1), over_last)] * 2,
        nn.GroupNorm(math.gcd(channels, r.choice([1, 8, 32, channels])), channels),
    ])  # fmt: skip


def unary(r: Random, x: Tensor) -> Step:
    return r.choice([
        torch.abs, torch.atan, torch.ceil, torch.cos, torch.exp, torch.floor, torch.round,
        torch.sign, torch.sin, torch.relu, torch.sigmoid, torch.tanh,
        F.relu6, F.elu, F.gelu, F.hardswish, F.silu, F.leaky_relu, nn.PReLU(x.shape[1]),
        lambda x: (x.abs() + 0.1).log(), lambda x: x.abs().sqrt(), lambda x: (x * x + 1).rsqrt(),
        lambda x: x.abs() ** 1.3,
    ])  # fmt: skip


def _partner(r: Random, x: Tensor) -> Step:
    """A second operand: whole or repeated, computed or constant."""
    kept = tuple(slice(r.choice([None, 1])) for _ in x.shape)
    constant = torch.rand(x[kept].shape) + 0.5
    return r.choice([
        lambda x: x * 0.5 + 1, lambda x: x.flip(3), lambda x: x[kept],
        lambda _: constant, lambda _: torch.tensor(0.7),
    ])  # fmt: skip


def binary(r: Random, x: Tensor) -> Step:
    other = _partner(r, x)
    op = r.choice([
        *[torch.add, torch.mul] * 3, torch.sub, torch.maximum, torch.minimum,
        lambda a, b: a / (b.abs() + 0.5), lambda a, b: torch.where(b > 0.8, a, b),
    ])  # fmt: skip
    return lambda x: op(x, other(x))


def comparison(r: Random, x: Tensor) -> Step:
    other, test = _partner(r, x), r.choice([torch.eq, torch.ne, torch.lt, torch.le, torch.ge])
    join = r.choice([torch.logical_and, torch.logical_or, torch.logical_xor])
    move = rearrangement(r, x)
    return lambda x: move(join(test(x, other(x)), ~(x > 1)))


def integers(r: Random, x: Tensor) -> Step:
    other, move = _partner(r, x), rearrangement(r, x)
    op = r.choice([
        torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.floor_divide,
        torch.eq, torch.lt, lambda a, b: a.cumsum(3), lambda a, b: a.float().abs(),
    ])  # fmt: skip
    return lambda x: move(op((x > 0).int() * 7 - 3, (other(x) > 0.6).int() + 2))


def reduction(r: Random, x: Tensor) -> Step:
    axes = r.choice([[1], [2], [3], [2, 3], [2, 3], [1, 2, 3]])
    op = r.choice([torch.sum, torch.mean, torch.mean, torch.amax, torch.amin])
    return lambda x: op(x, axes)


def along_an_axis(r: Random, x: Tensor) -> Step:
    op = r.choice([
        torch.softmax, torch.softmax, torch.softmax, torch.cumsum, torch.argmax, torch.argmin,
        lambda x, axis: x.topk(2, axis),
    ])  # fmt: skip
    axis = r.choice([1, 1, 2, 3])
    return lambda x: op(x, axis)


def rearrangement(r: Random, x: Tensor) -> Step:
    axis, order = r.randint(1, 3), r.sample(range(4), 4)
    size, amounts = x.shape[axis], [r.randint(0, 3) for _ in range(r.choice([2, 4, 4, 6]))]
    start, step, times = r.randrange(size), r.choice([1, 1, 2]), r.choice([2, 3, 4])
    return r.choice([
        lambda x: x.permute(order),
        lambda x: x.flatten(2).mT.flatten(1),
        lambda x: _tiles(x).permute(0, 2, 4, 3, 5, 1),
        lambda x: torch.ops.aten.slice(x, axis, start // 2, None, step),
        lambda x: torch.cat([x, x.narrow(axis, start, size - start)], axis),
        lambda x: torch.cat([x.narrow(axis, 0, size // times + 1)] * times, axis),
        lambda x: torch.stack([x[:, :1], x[:, 1:2]], axis),
        lambda x: x.narrow(axis, 0, 1).expand_as(x).contiguous(),
        lambda x: x.narrow(axis, 0, size // 2).repeat_interleave(2, axis),
        lambda x: x.roll(times, axis),
        lambda x: F.pad(x, amounts),
        lambda x: F.pad(x, amounts),
        lambda x: F.pad(x, [1] * 4, "reflect") if x.is_floating_point() else x,
    ])  # fmt: skip


def joined_then_used(r: Random, x: Tensor) -> Step:
    move, op = rearrangement(r, x), r.choice([torch.add, torch.mul])
    return lambda x: op(move(x), move(x.relu()).softmax(-1))


def indexing(r: Random, x: Tensor) -> Step:
    axis = r.randint(1, 3)
    flat, full = torch.randperm(x.shape[axis]), torch.rand(x.shape).argsort(axis)

    def unknown(index: Tensor, x: Tensor) -> Tensor:
        return index + (x.flatten()[0] > 99)

    return r.choice([
        lambda x: x.index_select(axis, flat),
        lambda x: x.index_select(axis, unknown(flat, x)),
        lambda x: x.gather(axis, unknown(full, x)),
        lambda x: x.scatter(axis, unknown(full, x), x * 2),
        lambda x: x.index_copy(axis, unknown(flat[:2], x), x.narrow(axis, 0, 2) * 2),
    ])  # fmt: skip


OPERATORS = [
    *[convolution, unary, binary, rearrangement, pool] * 3,
    *[depthwise, reduction, along_an_axis, joined_then_used] * 2,
    *(along_time, transposed, volume, resize, sample, linear, product, norm),
    *(comparison, integers, indexing),
]


def operator_case(r: Random, elements: int) -> Case:
    """One operator on about that many elements: alone, or after a convolution or another node."""
    batch, channels = r.choice([1] * 7 + [2]), r.choice([n for n in _DEPTHS if n * 36 < elements])
    side = math.sqrt(elements / (batch * channels))
    ratio = r.choice([1, 1, 1.5, 2])
    shape = [batch, channels, *(2 * max(round(n / 2), 2) for n in (side / ratio, side * ratio))]
    x = torch.randn(shape)
    build, feeder = r.choice(OPERATORS), r.choice(["none", "layer", "layer", "relu", "join"])
    if feeder == "none":
        return Chain(build(r, x)), (x,)
    after = {
        "layer": [],
        "relu": [r.choice([nn.SiLU(), nn.ReLU6(), lambda x: x + x.sigmoid()])],
        "join": [lambda x: torch.cat(x.chunk(2, 1)[::-1], 1)],
    }[feeder]
    return Chain(nn.Conv2d(4, channels, 1), *after, build(r, x)), (
        x[:, :1].repeat(1, 4, 1, 1).normal_(),
    )


class _Network(nn.Module):
    def __init__(self, model: Any, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def long_network_case(r: Random) -> Case:
    """One layer over a thousand tokens or more, as for speech and large images."""
    heads, tokens = r.choice([4, 6, 8]), r.choice([1000, 1200, 1500])
    if r.random() < 0.4:
        config = transformers.ViTConfig(
            hidden_size=heads * 64,
            num_hidden_layers=1,
            num_attention_heads=heads,
            intermediate_size=heads * 128,
            image_size=r.choice([512, 576]),
        )
        model = transformers.ViTModel(config)
        return _Network(model, "pixel_values"), (torch.randn(1, 3, *[config.image_size] * 2),)
    config = transformers.WhisperConfig(
        d_model=heads * 64,
        encoder_layers=1,
        encoder_attention_heads=heads,
        decoder_layers=0,
        max_source_positions=tokens,
    )
    model = transformers.WhisperModel(config).encoder
    return _Network(model, "input_features"), (torch.randn(1, 80, 2 * tokens),)


def network_case(r: Random) -> Case:
    """A shallow network of a usual kind and width, for the forms that whole models give."""
    heads, width = r.choice([(4, 64), (6, 64), (8, 32), (12, 32), (12, 64)])
    block = {
        "hidden_size": heads * width,
        "num_attention_heads": heads,
        "intermediate_size": heads * width * r.choice([2, 4]),
        "num_hidden_layers": 2,
    }
    size, batch = r.choice([128, 160, 224, 224, 256]), r.choice([1, 1, 1, 2])
    tokens = r.choice([1, 16, 37, 64, 128, 128, 200, 384])
    text = block | {"vocab_size": r.choice([1000, 8000]), "use_cache": False}
    stages = {"depths": [2, 1, 1, 1]}
    kinds = {
        "ResNetForImageClassification": stages | {"layer_type": r.choice(["basic", "bottleneck"])},
        "MobileNetV2ForImageClassification": {"tf_padding": r.random() < 0.5},
        "ConvNextForImageClassification": stages | {"layer_scale_init_value": 0.5},
        "ViTForImageClassification": block | {"image_size": size},
        "Dinov2Model": block | {"patch_size": r.choice([14, 16])},
        "BertModel": text,
        "GPT2LMHeadModel": text,
        "LlamaForCausalLM": text | {"num_key_value_heads": heads // 2},
    }
    name = r.choice(list(kinds))
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**kinds[name]))
    for module in model.modules():
        if isinstance(module, nn.Conv2d):  # Untrained, some fade to nothing within layers.
            nn.init.kaiming_normal_(module.weight)
    if model.main_input_name == "pixel_values":
        return _Network(model, "pixel_values"), (torch.randn(batch, 3, size, size),)
    ids = torch.randint(1000, (batch, tokens), dtype=r.choice([torch.int64, torch.int32]))
    mask = (torch.arange(tokens) <= tokens * 0.8).expand(batch, -1).long()
    if name == "BertModel" and r.random() < 0.5:
        mask = (mask[:, None, None] - 1) * 255.0
    return _Network(model, "input_ids", "attention_mask"), (ids, mask)
