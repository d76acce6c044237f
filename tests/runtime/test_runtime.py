"""`hexport.load`: lifetimes, threads, checks of inputs, and damaged files."""

import contextlib
import functools
import gc
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import stock
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Function, assert_matches, eager, export_file
from torch import nn
from torch import randn as r

import hexport
from hexport.backend.formats import files

X = (r(2, 8, generator=torch.Generator().manual_seed(1)),)


@functools.cache
def sample(seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    return export_file(model, X, **options), eager(model, X)


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_models_are_freed_in_any_order(order):
    samples = [sample(0), sample(1), sample(2)]
    ours = {n: hexport.load(data) for n, (data, _) in enumerate(samples)}
    twin = hexport.load(samples[0][0])
    for n, (data, _) in enumerate(samples):
        stock.ask("load", n, data)
    for freed in order:
        ours.pop(freed).close()
        stock.ask("free", freed)
        assert_matches(twin(*X), samples[0][1])
        for n, model in ours.items():
            assert_matches(model(*X), samples[n][1])
            assert_matches(stock.ask("run", n, "forward", list(X)), samples[n][1])


def test_threads_get_their_own_answers():
    models = [hexport.load(sample(seed)[0]) for seed in (0, 1)]
    calls = [(models[n % 2], r(2, 8)) for n in range(100)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda call: call[0](call[1]), calls))
    assert all(torch.equal(y, model(x)) for y, (model, x) in zip(together, calls, strict=True))


def test_memory_is_flat():
    def resident_after(loads, runs):
        for _ in range(loads):
            model = hexport.load(sample()[0])
        for _ in range(runs):
            model(*X)
        gc.collect()
        return psutil.Process().memory_info().rss

    warm = resident_after(10, 100)
    assert resident_after(100, 1000) - warm < 10e6


def test_numpy_and_strided_inputs():
    model = hexport.load(sample()[0])
    assert isinstance(model(X[0].numpy()), np.ndarray)
    assert np.array_equal(model(X[0].numpy()), model(*X))
    assert torch.equal(model(X[0].T.contiguous().T), model(*X))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [((), "1 input"), (X * 2, "1 input"), ((r(3, 8),), r"\[2, 8\]"), ((X[0].int(),), "float32")],
)
def test_inputs_are_checked(inputs, message):
    with pytest.raises(hexport.InvalidInputError, match=message):
        hexport.load(sample()[0])(*inputs)


@pytest.mark.parametrize("cpu_copy", [True, False])
def test_without_the_npu(tmp_path, cpu_copy):
    data, (expected,) = sample(cpu_copy=cpu_copy)
    (tmp_path / "m.pte").write_bytes(data)
    np.save(tmp_path / "x.npy", X[0])
    done = subprocess.run(
        [sys.executable, "-m", "hexport", "run", "m.pte", "-i", "x.npy", "-o", "y.npz"],
        env=os.environ | {"HEXPORT_QNN_LIBS": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    if cpu_copy:
        assert "on the CPU" in done.stdout, done.stderr
        assert_matches(torch.tensor(np.load(tmp_path / "y.npz")["output_0"]), expected, 100)
    else:
        assert done.returncode == 3
        assert "libQnn" in done.stderr and "cpu_copy" in done.stderr


def test_a_damaged_weight_is_noticed():
    data = bytearray(sample()[0])
    data[-3000] ^= 1
    with pytest.raises(hexport.InvalidInputError, match="damaged"):
        hexport.load(data)


@functools.cache
def stored_files():
    mixed = hexport.lower(Function(lambda x: x.tanh().fmod(0.3) + 1), X, fallback="portable")
    return [mixed.buffer, mixed.bundle().to_bytes()]


@settings(max_examples=400)
@given(st.integers(0, 1), st.lists(st.tuples(st.integers(0, 2500), st.integers(0, 255))), st.data())
def test_damage_gives_our_own_error_or_none(kind, changes, data):
    damaged = bytearray(stored_files()[kind])
    for place, value in changes:
        damaged[place % len(damaged)] = value
    damaged = damaged[: data.draw(st.none() | st.integers(0, len(damaged)))]
    with contextlib.suppress(hexport.HexportError):
        assert hexport.inspect(damaged)["bytes"] == len(damaged)
        hexport.load(damaged)(*X)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, failure):
    def fail(_):
        raise failure

    files.write(tmp_path / "m.pte", b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((type(failure), hexport.HexportError)):
        files.write(tmp_path / "m.pte", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


class Keywords(nn.Module):
    def forward(self, x, *, shift):
        return {"sum": x + shift, "parts": (x * 2, shift.tanh())}


def test_keyword_inputs_and_dict_outputs():
    inputs = {"shift": r(4), "x": r(4)}
    result = hexport.load(hexport.lower(Keywords(), inputs).buffer)(
        x=inputs["x"], shift=inputs["shift"]
    )
    assert list(result) == ["sum", "parts"]
    assert_matches(result, Keywords()(**inputs))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_weights_of_other_types(dtype):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(dtype), X[0].to(dtype)
    lowered = hexport.lower(model, x)
    assert len(lowered.report.partitions) == 1
    assert_matches(hexport.load(lowered.buffer)(x), eager(model, (x,)), 35)


def test_channels_last_tensors():
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    x = r(1, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    assert_matches(hexport.load(hexport.lower(model, x).buffer)(x), eager(model, (x,)))
