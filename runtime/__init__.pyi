from .bundle import Bundle as Bundle
from .contexts import extract_contexts as extract_contexts
from .device import Device as Device
from .model import Model as Model
from .model import load as load
