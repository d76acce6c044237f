"""The register of the zoo."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hexport.backend.errors import InvalidInputError, did_you_mean

Source = tuple[int, ...] | Callable[[], Tensor]
"""A shape, to be filled with normal noise, or a function that draws the tensor."""


@dataclass(frozen=True)
class Specimen:
    kind: str
    module: type[nn.Module]
    arguments: tuple[Any, ...]
    sources: tuple[Source, ...]

    def build(self) -> nn.Module:
        """The same weights every time, in evaluation mode."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.module(*self.arguments).eval()

    def inputs(self, seed: int = 0) -> tuple[Tensor, ...]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed + 1)
            return tuple(each() if callable(each) else torch.randn(each) for each in self.sources)

    def calibration(self, count: int = 8) -> list[tuple[Tensor, ...]]:
        """Batches that start with the sample inputs: a few small ones cannot cover unseen noise."""
        return [self.inputs(seed) for seed in range(count)]


ZOO: dict[str, Specimen] = {}


def specimen[M: type[nn.Module]](
    *sources: Source, arguments: tuple[Any, ...] = ()
) -> Callable[[M], M]:
    """Enter a module in the zoo, with its inputs and its constructor's arguments."""

    def enter(module: M) -> M:
        kind = module.__module__.rpartition(".")[2]
        ZOO[module.__name__] = Specimen(kind, module, arguments, sources)
        return module

    return enter


def find(name: str) -> Specimen:
    by_spelling = {known.lower(): known for known in ZOO}
    if name.lower() in by_spelling:
        return ZOO[by_spelling[name.lower()]]
    raise InvalidInputError(f"The zoo has no {name!r}.{did_you_mean(name.lower(), by_spelling)}")


def positive(*shape: int) -> Source:
    return lambda: torch.rand(shape) * 2 + 0.5


def wide(*shape: int) -> Source:
    """Reaches past the corners of hard activations."""
    return lambda: torch.randn(shape) * 4


def indices(bound: int, *shape: int) -> Source:
    return lambda: torch.randint(bound, shape)


def apart(*shape: int) -> Source:
    """No two are close, and none is near a whole number, so rounding cannot change results."""
    return lambda: (torch.randperm(torch.Size(shape).numel()).view(shape) - 5) * 0.5 + 0.25


def batch_norm(channels: int) -> nn.BatchNorm2d:
    """With statistics of its own: a fresh one does nothing, and so would test nothing."""
    norm = nn.BatchNorm2d(channels)
    assert norm.running_mean is not None and norm.running_var is not None
    for scale, shift in ((norm.weight, norm.bias), (norm.running_var, norm.running_mean)):
        nn.init.uniform_(scale, 0.5, 1.5)
        nn.init.normal_(shift, std=0.2)
    return norm.eval()
