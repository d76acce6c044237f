"""What runs where and why, and what it costs."""

import functools
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from hexport.backend.compile import process
from hexport.backend.compile.shares import Share, shares
from hexport.backend.errors import QnnError
from hexport.backend.formats.specs import Options
from hexport.backend.ir.graph import Graph
from hexport.backend.qnn.compiler import Estimate
from hexport.backend.qnn.releases import gradle_line
from hexport.backend.socs import Soc
from hexport.partitioner.plan import Fallback, Plan
from hexport.quantizer.recipe import Recipe
from hexport.report import page
from hexport.report.comparison import Comparison
from hexport.report.evaluation import Candidate, Evaluation, tradeoff_table
from hexport.report.language import LanguageFigures
from hexport.report.layers import LayerCycles, table
from hexport.report.operators import Operator, cpu_lines, operators_of
from hexport.report.text import counted, megabytes

_QUICK_TO_COMPILE = 2**23


@dataclass
class PartitionReport:
    method: str
    operators: int
    precisions: Mapping[str, int]
    """How many of the PyTorch operators run in each."""
    qnn_operators: Mapping[str, int]
    context_bytes: int
    _graph: Graph = field(repr=False)
    _options: Options = field(repr=False)
    _known: Estimate | None = field(repr=False)
    shares_with: int | None = None
    """The earlier delegate whose context holds this one too."""

    @property
    def size(self) -> str:
        is_own = self.shares_with is None
        return megabytes(self.context_bytes) if is_own else f"in the context of #{self.shares_with}"

    @property
    def mix(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in self.precisions.items())

    @property
    def cycles(self) -> str:
        return f"{self.estimate.cycles:,}" if self.estimate else ""

    @property
    def came_with_estimate(self) -> bool:
        return self._known is not None

    @functools.cached_property
    def estimate(self) -> Estimate | None:
        """For a chip that the compiler has no model of, this compiles again for the nearest."""
        try:
            return self._known or process.estimate(self._graph, self._options)
        except QnnError as error:
            warnings.warn(f"There is no estimate of cycles. {error}", stacklevel=2)
            return None

    def shares(self) -> list[Share]:
        known = self.estimate
        return list(shares(self._graph, known.cycles, self._options)) if known else []


@dataclass
class Report:
    soc: Soc
    precision: str
    qnn_version: str | None
    """The oldest QNN runtime that can load the file."""
    size_bytes: int
    partitions: list[PartitionReport]
    fallbacks: list[Fallback]
    operators: list[Operator]
    notes: list[str]
    """What was assumed, and what went wrong without costing the answer."""
    predicted_sqnr: float | None = None
    measured_sqnr: float | None = None
    """Set by `verify`."""
    language: LanguageFigures | None = None
    buckets: Sequence[Sequence[str]] = ()
    """Groups of methods, of each of which a call runs one."""
    evaluation: Evaluation | None = None
    """Set by `evaluate`."""
    tradeoff: Sequence[Candidate] = ()

    @property
    def estimated_on(self) -> str:
        return process.estimating_soc(self.soc).name

    def forgo_slow_estimates(self) -> bool:
        """Whether any would have meant compiling a large graph again. Then there are none."""
        unknown = [part for part in self.partitions if not part.came_with_estimate]
        is_slow = sum(part.context_bytes for part in unknown) > _QUICK_TO_COMPILE
        for part in unknown if is_slow else ():
            part.estimate = None
        return is_slow

    def _total(self, name: str, method: str | None = None) -> int | None:
        """Of one method, or of one call of each, in its costliest bucket."""
        parts = [part for part in self.partitions if method in (None, part.method)]
        if not parts or not all(part.estimate for part in parts):
            return None
        totals = Counter[str]()
        for part in parts:
            totals[part.method] += getattr(part.estimate, name)
        largest = [max(totals.pop(each, 0) for each in group) for group in self.buckets]
        return totals.total() + sum(largest)

    @property
    def cycles(self) -> int | None:
        """The compiler's estimate on the chip `estimated_on`, for one call of each method."""
        return self._total("cycles")

    def cycles_of(self, method: str) -> int | None:
        return self._total("cycles", method)

    @property
    def cycles_per_token(self) -> int | None:
        return self.cycles_of(self.language.per_token) if self.language else None

    @property
    def traffic_bytes(self) -> int | None:
        return self._total("traffic_bytes")

    @property
    def uncosted_ops(self) -> int | None:
        """The compiler's own operators that the estimate leaves out."""
        return self._total("uncosted_ops")

    @functools.cached_property
    def layers(self) -> list[LayerCycles]:
        """Estimated cycles for each layer, in running order. Each kind of layer is compiled."""
        known = {(each.method, each.node): each for each in self.operators}
        found = ((part.method, share) for part in self.partitions for share in part.shares())
        return [LayerCycles.of(method, share, known) for method, share in found]

    def layer_table(self) -> str:
        return table(self.layers)

    def to_dict(self) -> dict[str, Any]:
        plain = "precision qnn_version size_bytes cycles estimated_on traffic_bytes uncosted_ops"
        return {
            "soc": asdict(self.soc),
            **{n: getattr(self, n) for n in (*plain.split(), "predicted_sqnr", "measured_sqnr")},
            "partitions": [
                {name: value for name, value in vars(part).items() if not name.startswith("_")}
                | {"estimate": part.estimate and asdict(part.estimate)}
                for part in self.partitions
            ],
            "fallbacks": [asdict(fallback) for fallback in self.fallbacks],
            "notes": self.notes,
            "evaluation": self.evaluation and asdict(self.evaluation),
            "tradeoff": [asdict(candidate) for candidate in self.tradeoff],
            "language": self.language and asdict(self.language) | {"cycles": self.cycles_per_token},
        }

    def _language_lines(self, figures: LanguageFigures) -> dict[str, str]:
        cycles, cpu = self.cycles_per_token, megabytes(sum(figures.cpu_bytes.values()))
        weights, cache = megabytes(figures.weight_bytes), megabytes(figures.cache_bytes)
        return {
            "Context": f"{figures.context} tokens, up to {figures.chunk} in a call",
            "Token": f"{f'{cycles:,} cycles (estimated), and ' if cycles else ''}{cpu} on the CPU",
            "Memory": f"{weights} of weights, and {cache} of cache",
        } | ({"Perplexity": str(figures.perplexity)} if figures.perplexity else {})

    @property
    def _scope(self) -> str:
        others = {method for group in self.buckets for method in group[1:]}
        has_several = len({part.method for part in self.partitions} - others) > 1
        return " for a call of each method" * has_several + " in the largest bucket" * bool(others)

    def summary(self) -> dict[str, str]:
        on_npu = sum(part.operators for part in self.partitions)
        lines = {
            "Target": f"{self.soc.name} (HTP V{self.soc.arch}), {self.precision}",
            "Placement": f"{counted(on_npu, 'operator')} on the NPU in "
            f"{counted(len(self.partitions), 'delegate')}, "
            f"{len(self.fallbacks)} on the CPU",
            "File": megabytes(self.size_bytes)
            + (f", needs QNN {self.qnn_version} or newer in the app" if self.qnn_version else ""),
        }
        if self.qnn_version:
            lines["Gradle"] = gradle_line(self.qnn_version)
        if self.cycles is not None:
            is_own = self.estimated_on == self.soc.name
            nearest = "" if is_own else f", the nearest to {self.soc.name} that it models"
            left_out = self.uncosted_ops
            uncosted = f"; {counted(left_out, 'operator')} not costed" if left_out else ""
            basis = f"the compiler's estimate for {self.estimated_on}{nearest}{uncosted}"
            lines["Cycles"] = f"{self.cycles:,}{self._scope} ({basis})"
            traffic = megabytes(self.traffic_bytes or 0)
            lines["Traffic"] = f"{traffic} to and from memory{self._scope} (estimated)"
        lines |= self._language_lines(self.language) if self.language else {}
        figures = {
            "predicted from calibration": self.predicted_sqnr,
            "measured": self.measured_sqnr,
            "on the real file": self.evaluation.checked_sqnr
            if self.evaluation and not self.language
            else None,
        }
        known = [f"{value:.1f} dB {how}" for how, value in figures.items() if value is not None]
        lines["Accuracy"] = ", ".join(known) or "not checked; verify() does that"
        return lines | ({"Task": self.evaluation.summary()} if self.evaluation else {})

    def html(self, comparison: Comparison | None = None) -> str:
        """One self-contained page. A result of `hexport.compare` adds accuracy by layer."""
        delegates = [
            (number, part.method, part.mix, part.size, part.cycles)
            for number, part in enumerate(self.partitions)
        ]
        notes = [*self.notes, *(self.evaluation.details() if self.evaluation else ())]
        shown = delegates, notes, self.operators, self.layers, self.tradeoff
        return page.render(self.summary(), *shown, comparison)

    def __str__(self) -> str:
        lines = [f"{label:<9} {text}" for label, text in self.summary().items()]
        for number, part in enumerate(self.partitions):
            cycles = part.cycles and f"  {part.cycles} cycles"
            lines.append(f"NPU  {part.method} #{number}  {part.mix}  {part.size}{cycles}")
        jobs = self.language.cpu_bytes if self.language else {}
        lines += [f"CPU  {size:,} bytes for each token  {reason}" for reason, size in jobs.items()]
        others = (each for each in self.fallbacks if each.reason not in jobs)
        lines += ["  ".join(filter(None, ["CPU", *cells])) for cells in cpu_lines(others)]
        lines += [f"Note {note}" for note in self.notes]
        lines += self.evaluation.details() if self.evaluation else []
        return "\n".join(lines + ([tradeoff_table(self.tradeoff)] if self.tradeoff else []))


def report_of(
    plans: Mapping[str, Plan], recipe: Recipe, size: int, predicted_sqnr: float | None
) -> Report:
    partitions, operators, version = list[PartitionReport](), list[Operator](), None
    holders: dict[int, int] = {}
    for method, plan in plans.items():
        operators += operators_of(method, plan, len(partitions))
        for part in plan.partitions:
            assert part.compiled
            mix = Counter(each.precision for each in operators if each.partition == len(partitions))
            emitted = dict(Counter(str(node.op) for node in part.finished.nodes))
            counts = mix.total(), dict(mix.most_common()), emitted, part.compiled.size
            known = part.finished, plan.options, part.compiled.estimates.get(method)
            first = holders.setdefault(id(part.compiled), len(partitions))
            shares_with = first if first < len(partitions) else None
            partitions.append(PartitionReport(method, *counts, *known, shares_with))
            version = part.compiled.info.qnn_version
    precision = recipe.precision + (" with overrides" if recipe.overrides else "")
    fallbacks = [fallback for plan in plans.values() for fallback in plan.fallbacks]
    notes = list(dict.fromkeys(note for plan in plans.values() for note in plan.notes))
    placed = partitions, fallbacks, operators
    return Report(plan.options.target, precision, version, size, *placed, notes, predicted_sqnr)
