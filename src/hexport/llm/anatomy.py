"""Learns what a decoder's attention and positions are like, by watching it run."""

import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import LoweringError
from hexport.llm.interception import decode

_TOKENS, _ENCODED = 2, 3
"""They differ, so that attention to the encoder shows in the number of its keys."""
_NOT_BUILT = {"s_aux": "attention sinks", "alibi": "ALiBi", "head_mask": "a mask of heads"}


class Attention(NamedTuple):
    key_heads: int
    key_width: int
    value_width: int
    is_cross: bool
    window: int | None
    """How many tokens a query sees, itself included, if that is fewer than the context."""
    is_biased: bool


@dataclass
class Anatomy:
    attentions: list[Attention] = field(default_factory=list)
    """In the order in which they run."""
    biases: dict[int, torch.Tensor] = field(default_factory=dict)
    """For some of them, what is added to each head's score: [distance, heads]."""
    tables: dict[torch.nn.Module, dict[Hashable, Any]] = field(default_factory=dict)
    """The results of modules that depend only on the position, for every position."""
    vocabulary: int = 0

    @property
    def layers(self) -> list[Attention]:
        """Those that have a cache."""
        return [each for each in self.attentions if not each.is_cross]

    @property
    def windows(self) -> list[int | None]:
        return list(dict.fromkeys(layer.window for layer in self.layers))


def refusal(model: Any, reason: str) -> LoweringError:
    return LoweringError(f"lower_llm cannot lower {type(model).__name__}: {reason}.")


def bound(module: torch.nn.Module, *given: Any, **named: Any) -> tuple[Hashable, dict[str, Any]]:
    """A call's arguments by name, after those that are not tensors, which tell calls apart."""
    arguments = inspect.signature(type(module).forward).bind(module, *given, **named).arguments
    _, *others = arguments.items()
    return repr([x for _, x in others if not torch.is_tensor(x)]), dict(others)


class _Watcher:
    def __init__(self, model: Any, context: int) -> None:
        self.model, self.context, self.found = model, context, Anatomy()
        self._tables: dict[int, torch.Tensor] = {}

    def mask(self, is_visible: Callable[..., Any]) -> torch.Tensor:
        """Stands for the window. A mask that is not a causal window gives 0."""
        keys, first = torch.arange(self.context), torch.tensor(0)
        queries = keys[:: max(self.context // 61, 1)].flip(0)[:, None]
        queries = queries + self.context - 1 - queries[0]
        visible = is_visible(first, first, queries, keys).expand(len(queries), -1)
        window, distances = visible[0].sum(), queries - keys
        return (window * torch.equal(visible, (distances >= 0) & (distances < window))).view(
            1, 1, 1, 1
        )

    def attend(self, query: Any, key: Any, value: Any, mask: Any, /, **settings: Any) -> Any:
        for name, feature in _NOT_BUILT.items():
            if settings.get(name) is not None:
                raise refusal(self.model, f"it has {feature}")
        is_cross, bias = key.shape[2] != query.shape[2], settings.get("position_bias")
        if not is_cross and (mask is None or mask.numel() > 1 or mask.item() < 1):
            raise refusal(self.model, "its mask is neither causal nor a sliding window")
        window = None if is_cross or mask.item() == self.context else int(mask.item())
        if is_biased := bias is not None and bool(bias.any()):
            by_distance = self._tables.setdefault(id(bias), bias[0, :, -1].flip(1).T.float())
            self.found.biases[len(self.found.attentions)] = by_distance
        shape = key.shape[1], key.shape[3], value.shape[3]
        self.found.attentions.append(Attention(*shape, is_cross, window, is_biased))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    def tabulate(self, module: torch.nn.Module, /, *given: Any, **named: Any) -> Any:
        """Stands in for a rotary embedding, whose angles fp16 would get wrong."""
        call, arguments = bound(module, *given, **named)
        in_float32 = {n: x.float() for n, x in arguments.items() if torch.is_tensor(x)}

        def at(count: int) -> Any:
            positions = {"position_ids": torch.arange(count)[None]}
            return type(module).forward(module, **arguments | in_float32 | positions)

        whole, start = at(self.context), pytree.tree_leaves(at(_TOKENS))
        tables = pytree.tree_leaves(whole)
        if all(x.is_floating_point() and x.shape[:2] == (1, self.context) for x in tables):
            if not all(a[:, :_TOKENS].allclose(b) for a, b in zip(tables, start, strict=True)):
                raise refusal(
                    self.model,
                    f"its rotary frequencies change before a context of {self.context}, which "
                    "would spoil the cache. Use a context within its original length",
                )
            self.found.tables.setdefault(module, {})[call] = whole
        return type(module).forward(module, *given, **named)


def _encodes_positions(module: torch.nn.Module) -> bool:
    takes_them = "position_ids" in inspect.signature(type(module).forward).parameters
    return takes_them and next(module.parameters(), None) is None


def blank_encoding(model: Any) -> torch.Tensor | None:
    """What an encoder might give, where only its shape matters."""
    if not model.config.is_encoder_decoder:
        return None
    return torch.zeros(1, _ENCODED, model.config.hidden_size, dtype=model.dtype)


def _watch(model: Any, context: int, count: int) -> Anatomy:
    watcher, tokens = _Watcher(model, context), torch.zeros(1, count, dtype=torch.long)
    rotaries = filter(_encodes_positions, model.modules())
    stand_ins = {module: functools.partial(watcher.tabulate, module) for module in rotaries}
    positions = torch.arange(context - count, context)[None]
    try:
        logits = decode(model, watcher, tokens, positions, stand_ins, blank_encoding(model))
    except IndexError:
        raise refusal(model, f"it has no positions for a context of {context}") from None
    except (RuntimeError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise refusal(
            model, f"it fails with transformers' attention interface ({error})"
        ) from error
    watcher.found.vocabulary = logits.shape[-1]
    return watcher.found


def anatomy_of(model: Any, context: int) -> Anatomy:
    found = _watch(model, context, _TOKENS)
    if not found.layers:
        raise refusal(model, "its layers do not use transformers' attention interface")
    return _watch(model, context, context) if found.biases else found  # To see every distance.
