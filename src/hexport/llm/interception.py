"""Runs an unedited model with our own attention, through transformers' attention interface."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface

_NAME = "hexport"


class Interceptor(Protocol):
    def attend(self, query: Any, key: Any, value: Any, mask: Any, /, **settings: Any) -> Any:
        """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width]."""

    def mask(self, is_visible: Callable[..., Any]) -> torch.Tensor | None:
        """Whatever it gives reaches `attend` as the mask."""


_current = ContextVar[Interceptor]("interceptor")


def _attention(module: torch.nn.Module, *operands: Any, **settings: Any) -> Any:
    return _current.get().attend(*operands, **settings), None


def _mask(*, mask_function: Callable[..., Any], **_: Any) -> torch.Tensor | None:
    return _current.get().mask(mask_function)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute of this one object, for a while."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextlib.contextmanager
def attention_of(model: torch.nn.Module, name: str) -> Iterator[None]:
    """Has the model use that implementation, for a while."""
    configs = {id(m.config): m.config for m in model.modules() if hasattr(m, "config")}
    with contextlib.ExitStack() as stack:
        for config in configs.values():
            stack.enter_context(replaced(config, "_attn_implementation_internal", name))
        yield


def decode(
    model: Any,
    interceptor: Interceptor,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    stand_ins: Mapping[torch.nn.Module, Callable[..., Any]],
    encoded: torch.Tensor | None = None,
) -> torch.Tensor:
    """The decoder's logits. `stand_ins` run in place of some modules."""
    prefix = "" if encoded is None else "decoder_"
    arguments: dict[str, Any] = {f"{prefix}input_ids": tokens, "use_cache": False}
    if f"{prefix}position_ids" in inspect.signature(model.forward).parameters:
        arguments[f"{prefix}position_ids"] = positions
    if encoded is not None:
        arguments["encoder_outputs"] = (encoded,)
    with attention_of(model, _NAME), contextlib.ExitStack() as stack:
        stack.callback(_current.reset, _current.set(interceptor))
        for module, forward in stand_ins.items():
            stack.enter_context(replaced(module, "forward", forward))
        return model.forward(**arguments, return_dict=True).logits


class View(torch.nn.Module):
    """Has the model's modules as its own, so that their paths stay those that the user knows."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)
