"""Which scheme each part of a model runs in, and the TOML file that records it."""

import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tomli_w
from torch.fx import Node

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import files
from hexport.backend.frontend.selectors import Selector, names_of, selector_name
from hexport.quantizer.schemes import Scheme, find_scheme

VERSION = 1
_MAX_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Recipe:
    precision: str
    overrides: Mapping[Selector, str] = field(default_factory=dict)
    """Other precisions, by module path, module type or operator. The most particular one wins."""
    per_channel: bool = True
    """Whether each output channel of a layer has its own weight scale."""
    gptq: bool = False
    """Whether 4-bit weights are rounded as `thorough` rounds all."""

    def __post_init__(self) -> None:
        named = {selector_name(key): find_scheme(name).name for key, name in self.overrides.items()}
        object.__setattr__(self, "overrides", named)
        object.__setattr__(self, "precision", find_scheme(self.precision).name)

    def changed(self, overrides: Mapping[Selector, str], per_channel: bool = True) -> Recipe:
        per_channel = self.per_channel and per_channel
        return Recipe(self.precision, {**self.overrides, **overrides}, per_channel, self.gptq)

    @property
    def schemes(self) -> list[Scheme]:
        return list(map(find_scheme, dict.fromkeys([self.precision, *self.overrides.values()])))

    @property
    def outline(self) -> str:
        """A few words, such as `16a8w, 12 in 8a8w`."""
        counts = Counter(name for name in self.overrides.values() if name != self.precision)
        return ", ".join([self.precision, *(f"{n} in {name}" for name, n in counts.items())])

    def scheme_of(self, node: Node) -> Scheme:
        names = reversed(names_of(node) if self.overrides else [])
        chosen = (self.overrides[name] for name in names if name in self.overrides)
        return find_scheme(next(chosen, self.precision))

    def by_name(self, nodes: Iterable[Node]) -> Callable[[str], Scheme]:
        return {node.name: self.scheme_of(node) for node in nodes}.__getitem__

    def __str__(self) -> str:
        table = {"version": VERSION, **vars(self)}
        if not self.gptq:
            del table["gptq"]
        return f"# A hexport quantization recipe.\n{tomli_w.dumps(table)}"

    def save(self, path: files.PathLike) -> None:
        files.write(path, str(self).encode())

    @classmethod
    def load(cls, path: files.PathLike) -> Recipe:
        try:
            return cls._from_table(tomllib.loads(files.read_text(path, _MAX_BYTES)))
        except (tomllib.TOMLDecodeError, InvalidInputError, RecursionError) as error:
            raise InvalidInputError(f"Cannot use the recipe {path}: {error}") from None

    @classmethod
    def _from_table(cls, table: dict[str, Any]) -> Recipe:
        kinds = {"version": int, "precision": str, "per_channel": bool, "overrides": dict}
        kinds["gptq"] = bool
        if not {"version", "precision"} <= table.keys():
            raise InvalidInputError("it needs a version and a precision.")
        if isinstance(table["version"], int) and table["version"] != VERSION:
            raise InvalidInputError(
                f"it has version {table['version']}, and hexport reads {VERSION}."
            )
        for key, value in table.items():
            if key not in kinds:
                raise InvalidInputError(f"{key!r} is not one of {', '.join(kinds)}.")
            if not isinstance(value, kinds[key]):
                raise InvalidInputError(f"{key} must be a {kinds[key].__name__}, not {value!r}.")
        overrides = dict(_dotted(table.get("overrides", {})))
        switches = table.get("per_channel", True), table.get("gptq", False)
        return cls(table["precision"], overrides, *switches)


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted `encoder.pool` as tables within tables."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
