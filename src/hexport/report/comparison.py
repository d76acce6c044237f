"""Each layer's accuracy, as `hexport.compare` finds it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    module: str
    operator: str
    source: str
    sqnr: float

    def __str__(self) -> str:
        where = f"{self.module or '(the model)'}  {self.operator}  ({self.source})"
        return f"{self.sqnr:6.1f} dB  {where}"


@dataclass(frozen=True)
class Comparison:
    layers: list[Layer]
    """In the order in which they run."""
    threshold: float

    @property
    def first_wrong(self) -> Layer | None:
        return next((layer for layer in self.layers if not layer.sqnr >= self.threshold), None)

    def __str__(self) -> str:
        wrong = self.first_wrong
        verdict = f"First under {self.threshold:g} dB: {str(wrong).strip()}"
        verdict = verdict if wrong else f"Every layer reaches {self.threshold:g} dB."
        return "\n".join([*map(str, self.layers), verdict])
