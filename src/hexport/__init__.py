"""An ExecuTorch back end for Qualcomm's Hexagon NPU."""

from typing import TYPE_CHECKING

from hexport._lazy import lazy_names

if TYPE_CHECKING:
    from hexport.backend.errors import AccuracyError as AccuracyError
    from hexport.backend.errors import DeviceError as DeviceError
    from hexport.backend.errors import HexportError as HexportError
    from hexport.backend.errors import InvalidInputError as InvalidInputError
    from hexport.backend.errors import LoweringError as LoweringError
    from hexport.backend.errors import QnnError as QnnError
    from hexport.backend.errors import Unsupported as Unsupported
    from hexport.backend.formats.checksum import with_checksum as with_checksum
    from hexport.backend.frontend.registry import lowers as lowers
    from hexport.backend.socs import Soc as Soc
    from hexport.capture import ImageInput as ImageInput
    from hexport.debugging import Comparison as Comparison
    from hexport.debugging import compare as compare
    from hexport.inspection import inspect as inspect
    from hexport.lowering import Lowered as Lowered
    from hexport.lowering import lower as lower
    from hexport.quantizer.recipe import Recipe as Recipe
    from hexport.report import Report as Report
    from hexport.runtime.bundle import Bundle as Bundle
    from hexport.runtime.contexts import extract_contexts as extract_contexts
    from hexport.runtime.device import Device as Device
    from hexport.runtime.model import load as load
    from hexport.wrapping import ContextBinary as ContextBinary

__version__ = "0.1.0"
__all__, __getattr__ = lazy_names(__name__)
