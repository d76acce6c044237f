"""The number formats that a layer can run in."""

from dataclasses import dataclass

from hexport.backend.compile.process import has_fp16
from hexport.backend.errors import InvalidInputError, LoweringError, did_you_mean
from hexport.backend.socs import Soc


@dataclass(frozen=True)
class Scheme:
    name: str
    activation_bits: int | None
    """None is fp16."""
    weight_bits: int | None
    block_size: int | None = None
    """How many of a channel's weights share a scale."""
    factor_bits: int | None = None
    """Of the second factor in a product of two activations, if it is narrower than they are."""
    first_arch: int = 68
    """The oldest HTP that has kernels for it."""


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp16", None, None),
        Scheme("fp16a8w", None, 8),
        Scheme("16a16w", 16, 16, first_arch=73),
        Scheme("16a8w", 16, 8),
        Scheme("16a8w_kv8", 16, 8, factor_bits=8),
        Scheme("16a4w", 16, 4),
        Scheme("16a4w_kv8", 16, 4, factor_bits=8),
        Scheme("16a4w_block", 16, 4, block_size=32, first_arch=69),
        Scheme("8a8w", 8, 8),
        Scheme("8a4w", 8, 4),
    )
}
FP16 = SCHEMES["fp16"]


def find_scheme(name: str) -> Scheme:
    spelling = str(name).strip().lower()
    if spelling in SCHEMES:
        return SCHEMES[spelling]
    hint = did_you_mean(spelling, [*SCHEMES])
    raise InvalidInputError(f"Unknown precision {name!r}.{hint} Use one of {', '.join(SCHEMES)}.")


def is_supported(scheme: Scheme, soc: Soc) -> bool:
    return soc.arch >= scheme.first_arch and bool(scheme.activation_bits or has_fp16(soc))


def require_support(scheme: Scheme, soc: Soc) -> None:
    if not is_supported(scheme, soc):
        others = ", ".join(name for name, other in SCHEMES.items() if is_supported(other, soc))
        raise LoweringError(
            f"{soc.name} (HTP V{soc.arch}) cannot run {scheme.name}, only {others}."
        )
