"""Goes through the samples once, and holds a few of them on the real file to the simulation."""

import contextlib
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hexport.backend.analysis.accuracy import decibels
from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import AccuracyError, InvalidInputError, did_you_mean
from hexport.backend.ir.conversion import in_reals
from hexport.backend.progress import counting
from hexport.evaluation.measures import (
    LESS_IS_BETTER,
    Choice,
    Measure,
    first_tensor,
    measures_for,
    require_known,
)
from hexport.evaluation.samples import Sample
from hexport.report.evaluation import BadSample, Evaluation

Run = Callable[[Any], Any]
"""From a sample's inputs to outputs that nest as the model's do."""

WORST, ON_THE_FILE = 5, 2
_MOST_TIMES_THE_NOISE = 10 ** (9 / 10)
_UNSIMULATED_NOISE = 10 ** (-30 / 10)
"""As a share of the signal: what HTP's own arithmetic may add, as in its tables of curves."""


class Powers(NamedTuple):
    """Of an output, for each of its elements."""

    signal: float
    noise: float

    @classmethod
    def of(cls, expected: Any, found: Any) -> list[Powers]:
        pairs = zip(*(pytree.tree_leaves(side) for side in (expected, found)), strict=True)
        tensors = [(in_reals(a), in_reals(b)) for a, b in pairs if torch.is_tensor(a) and a.numel()]
        reals = [pair for pair in tensors if pair[0].is_floating_point()] or tensors
        finite = ((a[a.isfinite()].double(), b[a.isfinite()].double()) for a, b in reals)
        return [cls(a.square().mean().item(), (b - a).square().mean().item()) for a, b in finite]


def _worst_sqnr(powers: Iterable[Powers]) -> float:
    return min((decibels(*each) for each in powers), default=math.inf)


def _unpadded(outputs: Any, sample: Sample) -> Any:
    if sample.tokens is None:
        return outputs
    length = first_tensor(sample.inputs).shape[-1]

    def cut(x: torch.Tensor) -> torch.Tensor:
        return x[:, : sample.tokens] if x.shape[1:2] == (length,) else x

    return pytree.tree_map_only(torch.Tensor, cut, outputs)


@contextlib.contextmanager
def _naming(sample: Sample, kinds: Any = InvalidInputError) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise InvalidInputError(f"{sample.name}: {error}") from error


def beside(reference: Run, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Any]]:
    """What PyTorch itself cannot run is bad input."""
    for sample in samples:
        with _naming(sample, (InvalidInputError, RuntimeError, TypeError, ValueError, IndexError)):
            expected = _unpadded(reference(sample.inputs), sample)
        yield sample, expected


@dataclass
class Tally:
    choice: Choice
    model: Any
    count: int = 0
    measures: list[Measure] = field(default_factory=list)
    totals: list[Powers] = field(default_factory=list)
    worst: list[tuple[float, float, int, Sample]] = field(default_factory=list)
    """A heap, with the scores negated so that the best of them comes first."""
    first: list[tuple[Sample, Any, list[Powers]]] = field(default_factory=list)
    """The samples to try on the real file, with PyTorch's answers and the simulation's errors."""

    def add(self, sample: Sample, expected: Any, found: Any, keeps: int) -> None:
        self.measures = self.measures or measures_for(self.choice, self.model, expected)
        scores = [measure.add(expected, found, sample) for measure in self.measures]
        powers, self.count = Powers.of(expected, found), self.count + 1
        sums = zip(self.totals or [Powers(0, 0)] * len(powers), powers, strict=False)
        self.totals = [Powers(a.signal + b.signal, a.noise + b.noise) for a, b in sums]
        push = heapq.heappush if len(self.worst) < WORST else heapq.heappushpop
        push(self.worst, (-scores[0], -_worst_sqnr(powers), self.count, sample))
        self.first += [(sample, expected, powers)] * (self.count <= keeps)

    def figures(self) -> dict[str, float]:
        found = {name: x for measure in self.measures for name, x in measure.figures().items()}
        return found | {"sqnr": _worst_sqnr(self.totals)}

    def on_the_file(self, run: Run) -> float | None:
        """The worst SQNR. Two roundings differ by chance, so only the size of the error counts."""
        worst = None
        for sample, expected, simulated in counting(self.first, "On the real file", "sample"):
            real = Powers.of(expected, _unpadded(run(sample.inputs), sample))
            for found, own, total in zip(real, simulated, self.totals, strict=True):
                noise = max(own.noise, total.noise / self.count) * _MOST_TIMES_THE_NOISE
                signal = max(own.signal, total.signal / self.count)
                if not found.noise <= noise + signal * _UNSIMULATED_NOISE:
                    raise AccuracyError(
                        f"On {sample.name}, the file reaches {decibels(*found):.1f} dB against "
                        f"PyTorch, and its simulation {decibels(*own):.1f}. So the simulated "
                        "figures do not hold for it. `hexport compare` names the layer at fault."
                    )
            worst = min(_worst_sqnr(real), math.inf if worst is None else worst)
        return worst

    def evaluation(
        self, where: str, saturated: Callable[[Any], Sequence[str]] = lambda _: ()
    ) -> Evaluation:
        worst = [
            BadSample(sample.name, -score, -sqnr, saturated(sample.inputs))
            for score, sqnr, _, sample in sorted(self.worst, reverse=True)
        ]
        return Evaluation(self.figures(), self.count, where, worst)


def tally(
    answered: Iterable[tuple[Sample, Any]], run: Run, choice: Choice, model: Any, keeps: int = 0
) -> Tally:
    """`answered` has PyTorch's outputs beside each sample. `keeps` so many for `on_the_file`."""
    require_known(choice)
    found = Tally(choice, model)
    for sample, expected in counting(answered, "Evaluating", "sample"):
        with _naming(sample):
            found.add(sample, expected, _unpadded(run(sample.inputs), sample), keeps)
    if not found.count:
        raise InvalidInputError("There are no samples to evaluate.")
    return found


def missed(aim: Mapping[str, float], figures: Mapping[str, float]) -> list[str]:
    """A few words on each figure that falls short."""
    for name in aim.keys() - figures.keys():
        raise InvalidInputError(
            f"The aim {name!r} is not measured here.{did_you_mean(name, [*figures])} "
            f"There are {', '.join(figures)}."
        )
    signs = {name: -1 if name.startswith(LESS_IS_BETTER) else 1 for name in aim}
    short = (name for name in aim if not signs[name] * figures[name] >= signs[name] * aim[name])
    return [f"{name} is {figures[name]:.4g}, and the aim {aim[name]:g}" for name in short]
