"""`hexport.lower_llm`: a `transformers` model in, a file for an app's runner out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hexport.backend.errors import InvalidInputError
from hexport.backend.progress import stage
from hexport.backend.socs import DEFAULT_SOC, Soc
from hexport.llm import reference, samples, sources
from hexport.llm.anatomy import refusal
from hexport.llm.contract import Contract
from hexport.llm.decoder import Decoder
from hexport.llm.job import ContractJob, TaughtJob
from hexport.llm.lowered import LoweredLanguageModel
from hexport.llm.passages import opening, passage_length, passages, tokens_of
from hexport.llm.qualcomm_runner import QualcommRunner
from hexport.llm.seq2seq_runner import Seq2SeqRunner
from hexport.llm.teacher import Unlike
from hexport.llm.text_runner import TextRunner
from hexport.lowering.api import finish, targets_of
from hexport.lowering.capture import evaluating, quiet
from hexport.lowering.request import Default, Request, split_settings
from hexport.quantizer.recipe import Recipe

USUAL_CONTEXT, MOST_CONTEXT = 1024, 2**17
_RUNNERS: dict[str, type[TextRunner | QualcommRunner]] = {
    "executorch": TextRunner,
    "qualcomm": QualcommRunner,
}
_THE_RUNNERS_OWN = {
    "buckets",
    "padding",
    "dynamic_shapes",
    "input_ranges",
    "image_input",
    "integer_io",
}
_FIXED_RATIO, _AUTO_RATIO = 1.5, 1.05
_SAME_MODEL_DB = 50.0


def _require_size(name: str, size: Any, least: int, most: int) -> None:
    if not isinstance(size, int) or not least <= size <= most:
        raise InvalidInputError(
            f"{name} must be a whole number from {least} to {most}, not {size!r}."
        )


def _usual_context(config: Any) -> int:
    limits = (getattr(config, n, None) for n in ("max_target_positions", "max_position_embeddings"))
    return min([USUAL_CONTEXT, *filter(None, limits)])


def _contract(decoder: Decoder, runner: str, chunk: int | None, **prompt: str | None) -> Contract:
    vocabulary = len(decoder.tokenizer or ())
    if decoder.model.config.is_encoder_decoder:
        if runner != "executorch" or chunk not in (None, 1):
            raise InvalidInputError("Seq2SeqRunner runs such a model, one token at a time.")
        return Seq2SeqRunner(decoder, vocabulary, **prompt)
    if any(prompt.values()):
        raise InvalidInputError("language and task are for a model such as Whisper.")
    return _RUNNERS[runner](decoder, chunk, vocabulary)


def _require_same_model(contract: Contract) -> None:
    """A feature that we have not seen shows here, as a difference from the model's own logits."""
    (tokens, encoder), model = contract.trial(), contract.decoder.model
    with contract.decoder.exactly():
        found = reference.agreement(
            model, contract.conversation(contract.eagerly()), tokens, **encoder
        )
    contract.forget()
    if not found >= _SAME_MODEL_DB:
        raise refusal(
            model,
            f"run in steps with a cache of keys and values, its logits differ from its own "
            f"({found:.0f} dB). It has state, positions or a mask of another kind",
        )


def _job(contract: Contract, request: Request, most_ratio: Any) -> ContractJob:
    decoder, recipe = contract.decoder, request.recipe()
    needs_data = any(scheme.activation_bits for scheme in recipe.schemes)
    if not needs_data and (request.calibration is None or not request.is_quantized):
        return ContractJob(contract, samples.examples(contract, contract.trial()[0]), request)
    if isinstance(contract, Seq2SeqRunner):
        return ContractJob(contract, samples.of_answers(contract, request.calibration), request)
    tokens = tokens_of(request.calibration, decoder.tokenizer, decoder.anatomy.vocabulary)
    length = passage_length(len(tokens), decoder.context)
    text = passages(tokens, length, opening(decoder.tokenizer), decoder)
    if isinstance(most_ratio, Default):
        usual = _AUTO_RATIO if request.is_auto else _FIXED_RATIO
        most_ratio = None if request.min_sqnr is None else usual
    return TaughtJob(
        contract, samples.of_passage(contract, text[0][0][0].tolist()), request, text, most_ratio
    )


def lower_llm(
    model: Any,
    soc: str | Soc | Sequence[str | Soc] = DEFAULT_SOC,
    precision: str | Recipe | Path = "fp16",
    calibration: Any = None,
    context: int | None = None,
    chunk: int | None = None,
    runner: str = "executorch",
    *,
    tokenizer: Any = None,
    language: str | None = None,
    task: str | None = None,
    max_perplexity_ratio: float | Default | None = Default.BY_PRECISION,
    **settings: Any,
) -> Any:
    """Compile a `transformers` decoder or encoder-decoder, or the one of that name or folder.

    docs/language-models.md describes the arguments. The other `settings` are those of `lower`.
    """
    for name in _THE_RUNNERS_OWN & settings.keys():
        raise InvalidInputError(f"lower_llm takes no {name}: the runner fixes the inputs.")
    for name in settings.keys() & {"aim", "aim_data", "measure", "tradeoff"}:
        raise InvalidInputError(f"lower_llm takes no {name}: it aims at max_perplexity_ratio.")
    if runner not in _RUNNERS:
        raise InvalidInputError(f"runner must be {' or '.join(_RUNNERS)}, not {runner!r}.")
    asked, options = split_settings(settings)
    targets, request = targets_of(soc, options), Request(precision, calibration, **asked)
    if any(scheme.weight_bits == 4 for scheme in request.recipe().schemes) or request.is_auto:
        request = replace(request, thorough=asked.get("thorough", True))
    with stage("Loading the model"):
        model = sources.open_model(model)
    context = _usual_context(model.config) if context is None else context
    _require_size("context", context, 4, MOST_CONTEXT)
    _require_size("chunk", 1 if chunk is None else chunk, 1, context)
    with quiet(), evaluating(model), stage("Studying the model"):
        decoder = Decoder(
            model, sources.tokenizer_of(model, tokenizer), context, request.is_quantized
        )
        contract = _contract(decoder, runner, chunk, language=language, task=task)
        job = _job(contract, request, max_perplexity_ratio)
        _require_same_model(contract)
    try:
        results = finish(job, targets, LoweredLanguageModel)
    except Unlike:
        assert isinstance(job, TaughtJob)
        results = finish(job.unrotated(), targets, LoweredLanguageModel)
    return results[targets[0].soc.name] if isinstance(soc, str | Soc) else results
