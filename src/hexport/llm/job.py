"""One run of `lower_llm`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hexport.backend.errors import AccuracyError
from hexport.backend.formats.specs import Options
from hexport.backend.progress import stage
from hexport.llm import mixing
from hexport.llm.contract import Calls, Contract
from hexport.llm.passages import Passage
from hexport.llm.perplexity import Scorer
from hexport.llm.teacher import TEACHER, Taught, Teacher
from hexport.lowering.job import Job
from hexport.lowering.request import Request
from hexport.quantizer.rotation import rotate_streams
from hexport.report.language import Perplexity


class ContractJob(Job):
    def __init__(
        self, contract: Contract, calls: Calls, request: Request, **more_methods: Any
    ) -> None:
        """`calls` are samples of each method's inputs, the example first."""
        self.contract, self.owns_memory = contract, contract.owns_memory
        shapes, ranges = contract.dynamic_shapes, contract.input_ranges
        request = replace(request, calibration=calls, dynamic_shapes=shapes, input_ranges=ranges)
        examples = {method: samples[0] for method, samples in calls.items()}
        super().__init__(more_methods | contract.methods, examples, request)
        self.perplexity: Perplexity | None = None
        self.scorer: Scorer | None = None

    @property
    def constant_methods(self) -> dict[str, Any]:
        return self.contract.constants


class TaughtJob(ContractJob):
    """Quantizes a decoder, and judges it by perplexity."""

    calibration_type = Taught

    def __init__(
        self,
        contract: Contract,
        calls: Calls,
        request: Request,
        passages: list[Passage],
        most_ratio: float | None,
    ) -> None:
        teacher = {TEACHER: Teacher(contract.decoder)}
        super().__init__(contract, {TEACHER: [*passages], **calls}, request, **teacher)
        self._most_ratio = most_ratio
        # With one token throughout, as in the others' examples, all are rescaled alike for fp16.
        tokens, positions = passages[0]
        example = {TEACHER: (tokens[:, :1].expand_as(tokens), positions)}
        self._settings["example_inputs"] = {**self._settings["example_inputs"], **example}
        self._settings["input_ranges"] = {
            TEACHER: {"positions": (0, contract.decoder.context - 1)},
            **contract.input_ranges,
        }

    def prepare(self, targets: Sequence[Options], *more: Any) -> None:
        super().prepare(targets, *more)
        del self.captured[TEACHER]
        self._teacher = self.plans.pop(TEACHER)
        self.scorer = Scorer(self._teacher, self.contract.decoder)

    def _held_out(self) -> list[Any]:
        assert self.quantizer
        return self.quantizer.batches[TEACHER].for_prediction

    def quantize(self) -> None:
        assert self.quantizer and self.scorer
        while not self._teacher.draft():
            pass
        rotate_streams(
            [p.graph for p in self.quantizer.partitions if p not in self.quantizer.statistics]
        )
        self.quantizer.calibrate(equalize=False)
        if self.request.is_auto:
            with stage("Choosing each layer's precision"):
                judged = self.scorer, self._held_out(), self._most_ratio
                self.recipe = mixing.search(
                    self.quantizer.of(TEACHER), self.request.recipe(), *judged
                )
        with stage("Rounding the weights"):
            self.quantizer.apply(self.recipe)
        self.contract.store_ends(self.plans)

    def compile(self, options: Options) -> None:
        self._teacher.retarget(options)
        super().compile(options)

    def judge(self) -> None:
        assert self.scorer
        self.perplexity = found = self.scorer(self._held_out())
        if self._most_ratio is not None and not found.expected_ratio <= self._most_ratio:
            raise AccuracyError(
                f"In {self.recipe.precision}, the perplexity would be {found.expected_ratio:.2f} "
                f"times fp32's, over max_perplexity_ratio={self._most_ratio:g}. Use more bits, or "
                'precision="auto". A larger ratio, or None, accepts the model as it is.'
            )
