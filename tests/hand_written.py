"""A decoder with a cache, as a user might write it for `hexport.lower`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

import hexport

CHUNK, CONTEXT = 32, 128


class Cached(torch.nn.Module):
    """The model, unedited, with a cache of fixed size. hexport keeps buffers between calls."""

    def __init__(self, model: Any, context: int = CONTEXT) -> None:
        super().__init__()
        self.model, self.context, config = model, context, model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        for layer, kind in itertools.product(range(config.num_hidden_layers), ("keys", "values")):
            self.register_buffer(f"{kind}_{layer}", torch.zeros(1, heads, context, width))

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        visible = torch.arange(self.context) <= positions[:, None]
        return self.model(
            tokens,
            attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None],
            position_ids=positions[None],
            cache=_Writer(self, positions),
        ).logits


class _Writer(transformers.Cache):
    def __init__(self, owner: Cached, positions: torch.Tensor) -> None:
        super().__init__(layers=[])
        self.owner, self.positions = owner, positions

    def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> Any:
        return [
            self.owner.get_buffer(f"{kind}_{layer}").index_copy_(2, self.positions, new)
            for kind, new in (("keys", keys), ("values", values))
        ]


def steps(tokens: Sequence[int], size: int, start: int = 0) -> Iterator[tuple[torch.Tensor, ...]]:
    """The inputs of each call. Padding is harmless: its place in the cache is written over."""
    for first in range(start, len(tokens), size):
        chunk = [*tokens[first : first + size], *[0] * size][:size]
        yield torch.tensor([chunk]), torch.arange(first, first + size)


def lower(model: Cached, text: Sequence[int], chunk: int = CHUNK, **settings: Any) -> Any:
    """`text` is the tokens to calibrate on."""
    starts = range(0, len(text) - model.context + 1, model.context)
    passages = [text[start : start + model.context] for start in starts]
    calibration = {
        "prefill": [step for passage in passages for step in steps(passage, chunk)],
        "decode": [*steps(passages[-1], 1)][:: model.context // 8],
    }
    examples = {method: batches[0] for method, batches in calibration.items()}
    return hexport.lower(
        dict.fromkeys(examples, model), examples, calibration=calibration, **settings
    )
