"""What the report adds for a language model."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Perplexity:
    tokens: int
    quantized: float
    fp32: float
    expected_ratio: float
    """Their ratio on text that the fp32 model wrote itself. It varies less from text to text."""

    def __str__(self) -> str:
        against = f"{self.quantized:.2f} against {self.fp32:.2f} in fp32"
        return f"{against}, simulated on {self.tokens:,} tokens"


@dataclass(frozen=True)
class LanguageFigures:
    context: int
    chunk: int
    per_token: str
    """The method that is called for each token of an answer."""
    weight_bytes: int
    cache_bytes: int
    cpu_bytes: Mapping[str, int]
    """What the CPU writes for each token, by the reason for its work."""
    perplexity: Perplexity | None
