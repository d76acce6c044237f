"""One run of `lower`: what was asked, and the steps from the model to compiled plans."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from hexport.backend import passes
from hexport.backend.compile import process
from hexport.backend.errors import AccuracyError, InvalidInputError
from hexport.backend.formats.specs import Options
from hexport.backend.frontend.decompose import normalized
from hexport.backend.frontend.program import Program
from hexport.backend.frontend.selectors import require_matches
from hexport.backend.frontend.value_survey import Survey
from hexport.backend.passes.engine import Choices
from hexport.backend.pipeline import settle
from hexport.lowering.aiming import Aim
from hexport.lowering.bucket_axes import followed_axes
from hexport.lowering.capture import Captured, Exportable, FromPixels, Inputs, capture
from hexport.lowering.request import AUTO, Request
from hexport.lowering.simulation import Interface
from hexport.partitioner.plan import Plan
from hexport.quantizer import auto
from hexport.quantizer.batches import Batches, require_data
from hexport.quantizer.calibration import Calibration
from hexport.quantizer.replay import replayable
from hexport.quantizer.schemes import require_support
from hexport.quantizer.sensitivity import worst_layers
from hexport.report.evaluation import Candidate
from hexport.runtime.buckets import METHOD as BUCKET_TABLE
from hexport.runtime.buckets import Buckets, to_json
from hexport.runtime.model import CPU_SUFFIX, NO_COPIES

Model = Exportable | Mapping[str, Exportable]
Taps = Callable[[Program, Sequence[Any] | None], set[Node]]


def _by_method(setting: Any, methods: Collection[str], option: str) -> Mapping[str, Any]:
    if not isinstance(setting, Mapping):
        if setting is None or (isinstance(setting, tuple) and not setting):
            return {}
        raise InvalidInputError(f"With several methods, {option} must be a dict by method.")
    if unknown := setting.keys() - set(methods):
        raise InvalidInputError(
            f"{option} names {sorted(unknown)}, and the methods are {[*methods]}."
        )
    return setting


class Job:
    calibration_type = Calibration
    owns_memory = False
    """Whether the app gives the methods the memory for their inputs and outputs."""

    def __init__(self, model: Model, inputs: Any, request: Request) -> None:
        self.request, self.recipe = request, request.recipe()
        self.is_quantized = request.is_quantized
        if request.integer_io and not self.is_quantized:
            raise InvalidInputError("integer_io needs a quantized precision, such as 8a8w.")
        self.captured: dict[str, Captured] = {}
        self.buckets: dict[str, Buckets] = {}
        self.calibration: dict[str, Any] = {}
        self._ranges: dict[str, Any] = {}
        self._as_given: dict[str, Any] = {}
        self.plans: dict[str, Plan] = {}
        self.quantizer: Calibration | None = None
        self.predicted_sqnr: float | None = None
        self.tradeoff: list[Candidate] = []
        self.interface = Interface(self.plans, self.captured, self.buckets, request.image_input)
        self._models = dict(model) if isinstance(model, Mapping) else {"forward": model}
        names = "calibration", "dynamic_shapes", "buckets", "padding", "input_ranges"
        settings = {"example_inputs": inputs} | {name: getattr(request, name) for name in names}
        self._settings = {
            name: _by_method(x, self._models, name)
            if isinstance(model, Mapping)
            else {"forward": x}
            for name, x in settings.items()
        }
        if not self._models or not all(
            isinstance(n, str) and n.isidentifier() for n in self._models
        ):
            raise InvalidInputError("Methods need names that are identifiers, such as 'decode'.")

    def prepare(self, targets: Sequence[Options], taps: Taps = lambda *_: set()) -> None:
        """All that does not depend on the chip. `taps` picks results to expose, for debugging."""
        in_fp16 = self.calibration_is_optional
        choices = passes.choices_for(targets[0], in_fp16=in_fp16, owns_file=True)
        process.start(targets[0])
        if self.is_quantized and not self.calibration_is_optional:
            for method in self._models:
                require_data(self._settings["calibration"].get(method))
        for method, model in self._models.items():
            self._capture(method, model, *(by.get(method) for by in self._settings.values()))
        self._require_free([BUCKET_TABLE, NO_COPIES], "hexport's own use")
        if self.request.cpu_copy:
            self._require_free([name + CPU_SUFFIX for name in self.captured], "a copy for the CPU")
        for target, scheme in itertools.product(targets, self.recipe.schemes):
            require_support(scheme, target.target)
        self._plan(targets[0], choices, taps)

    @property
    def calibration_is_optional(self) -> bool:
        """Rounding only the weights needs no ranges."""
        return not any(scheme.activation_bits for scheme in self.recipe.schemes)

    def _capture(self, method: str, model: Exportable, *settings: Any) -> None:
        example_inputs, calibration, dynamic_shapes, buckets, padding, input_ranges = settings
        examples = [] if example_inputs is None and buckets else [example_inputs]
        examples += buckets or ()
        self._as_given[method] = calibration = replayable(calibration)
        if image := self.request.image_input:
            model, examples = FromPixels(model, image), list(map(image.applied, examples))
            if calibration is not None:
                calibration = map(image.applied, calibration)
        if calibration is None and self.calibration_is_optional:
            calibration = examples
        calibration = replayable(calibration)
        if not buckets:
            self.captured[method] = capture(model, examples[0], dynamic_shapes)
            self.calibration[method], self._ranges[method] = calibration, input_ranges
            return
        if not isinstance(model, torch.nn.Module):
            raise InvalidInputError("Buckets need an nn.Module, which is exported once for each.")
        distinct = {tuple(getattr(x, "shape", x) for x in Inputs.of(e).flat): e for e in examples}
        names = [method, *(f"{method}_{number}" for number in range(1, len(distinct)))]
        self._require_free(names[1:], f"a bucket of {method}")
        for name, given in zip(names, distinct.values(), strict=True):
            self.captured[name] = capture(model, given)
        count = len(next(iter(distinct)))
        fills = list(padding) if isinstance(padding, Sequence) else [padding] * count
        if len(fills) != count:
            raise InvalidInputError(f"padding needs a value, or None, for each of {count} inputs.")
        is_padded = any(fill is not None for fill in fills)
        follows = followed_axes([self.captured[name] for name in names]) if is_padded else ()
        self.buckets[method] = Buckets(names, fills, follows)
        self.calibration |= dict.fromkeys(names, calibration)
        self._ranges |= dict.fromkeys(names, input_ranges)

    def _require_free(self, names: Collection[str], purpose: str) -> None:
        for name in self._models.keys() & names:
            raise InvalidInputError(
                f"The name {name!r} is needed for {purpose}. Rename that method."
            )

    @property
    def constant_methods(self) -> dict[str, Any]:
        found: dict[str, Any] = {BUCKET_TABLE: to_json(self.buckets)} if self.buckets else {}
        if any(name + CPU_SUFFIX in self.captured for name in self.captured):
            found[NO_COPIES] = True
        return found

    def _plan(self, options: Options, choices: Choices, taps: Taps) -> None:
        programs = {method: normalized(each.exported) for method, each in self.captured.items()}
        changed = [x for program in programs.values() for _, x in program.initial_state().values()]
        if changed and len(programs) > 1:
            programs = {m: Program(p.exported, p.graph, changed) for m, p in programs.items()}
        for program in programs.values():
            passes.run(passes.Stage.PROGRAM, program, choices)
        nodes = [node for program in programs.values() for node in program.graph.nodes]
        require_matches(self.request.keep_on_cpu, nodes, "keep_on_cpu")
        require_matches(self.recipe.overrides, nodes, "The recipe")
        paddings = {name: b.padding for b in self.buckets.values() for name in b.methods}
        batches = {}
        for name, program in programs.items() if self.is_quantized else ():
            label = name if len(programs) > 1 else ""
            batches[name] = Batches(self.calibration[name], program, label, paddings.get(name))
        surveys, totals = {}, set[int]()
        for method, program in programs.items():
            given = self.captured[method].inputs
            samples = [*([given.flat] if given else []), *(batches[method].kept if batches else [])]
            has_cpu = not self.request.strict
            surveys[method] = Survey(program, samples, self._ranges[method], totals, has_cpu)
        width = max((scheme.weight_bits or 16) for scheme in self.recipe.schemes) / 8
        for method, survey in surveys.items():
            plan = Plan(survey, options, choices, self.request.keep_on_cpu, False, max(width, 1))
            plan.taps = taps(survey.program, survey.samples[0] if survey.samples else None)
            self.plans[method] = plan
        if self.is_quantized:
            settings = self.recipe.per_channel, self.request.thorough, self.request.integer_io
            self.quantizer = self.calibration_type(dict(self.plans), batches, *settings)

    @functools.cached_property
    def _aim(self) -> Aim | None:
        request = self.request
        settings = request.measure, request.aim_data, self._as_given
        return Aim(self.interface, request.aim, *settings) if request.aim else None

    def _search(self, calibration: Calibration) -> None:
        least = -math.inf if self.request.threshold is None else self.request.threshold
        search = auto.Search(calibration, self.request.recipe(), least, self._aim)
        best = search.best()
        weighed = search.tradeoff() if self.request.tradeoff else ()
        self.recipe = next((recipe for recipe, _, verdict in weighed if not verdict.missed), best)
        self.tradeoff = [
            Candidate(recipe.outline, int(cycles), figures, not missed, recipe == self.recipe)
            for recipe, cycles, (figures, missed) in weighed
        ]

    def quantize(self) -> None:
        if not self.quantizer:
            return
        if self.request.is_auto or any(s.activation_bits for s in self.recipe.schemes):
            self.quantizer.rotate()
        # With 16-bit activations and 8-bit weights, equalization was measured to gain nothing.
        is_coarse = (s.activation_bits == 8 or s.weight_bits == 4 for s in self.recipe.schemes)
        self.quantizer.calibrate(equalize=any(is_coarse))
        if self.request.is_auto:
            self._search(self.quantizer)
        self.quantizer.apply(self.recipe)

    def compile(self, options: Options) -> None:
        for plan in self.plans.values():
            plan.retarget(options)
        settle(self.plans, self.quantize)
        if self.quantizer and self.quantizer.partitions:
            self.judge()
        if self._aim:
            self._aim.require(self.recipe.outline)

    def judge(self) -> None:
        assert self.quantizer
        self.predicted_sqnr = self.quantizer.predict()
        threshold = self.request.threshold
        if threshold is not None and not self.predicted_sqnr >= threshold:
            raise AccuracyError(
                f"In {AUTO if self.request.is_auto else self.recipe.precision}, the model would "
                f"reach {self.predicted_sqnr:.1f} dB, under min_sqnr={threshold:g}. Most of the "
                f"error comes from {worst_layers(self.quantizer, self.recipe)}. Give those more "
                'bits with overrides={name: "16a8w"} or "fp16", or use precision="auto", or '
                "thorough=True. A lower min_sqnr, or min_sqnr=None (--min-sqnr none on the "
                "command line), accepts the model as it is."
            )
