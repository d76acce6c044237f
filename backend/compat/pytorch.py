"""PyTorch's private names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree

pytree = _pytree


def schema(operator: Any) -> Any:
    return operator._schema


def is_composite(operator: Any) -> bool:
    """Whether PyTorch defines it by other operators."""
    return operator._can_decompose()


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def fake_mode(fake: Any) -> Any:
    """The context in which tensors like this traced one are made."""
    return fake.fake_mode


def real_tensors(fakes: Mapping[Any, Any]) -> dict[Any, torch.Tensor]:
    """The tensors that these fake ones were made from, where those still exist.

    ExecuTorch hands a partitioner fake weights, but deciding what HTP can run takes their values.
    """
    originals = {}
    for mode in {fake.fake_mode for fake in fakes.values() if isinstance(fake, FakeTensor)}:
        converter = mode.fake_tensor_converter.meta_converter
        for real, number in converter.describer.lookup_tensor.items():
            if not isinstance(real, FakeTensor):
                originals[id(converter.tensor_memo.get(number))] = real
    found = {k: originals.get(id(x)) if isinstance(x, FakeTensor) else x for k, x in fakes.items()}
    return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}
