"""A language model's finished file."""

import functools
from collections import Counter
from pathlib import Path
from typing import Any

from hexport.backend.errors import AccuracyError, InvalidInputError
from hexport.backend.formats import files
from hexport.backend.frontend.program import results_of
from hexport.backend.passes.state import written
from hexport.evaluation import judging
from hexport.llm import evaluating, reference
from hexport.llm.job import ContractJob
from hexport.llm.passages import opening, passage_length, passages, tokens_of
from hexport.llm.perplexity import Scorer
from hexport.lowering.api import Lowered
from hexport.lowering.request import Default
from hexport.lowering.simulation import Simulation, saturated_in
from hexport.partitioner.plan import Plan
from hexport.report.evaluation import Evaluation
from hexport.report.language import LanguageFigures, Perplexity
from hexport.runtime.language import TOKENIZER_SETTINGS, LanguageModel, tokenizer_folder
from hexport.runtime.loading import load

_QUANTIZED_MIN_SQNR = 5.0
"""Perplexity has judged the rounding. This only tells a file that works from one that does not."""
_TOKENS_ON_THE_FILE = 12
_OF_AN_EARLIER_MODEL = TOKENIZER_SETTINGS, "tokenizer.json", "chat_template.jinja"
"""Left beside a new file, these would be taken for its own."""


def _cpu_bytes(plan: Plan) -> dict[str, int]:
    found, stored = Counter[str](), plan.execution.stored_state
    sizes = {
        new: stored[x].dtype.itemsize for x, new in plan.program.updates().items() if x in stored
    }
    for node, reason in plan.reasons.items():
        for result in results_of(written(node)):
            found[reason] += int(result.numel()) * sizes.get(node, result.itemsize)
    return dict(found)


def _cache_bytes(plan: Plan) -> int:
    """The cache is the method's state, or else the inputs that its later outputs are added to."""
    program = plan.program
    handed = program.user_inputs[len(program.user_inputs) - len(program.user_outputs) + 1 :]
    ends = (pair for p in plan.partitions for pair in zip(p.inputs, p.finished.inputs, strict=True))
    sizes = {node: end.size * end.dtype.itemsize for node, end in ends}
    return sum(sizes.get(node, 0) for node in (*program.initial_state(), *handed))


def _figures(job: ContractJob) -> LanguageFigures:
    contract, plan = job.contract, job.plans[job.contract.per_token]
    compiled = {id(p.compiled): p.compiled for each in job.plans.values() for p in each.partitions}
    weights = sum(each.size for each in compiled.values() if each) + contract.decoder.table.bytes
    sizes = contract.decoder.context, contract.chunk, contract.per_token, weights
    return LanguageFigures(*sizes, _cache_bytes(plan), _cpu_bytes(plan), job.perplexity)


class LoweredLanguageModel(Lowered):
    def __init__(self, job: ContractJob, buffer: bytes) -> None:
        super().__init__(job, buffer)
        self._contract, self._scorer = job.contract, job.scorer
        self.tokenizer = job.contract.decoder.tokenizer
        self.report.language = _figures(job)
        if job.scorer and isinstance(job.request.min_sqnr, Default):
            self._threshold = _QUANTIZED_MIN_SQNR

    def save(self, path: files.PathLike) -> None:
        """The tokenizer goes beside the file, in a folder: `model.tokenizer` for `model.pte`."""
        super().save(path)
        folder = tokenizer_folder(path)
        for name in _OF_AN_EARLIER_MODEL:
            (folder / name).unlink(missing_ok=True)
        if self.tokenizer is not None and Path(path).is_file():
            with files.staged_for(folder) as scratch:
                self.tokenizer.save_pretrained(scratch)

    def verify(self, inputs: Any = None, method: str | None = None) -> float:
        """Run a prompt and a few more tokens, past any window, and compare the logits.

        `inputs` are those tokens, or what an encoder is to take. Returns the worst SQNR in dB.
        """
        if method:
            return super().verify(inputs, method)
        tokens, encoder = self._contract.trial(inputs)
        with load(self.buffer) as model:
            assert isinstance(model, LanguageModel)
            source = next(iter(encoder.values()), None)
            length = int(encoder["attention_mask"].sum()) if "attention_mask" in encoder else None
            ongoing = model.conversation(source if source is None else source[..., :length])
            found = reference.agreement(self._contract.decoder.model, ongoing, tokens, **encoder)
        self.report.measured_sqnr = found
        if self._threshold is not None and not found >= self._threshold:
            raise AccuracyError(
                f"The logits reach {found:.1f} dB against PyTorch, under the "
                f"{self._threshold:g} dB required."
            )
        return found

    def evaluate(self, data: Any, *others: Any, **settings: Any) -> Evaluation:
        """Perplexity and agreement on text or token ids, simulated. Its start runs on the file."""
        decoder, measure = self._contract.decoder, (*others, settings.pop("measure", None))[0]
        if settings or others[1:]:
            raise InvalidInputError("A language model is evaluated on text alone, by a measure.")
        evaluating.require_decoder(decoder.model)
        tokens = tokens_of(data, self.tokenizer, decoder.anatomy.vocabulary)
        length = (
            self._scorer.length if self._scorer else passage_length(len(tokens), decoder.context)
        )
        text = passages(tokens, length, opening(self.tokenizer), decoder)
        options = self._interface.options
        scorer = self._scorer or Scorer(
            evaluating.uncalibrated_teacher(decoder, text[0], self.recipe, options), decoder
        )
        answered = judging.beside(scorer.exact, evaluating.named(text, self.tokenizer))
        tally = judging.tally(answered, scorer.simulation(), measure, decoder.model)
        found = tally.evaluation("the simulation", functools.partial(saturated_in, scorer.plan))
        if not options.share_weights:
            found.checked, found.checked_sqnr = 1, self.verify(text[0][0][:, :_TOKENS_ON_THE_FILE])
        self.report.evaluation = found
        return found

    def simulation(self) -> Simulation:
        raise InvalidInputError("A language model has no such simulation. Use evaluate(text).")

    def perplexity(self, text: Any) -> Perplexity:
        """Of the quantized model, simulated, and of the fp32 one, on text or token ids."""
        if not self._scorer:
            raise InvalidInputError(
                "Perplexity is for a decoder that was quantized with calibration."
            )
        decoder = self._contract.decoder
        tokens = tokens_of(text, self.tokenizer, decoder.anatomy.vocabulary)
        return self._scorer(passages(tokens, self._scorer.length, opening(self.tokenizer), decoder))
