"""Random calls at the edges of each operator's shape rule. Each gives a function and its inputs."""

import torch
import torch.nn.functional as F
from torch import nn

GENERATORS = {}


def generator(function):
    GENERATORS[function.__name__] = function
    return function


def shape(r, low=0, high=5, sizes=(1, 1, 2, 3, 4, 5, 8, 33)):
    while True:
        dims = [r.choice(sizes) for _ in range(r.randint(low, high))]
        if torch.Size(dims).numel() <= 4000:
            return dims


def real(*dims):
    return torch.randn(dims).half().float()


def any_type(r, *dims):
    return r.choice([real(*dims), real(*dims), torch.randint(-3000, 3000, dims), real(*dims) > 0])


def broadcast(r, dims):
    return [size if r.random() < 0.6 else 1 for size in dims][
        r.choice([0, 0, r.randint(0, len(dims))]) :
    ]


def axis(r, dims):
    return r.randrange(-len(dims), len(dims))


@generator
def real_broadcast(r):
    dims, op = shape(r, 0, 6), r.choice([torch.add, torch.sub, torch.mul, torch.maximum])
    a, b = real(*broadcast(r, dims)), real(*broadcast(r, dims))
    return (op, (a, b)) if r.random() < 0.7 else (lambda a: op(b, a), (a,))


@generator
def integer_broadcast(r):
    dims = shape(r, 0, 5)
    op = r.choice(
        [
            torch.add,
            torch.sub,
            torch.mul,
            torch.minimum,
            torch.maximum,
            torch.floor_divide,
            torch.remainder,
            torch.eq,
            torch.ne,
            torch.lt,
            torch.ge,
        ]
    )
    a, b = (torch.randint(-9, 9, broadcast(r, dims)) * r.choice([1, 2002]) * 2 + 1 for _ in "ab")
    a = a % 20001
    return (op, (a, b)) if r.random() < 0.7 else (lambda a: op(a, b), (a,))


@generator
def logic_broadcast(r):
    dims, op = (
        shape(r),
        r.choice([torch.logical_and, torch.logical_or, torch.logical_xor, torch.gt, torch.eq]),
    )
    return op, tuple(real(*broadcast(r, dims)).round() for _ in "ab")


@generator
def selection(r):
    dims = shape(r)
    a = any_type(r, *broadcast(r, dims))
    return torch.where, (
        real(*broadcast(r, dims)) > 0,
        a,
        (real(*broadcast(r, dims)) * 3).to(a.dtype),
    )


def _window(r, count):
    kernel = [r.choice([1, 2, 3, 3, 5]) for _ in range(count)]
    stride = [r.choice([1, 1, 2, 3]) for _ in range(count)]
    return kernel, stride, [r.randint(0, taps // 2) for taps in kernel]


def _image(r, count, channels, reach):
    extra = (0, 0, 1, 2, 5) if count == 3 else (0, 0, 1, 2, 5, 8, 13)
    return real(r.choice([1, 1, 2]), channels, *(least + r.choice(extra) for least in reach))


@generator
def average_pool(r):
    count = r.choice([1, 2, 2, 3])
    kernel, *rest = _window(r, count)
    pool, flags = getattr(F, f"avg_pool{count}d"), (r.random() < 0.5, r.random() < 0.5)
    return lambda x: pool(x, kernel, *rest, *flags), (
        _image(r, count, r.choice([1, 3, 40]), kernel) + 1,
    )


@generator
def max_pool(r):
    count, gap, ceil = r.choice([1, 2, 2, 3]), r.choice([1, 1, 1, 2]), r.random() < 0.5
    kernel, *rest = _window(r, count)
    x = _image(r, count, r.choice([1, 3, 40]), [taps * gap + 1 for taps in kernel]) - 3
    return lambda x: getattr(F, f"max_pool{count}d")(x, kernel, *rest, gap, ceil), (x,)


@generator
def adaptive_pool(r):
    count = r.choice([1, 2, 2, 3])
    pool, size = (
        getattr(F, f"adaptive_{r.choice(['avg', 'max'])}_pool{count}d"),
        shape(r, count, count, (1, 2, 3, 7)),
    )
    return lambda x: pool(x, size), (_image(r, count, 3, [4] * count) + 1,)


def _convolution(r, kind):
    count, groups = r.choice([1, 2, 2, 2, 3]), r.choice([1, 1, 1, 2, 8])
    kernel, stride, padding = _window(r, count)
    gaps = [r.choice([1, 1, 1, 2, 3]) if count < 3 else r.choice([1, 2]) for _ in kernel]
    extra = {"output_padding": [r.randrange(step) for step in stride]} if kind else {}
    padding = [pad + (not kind and r.random() < 0.15) * 2 for pad in padding]
    channels = [groups * r.choice([1, 1, 3, 5]) for _ in "io"]
    layer = getattr(nn, f"Conv{kind}{count}d")(
        *channels,
        kernel,
        stride,
        padding,
        dilation=gaps,
        groups=groups,
        bias=r.random() < 0.7,
        **extra,
    )
    reach = [2 if kind else (taps - 1) * gap + 1 for taps, gap in zip(kernel, gaps, strict=True)]
    return layer, (_image(r, count, channels[0], reach),)


@generator
def convolution(r):
    return _convolution(r, "")


@generator
def transposed_convolution(r):
    return _convolution(r, "Transpose")


@generator
def resize(r):
    count, mode = r.choice(
        [
            (1, "linear"),
            (2, "bilinear"),
            (2, "bilinear"),
            (2, "bicubic"),
            (3, "trilinear"),
            (1, "nearest"),
            (2, "nearest"),
            (2, "nearest"),
            (2, "nearest-exact"),
            (3, "nearest"),
        ]
    )
    options = {} if "nearest" in mode else {"align_corners": r.random() < 0.5}
    options |= r.choice(
        [
            {"size": shape(r, count, count, (1, 2, 5, 8, 12))},
            {"scale_factor": r.choice([0.5, 0.7, 1.5, 2, 2, 3, 4])},
        ]
    )
    return lambda x: F.interpolate(x, mode=mode, **options), (
        _image(r, count, r.choice([1, 3]), [2] * count),
    )


@generator
def reduction(r):
    dims, keep = shape(r, 1, 6), r.random() < 0.5
    axes = r.sample(range(-len(dims), 0), r.randint(1, len(dims)))
    op = r.choice([torch.sum, torch.mean, torch.amax, torch.amin])
    return lambda x: op(x, axes, keepdim=keep), (real(*dims) + 2,)


@generator
def integer_reduction(r):
    dims = shape(r, 1, 5)
    dim, op = (
        axis(r, dims),
        r.choice([torch.sum, torch.amax, torch.argmax, torch.argmin, torch.cumsum, torch.any]),
    )
    x = any_type(r, *dims)
    return lambda x: op(x, dim), (
        x.int() if x.dtype == torch.float32 or "arg" in op.__name__ else x,
    )


@generator
def along_an_axis(r):
    dims = shape(r, 1, 6)
    dim = axis(r, dims)
    k = r.randint(1, dims[dim])
    ops = [
        torch.softmax,
        torch.log_softmax,
        torch.cumsum,
        lambda x, d: x.topk(k, d).values,
        lambda x, d: x.max(d).values,
    ]
    op = r.choice(ops)
    return lambda x: op(x, dim), (real(*dims),)


@generator
def matrix_product(r):
    batch, (n, k, m) = shape(r, 0, 3, (1, 2, 3)), shape(r, 3, 3, (1, 2, 7, 16, 33))
    a = real(*r.choice([[k], *[[*broadcast(r, batch), n, k]] * 4])) + 0.5
    b = real(*r.choice([[k], *[[*broadcast(r, batch), k, m]] * 4])) + 0.5
    return r.choice(
        [
            (torch.matmul, (a, b)),
            (torch.matmul, (a, b)),
            (lambda a: a @ b, (a,)),
            (lambda b: a @ b, (b,)),
        ]
    )


@generator
def norm(r):
    dims = shape(r, 2, 5, (1, 2, 3, 8))
    dims[1], dims[-1] = 6, r.choice([6, 6] if len(dims) == 2 else [5, 12, 33])
    tail = dims[-r.randint(1, 2) :]
    layer = r.choice(
        [
            nn.LayerNorm(tail),
            nn.RMSNorm(tail, 1e-5),
            nn.GroupNorm(r.choice([1, 2] if len(dims) == 2 else [1, 2, 6]), 6),
        ]
    )
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer, (real(*dims),)


@generator
def rearrangement(r):
    dims = shape(r, 1, 7)
    order, dim = r.sample(range(len(dims)), len(dims)), axis(r, dims)
    start, step, times = r.randrange(dims[dim]), r.choice([1, 1, 2, 3]), r.choice([1, 2, 3])
    op = r.choice([
        lambda x: x.permute(order),
        lambda x: x.permute(order).flatten()[::step],
        lambda x: torch.ops.aten.slice(x, dim, start, None, step),
        lambda x: x.select(dim, -1 - start),
        lambda x: torch.cat([x, x.flip(dim), x.narrow(dim, 0, 0)], dim),
        lambda x: x.repeat_interleave(times, dim),
        lambda x: F.pad(x.permute(order), [times, -min(start, 1) * (dims[order[-1]] > 1)]),
        lambda x: x.roll(times, dim),
    ])  # fmt: skip
    return op, (any_type(r, *dims),)


@generator
def indexing(r):
    dims = shape(r, 1, 4)
    dim = axis(r, dims)
    x, size = any_type(r, *dims), dims[dim]
    flat, full = torch.randperm(size)[: r.randint(1, size)], torch.rand(dims).argsort(dim)
    rows = x.flip(dim).index_select(dim, flat.flip(0))
    return r.choice([
        (lambda x, i: x.index_select(dim, i), (x, flat)),
        (lambda x, i: x.gather(dim, i), (x, full)),
        (lambda x, i: x.movedim(dim, 0)[i - size], (x, flat)),
        (lambda x, i, rows: x.index_copy(dim, i, rows), (x, flat, rows)),
        (lambda x, i: x.scatter(dim, i, x.flip(dim)), (x, full)),
    ])  # fmt: skip


@generator
def activation(r):
    dims = shape(r, 2, 5)
    sloped = nn.PReLU(dims[1])
    nn.init.normal_(sloped.weight)
    ops = [
        F.gelu,
        F.silu,
        F.hardswish,
        F.hardsigmoid,
        torch.tanh,
        torch.sigmoid,
        F.relu6,
        F.leaky_relu,
        torch.abs,
        torch.square,
        sloped,
        sloped,
    ]
    return r.choice(ops), (real(*dims) * r.choice([1, 4]),)
