"""hexport inside a user's process: threads, forks, closed streams and long lives."""

import gc
import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import SOC, Function, assert_matches, eager, quick
from torch import nn
from torch import randn as r

import hexport
from hexport.backend.compile import process
from hexport.backend.formats.specs import Options
from hexport.backend.frontend.registry import LOWERINGS, aten
from hexport.backend.qnn import worker


def lower_and_run(width):
    model, x = nn.Linear(width, 5), r(2, width)
    with hexport.load(hexport.lower(model, x, SOC, strict=True).buffer) as loaded:
        assert_matches(loaded(x), eager(model, (x,)))
    return width


def test_lowering_in_threads():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lower_and_run, range(4, 10))) == list(range(4, 10))


def test_the_collector_is_left_as_it_was():
    before = gc.get_threshold(), gc.get_freeze_count()
    lower_and_run(4)
    assert (gc.get_threshold(), gc.get_freeze_count()) == before


def test_a_forked_pool_lowers_and_leaves_the_parents_model_alone():
    x = r(4)
    loaded = hexport.load(hexport.lower(nn.Tanh(), x, SOC).buffer)
    loaded(x)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(lower_and_run, [4, 5, 6]).get(120) == [4, 5, 6]
    assert_matches(loaded(x), x.tanh())


def test_with_no_standard_streams():
    script = """
import os, sys, torch, hexport
for stream in range(3):
    os.close(stream)
sys.stdin = sys.stdout = sys.stderr = None
os._exit(7 if hexport.lower(torch.nn.Linear(4, 4), torch.randn(2, 4)).verify() > 45 else 1)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 7


@pytest.mark.parametrize("rounds", quick(1, [300, 5000]))
def test_soak(rounds):
    x, models = r(2, 64), [nn.Linear(64, width) for width in (4, 60, 900)]
    files = [(hexport.lower(model, x, SOC).buffer, eager(model, (x,))) for model in models]

    def churn(seed):
        chance, live = random.Random(seed), []
        for _ in range(rounds // 4):
            data, expected = chance.choice(files)
            live.append((hexport.load(data), expected))
            loaded, expected = chance.choice(live)
            assert_matches(loaded(x), expected)
            while len(live) > chance.randrange(8):
                loaded, _ = live.pop(chance.randrange(len(live)))
                if chance.random() < 0.5:  # The others are left to the collector.
                    loaded.close()
            if chance.random() < 0.002:
                gc.collect()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))


def test_a_worker_that_dies_is_not_taken_for_a_chip_without_fp16(monkeypatch):
    real = worker.call
    monkeypatch.setattr(worker, "call", lambda *_, **options: real(os.abort, **options))
    process._verdicts.cache_clear()
    with pytest.raises(hexport.HexportError, match="SIGABRT"):
        process.has_fp16(Options.create(SOC).target)


def test_a_bug_in_a_lowering_is_reported_as_one(monkeypatch):
    def broken(g, x):
        raise KeyError("oops")

    lowering = LOWERINGS[aten.tanh.default]
    monkeypatch.setitem(
        LOWERINGS, aten.tanh.default, type(lowering)(**vars(lowering) | {"function": broken})
    )
    (fallback,) = hexport.lower(Function(lambda x: x.tanh().relu()), r(4), SOC).report.fallbacks
    assert "KeyError" in fallback.reason and "oops" in fallback.reason
