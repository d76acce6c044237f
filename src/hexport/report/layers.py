"""Where the cycles go."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hexport.backend.compile.shares import Share
from hexport.report.operators import Operator
from hexport.report.text import columns

HEADINGS = "Method", "Layer", "Operators", "Cycles", "Share", "Times its limit", "Limited by"
METHOD = (
    "Each layer is compiled alone, and the compiler's estimates are scaled to add up to that of "
    "the whole. A limit is what the busiest of HTP's units would need if every block were full. "
    "A layer is under it where its work overlaps that of others."
)


@dataclass(frozen=True)
class LayerCycles:
    """A layer, and the operators that follow it up to the next one."""

    method: str
    module: str
    operators: Sequence[str]
    cycles: int
    limit: int
    limited_by: str
    """multiplying, weights or vectors."""

    @classmethod
    def of(
        cls, method: str, share: Share, known: Mapping[tuple[str, str], Operator]
    ) -> LayerCycles:
        members = [known[method, name] for name in share.origins if (method, name) in known]
        module = next((each.module or each.node for each in members), "the inputs")
        return cls(method, module, [each.short_name for each in members], *share[1:])


def rows(layers: Iterable[LayerCycles]) -> list[tuple[str, ...]]:
    """Under `HEADINGS`, the costliest first."""
    ranked = sorted(layers, key=lambda layer: -layer.cycles)
    total = sum(layer.cycles for layer in ranked) or 1
    return [
        (
            layer.method,
            layer.module,
            " ".join(dict.fromkeys(layer.operators)),
            f"{layer.cycles:,}",
            f"{layer.cycles / total:.1%}",
            f"{layer.cycles / layer.limit:.1f}" if layer.limit else "",
            layer.limited_by if layer.limit else "",
        )
        for layer in ranked
    ]


def table(layers: Iterable[LayerCycles]) -> str:
    return f"{columns([HEADINGS, *rows(layers)])}\n{METHOD}"
