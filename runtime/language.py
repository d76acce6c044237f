"""Generates text with a loaded language model."""

import functools
import importlib
import itertools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import files
from hexport.backend.formats.blob import Bytes
from hexport.backend.ir.conversion import as_real
from hexport.runtime import conversation as talk
from hexport.runtime import pte, tensors
from hexport.runtime.model import Model

CONTEXT, CHUNK = "get_max_context_len", "get_max_seq_len"
ENDS, START, WINDOW = "get_eos_ids", "decoder_start_token_id", "get_sliding_window"
TOKENIZER_SETTINGS = "tokenizer_config.json"
_UNFINISHED = "\ufffd"
"""A token can end in the middle of a character."""


def tokenizer_folder(path: files.PathLike) -> Path:
    return Path(f"{os.fspath(path).removesuffix('.pte')}.tokenizer")


def is_language_model(methods: Mapping[str, pte.MethodSpec]) -> bool:
    is_text = talk.FORWARD in methods and CHUNK in methods
    return CONTEXT in methods and (is_text or talk.ONE_TOKEN in methods or talk.DECODER in methods)


class LanguageModel(Model):
    def __init__(self, data: Bytes, methods: Mapping[str, pte.MethodSpec], path: Any) -> None:
        super().__init__(data, methods)
        self._path, self._turn = path, threading.Lock()
        self._latest: talk.Conversation | None = None
        self.context: int = self.run_flat(CONTEXT, [])[0]

    def _is_beside_a_tokenizer(self) -> bool:
        return bool(self._path) and (tokenizer_folder(self._path) / TOKENIZER_SETTINGS).is_file()

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The one that was saved beside the file. Another can be assigned."""
        if not self._is_beside_a_tokenizer():
            where = f"in {tokenizer_folder(self._path)}" if self._path else "for a file in memory"
            raise InvalidInputError(
                f"There is no tokenizer {where}. Give token ids, or set the model's `tokenizer`."
            )
        transformers = importlib.import_module("transformers")
        return transformers.AutoTokenizer.from_pretrained(tokenizer_folder(self._path))

    def _constants(self, name: str) -> list[Any]:
        return self.run_flat(name, []) if name in self.methods else []

    def _inputs_of(self, method: str) -> list[Any]:
        return [self._specs[method].values[index] for index in self._specs[method].inputs]

    def _handed(self) -> talk.Handed:
        _, *others = self._inputs_of(talk.ONE_TOKEN)
        mask_count = [len(spec.shape) for spec in others].index(2)
        cache, layers = others[mask_count + 1 :], len(others[mask_count + 1 :]) // 2
        blank = [
            torch.zeros(*spec.shape[:axis], self.context, *spec.shape[axis + 1 :])
            for spec, axis in zip(cache, [3] * layers + [2] * layers, strict=True)
        ]
        blank = [x.to(getattr(torch, cache[0].dtype)) for x in blank]
        window = self._constants(WINDOW)[0] if mask_count > 1 else None
        return talk.Handed(blank[:layers], blank[layers:], getattr(torch, others[0].dtype), window)

    def _in_reals(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        logits, *others = self.run_flat(method, inputs)
        return [*as_real([logits], self._logit_encodings[method]), *others]

    @functools.cached_property
    def _logit_encodings(self) -> dict[str, Any]:
        return {name: self.encodings(name)[1][:1] for name in (talk.PREFILL, talk.ONE_TOKEN)}

    def _for_encoder(self, source: Any) -> list[torch.Tensor]:
        wanted, *mask = self._inputs_of(talk.ENCODER)
        if not mask:
            return [tensors.as_tensor(source)]
        return [*talk.padded_with_mask(self._tokens(source, chat=False), wanted.shape[1])]

    def conversation(self, source: Any = None) -> talk.Conversation:
        """Starts a sequence, to `feed` tokens to. `source` is for the encoder, if there is one."""
        if talk.DECODER in self.methods:
            return talk.AfterEncoder(self.run_flat, self.context, self._for_encoder(source))
        if talk.ONE_TOKEN in self.methods:
            chunk = self._inputs_of(talk.PREFILL)[0].shape[1]
            return talk.WithHandedCache(self._in_reals, chunk, self._handed())
        return talk.Conversation(self.run_flat, self.context, self._constants(CHUNK)[0])

    def _tokens(self, prompt: Any, chat: bool | None) -> list[int]:
        if isinstance(prompt, str):
            if not (self.tokenizer.chat_template if chat is None else chat):
                return self.tokenizer(prompt).input_ids
            prompt = [{"role": "user", "content": prompt}]
        if not _is_text(prompt):
            return token_list(prompt)
        if not self.tokenizer.chat_template:
            raise InvalidInputError("The tokenizer has no chat template. Give plain text.")
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    def _answer(
        self, prompt: Any, most: int | None, temperature: float, chat: Any
    ) -> Iterator[int]:
        if temperature < 0 or (most is not None and most < 0):
            raise InvalidInputError("max_new_tokens and temperature cannot be negative.")
        has_encoder = talk.DECODER in self.methods
        tokens = self._constants(START) if has_encoder else self._tokens(prompt, chat)
        if not 0 < len(tokens) < self.context:
            raise InvalidInputError(
                f"The prompt has {len(tokens)} tokens. With a context of {self.context}, it needs "
                f"from 1 to {self.context - 1}, to leave room for an answer."
            )
        room = self.context - len(tokens)
        self._latest = ongoing = self.conversation(prompt)
        count = room if most is None else min(most, room)
        return itertools.islice(self._sampled(ongoing, tokens, temperature), count)

    def _sampled(
        self, ongoing: talk.Conversation, tokens: list[int], temperature: float
    ) -> Iterator[int]:
        ends = self._constants(ENDS)
        while True:
            with self._turn:
                if self._latest is not ongoing:
                    raise InvalidInputError("A later prompt has taken over this model's cache.")
                logits = ongoing.feed(tokens)
            if temperature:
                logits = (logits / temperature).softmax(0)
            tokens = [int(logits.multinomial(1) if temperature else logits.argmax())]
            if tokens[0] in ends:
                return
            yield tokens[0]

    def _pieces(self, tokens: Iterator[int]) -> Iterator[str]:
        so_far, shown, text = [], 0, ""
        for token in tokens:
            so_far.append(token)
            text = self.tokenizer.decode(
                so_far, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            if len(text) > shown and not text.endswith(_UNFINISHED):
                yield text[shown:]
                shown = len(text)
        if text[shown:]:
            yield text[shown:]

    def _answers_in_text(self, prompt: Any) -> bool:
        hears = talk.DECODER in self.methods and len(self._inputs_of(talk.ENCODER)) == 1
        has_tokenizer = "tokenizer" in vars(self) or self._is_beside_a_tokenizer()
        return has_tokenizer if hears else _is_text(prompt)

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        chat: bool | None = None,
    ) -> Iterator[Any]:
        """The answer as it comes: pieces of text for text, and token ids for token ids."""
        tokens = self._answer(prompt, max_new_tokens, temperature, chat)
        return self._pieces(tokens) if self._answers_in_text(prompt) else tokens

    def generate(self, prompt: Any, *settings: Any, **named: Any) -> str | list[int]:
        """All that `stream` gives."""
        answer = list(self.stream(prompt, *settings, **named))
        return "".join(answer) if self._answers_in_text(prompt) else answer


def _is_text(prompt: Any) -> bool:
    is_chat = isinstance(prompt, Sequence) and any(isinstance(x, Mapping) for x in prompt)
    return is_chat or isinstance(prompt, str)


def token_list(given: Any) -> list[int]:
    try:
        tokens = torch.atleast_2d(torch.as_tensor(given))
    except TypeError, ValueError, RuntimeError:
        raise InvalidInputError(f"Expected text or token ids, not {given!r:.60}.") from None
    if tokens.shape[:-1] != (1,) or (tokens.is_floating_point() and tokens.numel()):
        raise InvalidInputError(
            f"Token ids are integers of shape [1, n], not {tokens.dtype} {[*tokens.shape]}."
        )
    return tokens[0].tolist()
