"""Finds the PyTorch kernel for each operator that a .pte leaves on the CPU."""

import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from hexport.backend.compat.pytorch import schema
from hexport.backend.errors import InvalidInputError

Kernel = Callable[[list[Any]], Any]
"""Takes the instruction's arguments. What it returns, unless None, replaces the last of them."""

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg mod floordiv truediv".split()},
    **{name: getattr(operator, name) for name in "eq ge gt le lt".split()},
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "sym_float": float,
    "sym_int": int,
    "sym_max": max,
    "sym_min": min,
    "sym_not": operator.not_,
    "sym_ite": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "sym_size": torch.Tensor.size,
    "sym_numel": torch.numel,
    "_local_scalar_dense": torch.Tensor.item,
    "et_view": torch.Tensor.reshape,
}


def _copy(arguments: list[Any]) -> None:
    arguments[-1].resize_(arguments[0].shape).copy_(arguments[0])


def _copy_index(arguments: list[Any]) -> None:
    target, row, index = arguments[:3]
    if index >= len(target):
        target.resize_(index + 1, *row.shape)
    target[index] = row


_EXECUTORCH_ONLY: dict[str, Kernel] = {
    "dim_order_ops::_clone_dim_order": _copy,
    "dim_order_ops::_to_dim_order_copy": _copy,
    "dim_order_ops::_empty_dim_order": lambda arguments: arguments[-1].resize_(arguments[0]),
    "executorch_prim::et_copy_index": _copy_index,
}


def find(name: str, overload: str) -> Kernel:
    namespace, _, short = name.partition("::")
    if name in _EXECUTORCH_ONLY:
        return _EXECUTORCH_ONLY[name]
    if short in _ON_NUMBERS and (namespace == "executorch_prim" or "_" in short):
        return lambda arguments: _ON_NUMBERS[short](*arguments[:-1])
    if namespace == "quantized_decomposed":
        importlib.import_module("hexport.backend.compat.export")
        importlib.import_module("executorch.kernels.quantized")
    try:
        target = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
        parameters = schema(target).arguments
    except AttributeError, RuntimeError, ValueError:
        raise InvalidInputError(
            f"The file needs a CPU kernel for {name}.{overload}. If that operator is your own, "
            "import the library that registers its out variant first."
        ) from None
    # A file is data: it may compute on its own tensors, and not, say, read other files.
    if not any(p.alias_info and p.alias_info.is_write for p in parameters) or "file" in short:
        raise InvalidInputError(f"{name}.{overload} is not an operator that ExecuTorch can run.")
    count = sum(not parameter.kwarg_only for parameter in parameters)
    keywords = [parameter.name for parameter in parameters[count:]]

    def run(arguments: list[Any]) -> None:
        target(*arguments[:count], **dict(zip(keywords, arguments[count:], strict=False)))

    return run
