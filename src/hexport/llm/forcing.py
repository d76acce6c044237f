"""The rules that `generate` applies to a decoder's logits, for a runner that applies none."""

from typing import Any

import torch
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from hexport.backend.errors import InvalidInputError, did_you_mean
from hexport.llm.held_cache import NEVER


def _choice(what: str, name: str, known: dict[str, int]) -> list[int]:
    if name not in known:
        hint = did_you_mean(name, [*known]) if known else " It has none to choose from."
        raise InvalidInputError(f"The model has no {what} {name!r}.{hint}")
    return [known[name]]


def _opening(settings: Any, language: str | None, task: str | None) -> list[list[int]]:
    """The tokens that may come first, then those that may come second, and so on."""
    codes = {
        name.strip("<|>"): n for name, n in (getattr(settings, "lang_to_id", None) or {}).items()
    }
    tasks, found = getattr(settings, "task_to_id", None) or {}, []
    if language or codes:
        name = (language or "").lower().strip("<|>")
        found += [
            _choice("language", TO_LANGUAGE_CODE.get(name, name), codes)
            if name
            else [*codes.values()]
        ]
    if task or tasks:
        found += [_choice("task", task or "transcribe", tasks)]
    fixed = (getattr(settings, n, None) for n in ("no_timestamps_token_id", "forced_bos_token_id"))
    return found + [[token] for token in fixed if token is not None]


def rules(settings: Any, width: int, language: str | None, task: str | None) -> torch.Tensor | None:
    """What to add to the logits at each position. The last row holds from there on."""
    opening = _opening(settings, language, task)
    table = torch.zeros(len(opening) + 2, width)
    table[: len(opening)] = NEVER
    for position, allowed in enumerate(opening):
        table[position, allowed] = 0
    table[-2, [n for n in settings.begin_suppress_tokens or () if n < width]] = NEVER
    table[-2:, [n for n in settings.suppress_tokens or () if n < width]] = NEVER
    return table if table.any() else None
