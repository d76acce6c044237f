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
from hexport.report.language import Perplexity


class ContractJob(Job):
    def __init__(self, contract: Contract, calls: Calls, request: Request) -> None:
        """`calls` are samples of each method's inputs, the example first."""
        self.contract, self.owns_memory = contract, contract.owns_memory
        shapes, ranges = contract.dynamic_shapes, contract.input_ranges
        request = replace(request, calibration=calls, dynamic_shapes=shapes, input_ranges=ranges)
        examples = {method: samples[0] for method, samples in calls.items()}
        super().__init__(contract.methods, examples, request)
        self.perplexity: Perplexity | None = None
        self.scorer: Scorer | None = None

    @property
    def constant_methods(self) -> dict[str, Any]:
        return self.contract.constants


class TaughtJob(ContractJob):
    """Quantizes a decoder, and judges it by perplexity."""

    calibration_type = Taught
    rotates = True

    def __init__(
        self,
        contract: Contract,
        calls: Calls,
        request: Request,
        passages: list[Passage],
        most_ratio: float | None,
    ) -> None:
        super().__init__(contract, calls, request)
        self._arguments = contract, calls, request, passages, most_ratio
        self._most_ratio, (tokens, positions) = most_ratio, passages[0]
        self._models = {TEACHER: Teacher(contract.decoder), **self._models}
        own = {
            "calibration": passages,
            # With one token throughout, as in the others' examples, all are rescaled alike.
            "example_inputs": (tokens[:, :1].expand_as(tokens), positions),
            "input_ranges": {"positions": (0, contract.decoder.context - 1)},
        }
        for name, setting in own.items():
            self._settings[name] = {TEACHER: setting, **self._settings[name]}

    def prepare(self, targets: Sequence[Options], *more: Any) -> None:
        super().prepare(targets, *more)
        del self.captured[TEACHER]
        self._teacher = self.plans.pop(TEACHER)
        self.scorer = Scorer(self._teacher, self.contract.decoder)

    def unrotated(self) -> TaughtJob:
        """For when an operator that left the NPU has cut a stream, so that it cannot be turned."""
        again = TaughtJob(*self._arguments)
        again.rotates = False
        return again

    def _held_out(self) -> list[Any]:
        assert self.quantizer
        return self.quantizer.batches[TEACHER].for_prediction

    def quantize(self) -> None:
        assert self.quantizer and self.scorer
        while not self._teacher.draft():
            pass
        if self.rotates:
            self.quantizer.rotate(adds_layers=True)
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
