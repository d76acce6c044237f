"""Nests a method's flat outputs, and flattens its inputs, as the PyTorch model had them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError
from hexport.runtime.pte import MethodSpec


def _plain(spec: dict[str, Any]) -> dict[str, Any]:
    """The model's own classes are not known here. One with named fields becomes a dict."""
    if spec["type"] in (None, "builtins.list"):
        return spec
    keys = json.loads(spec["context"]) if str(spec["context"]).startswith("[") else [[None]]
    if keys and isinstance(keys[0], list):  # A dataclass lists its set fields, then its unset ones.
        keys = keys[0]
    is_named = len(keys) == len(spec["children_spec"]) and None not in keys
    kind, context = ("dict", json.dumps(keys)) if is_named else ("tuple", "null")
    return spec | {"type": f"builtins.{kind}", "context": context}


def _parse(notation: str, count: int, spare: int = 0) -> Any:
    """Containers of leaf numbers. Up to `spare` of the first leaves are outside them."""
    try:
        spec = pytree.treespec_loads(json.dumps(json.loads(notation, object_hook=_plain)))
        if 0 <= count - spec.num_leaves <= spare:
            return spec.unflatten(range(count - spec.num_leaves, count))
    except (ValueError, LookupError, TypeError, RecursionError, AssertionError):
        pass  # The stock runtime does without it too.
    return tuple(range(count))


def of(method: MethodSpec) -> tuple[Any, Any]:
    """How the method's inputs nest, and its outputs."""
    inputs, outputs = method.structures
    # Inputs that the method changes in place come back as extra outputs, ahead of the real ones.
    spare = len(method.changed_inputs)
    return _parse(inputs, len(method.inputs)), _parse(outputs, len(method.outputs), spare)


def input_names(method: MethodSpec) -> list[str]:
    """For each flat input, its keyword, or nothing if it is given by position."""
    names = [""] * len(method.inputs)
    match of(method)[0]:
        case (_, dict() as keywords):
            for name, index in keywords.items():
                if isinstance(index, int):
                    names[index] = name
    return names


def nest(shape: Any, leaves: Sequence[Any]) -> Any:
    return pytree.tree_map(leaves.__getitem__, shape)


def _leaves(shape: Any, given: Any) -> list[Any]:
    """In the model's own order, whatever order a dict's keys were given in."""
    if isinstance(shape, dict) and isinstance(given, Mapping):
        if shape.keys() != given.keys():
            raise InvalidInputError(f"Expected inputs named {list(shape)}, and got {list(given)}.")
        return [leaf for key in shape for leaf in _leaves(shape[key], given[key])]
    if all(isinstance(x, tuple | list) for x in (shape, given)) and len(shape) == len(given):
        return [leaf for pair in zip(shape, given, strict=True) for leaf in _leaves(*pair)]
    return pytree.tree_leaves(given)


def flatten(shape: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """Keyword inputs may also be given by position, after the others."""
    match shape:
        case (tuple() as positional, dict() as named):
            if keywords:
                later = list(named)[: max(len(arguments) - len(positional), 0)]
                extra = dict(zip(later, arguments[len(positional) :], strict=False))
                return _leaves(shape, (arguments[: len(positional)], extra | keywords))
            return _leaves(positional, arguments)
    if keywords:
        raise InvalidInputError("This method takes its inputs by position.")
    return pytree.tree_leaves(arguments)
