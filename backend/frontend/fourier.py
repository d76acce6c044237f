"""Fourier transforms as matrix products. The matrices are constants, which folding works out."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hexport.backend.frontend.complex_pairs import Pair

_LONGEST_MATRIX, _LONGEST_PRIME_MATRIX = 512, 2048
"""A longer transform is split into shorter ones."""
_MOST_SLICES = 16


def _roots(exponents: torch.Tensor, order: int, sign: int, like: Pair, scale: Any = 1) -> Pair:
    """`scale * exp(sign * 2 pi i * exponents / order)`, worked out in double precision."""
    angles = (exponents % order).double() * (sign * math.tau / order)
    return Pair.polar(scale, angles).map(lambda part: part.to(like.real.dtype))


def _table(rows: int, columns: int) -> torch.Tensor:
    return torch.arange(rows)[:, None] * torch.arange(columns)


def _by_chirps(x: Pair, sign: int, scale: float) -> Pair:
    """A transform of any length, as a convolution of a power of two (Bluestein, 1970)."""
    length = x.real.shape[-1]
    padded = 2 ** (2 * length - 2).bit_length()
    chirp, places = _roots(torch.arange(length) ** 2, 2 * length, sign, x), torch.arange(padded)
    kernel = _roots(torch.minimum(places, padded - places) ** 2, 2 * length, -sign, x)
    spread = (x * chirp).map(lambda part: F.pad(part, (0, padded - length)))
    product = _along_last(spread, -1, padded**-0.5) * _along_last(kernel, -1, padded**-0.5)
    return _along_last(product, 1, scale, length) * chirp


def _along_last(x: Pair, sign: int, scale: float, bins: int | None = None) -> Pair:
    """The first `bins` of the transform, or all."""
    *batch, length = x.real.shape
    bins = bins or length
    factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if length <= (_LONGEST_MATRIX if factor > 1 else _LONGEST_PRIME_MATRIX):
        return x.bilinear(F.linear, _roots(_table(bins, length), length, sign, x, scale))
    if factor == 1:
        return _by_chirps(x, sign, scale).map(lambda part: part[..., :bins])
    rest = length // factor  # Cooley and Tukey's step, with half of the scale in each stage.
    columns = x.map(lambda part: part.reshape(-1, factor, rest).transpose(1, 2))
    turned = _along_last(columns, sign, scale**0.5) * _roots(_table(rest, factor), length, sign, x)
    rows = _along_last(
        turned.map(lambda part: part.transpose(1, 2)), sign, scale**0.5, -(-bins // factor)
    )
    return rows.map(lambda part: part.transpose(1, 2).reshape(*batch, -1)[..., :bins])


def _scale(length: int, normalization: int) -> float:
    return length ** (-normalization / 2)


def _along(x: Pair, dim: int, sign: int, normalization: int, bins: int | None = None) -> Pair:
    scale = _scale(x.real.shape[dim], normalization)
    moved = _along_last(x.map(lambda part: part.transpose(dim, -1)), sign, scale, bins)
    return moved.map(lambda part: part.transpose(dim, -1))


def complex_to_complex(x: Pair, dims: Sequence[int], normalization: int, forward: bool) -> Pair:
    for dim in dims:
        x = _along(x, dim, -1 if forward else 1, normalization)
    return x


def real_to_complex(x: Any, dims: Sequence[int], normalization: int, onesided: bool) -> Pair:
    bins = x.shape[dims[-1]] // 2 + 1 if onesided else None
    half = _along(Pair(x), dims[-1], -1, normalization, bins)
    return complex_to_complex(half, dims[:-1], normalization, forward=True)


def complex_to_real(x: Pair, dims: Sequence[int], normalization: int, length: int) -> Any:
    x = complex_to_complex(x, dims[:-1], normalization, forward=False)
    bins, scale = length // 2 + 1, _scale(length, normalization)
    x = x.map(lambda part: part.transpose(dims[-1], -1)[..., :bins])
    # Each bin but the first, and the last of an even length, also stands for its mirror image.
    copies = 2 - (2 * torch.arange(bins) % length == 0).to(x.real.dtype)
    if length <= _LONGEST_MATRIX:
        result = x.bilinear(F.linear, _roots(_table(length, bins), length, 1, x, copies * scale))
    else:
        whole = (x * copies).map(lambda part: F.pad(part, (0, length - bins)))
        result = _along_last(whole, 1, scale)
    return result.real.transpose(dims[-1], -1)


def _whole_window(window: Any, length: int | None, n_fft: int, like: torch.Tensor) -> Pair:
    length = length or n_fft
    given = Pair.of(torch.ones(length, dtype=like.dtype) if window is None else window)
    before = (n_fft - length) // 2
    return given.map(lambda part: F.pad(part, (before, n_fft - length - before)))


def _frames(x: torch.Tensor, size: int, hop: int) -> torch.Tensor:
    """`x.unfold(-1, size, hop)`, from a few shifted copies, which cost less than a gather."""
    count, hops = (x.shape[-1] - size) // hop + 1, -(-size // hop)
    if hops > _MOST_SLICES:
        return x.unfold(-1, size, hop)
    blocks = F.pad(x, (0, (count + hops - 1) * hop - x.shape[-1])).unflatten(-1, (-1, hop))
    return torch.cat([blocks[..., n : n + count, :] for n in range(hops)], -1)[..., :size]


def _overlap_add(frames: torch.Tensor, hop: int) -> torch.Tensor:
    count, size = frames.shape[-2:]
    hops = -(-size // hop)
    pieces = F.pad(frames, (0, hops * hop - size)).split(hop, -1)
    first, *others = (F.pad(piece, (0, 0, n, hops - 1 - n)) for n, piece in enumerate(pieces))
    return sum(others, first).flatten(-2)[..., : size + hop * (count - 1)]


def stft(
    x: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    is_complex, x = isinstance(x, Pair) or isinstance(window, Pair), Pair.of(x)
    if align_to_window:
        x = x.map(lambda part: F.pad(part, [(n_fft - (win_length or n_fft)) // 2] * 2))
    frames = x.map(lambda part: _frames(part, n_fft, hop_length or n_fft // 4))
    frames = frames * _whole_window(window, win_length, n_fft, x.real)
    bins = n_fft // 2 + 1 if (not is_complex if onesided is None else onesided) else None
    spectra = _along(frames, -1, -1, normalized, bins).map(lambda part: part.transpose(-1, -2))
    gives_complex = is_complex if return_complex is None else return_complex
    return spectra if gives_complex else torch.stack([spectra.real, spectra.imag], -1)


def istft(
    x: Pair,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    hop, normalization = hop_length or n_fft // 4, 1 if normalized else 2
    spectra = x.map(lambda part: part.transpose(-1, -2))
    if return_complex:
        frames = _along(spectra, -1, 1, normalization)
    else:
        frames = Pair(complex_to_real(spectra, [-1], normalization, n_fft))
    taper = _whole_window(window, win_length, n_fft, x.real)
    weights = (taper * taper).map(lambda part: part.expand(frames.real.shape[-2:]))
    start = n_fft // 2 if center else 0
    kept = slice(start, start + length if length else -start or None)
    added = functools.partial(_overlap_add, hop=hop)
    signal, envelope = (x.map(added).map(lambda p: p[..., kept]) for x in (frames * taper, weights))
    result = (signal / envelope).map(
        lambda part: F.pad(part, (0, (length or part.shape[-1]) - part.shape[-1]))
    )
    return result if return_complex else result.real
