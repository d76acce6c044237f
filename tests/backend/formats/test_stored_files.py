"""Files that released versions wrote, and files that are damaged."""

import random
from pathlib import Path

import pytest
import stock
import torch
from support import SOC, Function, assert_matches, export_file
from torch import nn

import hexport

FIRST = Path(__file__).with_name("stored") / "0.1.0"
X = torch.linspace(-1, 1, 8).view(2, 4)


def layer(x):
    return x @ (torch.arange(12.0).view(3, 4) / 10 - 0.5).T + torch.tensor([0.5, -1, 2])


def test_a_file_with_a_cpu_copy():
    loaded = hexport.load(FIRST / "cpu_copy.pte")
    assert loaded.methods == ["forward"]
    assert_matches(loaded(X), layer(X))


@pytest.mark.parametrize("rows", range(1, 6))
def test_a_bucket_table(rows):
    x = torch.randn(rows, 4)
    assert_matches(hexport.load(FIRST / "buckets.pte")(x), layer(x))


def test_methods_that_share_state():
    loaded = hexport.load(FIRST / "state.pte")
    assert_matches(loaded.many(X), (1 + X.sum(0)) * 2)
    assert_matches(loaded.one(X[:1]), (1 + X.sum(0) + X[0]) * 2)


def test_a_bundle():
    assert min(hexport.Bundle.load(FIRST / "bundle.zip").replay()) > 30


def test_a_recipe():
    assert hexport.Recipe.load(FIRST / "recipe.toml") == hexport.Recipe(
        "8a8w", {"aten.linear": "16a8w"}
    )


def test_damage_to_an_old_files_context_is_noticed():
    data = bytearray((FIRST / "cpu_copy.pte").read_bytes())
    data[len(data) // 2] ^= 4
    with pytest.raises(hexport.InvalidInputError, match="damaged"):
        hexport.load(data)


def test_a_thousand_flipped_bits():
    model = Function(lambda a, b, x: b(a(x).fmod(0.7)), nn.Linear(4, 8), nn.Linear(8, 3))
    data, chance = hexport.lower(model, X, SOC).buffer, random.Random(0)
    right, size, refused = hexport.load(data)(X), len(data), 0
    # The two ends, which say how to read the rest, get more than their share.
    places = [*range(16), *range(size - 24, size), *chance.choices(range(4000), k=360)]
    for place in places + chance.choices(range(size), k=1000 - len(places)):
        damaged = bytearray(data)
        damaged[place] ^= 1 << chance.randrange(8)
        try:
            assert torch.equal(hexport.load(damaged)(X), right)
        except hexport.HexportError:
            refused += 1
    assert refused > 950


def test_a_file_from_executorch_can_be_given_a_checksum():
    data = bytearray(hexport.with_checksum(export_file(torch.tanh, (X,), route="to_edge")))
    assert_matches(stock.run(bytes(data), [X]), X.tanh())
    data[200] ^= 1
    with pytest.raises(hexport.InvalidInputError, match="damaged"):
        hexport.load(data)
