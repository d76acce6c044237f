"""The Snapdragon chips that hexport knows by name."""

import re
from dataclasses import dataclass

from hexport.backend.errors import InvalidInputError, did_you_mean


@dataclass(frozen=True)
class Soc:
    """A target chip. Build one yourself for a chip that is not in `SOCS`."""

    name: str
    id: int
    """QNN's number for the chip."""
    arch: int
    """The HTP version: 75 for V75."""
    vtcm_mb: int
    product: str = ""
    hvx_threads: int | None = None
    """Where a source gives the count. With None, the compiler plans for 4."""
    fp16: bool = True
    """If it is false, the compiler is not asked. docs/socs.md has the sources."""


SOCS = (
    Soc("SM7325", 35, 68, 2, "Snapdragon 778G", fp16=False),
    Soc("SM7550", 64, 73, 2, "Snapdragon 7 Gen 3", fp16=False),
    Soc("SM7675", 70, 73, 4, "Snapdragon 7+ Gen 3", fp16=False),
    Soc("SM7750", 86, 73, 4, "Snapdragon 7 Gen 4", fp16=False),
    Soc("SM8350", 30, 68, 4, "Snapdragon 888", fp16=False),
    Soc("SM8450", 36, 69, 8, "Snapdragon 8 Gen 1"),
    Soc("SM8475", 42, 69, 8, "Snapdragon 8+ Gen 1"),
    Soc("SM8550", 43, 73, 8, "Snapdragon 8 Gen 2"),
    Soc("SM8635", 68, 73, 4, "Snapdragon 8s Gen 3", fp16=False),
    Soc("SM8650", 57, 75, 8, "Snapdragon 8 Gen 3"),
    Soc("SM8735", 85, 73, 8, "Snapdragon 8s Gen 4", fp16=False),
    Soc("SM8750", 69, 79, 8, "Snapdragon 8 Elite", hvx_threads=6),
    Soc("SM8845", 97, 81, 8, "Snapdragon 8 Gen 5"),
    Soc("SM8850", 87, 81, 8, "Snapdragon 8 Elite Gen 5", hvx_threads=8),
    Soc("SC8380XP", 60, 73, 8, "Snapdragon X Elite"),
    Soc("SC8480XP", 88, 81, 8, "Snapdragon X2 Elite"),
    Soc("SA8255", 52, 73, 8),
    Soc("SA8295", 39, 68, 8),
    Soc("SA8540", 62, 68, 8, fp16=False),
    Soc("SA8797", 72, 81, 16),
    Soc("QCM6490", 93, 68, 2, fp16=False),
    Soc("QCS8300", 82, 75, 8),
    Soc("QCS8550", 66, 73, 8),
    Soc("QCS9100", 77, 73, 8),
    Soc("SAR2230P", 95, 81, 4, fp16=False),
    Soc("SSG2115P", 46, 73, 2, fp16=False),
    Soc("SSG2125P", 58, 73, 2, fp16=False),
    Soc("SW6100", 96, 81, 4, fp16=False),
    Soc("SXR1230P", 45, 73, 2, fp16=False),
    Soc("SXR2230P", 53, 69, 8),
    Soc("SXR2330P", 75, 79, 8),
)

USUAL_HVX_THREADS, MOST_HVX_THREADS = 4, 8
DEFAULT_SOC = "SM8650"
ESTIMATED_SOCS = ("QCS9100", "SA8255")
"""The chips for which Qualcomm's compiler estimates cycles."""


def _spelling(name: str) -> str:
    """Devices report a part with a suffix, as in SM8750P or SM8750-AC."""
    plain = re.sub(r"snapdragon|[\s_-]", "", name.lower())
    return re.sub(r"(?<=[a-z]\d{4})[a-z]{1,3}\d?$", "", plain)


_BY_SPELLING = {_spelling(name): soc for soc in SOCS for name in (soc.name, soc.product) if name}


def find_soc(soc: str | Soc) -> Soc:
    """Look a chip up by part number or product name, in any letter case."""
    if isinstance(soc, Soc):
        return soc
    spelling = _spelling(str(soc))
    if spelling in _BY_SPELLING:
        return _BY_SPELLING[spelling]
    hint = did_you_mean(spelling, {key: each.name for key, each in _BY_SPELLING.items()})
    raise InvalidInputError(
        f"Unknown SoC {soc!r}.{hint} The known ones are {', '.join(s.name for s in SOCS)}. "
        "Describe any other with hexport.Soc(name, id, arch, vtcm_mb)."
    )


def soc_by_id(number: int, arch: int, vtcm_mb: int) -> Soc:
    """The chip that a file describes, by its name if it has one."""
    known = (s for s in SOCS if (s.id, s.arch) == (number, arch) and vtcm_mb <= s.vtcm_mb)
    return next(known, Soc(f"SoC {number}", number, arch, vtcm_mb))
