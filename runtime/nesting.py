"""Nests a method's flat outputs, and flattens its inputs, as the PyTorch model had them."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError
from hexport.runtime.pte import MethodSpec

_FIELDS = "hexport.Fields"


class Fields(dict[str, Any]):
    """Stands for an output class that is not imported here. A field is a key and an attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The output has no {name!r}, only {', '.join(map(str, self))}.")
        return self[name]


pytree.register_pytree_node(
    Fields,
    lambda fields: (list(fields.values()), list(fields)),
    lambda values, keys: Fields(zip(keys, values, strict=True)),
    serialized_type_name=_FIELDS,
)


def _plain(spec: dict[str, Any], named_as: str = "builtins.dict") -> dict[str, Any]:
    """In place of one of the model's own classes, a dict if it has named fields, or a tuple."""
    if spec["type"] in (None, "builtins.list", "builtins.dict"):
        return spec
    keys = json.loads(spec["context"]) if str(spec["context"]).startswith("[") else [[None]]
    if keys and isinstance(keys[0], list):  # A dataclass lists its set fields, then its unset ones.
        keys = keys[0]
    is_named = len(keys) == len(spec["children_spec"]) and None not in keys
    kind, context = (named_as, json.dumps(keys)) if is_named else ("builtins.tuple", "null")
    return spec | {"type": kind, "context": context}


def _own_if_known(spec: dict[str, Any]) -> dict[str, Any]:
    """Nothing is imported for it, which a defaultdict would ask for."""
    name = spec["context"] if spec["type"] == "collections.namedtuple" else spec["type"]
    is_known = name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE and name != "collections.defaultdict"
    return spec if is_known else _plain(spec, _FIELDS)


def _parse(notation: str, count: int, hook: Any, spare: int = 0) -> Any:
    """A tree of so many leaves, less up to `spare`. The stock runtime does without one too."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError, AssertionError):
        spec = pytree.treespec_loads(json.dumps(json.loads(notation, object_hook=hook)))
        if 0 <= count - spec.num_leaves <= spare:
            return spec
    return pytree.tree_structure(tuple(range(count)))


class Nesting:
    def __init__(self, method: MethodSpec) -> None:
        (inputs, outputs), count = method.structures, len(method.inputs)
        self.inputs = _parse(inputs, count, _plain).unflatten(range(count))
        """Containers of the inputs' positions."""
        # Inputs that the method changes in place come back too, ahead of the real outputs.
        spare = len(method.changed_inputs)
        self._outputs = _parse(outputs, len(method.outputs), _own_if_known, spare)

    def nested(self, outputs: Sequence[Any]) -> Any:
        return self._outputs.unflatten(outputs[len(outputs) - self._outputs.num_leaves :])


def input_names(method: MethodSpec) -> list[str]:
    """For each flat input, its keyword, or nothing if it is given by position."""
    names = [""] * len(method.inputs)
    match Nesting(method).inputs:
        case (_, dict() as keywords):
            for name, index in keywords.items():
                if isinstance(index, int):
                    names[index] = name
    return names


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
