"""The errors that hexport raises on purpose."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches


class HexportError(Exception):
    """Base of every error whose message is meant for the user."""


class InvalidInputError(HexportError, ValueError):
    """An argument, a tensor or a file that cannot be used as given."""


class QnnError(HexportError, RuntimeError):
    """Qualcomm's library is missing, refused a request, or died."""


class LoweringError(HexportError, RuntimeError):
    """The model cannot be lowered as asked."""


class AccuracyError(HexportError, RuntimeError):
    """The lowered model is further from PyTorch than allowed."""


class DeviceError(HexportError, RuntimeError):
    """A device cannot be reached, or cannot run the file."""


class Unsupported(HexportError):
    """Raised by a lowering to leave its node on the CPU. The message is the reason."""


def did_you_mean(name: str, known: Mapping[str, str] | Collection[str]) -> str:
    """A sentence to follow an error's first. A mapping gives the proper name for each spelling."""
    near = [known[n] if isinstance(known, Mapping) else n for n in get_close_matches(name, known)]
    return f" Did you mean {' or '.join(dict.fromkeys(near))}?" if near else ""
