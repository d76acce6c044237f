"""Cuts a user's text or token ids into passages of one length."""

from collections.abc import Iterable
from typing import Any

import torch

from hexport.backend.errors import InvalidInputError
from hexport.llm.decoder import Decoder
from hexport.runtime.language import token_list

_LONGEST, _FEWEST = 512, 4
MOST_TOKENS = 2**22

Passage = tuple[torch.Tensor, torch.Tensor]
"""Its tokens and their positions."""


def opening(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text."""
    start = tokenizer and tokenizer.bos_token_id
    return [start] if tokenizer and tokenizer("a").input_ids[:1] == [start] else []


def tokens_of(data: Any, tokenizer: Any, vocabulary: int) -> list[int]:
    items = [data] if isinstance(data, str | torch.Tensor) else data
    if not isinstance(items, Iterable):
        raise InvalidInputError(
            "Quantizing a language model needs calibration=: text, or token ids of shape [1, n]."
        )
    found: list[int] = []
    for item in items:
        if isinstance(item, str) and not tokenizer:
            raise InvalidInputError("Text needs a tokenizer. Give tokenizer=, or token ids.")
        plain = {"add_special_tokens": False, "verbose": False}
        found += tokenizer(item, **plain).input_ids if isinstance(item, str) else token_list(item)
        if len(found) > MOST_TOKENS:
            raise InvalidInputError(f"The text is over the limit of {MOST_TOKENS:,} tokens.")
    for token in (token for token in found if not 0 <= token < vocabulary):
        raise InvalidInputError(f"The token {token} is outside the vocabulary of {vocabulary}.")
    return found


def passage_length(tokens: int, context: int) -> int:
    if tokens < 2 * _FEWEST:
        raise InvalidInputError(f"Calibration has only {tokens} tokens. Give a few thousand.")
    return min(context, _LONGEST, tokens // _FEWEST)


def passages(tokens: list[int], length: int, start: list[int], decoder: Decoder) -> list[Passage]:
    """With rotary positions only distances matter, so the passages spread over the context."""
    step, found = length - len(start), []
    offsets = decoder.context // length if decoder.anatomy.tables else 1
    for number, first in enumerate(range(0, len(tokens) - step + 1, step)):
        positions = torch.arange(length, dtype=torch.int32) + number % offsets * length
        found.append((torch.tensor([start + tokens[first : first + step]]), positions[None]))
    if not found:
        raise InvalidInputError(f"The text has {len(tokens)} tokens, and needs at least {step}.")
    return found
