"""The errors that hexport raises on purpose."""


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
