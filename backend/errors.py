"""The errors that hexport raises on purpose."""

import contextlib
from collections.abc import Iterator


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


class RefusedError(LoweringError):
    """Some nodes of a partition cannot run on the NPU after all."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__("; ".join(f"{name}: {reason}" for name, reason in reasons.items()))
        self.reasons = reasons
        """By the name of the FX node."""
        self.graph = ""

    @staticmethod
    @contextlib.contextmanager
    def within(graph: str) -> Iterator[None]:
        """Record which of several graphs a refusal is about."""
        try:
            yield
        except RefusedError as error:
            error.graph = graph
            raise
