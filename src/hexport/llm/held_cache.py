"""A decoder that keeps its cache in buffers, and takes any number of tokens up to a chunk."""

from typing import Any

import torch
import torch.nn.functional as F

from hexport.backend.frontend import node_marks
from hexport.llm.decoder import Decoder, Step, added_mask
from hexport.llm.interception import View

PADS = "it fills the tokens out to a chunk, and stops a call past the end of the context"
WIDENS = "the runner samples over the tokenizer's vocabulary, which is larger than the model's"
NEVER = -1e30


class HeldCache(View):
    def __init__(self, decoder: Decoder, chunk: int, vocabulary: int = 0) -> None:
        """The logits are filled out to `vocabulary`."""
        super().__init__(decoder.model)
        self.step, self.chunk = decoder, chunk
        self.missing = max(vocabulary - decoder.anatomy.vocabulary, 0)
        self.layers_with_cache = range(len(decoder.anatomy.layers))
        for kind, cache in zip(
            ("keys", "values"), decoder.blank_cache(decoder.context), strict=True
        ):
            for layer in self.layers_with_cache:
                self.register_buffer(f"{kind}_{layer}", cache[layer])

    def _filled_out(self, tokens: torch.Tensor, start: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """A chunk of tokens, their positions, and which is the last that was given.

        Spare rows repeat that token. Their places in the cache are written over before they are
        read. The last place is never read, so it takes those that would fall past the end.
        """
        rows, places = torch.arange(self.chunk), torch.arange(self.step.context)
        with node_marks.on_cpu(PADS):
            last = (tokens >= 0).long().sum(1) - 1
            # ExecuTorch's kernel refuses an index that is out of range.
            first = places.index_select(0, places.index_select(0, start + last) - last)
            positions = (first + rows).clamp(0, len(places) - 1)
            chunk = tokens.index_select(1, torch.minimum(rows, last))
            return chunk, positions, positions.int(), last.int()

    def _masks(self, positions: torch.Tensor) -> tuple[dict[int | None, torch.Tensor], Any]:
        rows, places = (torch.arange(n, dtype=torch.int32) for n in (self.chunk, self.step.context))
        within, back = rows[:, None] - rows, positions[:, None] - places
        is_past, masks = places < positions[:1], {}
        for window in self.step.anatomy.windows:
            visible = (
                is_past.expand(self.chunk, -1) if window is None else is_past & (back < window)
            )
            past = torch.where(visible, 0.0, -torch.inf)
            masks[window] = torch.cat([past, added_mask(within, window)], 1)
        return masks, torch.cat([back, within], 1).clamp(0, len(places) - 1)

    def after(self, tokens: torch.Tensor, start: torch.Tensor, encoded: Any = ()) -> torch.Tensor:
        """The logits after the last token, as [1, vocabulary]."""
        tokens, places, positions, last = self._filled_out(tokens, start)
        masks, distances = self._masks(positions)
        keys, values = (
            [self.get_buffer(f"{kind}_{layer}") for layer in self.layers_with_cache]
            for kind in ("keys", "values")
        )
        state = Step(self.step.anatomy, masks, keys, values, distances, encoded)
        only = last if self.chunk > 1 else None
        logits = self.step(tokens, positions[None], state, only)[:, 0]
        for axis, caches, rows in ((3, keys, state.new_keys), (2, values, state.new_values)):
            for cache, new in zip(caches, rows, strict=True):
                cache.index_copy_(axis, places, new)
        with node_marks.on_cpu(WIDENS):
            return F.pad(logits, (0, self.missing), value=NEVER) if self.missing else logits

    def forward(self, tokens: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        return self.after(tokens, start)
