"""One step of a decoder, as a pure function of its tokens, its masks and its past."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from hexport.backend.compat.pytorch import pytree
from hexport.llm.anatomy import Anatomy, anatomy_of, blank_encoding, bound
from hexport.llm.embeddings import Table
from hexport.llm.interception import decode, replaced
from hexport.llm.reference import InFloat32
from hexport.lowering.capture import evaluating

Tensors = Sequence[torch.Tensor]
_SENTENCES = (
    "The ferry leaves at 7:45, unless the wind is too strong. Did you pack the map?\n"
    "Yes, and two apples, a torch and the key to the cabin by the lake."
)


@dataclass
class Step:
    """Keys are [1, heads, width, tokens], and values [1, heads, tokens, width]."""

    anatomy: Anatomy
    masks: Mapping[int | None, torch.Tensor]
    """By window, what is added to the scores: the past's columns, and then the new tokens'."""
    keys: Tensors
    values: Tensors
    distances: torch.Tensor | None = None
    """From each query back to each key, for a model that biases its scores by that."""
    encoded: Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = ()
    """The keys, values and mask of each attention to an encoder."""
    new_keys: list[torch.Tensor] = field(default_factory=list)
    new_values: list[torch.Tensor] = field(default_factory=list)
    _count: int = 0

    def mask(self, is_visible: Callable[..., Any]) -> None:
        return None

    def _extended(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
        layer = len(self.new_keys)
        self.new_keys.append(key.mT.float())
        self.new_values.append(value.float())
        return (
            torch.cat([self.keys[layer], self.new_keys[layer]], 3),
            torch.cat([self.values[layer], self.new_values[layer]], 2),
        )

    def attend(self, query: Any, key: Any, value: Any, _: Any, /, **settings: Any) -> torch.Tensor:
        kind, bias = self.anatomy.attentions[self._count], self.anatomy.biases.get(self._count)
        if kind.is_cross:
            keys, values, mask = self.encoded[self._count - len(self.new_keys)]
        else:
            (keys, values), mask = self._extended(key, value), self.masks[kind.window]
        self._count += 1
        group, cap = query.shape[1] // kind.key_heads, settings.get("softcap")
        scale = settings.get("scaling") or query.shape[-1] ** -0.5
        scores = query.float() * (scale / (cap or 1)) @ keys.repeat_interleave(group, 1)
        scores = scores.tanh() * cap if cap else scores
        if bias is not None:
            assert self.distances is not None
            scores = scores + F.embedding(self.distances, bias).permute(2, 0, 1)
        weights = (scores if mask is None else scores + mask).softmax(-1)
        return (weights @ values.repeat_interleave(group, 1)).transpose(1, 2).to(query.dtype)


class Decoder:
    def __init__(self, model: Any, tokenizer: Any, context: int, is_quantized: bool) -> None:
        self.model, self.tokenizer, self.context = model, tokenizer, context
        self._is_exact = False
        self.anatomy, self._encoded = anatomy_of(model, context), blank_encoding(model)
        self._embedding = model.get_decoder().get_input_embeddings()
        self.table = Table(self._embedding, is_quantized)

    @contextlib.contextmanager
    def exactly(self) -> Iterator[None]:
        """Run with the model's own embeddings, and in float32."""
        with replaced(self, "_is_exact", True), evaluating(self.model), InFloat32():
            yield

    def sample(self, count: int) -> list[int]:
        """Tokens to try the model on: text if there is a tokenizer, and else random ones."""
        if self.tokenizer:
            known = self.tokenizer(_SENTENCES).input_ids
            if known := [token for token in known if token < self.anatomy.vocabulary]:
                return (known * (count // len(known) + 1))[:count]
        seeded = torch.Generator().manual_seed(0)
        return torch.randint(len(self.table.rows), [count], generator=seeded).tolist()

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        own = functools.partial(type(self._embedding).forward, self._embedding)
        return own(tokens) if self._is_exact else self.table(tokens)

    def encode(self, source: torch.Tensor, *mask: torch.Tensor) -> torch.Tensor:
        """Runs the model's encoder, on our one table of embeddings if it has the decoder's."""
        encoder = self.model.get_encoder()
        if source.is_floating_point():
            return encoder(source.to(self.model.dtype))[0]
        if encoder.get_input_embeddings().weight is not self._embedding.weight:
            return encoder(source, *mask)[0]
        with replaced(encoder.get_input_embeddings(), "forward", lambda _: self.embed(source)):
            return encoder(source, *mask)[0]

    def blank_cache(self, length: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        layers = self.anatomy.layers
        return (
            [torch.zeros(1, each.key_heads, each.key_width, length) for each in layers],
            [torch.zeros(1, each.key_heads, length, each.value_width) for each in layers],
        )

    def _look_up(self, module: Any, positions: torch.Tensor, /, *given: Any, **named: Any) -> Any:
        def rows(table: torch.Tensor) -> torch.Tensor:
            return table[0].index_select(0, positions[0])[None].to(self.model.dtype)

        return pytree.tree_map(rows, self.anatomy.tables[module][bound(module, *given, **named)[0]])

    def __call__(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        step: Step,
        only: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The logits of every token, or `only` of one."""
        stand_ins: dict[torch.nn.Module, Callable[..., Any]] = {
            module: functools.partial(self._look_up, module, positions)
            for module in self.anatomy.tables
        }
        # A model that reshapes its tokens first would send them to the NPU and back.
        stand_ins[self._embedding] = lambda _: self.embed(tokens)
        if only is not None:
            head = self.model.get_output_embeddings()
            stand_ins[head] = lambda x: type(head).forward(head, x.index_select(1, only))
        return decode(self.model, step, tokens, positions, stand_ins, self._encoded).float()


def added_mask(distances: torch.Tensor, window: int | None) -> torch.Tensor:
    """Hides the keys that lie ahead of a query, or a window or more behind it."""
    visible = distances >= 0 if window is None else (distances >= 0) & (distances < window)
    return torch.where(visible, 0.0, -torch.inf)
