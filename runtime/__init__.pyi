from .bundle import Bundle as Bundle
from .contexts import extract_contexts as extract_contexts
from .device import Device as Device
from .language import LanguageModel as LanguageModel
from .loading import load as load
from .model import Model as Model
