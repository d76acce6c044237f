"""`hexport.lower`: a model in, a .pte out."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, overload

import torch
from torch.utils._pytree import tree_leaves

from hexport.assembly import assemble
from hexport.backend.errors import AccuracyError, InvalidInputError
from hexport.backend.formats import files
from hexport.backend.formats.specs import Options
from hexport.backend.ir.encoding import AnyEncoding
from hexport.backend.ir.ends import as_stored
from hexport.backend.progress import stage
from hexport.backend.socs import DEFAULT_SOC, Soc
from hexport.capture import Exportable, Inputs, quiet
from hexport.job import Default, Job, Request
from hexport.quantizer.recipe import Recipe
from hexport.report import Report, report_of
from hexport.runtime import buckets, pte
from hexport.runtime.bundle import Bundle, Case, score
from hexport.runtime.contexts import edge_encodings
from hexport.runtime.model import CPU_SUFFIX, load

_FP16_MIN_SQNR = 25.0


class Lowered:
    """A finished file, and what is known about it."""

    def __init__(self, job: Job, buffer: bytes) -> None:
        self.buffer = buffer
        self.recipe: Recipe = job.recipe
        """The precision of each part. Save it to repeat or edit what `auto` chose."""
        self.report: Report = report_of(job, len(buffer))
        self._captured = job.captured
        self._unpredictable = {
            method: plan.program.random_outputs() for method, plan in job.plans.items()
        }
        unset = isinstance(job.request.min_sqnr, Default)
        self._threshold = (
            _FP16_MIN_SQNR if unset and not job.is_quantized else job.request.threshold
        )

    def save(self, path: files.PathLike) -> None:
        files.write(path, self.buffer)

    def encodings(
        self, method: str = "forward"
    ) -> tuple[list[AnyEncoding | None], list[AnyEncoding | None]]:
        """The scale and zero point of each integer input and output; None for the others."""
        return edge_encodings(method, pte.read(self.buffer)[method])

    def _case(self, method: str, inputs: Any, state: dict[int, torch.Tensor]) -> Case:
        if method not in self._captured:
            raise InvalidInputError(
                f"There is no method {method!r}. The file has {list(self._captured)}."
            )
        given = self._captured[method].inputs if inputs is None else Inputs.of(inputs)
        if given is None:
            raise InvalidInputError("The program came with no example inputs. Pass some.")
        expected = tree_leaves(self._captured[method].run_eagerly(given, state))
        kept = [None if n in self._unpredictable[method] else x for n, x in enumerate(expected)]
        return Case(method, as_stored(Inputs.of(given).flat, self.encodings(method)[0]), kept)

    def bundle(self, inputs: Iterable[Any] | None = None, method: str = "forward") -> Bundle:
        """A test of the file against PyTorch: on each of `inputs`, or on every method's example."""
        calls = (
            [(name, None) for name in self._captured]
            if inputs is None
            else [(method, x) for x in inputs]
        )
        return Bundle(self.buffer, [self._case(name, x, {}) for name, x in calls], self._threshold)

    def verify(self, inputs: Any = None, method: str | None = None) -> float:
        """Run the file and compare it with eager PyTorch, on the example inputs by default.

        Returns the worst output's SQNR in dB, and raises AccuracyError if that is too low.
        """
        methods = [method] if method else list(self._captured)[: None if inputs is None else 1]
        results, state = {}, dict[int, torch.Tensor]()
        with load(self.buffer) as model:
            for case in (self._case(name, inputs, state) for name in methods):
                results[case.method] = score(
                    self.buffer, case, model.run_flat(case.method, case.inputs)
                )
        name = min(results, key=results.__getitem__)
        self.report.measured_sqnr = results[name]
        if self._threshold is not None and not results[name] >= self._threshold:
            raise AccuracyError(
                f"{name} reaches {results[name]:.1f} dB against PyTorch, under the "
                f"{self._threshold:g} dB required. `hexport compare` names the layer at fault."
            )
        return results[name]


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a `Request`, and the compile options."""
    names = [field.name for field in fields(Request)]
    options = {name: value for name, value in settings.items() if name not in names}
    for name in options.keys() - set(Options.names()):
        near = difflib.get_close_matches(name, [*names, *Options.names()], n=1)
        raise InvalidInputError(
            f"Unknown option {name}.{f' Did you mean {near[0]}?' if near else ''}"
        )
    return {name: settings[name] for name in names if name in settings}, options


Model = Exportable | Mapping[str, Exportable]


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
    targets = [
        Options.create(each, **options) for each in ([soc] if isinstance(soc, str | Soc) else soc)
    ]
    if not targets:
        raise InvalidInputError("Name at least one SoC.")
    job, results = Job(model, example_inputs, Request(precision, calibration, **asked)), {}
    with quiet():
        with stage("Exporting"):
            job.prepare(targets)
        for target in targets:
            with stage(f"Compiling for {target.soc.name}"):
                job.compile(target)
            copies = {
                name + CPU_SUFFIX: each.exported
                for name, each in job.captured.items()
                if job.request.cpu_copy
            }
            tables = {buckets.METHOD: buckets.to_json(job.buckets)} if job.buckets else {}
            buffer = assemble(job.plans, job.request.fallback == "xnnpack", copies, tables)
            results[target.soc.name] = Lowered(job, buffer)
    return results[targets[0].soc.name] if isinstance(soc, str | Soc) else results
