"""Feeds tokens to a language model's methods, as each of the apps' runners does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hexport.backend.errors import InvalidInputError
from hexport.backend.ir.conversion import fitted

Run = Callable[[str, Sequence[Any]], Sequence[Any]]
"""From a method's name and flat inputs to its flat outputs."""

FORWARD, ENCODER, DECODER = "forward", "encoder", "text_decoder"
PREFILL, ONE_TOKEN = "prefill_forward", "kv_forward"
HIDDEN = -65535.0
"""What `qnn_llama_runner` puts in a mask of floats."""


class Conversation:
    """One sequence, from its start."""

    def __init__(self, run: Run, context: int, chunk: int) -> None:
        self.run, self.context, self.chunk, self.position = run, context, chunk, 0

    def _most_at_once(self) -> int:
        return self.chunk

    def _step(self, tokens: torch.Tensor) -> torch.Tensor:
        """As for `TextLLMRunner`: the file holds the cache."""
        return self.run(FORWARD, [tokens, torch.tensor([self.position])])[0][0]

    def feed(self, tokens: Sequence[int]) -> torch.Tensor:
        """The logits that follow these tokens."""
        if not 0 < len(tokens) <= self.context - self.position:
            raise InvalidInputError(
                f"{len(tokens)} tokens cannot follow {self.position} "
                f"in a context of {self.context}."
            )
        rest = torch.tensor([tokens])
        while rest.numel():
            count = self._most_at_once()
            now, rest = rest[:, :count].contiguous(), rest[:, count:]
            logits = self._step(now)
            self.position += now.numel()
        return logits


def padded_with_mask(tokens: Sequence[int], length: int) -> tuple[torch.Tensor, ...]:
    """What an encoder of text takes."""
    if not 0 < len(tokens) <= length:
        raise InvalidInputError(
            f"The prompt has {len(tokens)} tokens. The encoder takes 1 to {length}."
        )
    return tuple(fitted(torch.tensor([x]), (1, length), 0) for x in (tokens, [1] * len(tokens)))


class AfterEncoder(Conversation):
    """As for `Seq2SeqRunner`."""

    def __init__(self, run: Run, context: int, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__(run, context, 1)
        (self._encoded,) = run(ENCODER, inputs)

    def _step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.run(DECODER, [tokens, self._encoded, torch.tensor([self.position])])[0][0, 0]


@dataclass
class Handed:
    """What `qnn_llama_runner` holds and hands to a file."""

    keys: list[torch.Tensor]
    values: list[torch.Tensor]
    """Both are blank, with a place for each token of the context."""
    mask_type: torch.dtype = torch.float32
    window: int | None = None
    """If the file takes a second mask."""


class WithHandedCache(Conversation):
    def __init__(self, run: Run, chunk: int, handed: Handed) -> None:
        super().__init__(run, handed.keys[0].shape[3], chunk)
        self._handed = handed

    def _most_at_once(self) -> int:
        return self.chunk if self.position + self.chunk <= self.context else 1

    def _masks(self, positions: torch.Tensor) -> list[torch.Tensor]:
        past, dtype = torch.arange(self.context - len(positions)), self._handed.mask_type
        keys = torch.cat([past.where(past < self.position, self.context), positions])
        distances = (positions[:, None] - keys)[None, None]
        shown, hidden = (0, HIDDEN) if dtype.is_floating_point else (torch.iinfo(dtype).max, 0)
        return [
            torch.where((distances >= 0) & (distances < reach), shown, hidden).to(dtype)
            for reach in filter(None, (self.context, self._handed.window))
        ]

    def _step(self, tokens: torch.Tensor) -> torch.Tensor:
        count, start, handed = tokens.numel(), self.position, self._handed
        method, rows = (PREFILL, self.chunk) if count > 1 else (ONE_TOKEN, 1)
        positions = torch.arange(start, start + rows, dtype=torch.int32)
        caches = [*((x, 3) for x in handed.keys), *((x, 2) for x in handed.values)]
        past = [x.narrow(axis, 0, self.context - rows).contiguous() for x, axis in caches]
        given = fitted(tokens, (1, rows), 0).int(), *self._masks(positions), positions[None], *past
        logits, *added = self.run(method, given)
        for (cache, axis), new in zip(caches, added, strict=True):
            cache.narrow(axis, start, count).copy_(new.narrow(axis, 0, count))
        return logits[0, count - 1]
