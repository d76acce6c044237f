"""The model's own answers, which a file is held to."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.compat.pytorch import pytree
from hexport.llm.interception import attention_of
from hexport.lowering.capture import evaluating
from hexport.runtime.conversation import Conversation

_SINGLY = 3
_NARROW = torch.float16, torch.bfloat16


class InFloat32(TorchFunctionMode):
    """Widens each narrow weight only while it is used."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(x: Any) -> Any:
            if torch.is_tensor(x):
                return x.float() if x.dtype in _NARROW else x
            return torch.float32 if isinstance(x, torch.dtype) and x in _NARROW else x

        if getattr(function, "__name__", "") != "__get__":
            args, kwargs = pytree.tree_map(widened, (args, kwargs))
        return function(*args, **kwargs or {})


def logits_of(model: Any, tokens: Sequence[int], count: int, **encoder: Any) -> torch.Tensor:
    """After each of the last `count` tokens. Only its eager attention has every feature."""
    name, head = "decoder_input_ids" if encoder else "input_ids", model.get_output_embeddings()
    only_those = head.register_forward_pre_hook(lambda _, x: x[0][:, -count:])
    with only_those, evaluating(model), attention_of(model, "eager"), InFloat32():
        return model(**{name: torch.tensor([tokens])}, **encoder, use_cache=False).logits[0]


def _in_steps(ongoing: Conversation, tokens: Sequence[int], singly: int) -> Iterator[torch.Tensor]:
    yield ongoing.feed(tokens[: len(tokens) - singly])
    yield from (ongoing.feed([token]) for token in tokens[len(tokens) - singly :])


def agreement(model: Any, ongoing: Conversation, tokens: Sequence[int], **encoder: Any) -> float:
    """The worst SQNR of the logits after a prompt, and after each of a few more tokens."""
    singly = min(_SINGLY, len(tokens) - 1)
    expected = logits_of(model, tokens, singly + 1, **encoder)
    compare = functools.partial(_centred_sqnr, expected.shape[1])
    return min(map(compare, expected, _in_steps(ongoing, tokens, singly), strict=True))


def _centred_sqnr(vocabulary: int, expected: torch.Tensor, found: torch.Tensor) -> float:
    """What all the logits have in common says nothing. Nor do those that a file rules out."""
    allowed = found[:vocabulary] > -1e20
    if allowed.sum() < 2:
        return torch.inf
    return sqnr(*(x - x.mean() for x in (expected[allowed], found[:vocabulary][allowed])))
