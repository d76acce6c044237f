"""A decoder's perplexity on a user's text: simulated, or of a saved file one token at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.specs import Options
from hexport.backend.progress import counting
from hexport.evaluation import judging
from hexport.evaluation.samples import Sample
from hexport.llm import reference
from hexport.llm.decoder import Decoder
from hexport.llm.passages import Passage
from hexport.llm.teacher import Teacher
from hexport.lowering.capture import quiet
from hexport.lowering.job import Job
from hexport.lowering.request import Request
from hexport.partitioner.plan import Plan
from hexport.quantizer.recipe import Recipe
from hexport.report.evaluation import Evaluation
from hexport.runtime.language import LanguageModel

TOKENS_OF_A_SAVED_FILE = 64


def require_decoder(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise InvalidInputError("Perplexity on plain text needs a decoder that has no encoder.")


def uncalibrated_teacher(
    decoder: Decoder, example: Passage, recipe: Recipe, options: Options
) -> Plan:
    """For a file that needed no ranges, and so has no graph of whole passages yet."""
    request = Request(recipe, input_ranges={"positions": (0, decoder.context - 1)})
    job = Job(Teacher(decoder), example, request)
    with quiet():
        job.prepare([replace(options, print_passes=False)])
        while not (plan := job.plans["forward"]).draft():
            pass
        job.quantize()
    for part in plan.partitions:
        part.encoded = part.encoded if part.encoded.nodes else part.graph
    return plan


def named(passages: Sequence[Passage], tokenizer: Any) -> list[Sample]:
    def name(number: int, tokens: torch.Tensor) -> str:
        opening = f" ({tokenizer.decode(tokens[0, :8])!r}...)" if tokenizer else ""
        return f"passage {number}{opening}"

    return [Sample(each, name=name(n, each[0])) for n, each in enumerate(passages, start=1)]


def of_a_file(loaded: LanguageModel, model: Any, tokens: list[int]) -> Evaluation:
    require_decoder(model)
    tokens = tokens[: loaded.context]
    if len(tokens) < 2:
        raise InvalidInputError("The text has fewer than two tokens.")
    expected, ongoing = reference.logits_of(model, tokens, len(tokens)), loaded.conversation()
    rows = [ongoing.feed([token]) for token in counting(tokens, "Feeding", "token")]
    found = torch.stack(rows)[:, : expected.shape[1]].clamp(min=expected.min().item() - 99)
    centred = (x[None].log_softmax(-1) for x in (expected, found))
    sample, (exact, ours) = Sample(torch.tensor([tokens]), name=f"{len(tokens)} tokens"), centred
    return judging.tally([(sample, exact)], lambda _: ours, None, model).evaluation(loaded.place)
