"""`hexport.lower`: a model in, a .pte out."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import torch

from hexport.backend.analysis.accuracy import worst_sqnr
from hexport.backend.compat.pytorch import pytree
from hexport.backend.compile.emulation import on_emulator
from hexport.backend.errors import AccuracyError, InvalidInputError
from hexport.backend.formats import files
from hexport.backend.formats.specs import Options
from hexport.backend.ir.conversion import as_real, as_stored
from hexport.backend.progress import stage
from hexport.backend.socs import DEFAULT_SOC, Soc
from hexport.evaluation import judging
from hexport.evaluation.measures import Choice
from hexport.evaluation.samples import samples_of
from hexport.lowering.assembly import assemble
from hexport.lowering.capture import Inputs, quiet, run_eagerly
from hexport.lowering.job import Job, Model
from hexport.lowering.request import Default, Request, split_settings
from hexport.lowering.simulation import Flat, Simulation
from hexport.lowering.turns import sparing_the_collector
from hexport.partitioner.integer_outputs import Judge, reals_only
from hexport.quantizer.batches import fingerprint
from hexport.quantizer.recipe import Recipe
from hexport.report.evaluation import Evaluation
from hexport.report.summary import Report, report_of
from hexport.runtime import pte
from hexport.runtime.bundle import Bundle, Case
from hexport.runtime.contexts import EndEncodings, edge_encodings
from hexport.runtime.loading import load

_FP16_MIN_SQNR = 25.0
_CALLS_WITH_STATE = 4
_BEST_SCORES_DB = 40.0
"""The scores behind an index are not taken to be more precise than this."""


class Lowered:
    """A finished file, and what is known about it."""

    def __init__(self, job: Job, buffer: bytes) -> None:
        self.buffer = buffer
        self.recipe: Recipe = job.recipe
        """The precision of each part. Save it to repeat or edit what `auto` chose."""
        self.report: Report = report_of(job.plans, job.recipe, len(buffer), job.predicted_sqnr)
        self.report.buckets = [table.methods for table in job.buckets.values()]
        self.report.tradeoff = job.tradeoff
        self._interface, self._measure = job.interface.as_it_stands(), job.request.measure
        batches = job.quantizer.batches.values() if job.quantizer else ()
        self._calibrated_on = set[int]().union(*(each.seen for each in batches))
        self._captured = job.captured
        self._programs = {method: plan.program for method, plan in job.plans.items()}
        unset = isinstance(job.request.min_sqnr, Default)
        is_fp16_default = unset and not job.is_quantized
        self._threshold = _FP16_MIN_SQNR if is_fp16_default else job.request.threshold

    def save(self, path: files.PathLike) -> None:
        files.write(path, self.buffer)

    def encodings(self, method: str = "forward") -> EndEncodings:
        """The scale and zero point of each integer input and output; None for the others."""
        return edge_encodings(method, pte.read(self.buffer)[method])

    def _given(self, method: str, inputs: Any) -> Inputs:
        if method not in self._captured:
            raise InvalidInputError(
                f"There is no method {method!r}. The file has {[*self._captured]}."
            )
        given = self._captured[method].inputs if inputs is None else Inputs.of(inputs)
        if given is None:
            raise InvalidInputError("The program came with no example inputs. Pass some.")
        return given

    def _case(self, method: str, inputs: Any, state: dict[int, torch.Tensor]) -> Case:
        given, random = self._given(method, inputs), self._programs[method].random_outputs()
        expected = pytree.tree_leaves(run_eagerly(self._captured[method].model, given, state))
        kept = [None if position in random else x for position, x in enumerate(expected)]
        return Case(method, as_stored(Inputs.of(given).flat, self.encodings(method)[0]), kept)

    def bundle(self, inputs: Iterable[Any] | None = None, method: str = "forward") -> Bundle:
        """A test of the file against PyTorch: on each of `inputs`, or on every method's example."""
        examples = [(name, None) for name in self._captured]
        calls = examples if inputs is None else [(method, x) for x in inputs]
        return Bundle(self.buffer, [self._case(name, x, {}) for name, x in calls], self._threshold)

    def verify(self, inputs: Any = None, method: str | None = None) -> float:
        """Run the file and compare it with eager PyTorch, on the example inputs by default.

        Returns the worst output's SQNR in dB, and raises AccuracyError if that is too low.
        """
        with self._real() as run:
            return self._check(run, inputs, method)

    def simulation(self) -> Simulation:
        """A callable that takes and gives what the model does, and rounds as the file does."""
        return Simulation(self._interface)

    def evaluate(
        self,
        data: Iterable[Any],
        measure: Choice = None,
        labels: Iterable[Any] | None = None,
        method: str | None = None,
    ) -> Evaluation:
        """Set the simulation beside PyTorch on the data, by the measure that fits the task.

        The first samples also run on the real file, and AccuracyError is raised if that is worse.
        """
        interface, method = self._interface, self._interface.method(method)
        simulated, seen = interface.through(interface.on(interface.simulated()), method), 0

        def run(inputs: Any) -> Any:
            nonlocal seen
            seen += fingerprint(interface.flatten(method, inputs)) in self._calibrated_on
            return simulated(inputs)

        answered = judging.beside(interface.in_pytorch(method), samples_of(data, labels))
        model, choice = self._captured[method].model, measure or self._measure
        tally = judging.tally(answered, run, choice, model, judging.ON_THE_FILE)
        found = tally.evaluation("the simulation", functools.partial(interface.saturated, method))
        with self._real() as flat:
            found.checked_sqnr = tally.on_the_file(interface.through(flat, method))
        found.checked = len(tally.first)
        if seen:
            found.notes.append(f"Calibration saw {seen} of these, which flatters the figures.")
        self.report.evaluation = found
        return found

    @contextlib.contextmanager
    def _real(self) -> Iterator[Flat]:
        """The file's methods on real numbers. The emulator can load shared weights only apart."""
        options = self._interface.options
        if options.share_weights:
            yield self._interface.on(on_emulator(options))
            return
        with load(self.buffer) as model:
            encodings = functools.cache(self.encodings)

            def run(method: str, flat: list[Any]) -> list[Any]:
                given, results = encodings(method)
                return as_real(model.run_flat(method, as_stored(flat, given)), results)

            yield run

    def _check(self, run: Flat, inputs: Any = None, method: str | None = None) -> float:
        methods = [method] if method else list(self._captured)[: None if inputs is None else 1]
        rounds = _CALLS_WITH_STATE if any(p.initial_state() for p in self._programs.values()) else 1
        results, state = dict.fromkeys(methods, math.inf), dict[int, torch.Tensor]()
        for name in methods * rounds:
            before = {address: x.clone() for address, x in state.items()}
            case = self._case(name, inputs, state)
            given = self._given(name, inputs).flat
            outputs = list(run(name, Inputs.of(given).flat))[-len(case.expected) :]
            judge = Judge(self._programs[name], given, before)
            results[name] = min(results[name], self._score(name, case.expected, outputs, judge))
        name = min(results, key=results.__getitem__)
        self.report.measured_sqnr = results[name]
        if self._threshold is not None and not results[name] >= self._threshold:
            raise AccuracyError(
                f"{name} reaches {results[name]:.1f} dB against PyTorch, under the "
                f"{self._threshold:g} dB required. `hexport compare` names the layer at fault."
            )
        return results[name]

    def _score(
        self, method: str, expected: Sequence[Any], actual: list[Any], judge: Judge
    ) -> float:
        """Beside real outputs, integers may differ only as far as the reals' own error explains."""
        reals, explained_at = reals_only(expected), judge.level(expected, actual)
        if not any(isinstance(x, torch.Tensor) for x in reals):
            return explained_at
        measured = worst_sqnr([reals], [actual])
        usual = min(measured, self.report.predicted_sqnr or math.inf, _BEST_SCORES_DB)
        if self._threshold is not None and measured >= self._threshold and explained_at < usual - 5:
            raise AccuracyError(
                f"The integers that {method} gives differ from PyTorch's, by more than near ties "
                "explain. `hexport compare` names the layer at fault."
            )
        return measured


@overload
def lower(
    model: Model,
    example_inputs: Any = ...,
    soc: str | Soc = ...,
    precision: str | Recipe | Path = ...,
    calibration: Any = ...,
    **settings: Any,
) -> Lowered: ...


@overload
def lower(
    model: Model,
    example_inputs: Any,
    soc: list[str | Soc] | tuple[str | Soc, ...],
    precision: str | Recipe | Path = ...,
    calibration: Any = ...,
    **settings: Any,
) -> dict[str, Lowered]: ...


def lower(
    model: Model,
    example_inputs: Any = None,
    soc: str | Soc | Sequence[str | Soc] = DEFAULT_SOC,
    precision: str | Recipe | Path = "fp16",
    calibration: Any = None,
    **settings: Any,
) -> Lowered | dict[str, Lowered]:
    """Compile a model for the Hexagon NPU, leaving on the CPU only what must stay there.

    `model` may be a dict of methods, and `soc` a list, which gives a dict of results by SoC.
    docs/api.md describes the other `settings`.
    """
    asked, options = split_settings(settings)
    targets = targets_of(soc, options)
    results = finish(Job(model, example_inputs, Request(precision, calibration, **asked)), targets)
    return results[targets[0].soc.name] if isinstance(soc, str | Soc) else results


def targets_of(soc: str | Soc | Sequence[str | Soc], options: Mapping[str, Any]) -> list[Options]:
    if not soc and not isinstance(soc, str):
        raise InvalidInputError("Name at least one SoC.")
    return [
        Options.create(each, **options) for each in ([soc] if isinstance(soc, str | Soc) else soc)
    ]


def finish(
    job: Job, targets: Sequence[Options], described: Callable[..., Lowered] = Lowered
) -> dict[str, Lowered]:
    """A file for each SoC."""
    results, request = {}, job.request
    with quiet(), sparing_the_collector():
        with stage("Exporting"):
            job.prepare(targets)
        for target in targets:
            with stage(f"Compiling for {target.soc.name}"):
                job.compile(target)
            cpu = request.fallback == "xnnpack", request.cpu_copy
            with stage("Writing"):
                unplanned_ends = job.owns_memory or target.shared_buffer
                buffer = assemble(job.plans, *cpu, job.constant_methods, unplanned_ends)
            lowered = results[target.soc.name] = described(job, buffer)
            if job.predicted_sqnr is None and isinstance(request.min_sqnr, int | float):
                with stage("Checking on the emulator"):  # No simulation knows fp16's kernels.
                    lowered.verify()
    return results
