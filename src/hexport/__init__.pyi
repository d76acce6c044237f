from .backend.errors import AccuracyError as AccuracyError
from .backend.errors import DeviceError as DeviceError
from .backend.errors import HexportError as HexportError
from .backend.errors import InvalidInputError as InvalidInputError
from .backend.errors import LoweringError as LoweringError
from .backend.errors import QnnError as QnnError
from .backend.errors import Unsupported as Unsupported
from .backend.formats.checksum import with_checksum as with_checksum
from .backend.frontend.lowerings import lowers as lowers
from .backend.socs import Soc as Soc
from .llm.api import lower_llm as lower_llm
from .lowering.api import Lowered as Lowered
from .lowering.api import lower as lower
from .lowering.by_layer import compare as compare
from .lowering.capture import ImageInput as ImageInput
from .lowering.context_binary import ContextBinary as ContextBinary
from .lowering.fleet import Fleet as Fleet
from .lowering.fleet import lower_fleet as lower_fleet
from .quantizer.recipe import Recipe as Recipe
from .report.comparison import Comparison as Comparison
from .report.summary import Report as Report
from .runtime.bundle import Bundle as Bundle
from .runtime.contexts import extract_contexts as extract_contexts
from .runtime.device import Device as Device
from .runtime.inspection import inspect as inspect
from .runtime.loading import load as load

__version__: str
