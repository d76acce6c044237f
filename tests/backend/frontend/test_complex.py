"""Complex numbers and Fourier transforms, as pairs of reals."""

import pytest
import stock
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROUTES, Function, assert_matches, check, eager
from torch import fft, nn
from torch import randn as r

import hexport
from hexport.backend.frontend.complex_numbers import LONGEST_ON_NPU

HANN = torch.hann_window(400)


def z(*shape):
    return r(shape, dtype=torch.complex64)


def stft(x, **settings):
    return torch.stft(x, 400, 160, window=HANN, return_complex=True, **settings)


TRANSFORMS = {
    "fft": (fft.fft, lambda: z(4, 256)),
    "fft of reals": (fft.fft, lambda: r(3, 100)),
    "ifft": (fft.ifft, lambda: z(4, 1024)),
    "rfft": (fft.rfft, lambda: r(2, 512)),
    "irfft": (fft.irfft, lambda: z(2, 257)),
    "hfft": (fft.hfft, lambda: z(2, 33)),
    "fft2": (fft.fft2, lambda: z(1, 3, 32, 48)),
    "ifft2": (fft.ifft2, lambda: z(1, 3, 32, 48)),
    "rfft2": (fft.rfft2, lambda: r(1, 3, 64, 64)),
    "irfft2": (fft.irfft2, lambda: z(1, 3, 64, 33)),
    "shifted": (lambda x: fft.fftshift(fft.fft2(x, norm="ortho")).abs(), lambda: r(2, 16, 20)),
    "stft": (stft, lambda: r(1, 16000)),
    "istft": (lambda x: torch.istft(x, 400, 160, window=HANN), lambda: z(1, 201, 50)),
}


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_are_wholly_on_the_npu(name, route):
    function, draw = TRANSFORMS[name]
    strict = {"strict": True} if route == "lower" else {}
    data = check(function, (draw(),), route=route, db=50, **strict)
    for x in (draw() * 32, draw() / 32):
        assert_matches(stock.run(data, [x]), eager(function, (x,)), 50)


@settings(max_examples=20)
@given(
    st.sampled_from([fft.fft, fft.ifft, fft.rfft, fft.irfft]),
    st.integers(2, 40) | st.sampled_from([513, 1000, 1031, 2053, 4096]),
    st.integers(-3, 3),
    st.sampled_from([None, "ortho", "forward"]),
    st.booleans(),
)
@pytest.mark.slow
def test_any_length_axis_and_norm(transform, length, extra, norm, first_axis):
    torch.manual_seed(0)
    x = (r if transform is fft.rfft else z)(*(length, 3)[:: 1 if first_axis else -1])
    check(lambda x: transform(x, max(length + extra, 2), -1 - first_axis, norm), (x,), db=48)


@settings(max_examples=12)
@given(
    st.sampled_from([16, 26, 64]),
    st.integers(1, 12),
    st.integers(0, 3),
    st.booleans(),
    st.booleans(),
)
@pytest.mark.slow
def test_short_time_transforms_with_any_settings(n_fft, hop, shorter, center, normalized):
    torch.manual_seed(0)
    window = torch.hamming_window(n_fft - shorter * center)
    shared = n_fft, hop, len(window), window, center

    def there_and_back(x):
        spectrum = torch.stft(x, *shared, normalized=normalized, return_complex=True)
        return spectrum, torch.istft(spectrum * 1j, *shared, normalized, length=190)

    check(there_and_back, (r(2, 200),), db=45)


def rotary(x):
    turns = torch.polar(torch.ones(6, 4), torch.outer(torch.arange(6.0), 0.1 ** torch.arange(4)))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * turns).flatten(-2)


ARITHMETIC = {
    "rotary": (rotary, lambda: (r(2, 6, 8),)),
    "polar": (torch.polar, lambda: (r(40).abs(), r(40))),
    "parts": (lambda a: (a.real, a.conj().imag, a.abs(), a.angle()), lambda: (z(40),)),
    "sums": (lambda a, b: (a + b, 2 - a, a - 3j * b.real, -a.sum(0)), lambda: (z(4, 9), z(9))),
    "products": (lambda a, b: (a * b.conj(), a @ b.T, a**2), lambda: (z(4, 9), z(4, 9))),
    "quotients": (lambda a, b: (a / (b / 4 + 2j), a / 3, a.sgn()), lambda: (z(40), z(40))),
    "functions": (lambda a: ((1j * a.real).exp(), a.sqrt(), a.log()), lambda: (z(40),)),
    "moves": (lambda a, x: torch.cat([a.flip(0), x]).chunk(3), lambda: (z(4, 3), r(2, 3))),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic(name):
    function, draw = ARITHMETIC[name]
    check(function, draw(), strict=True)


def test_a_neural_operator_with_complex_weights():
    weights = z(3, 5, 4)

    def layer(x):
        modes = torch.zeros(2, 5, 17, dtype=torch.complex64)
        modes[..., :4] = torch.einsum("bix,iox->box", fft.rfft(x)[..., :4], weights)
        return fft.irfft(modes)

    check(layer, (r(2, 3, 32),), strict=True)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.slow
def test_the_logarithm_of_a_quiet_bin_is_right_though_the_example_had_none(route):
    bank, head = torch.eye(201)[::5], nn.Linear(41, 4)

    def log_mel(head, x):
        features = (bank @ stft(x * 0.7).abs() ** 2).clamp(min=1e-10).log10()
        return features, head(features.mT)

    model = Function(log_mel, head)
    data = check(model, (r(1, 4000),), route=route, on_cpu=None)
    tone = torch.sin(torch.arange(4000.0) * 0.3)[None] + r(1, 4000) * 1e-4
    assert_matches(stock.run(data, [tone]), eager(model, (tone,)), 45)


def test_a_logarithm_with_a_floor_stays_on_the_npu():
    check(lambda x: stft(x).abs().log1p(), (r(1, 4000),), strict=True)


@pytest.mark.slow
def test_a_longer_transform_runs_on_the_cpu():
    model, x = Function(fft.rfft), r(LONGEST_ON_NPU * 2)
    lowered = hexport.lower(model, x)
    assert any("Fourier transform of over" in f.reason for f in lowered.report.fallbacks)
    assert_matches(stock.run(lowered.buffer, [x]), eager(model, (x,)), 60)


def test_a_quantized_model_with_a_transform():
    model = Function(lambda mix, x: fft.irfft2(fft.rfft2(mix(x)) * 0.5j), nn.Conv2d(3, 4, 1))
    check(model, (r(1, 3, 16, 16),), "16a8w")
