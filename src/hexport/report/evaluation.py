"""Whether a file still does its task, and what other precisions would have cost."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from hexport.report.text import columns, counted

_SHARES = "agreement", "accuracy", "error", "overlap"


def shown(name: str, figure: float) -> str:
    if name == "sqnr":
        return f"{figure:.1f} dB"
    return f"{figure:.1%}" if any(part in name for part in _SHARES) else f"{figure:.5g}"


@dataclass(frozen=True)
class BadSample:
    name: str
    score: float
    """By the measure. Lower is worse."""
    sqnr: float
    saturated: Sequence[str] = ()
    """The layers whose values went past their ranges, the worst first."""

    def __str__(self) -> str:
        clipped = f"; saturated: {', '.join(self.saturated)}" if self.saturated else ""
        return f"{self.name}: {self.sqnr:.1f} dB{clipped}"


@dataclass
class Evaluation:
    figures: Mapping[str, float]
    samples: int
    where: str
    """What computed the figures: the simulation, the emulator or a device."""
    worst: Sequence[BadSample] = ()
    checked: int = 0
    """How many samples also ran on the real file."""
    checked_sqnr: float | None = None
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> float:
        return self.figures[name]

    def summary(self) -> str:
        figures = ", ".join(f"{name} {shown(name, x)}" for name, x in self.figures.items())
        checked = f", and {self.checked} on the real file too" if self.checked else ""
        return f"{figures} ({counted(self.samples, 'sample')} on {self.where}{checked})"

    def details(self) -> list[str]:
        return [*(f"Worst {each}" for each in self.worst), *(f"Note {n}" for n in self.notes)]

    def __str__(self) -> str:
        return "\n".join([self.summary(), *self.details()])


@dataclass(frozen=True)
class Candidate:
    """A precision that `auto` weighed."""

    precision: str
    cycles: int
    """The compiler's estimate."""
    figures: Mapping[str, float]
    """Simulated."""
    passes: bool
    chosen: bool


def tradeoff_rows(candidates: Sequence[Candidate]) -> list[Sequence[str]]:
    """The headings come first."""
    names = list(dict.fromkeys(name for each in candidates for name in each.figures))

    def cells(each: Candidate) -> Iterable[str]:
        yield from (each.precision, f"{each.cycles:,}")
        yield from (shown(n, each.figures[n]) if n in each.figures else "" for n in names)
        yield "chosen" if each.chosen else "" if each.passes else "too coarse"

    return [["Precision", "Cycles (estimated)", *names, ""], *(list(cells(c)) for c in candidates)]


def tradeoff_table(candidates: Sequence[Candidate]) -> str:
    return columns(tradeoff_rows(candidates))
