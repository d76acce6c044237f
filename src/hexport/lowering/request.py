"""What `lower` is asked for."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from hexport.backend.errors import InvalidInputError, did_you_mean
from hexport.backend.formats.specs import Options
from hexport.backend.frontend.selectors import Selector
from hexport.evaluation.measures import Choice, require_known
from hexport.lowering.capture import ImageInput
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.schemes import FP16

AUTO = "auto"
_FIXED_MIN_SQNR, _AUTO_MIN_SQNR = 15.0, 20.0
"""docs/benchmarks.md has the evidence."""


class Default(enum.Enum):
    BY_PRECISION = enum.auto()


@dataclass(frozen=True)
class Request:
    """The arguments of `lower` that are not compile options."""

    precision: str | Recipe | Path = "fp16"
    calibration: Any = None
    min_sqnr: float | Default | None = Default.BY_PRECISION
    overrides: Mapping[Selector, str] = field(default_factory=dict)
    per_channel: bool = True
    thorough: bool = False
    integer_io: bool = False
    keep_on_cpu: Collection[Selector] = ()
    strict: bool = False
    fallback: Literal["portable", "xnnpack"] = "xnnpack"
    cpu_copy: bool = False
    dynamic_shapes: Any = None
    buckets: Any = ()
    padding: Any = None
    input_ranges: Any = None
    image_input: ImageInput | None = None
    aim: Mapping[str, float] | None = None
    aim_data: Any = None
    measure: Choice = None
    tradeoff: bool = False

    def __post_init__(self) -> None:
        if self.fallback not in ("portable", "xnnpack"):
            raise InvalidInputError(f"fallback must be portable or xnnpack, not {self.fallback!r}.")
        require_known(self.measure)
        if self.aim is not None and not isinstance(self.aim, Mapping):
            raise InvalidInputError('aim must be a dict of figures, as {"top1_agreement": 0.99}.')
        if self.tradeoff and not self.is_auto:
            raise InvalidInputError('tradeoff shows what precision="auto" weighs, and needs that.')
        if not isinstance(self.keep_on_cpu, list | tuple | set | frozenset):
            object.__setattr__(self, "keep_on_cpu", [self.keep_on_cpu])

    @property
    def is_auto(self) -> bool:
        return isinstance(self.precision, str) and self.precision.lower() == AUTO

    def recipe(self) -> Recipe:
        """With `auto`, only where its search starts."""
        base = self.precision
        if isinstance(base, Path) or (isinstance(base, str) and base.endswith(".toml")):
            base = Recipe.load(base)
        if isinstance(base, str):
            base = Recipe("8a8w" if self.is_auto else base)
        if not isinstance(base, Recipe):
            raise InvalidInputError(
                f"precision must be a name, a Recipe or its file, not {base!r}."
            )
        return base.changed(self.overrides, self.per_channel)

    @property
    def is_quantized(self) -> bool:
        return self.recipe().schemes != [FP16]

    @property
    def threshold(self) -> float | None:
        if isinstance(self.min_sqnr, Default):
            return _AUTO_MIN_SQNR if self.is_auto and not self.aim else _FIXED_MIN_SQNR
        return self.min_sqnr


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a `Request`, and the compile options."""
    names = [field.name for field in fields(Request)]
    options = {name: value for name, value in settings.items() if name not in names}
    for name in options.keys() - set(Options.names()):
        hint = did_you_mean(name, [*names, *Options.names()])
        raise InvalidInputError(f"Unknown option {name}.{hint}")
    return {name: settings[name] for name in names if name in settings}, options
