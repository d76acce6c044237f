"""What runs where and why, and what it costs."""

import functools
import importlib
import operator
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from hexport.backend.compile import process
from hexport.backend.errors import QnnError
from hexport.backend.formats.specs import Options
from hexport.backend.frontend.program import innermost_module, source_of
from hexport.backend.ir.graph import HALF, Graph, Node
from hexport.backend.ir.kinds import CHANNEL_AXES, CONVERSIONS
from hexport.backend.qnn.compiler import Estimate
from hexport.backend.socs import Soc
from hexport.partitioner.plan import Fallback, Plan, is_delegate, operator_name

if TYPE_CHECKING:
    from hexport.debugging import Comparison
    from hexport.job import Job


@dataclass(frozen=True)
class Operator:
    """One node of the PyTorch graph."""

    method: str
    node: str
    operator: str
    module: str
    source: str
    partition: int | None
    """An index into the report's partitions; None on the CPU."""
    precision: str
    inputs: Sequence[str]
    reason: str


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

    @property
    def mix(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in self.precisions.items())

    @functools.cached_property
    def estimate(self) -> Estimate | None:
        """For a chip that the compiler has no model of, this compiles again for the nearest."""
        try:
            return self._known or process.estimate(self._graph, self._options)
        except QnnError as error:
            warnings.warn(f"There is no estimate of cycles. {error}", stacklevel=2)
            return None


def _precision(node: Node) -> str:
    tensors = [*node.outputs, *node.inputs]
    bits = next((t.encoding.bits for t in tensors if t.encoding and t.data is None), None)
    name = f"{bits}a" if bits else "fp16" if any(t.dtype == HALF for t in tensors) else "integer"
    weights = node.inputs[1].encoding if node.op in CHANNEL_AXES else None
    if weights:
        return f"{name}{'' if bits else 'a'}{weights.bits}w"
    return f"{bits}-bit" if bits else name


def _precisions(graph: Graph) -> dict[str, str]:
    """By FX node: that of its layer if it has one, or else of its last step."""
    steps = sorted(
        graph.nodes, key=lambda node: (node.op in CHANNEL_AXES, node.op not in CONVERSIONS)
    )
    return {node.origin: _precision(node) for node in steps}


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

    @property
    def estimated_on(self) -> str:
        return process.estimating_soc(self.soc).name

    def _total(self, name: str, method: str | None = None) -> int | None:
        estimates = [part.estimate for part in self.partitions if method in (None, part.method)]
        return (
            sum(getattr(each, name) for each in estimates) if estimates and all(estimates) else None
        )

    @property
    def cycles(self) -> int | None:
        """The compiler's estimate for all the NPU's work, on the chip `estimated_on`."""
        return self._total("cycles")

    @property
    def traffic_bytes(self) -> int | None:
        return self._total("traffic_bytes")

    @property
    def uncosted_ops(self) -> int | None:
        """The compiler's own operators that the estimate leaves out."""
        return self._total("uncosted_ops")

    def to_dict(self) -> dict[str, Any]:
        plain = (
            "precision",
            "qnn_version",
            "size_bytes",
            "cycles",
            "estimated_on",
            "traffic_bytes",
        )
        return {
            "soc": asdict(self.soc),
            **{
                name: getattr(self, name)
                for name in (*plain, "uncosted_ops", "predicted_sqnr", "measured_sqnr")
            },
            "partitions": [
                {name: value for name, value in vars(part).items() if not name.startswith("_")}
                | {"estimate": part.estimate and asdict(part.estimate)}
                for part in self.partitions
            ],
            "fallbacks": [asdict(fallback) for fallback in self.fallbacks],
            "notes": self.notes,
        }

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
        if self.cycles is not None:
            nearest = (
                ""
                if self.estimated_on == self.soc.name
                else f", the nearest to {self.soc.name} that it models"
            )
            uncosted = (
                f"; {counted(self.uncosted_ops, 'operator')} not costed"
                if self.uncosted_ops
                else ""
            )
            lines["Cycles"] = (
                f"{self.cycles:,} "
                f"(the compiler's estimate for {self.estimated_on}{nearest}{uncosted})"
            )
            lines["Traffic"] = (
                f"{megabytes(self.traffic_bytes or 0)} to and from memory (estimated)"
            )
        figures = {
            "predicted from calibration": self.predicted_sqnr,
            "measured": self.measured_sqnr,
        }
        known = [f"{value:.1f} dB {how}" for how, value in figures.items() if value is not None]
        return lines | {"Accuracy": ", ".join(known) or "not checked; verify() does that"}

    def html(self, comparison: "Comparison | None" = None) -> str:
        """One self-contained page. A result of `hexport.compare` adds accuracy by layer."""
        return importlib.import_module("hexport.page").render(self, comparison)

    def __str__(self) -> str:
        lines = [f"{label:<10}{text}" for label, text in self.summary().items()]
        for number, part in enumerate(self.partitions):
            cycles = f"  {part.estimate.cycles:,} cycles" if part.estimate else ""
            lines.append(
                f"NPU  {part.method} #{number}  {part.mix}  {megabytes(part.context_bytes)}{cycles}"
            )
        return "\n".join(
            [*lines, *map(str, self.fallbacks), *(f"Note {note}" for note in self.notes)]
        )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def _operators(method: str, plan: Plan, first_partition: int) -> list[Operator]:
    placed = {node: index for index, part in enumerate(plan.partitions) for node in part.nodes}
    precisions = [_precisions(part.finished) for part in plan.partitions]
    running, shown = set(plan.program.operators), []
    for node in plan.program.operators:
        if node.target is operator.getitem:
            continue
        sources = (s.args[0] if s.target is operator.getitem else s for s in node.all_input_nodes)
        index = placed.get(node)
        if index is None:
            precision = "delegate" if is_delegate(node) else "CPU"
        else:
            precision = precisions[index].get(node.name, "folded")
        shown.append(
            Operator(
                method,
                node.name,
                operator_name(node),
                innermost_module(node),
                source_of(node),
                None if index is None else first_partition + index,
                precision,
                [source.name for source in sources if source in running],  # type: ignore[union-attr]
                plan.reasons.get(node, ""),
            )
        )
    return shown


def report_of(job: "Job", size: int) -> Report:
    partitions: list[PartitionReport] = []
    operators: list[Operator] = []
    version = None
    for method, plan in job.plans.items():
        operators += _operators(method, plan, len(partitions))
        for part in plan.partitions:
            assert part.compiled
            mix = Counter(each.precision for each in operators if each.partition == len(partitions))
            kinds, version = (
                Counter(node.op for node in part.finished.nodes),
                part.compiled.info.qnn_version,
            )
            known = part.finished, plan.options, part.compiled.estimates.get(method)
            partitions.append(
                PartitionReport(
                    method,
                    mix.total(),
                    dict(mix.most_common()),
                    dict(kinds),
                    len(part.compiled.binary),
                    *known,
                )
            )
    precision = job.recipe.precision + (" with overrides" if job.recipe.overrides else "")
    fallbacks = [fallback for plan in job.plans.values() for fallback in plan.fallbacks]
    return Report(
        plan.options.target,
        precision,
        version,
        size,
        partitions,
        fallbacks,
        operators,
        list(dict.fromkeys(note for plan in job.plans.values() for note in plan.notes)),
        job.predicted_sqnr,
    )
