"""Texts and pairs of texts, through the model's tokenizer."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from hexport.backend.errors import InvalidInputError
from hexport.backend.ir.conversion import fitted
from hexport.data import folders, tables
from hexport.data.processors import Processor, Settings
from hexport.evaluation.samples import Sample

USUAL_TOKENS, _FEWEST_TOKENS = 128, 8
_TYPES = "token_type_ids"


def rows_in(path: Path, settings: Settings) -> Iterator[tables.Row]:
    for file in folders.found_in(path, tables.SUFFIXES):
        yield from tables.rows(file, settings.columns, settings.label_column)


class Text(Processor):
    kind = "text"
    suffixes = tables.SUFFIXES

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._tokenizer = self.load("AutoTokenizer")
        filler = self._tokenizer.pad_token_id or 0
        self.padding = {"input_ids": filler, "attention_mask": 0, _TYPES: 0}
        limits = (
            self._tokenizer.model_max_length,
            getattr(self.config, "max_position_embeddings", 0),
        )
        self._most = min(filter(None, limits))
        if not all(_FEWEST_TOKENS <= length <= self._most for length in settings.sizes):
            raise InvalidInputError(f"{name} takes from {_FEWEST_TOKENS} to {self._most:,} tokens.")

    @property
    def _lengths(self) -> Sequence[int]:
        return sorted(self.settings.sizes) or [min(USUAL_TOKENS, self._most)]

    def fit(self, path: Path) -> None:
        if not self.settings.names:
            has_pairs = any(
                row.texts[1:] for row in itertools.islice(rows_in(path, self.settings), 100)
            )
            is_typed = has_pairs and _TYPES in self._tokenizer.model_input_names
            self.settings.names = ["input_ids", "attention_mask", *[_TYPES] * is_typed]

    def _windows(self, row: tables.Row) -> list[dict[str, list[int]]]:
        """A long text is split. Of a pair, the first goes with each part of the second."""
        longest = self._lengths[-1]
        found = self._tokenizer(*row.texts, return_special_tokens_mask=True, verbose=False)
        columns = {name: found[name] for name in self.padding if name in found}
        if _TYPES not in self.settings.names and any(columns.get(_TYPES, ())):
            raise InvalidInputError(
                f"{row.where} is a pair, and the file was made for single texts."
            )
        if len(found["input_ids"]) <= longest:
            return [columns]
        last = [at for at, owner in enumerate(found.sequence_ids()) if owner == len(row.texts) - 1]
        start, end = (last[0], last[-1] + 1) if last else (longest, longest)
        if (room := longest - (len(found["input_ids"]) - (end - start))) < longest // 4:
            raise InvalidInputError(
                f"{row.where}: the first of the pair leaves too little of {longest} tokens for the "
                "second. Lower with a larger --length."
            )
        cuts = ((at, min(at + room, end)) for at in range(start, end, room))
        return [{n: x[:start] + x[a:b] + x[end:] for n, x in columns.items()} for a, b in cuts]

    def _padded(self, window: dict[str, list[int]], length: int) -> dict[str, Any]:
        ids = {name: torch.tensor([window[name]]) for name in self.settings.names}
        return {name: fitted(x, (1, length), self.padding[name]) for name, x in ids.items()}

    def examples(self, path: Path) -> list[dict[str, Any]]:
        first = {name: x[0].tolist() for name, x in super().examples(path)[0].items()}
        return [self._padded(first, length) for length in self._lengths]

    def prepared(self, path: Path) -> Iterator[Sample]:
        class_of, heads = functools.lru_cache(1024)(self.class_of), self.config.architectures or ()
        is_causal = any("CausalLM" in head or "LMHead" in head for head in heads)
        for row in rows_in(path, self.settings):
            label = class_of(row.label) if isinstance(row.label, str) else row.label
            label = None if is_causal else label
            windows = self._windows(row)
            for number, window in enumerate(windows, start=1):
                count = len(window["input_ids"])
                inputs = self._padded(window, next(n for n in self._lengths if n >= count))
                yield Sample(inputs, label, row.where, count, number, len(windows))
