"""An encoder and its decoder, as `Seq2SeqRunner` calls them.

The runner passes one tensor from the one to the other. It holds the keys and values of every
attention to the encoder, so they are computed once.
"""

from collections.abc import Callable
from typing import Any

import torch

from hexport.backend.errors import InvalidInputError
from hexport.backend.frontend import node_marks
from hexport.llm import forcing
from hexport.llm.anatomy import refusal
from hexport.llm.contract import Contract
from hexport.llm.decoder import Decoder
from hexport.llm.held_cache import HeldCache
from hexport.llm.interception import View, decode
from hexport.llm.passages import tokens_of
from hexport.runtime import language
from hexport.runtime.conversation import (
    DECODER,
    ENCODER,
    AfterEncoder,
    Conversation,
    Run,
    padded_with_mask,
)

FORCES = "it fixes the first tokens, and rules out those that the model's settings suppress"
_LOUDEST = 4.0
"""No log-mel feature is larger, even of sound that was left in 16-bit steps."""


class _Recorder(list[torch.Tensor]):
    """Keeps what a decoder's layers make of the encoder's result, each as [1, rows, length]."""

    def mask(self, is_visible: Callable[..., Any]) -> None:
        return None

    def attend(self, query: Any, key: Any, value: Any, mask: Any, /, **settings: Any) -> Any:
        if key.shape[2] > 1:
            self.extend(x.mT.flatten(1, 2) for x in (key, value))
        return query.new_zeros(1, 1, query.shape[1], value.shape[3])


class _Encoder(View):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder.model)
        self.step = decoder

    def forward(self, source: torch.Tensor, *mask: torch.Tensor) -> torch.Tensor:
        rows, first = _Recorder(), torch.zeros(1, 1, dtype=torch.long)
        decode(self.step.model, rows, first, first, {}, self.step.encode(source, *mask))
        return torch.cat([x.float() for x in (*rows, *(x[None] for x in mask))], 1).half()


class _TextDecoder(HeldCache):
    def __init__(self, decoder: Decoder, vocabulary: int, rules: torch.Tensor | None) -> None:
        super().__init__(decoder, 1, vocabulary)
        self.rules = rules

    def forward(self, token: Any, encoded: Any, position: Any) -> torch.Tensor:  # type: ignore[override]
        crossed = [each for each in self.step.anatomy.attentions if each.is_cross]
        sizes = [each.key_heads * n for each in crossed for n in (each.key_width, each.value_width)]
        is_masked = encoded.shape[1] > sum(sizes)
        parts = [x.float() for x in encoded.split(sizes + [1] * is_masked, 1)]
        mask = torch.where(parts[-1] > 0, 0.0, -torch.inf) if is_masked else None
        by_head = [
            x.unflatten(1, (crossed[n // 2].key_heads, -1))
            for n, x in enumerate(parts[: len(sizes)])
        ]
        attended = [(k, v.mT, mask) for k, v in zip(by_head[::2], by_head[1::2], strict=True)]
        logits = self.after(token, position, attended)
        if self.rules is None:
            return logits[None]
        with node_marks.on_cpu(FORCES):
            rule = self.rules.index_select(0, position.clamp(0, len(self.rules) - 1))
            return (logits + rule)[None]


class Seq2SeqRunner(Contract):
    per_token = DECODER

    def __init__(self, decoder: Decoder, vocabulary: int, **prompt: str | None) -> None:
        super().__init__(decoder, 1)
        model, width = decoder.model, max(vocabulary, decoder.anatomy.vocabulary)
        self.hears = model.main_input_name != "input_ids"
        if self.hears and not hasattr(model.config, "num_mel_bins"):
            raise refusal(model, "its encoder takes neither tokens nor a fixed log-mel spectrum")
        rules = forcing.rules(model.generation_config, width, **prompt)
        self.methods = {
            ENCODER: _Encoder(decoder),
            DECODER: _TextDecoder(decoder, vocabulary, rules),
        }
        start = model.generation_config.decoder_start_token_id
        self.start = model.config.pad_token_id if start is None else start
        self.constants[language.START] = self.start
        self.input_ranges[ENCODER] = {0: (-_LOUDEST, _LOUDEST)} if self.hears else {1: (0, 1)}

    def _padded(self, source: Any) -> tuple[torch.Tensor, ...]:
        decoder = self.decoder
        if isinstance(source, str) and decoder.tokenizer:
            source = decoder.tokenizer(source).input_ids
        tokens = tokens_of([source], None, decoder.anatomy.vocabulary)
        return padded_with_mask(tokens, decoder.context)

    def for_encoder(self, source: Any = None) -> tuple[torch.Tensor, ...]:
        """From a spectrum, text or token ids. By default, from something made up."""
        decoder, config = self.decoder, self.decoder.model.config
        if not self.hears:
            return self._padded(decoder.sample(decoder.context // 2) if source is None else source)
        shape = 1, config.num_mel_bins, 2 * config.max_source_positions
        if source is None:
            return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1,)
        if getattr(source, "shape", None) != shape:
            raise InvalidInputError(f"The encoder takes features of the shape {[*shape]}.")
        return (torch.as_tensor(source).float(),)

    def conversation(self, run: Run, source: Any = None) -> Conversation:
        return AfterEncoder(run, self.decoder.context, self.for_encoder(source))

    def trial(self, source: Any = None) -> tuple[list[int], dict[str, torch.Tensor]]:
        names = self.decoder.model.main_input_name, "attention_mask"
        tokens = [self.start, *self.decoder.sample(min(7, self.decoder.context - 1))]
        return tokens, dict(zip(names, self.for_encoder(source), strict=False))
